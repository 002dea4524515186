"""Timing contenders side by side."""

import dataclasses
import statistics
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil


@dataclasses.dataclass
class Contender:
    """One way to do a job.

    Attributes:
        run: Does the job, or a share of it; this is what is timed.
        answer: Picks from the result the numbers to compare, with the batch first; None for a
            sample too short to compare.
        scale: The whole job's time over that of `run`.
        times_itself: Whether `run` returns the seconds that count, then its result.
    """

    name: str
    dtype: str
    run: Callable[[], Any]
    answer: Callable[[Any], Any] | None
    scale: float = 1.0
    times_itself: bool = False

    def timed(self) -> tuple[float, Any]:
        return self.run() if self.times_itself else timed(self.run)


@dataclasses.dataclass
class Race:
    """A job, ready to run.

    Attributes:
        agreement: How far answers may differ, as a share of the largest.
        target: The ratio to reach against the best of `judged_by` (default: all baselines), or,
            if `streamed` is set, the share of the memory bandwidth.
        streamed: The bytes that the job must read from memory, and how many times.
        flops: The arithmetic that the job must do.
    """

    ours: Contender
    baselines: list[Contender]
    agreement: float
    target: float
    build_seconds: float = 0.0
    judged_by: str | None = None
    streamed: tuple[int, int] | None = None
    flops: float | None = None


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - began, result


def median_seconds(function: Callable[[], Any], repeats: int = 7) -> float:
    timed(function)
    return statistics.median(timed(function)[0] for _ in range(repeats))


def with_peak_memory(function: Callable[[], Any]) -> tuple[float, Any, int]:
    """Make a timed call, and find the most memory it added, results and compilation included."""
    device, process = jax.local_devices()[0], psutil.Process()

    def in_use() -> int:
        return (device.memory_stats() or {}).get("bytes_in_use") or process.memory_info().rss

    readings, finished = [in_use()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.002):
            readings.append(in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds, result = function()
    finally:
        finished.set()
        watcher.join()
    return seconds, result, max(*readings, in_use()) - readings[0]


def _readers(size: int, times: int) -> list[Callable[[], Any]]:
    """Plain ways to read so large an array so many times; the fastest gives the bandwidth."""
    rows = jnp.ones((size // 4 // 2000, 2000), jnp.float32)
    vector = jnp.ones(2000, jnp.float32)
    reads = [jax.jit(f) for f in (lambda x, v: x.sum(), lambda x, v: x.sum(1), jnp.matmul)]
    readers = [lambda read=read: [read(rows, vector) for _ in range(times)] for read in reads]
    if jax.default_backend() == "cpu":
        host = np.array(rows)
        readers.append(lambda: [host @ host[0] for _ in range(times)])
    return readers


def arithmetic_ceiling() -> float:
    """Float32 operations per second in a large matrix product at full precision."""
    on_cpu = jax.default_backend() == "cpu"
    size = 2048 if on_cpu else 8192
    matrix = jnp.ones((size, size), jnp.float32)
    product = jax.jit(lambda x: jnp.matmul(x, x, precision=None if on_cpu else "highest"))
    return 2 * size**3 / median_seconds(lambda: product(matrix), 3)


def run(race: Race, repeats: int) -> dict[str, Any]:
    first, result, peak = with_peak_memory(race.ours.timed)
    peak = result["peak_bytes"] if race.ours.times_itself else peak
    ours = np.asarray(race.ours.answer(result), np.float64)
    for baseline in (x for x in race.baselines if x.answer is not None):
        theirs = np.asarray(baseline.answer(baseline.timed()[1]), np.float64)
        gap = np.abs(ours[: len(theirs)] - theirs).max() / np.abs(theirs).max()
        if not gap <= race.agreement:
            raise AssertionError(f"{baseline.name} disagrees by {gap:.2g} of the largest value.")
    del result
    contenders = [race.ours, *race.baselines]
    runs = [c.timed for c in contenders]
    runs += [partial(timed, read) for read in (_readers(*race.streamed) if race.streamed else [])]
    samples: list[list[float]] = [[] for _ in runs]
    # In turns, so that a busy spell on the machine slows all alike.
    for turn in range(repeats):
        for function, times in zip(runs, samples, strict=True):
            if turn < 3 or times[0] < 2:
                # BLAS threads spin for a while after their work, and would slow the next in line.
                time.sleep(0.15)
                if not times or times[0] < 0.5:
                    function()
                times.append(function()[0])
    medians = [statistics.median(times) for times in samples]
    seconds = [median * c.scale for c, median in zip(contenders, medians, strict=False)]
    others = {f"{c.name} ({c.dtype})": s for c, s in zip(race.baselines, seconds[1:], strict=True)}
    ratio = (
        min(s for name, s in others.items() if name.startswith(race.judged_by or "")) / seconds[0]
    )
    report = {
        "seconds": seconds[0],
        "dtype": race.ours.dtype,
        "first_call_seconds": first,
        "build_seconds": race.build_seconds,
        "peak_bytes": peak,
        "baselines": others,
        "ratio": ratio,
        "target": race.target,
        "met": ratio >= race.target,
    }
    if race.flops:
        report["arithmetic_share"] = race.flops / seconds[0] / arithmetic_ceiling()
    if race.streamed:
        ceiling = race.streamed[0] * race.streamed[1] / min(medians[len(contenders) :])
        share = race.streamed[0] * race.streamed[1] / seconds[0] / ceiling
        report |= {"bandwidth": ceiling, "bandwidth_share": share, "met": share >= race.target}
    return report
