"""The continuous-time solvers with their defaults: `python -m benchmarks.diffusions [groups]`.

Times include compilation; each neural run has a process of its own.
"""

import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cli import isolated
from benchmarks.harness import timed
from rlcontrol import continuous
from rlcontrol.continuous import examples


def lopsided(size: int = 50) -> examples.Known:
    """An HJB equation with no symmetry. By Cole and Hopf, u = −log E exp(−g), a product here."""
    rng = np.random.default_rng(0)
    sigma = rng.uniform(0.5, 1.5, size)
    weights = rng.uniform(0.1, 3, size) / size
    aims = rng.normal(size=size)
    drift = rng.normal(size=size) / 2
    pde = continuous.SemilinearPDE(
        drift=lambda t, x: drift,
        diffusion=lambda t, x: sigma,
        driver=lambda t, x, y, z: -(z**2).sum() / 2,
        terminal=lambda x: (weights * (x - aims) ** 2).sum(),
        horizon=1.0,
        initial=[0.0] * size,
    )
    widening = 1 + 2 * weights * sigma**2
    return examples.Known(
        pde, (np.log(widening) / 2 + weights * (drift - aims) ** 2 / widening).sum()
    )


RUNS = {
    "deep_policy": {
        "lq": examples.lq,
        "merton": examples.merton,
        "execution": examples.execution,
        "lq(10)": partial(examples.lq, 10),
    },
    "deep_bsde": {
        "hjb(100)": examples.hjb,
        "hjb(10)": partial(examples.hjb, 10),
        "allen_cahn": examples.allen_cahn,
        "default_risk": examples.default_risk,
        "lopsided": lopsided,
    },
    "dbdp": {
        "cosine(1, horizon=2)": partial(examples.cosine, 1, horizon=2.0),
        "cosine(10)": examples.cosine,
        "cosine(50)": partial(examples.cosine, 50),
    },
    "deep_galerkin": {"lq": examples.lq, "merton": examples.merton},
}


def neural(solver: str, name: str) -> str:
    known = RUNS[solver][name]()
    seconds, found = timed(
        lambda: getattr(continuous, solver)(known.problem, key=jax.random.key(0), progress=False)
    )
    error = float(found.value - known.value)
    text = (
        f"{solver}, {name}: {seconds:.1f} s; error {error:+.2g} ({abs(error / known.value):.3%}); "
        f"{found}"
    )
    if found.policy is not None:
        ours, best = (x.policy(0.0, known.problem.initial) for x in (found, known))
        text += f"; action off by {jnp.linalg.norm(ours - best) / jnp.linalg.norm(best):.1%}"
    return text


def grids() -> None:
    def error(known: Any, **options: Any) -> float:
        return float(continuous.solve_grid(known.problem, **options).value - known.value)

    for scheme in ("stencil", "semi_lagrangian"):
        on_line = partial(
            error,
            examples.hjb(1, as_control=True),
            actions=np.linspace(-1.5, 1.5, 121),
            scheme=scheme,
        )
        errors = [abs(on_line(states=[np.linspace(-8, 8, count)])) for count in (81, 161, 321)]
        print(
            f"{scheme} at h = 0.2, 0.1, 0.05: errors {', '.join(f'{x:.1e}' for x in errors)}; "
            f"order {np.log2(errors[0] / errors[2]) / 2:.2f}"
        )
    for name, known, states, actions in [
        (
            "lq(additive=True)",
            examples.lq(additive=True),
            [np.linspace(-4, 4, 81)] * 2,
            np.linspace(-4, 4, 41),
        ),
        ("merton", examples.merton(), [np.linspace(0.2, 4, 191)], np.linspace(0, 1.5, 31)),
    ]:
        seconds, found = timed(partial(error, known, states=states, actions=actions))
        print(f"solve_grid, {name}: {seconds:.1f} s; error {abs(found / known.value):.3%}")


if __name__ == "__main__":
    from benchmarks import diffusions

    for group in sys.argv[1:] or ["grids", *RUNS]:
        if group == "grids":
            grids()
        for name in RUNS.get(group, ()):
            print(isolated(diffusions.neural, group, name), flush=True)
