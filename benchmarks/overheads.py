"""First calls, repeated small calls and working memory: `python -m benchmarks.overheads`."""

import jax

import rlcontrol as rl
from benchmarks.cli import isolated
from benchmarks.harness import median_seconds, timed
from rlcontrol.core.memory import size_of

OBJECTIVES = {"finite": rl.FiniteHorizon(100), "discounted": rl.Discounted(0.99)}


def measure(name: str) -> str:
    objective = OBJECTIVES[name]
    transitions, rewards = [[[0.9, 0.1], [1, 0]], [[0, 1], [1, 0]]], [[5, -1], [0, -4]]
    first, _ = timed(lambda: rl.solve(rl.MDP(transitions, rewards), objective))
    small = rl.problems.garnet(16, 4, key=jax.random.key(0))
    repeat = median_seconds(lambda: rl.solve(small, objective), 500)
    large = rl.problems.garnet(500, 8, key=jax.random.key(0))
    memory = jax.jit(rl.solve).lower(large, objective).compile().memory_analysis()
    return (
        f"{name}: first model and solve {first:.2f} s; repeat (S=16, A=4) {repeat * 1e3:.2f} ms; "
        f"working memory (S=500, A=8) {memory.temp_size_in_bytes / size_of(large):.1%} of the model"
    )


if __name__ == "__main__":
    from benchmarks import overheads

    for name in OBJECTIVES:
        print(isolated(overheads.measure, name))
