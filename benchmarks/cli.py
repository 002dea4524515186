"""Run jobs beside their baselines, check that the answers agree, and print the figures."""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks import harness
from benchmarks.jobs import JOBS


def _describe_device() -> dict[str, str]:
    return {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
    }


def _measure(name: str, repeats: int) -> dict[str, Any]:
    warnings.filterwarnings("ignore", module="quantecon")
    warnings.filterwarnings("ignore", "infinite horizon solution methods")
    return harness.run(JOBS[name][1](), repeats)


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """A fresh process gives a true first call, its own precision and the whole device."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _print(name: str, report: dict[str, Any]) -> None:
    verdict = "met" if report["met"] else "MISSED"
    if "bandwidth_share" in report:
        standing = (
            f"{report['ratio']:.1f}×; {report['bandwidth_share']:.0%} of "
            f"{report['bandwidth'] / 1e9:.0f} GB/s, target {report['target']:.0%}"
        )
    else:
        standing = f"{report['ratio']:.1f}×, target {report['target']}×"
    print(f"{name}  {JOBS[name][0]}: {standing}, {verdict}")
    share = report.get("arithmetic_share")
    print(
        f"    rlcontrol ({report['dtype']}) {report['seconds'] * 1e3:,.1f} ms; first call "
        f"{report['first_call_seconds']:.2f} s; building {report['build_seconds']:.2f} s; peak "
        f"memory {report['peak_bytes'] / 1e6:,.0f} MB"
        + (f"; {share:.0%} of the arithmetic ceiling" if share else "")
    )
    others = (f"{other} {seconds * 1e3:,.0f} ms" for other, seconds in report["baselines"].items())
    print("    " + "; ".join(others), flush=True)


def _plot(reports: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.2 + 0.35 * len(reports)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(reports), [report["ratio"] for report in reports.values()])
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xlabel="speed over the best baseline", title=title)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help="such as C1 G5; by default all for this device")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no job {min(unknown)}; choose from {', '.join(JOBS)}")
    device = isolated(_describe_device)
    title = f"{device['device']}, JAX {device['jax']}"
    print(title)
    prefix = "C" if device["backend"] == "cpu" else "G"
    reports = {}
    for name in options.jobs or [name for name in JOBS if name.startswith(prefix)]:
        if name in ("C11", "G7") and "MDPAX_PYTHON" not in os.environ:
            print(f"{name}  skipped: set MDPAX_PYTHON to the Python of an environment with mdpax")
            continue
        reports[name] = isolated(_measure, name, options.repeats)
        _print(name, reports[name])
    options.output.mkdir(parents=True, exist_ok=True)
    stem = f"{device['backend']}-jax-{device['jax']}"
    (options.output / f"{stem}.json").write_text(json.dumps(device | {"jobs": reports}, indent=2))
    _plot(reports, title, options.output / f"{stem}.png")
