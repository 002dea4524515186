"""Generate and solve a million MDPs in bounded memory: `python -m benchmarks.million`."""

import resource

import jax

import rlcontrol as rl
from benchmarks.harness import timed


def solve_one(key: jax.Array) -> rl.Solution:
    return rl.solve(rl.problems.garnet(32, 8, key=key), rl.Discounted(0.95))


if __name__ == "__main__":
    seconds, found = timed(lambda: rl.sweep(solve_one, jax.random.split(jax.random.key(0), 10**6)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{found.converged.sum():,} MDPs (S=32, A=8) solved in {seconds:.0f} s; peak "
        f"{peak / 1e9:.2f} GB"
    )
