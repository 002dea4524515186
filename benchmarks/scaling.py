"""Time per backup and memory as states and grids grow: `python -m benchmarks.scaling`."""

from functools import partial

import jax

import rlcontrol as rl
from benchmarks.harness import median_seconds
from benchmarks.structured import random_sparse
from rlcontrol.core.memory import size_of

FAMILIES = {
    "slippery grid": [partial(rl.problems.slippery_grid, side) for side in (100, 316, 1000)],
    "random sparse": [partial(random_sparse, states) for states in (10**4, 10**5, 10**6)],
    "perishable stock": [partial(rl.problems.perishable_stock, life, 2) for life in (3, 4, 5)],
}

if __name__ == "__main__":
    shop, year = rl.problems.bike_stock(price=9.123456), rl.FiniteHorizon(52)
    for grid in (4_000, 16_000, 64_000):
        seconds = median_seconds(partial(rl.solve_cvar, shop, year, level=0.1, grid=grid), 3)
        print(f"solve_cvar, a grid of {grid:,}: {seconds * 1e3:.0f} ms")
    for name, builders in FAMILIES.items():
        for build in builders:
            model = build()
            seconds = median_seconds(partial(rl.solve, model, rl.FiniteHorizon(5)), 3) / 5
            use = jax.jit(rl.solve).lower(model, rl.Discounted(0.99)).compile().memory_analysis()
            memory = size_of(model) + use.temp_size_in_bytes + use.output_size_in_bytes
            print(
                f"{name}, {model.num_states:,} states: {seconds * 1e3:.2f} ms per backup; "
                f"{memory / 1e6:,.1f} MB to solve"
            )
