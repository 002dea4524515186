"""The table of jobs. C jobs are sized for a CPU, and G jobs for a GPU."""

from collections.abc import Callable
from functools import partial

import rlcontrol as rl
from benchmarks import dense, risk, structured
from benchmarks.harness import Race

JOBS: dict[str, tuple[str, Callable[[], Race]]] = {
    "C1": ("1024 MDPs, S=64, A=8, T=100", partial(dense.finite_batch, 1024, 64, 8, 100, 4)),
    "C2": ("4096 MDPs, S=16, A=4, T=100", partial(dense.finite_batch, 4096, 16, 4, 100, 3)),
    "C3": ("64 MDPs, S=256, A=8, T=100", partial(dense.finite_batch, 64, 256, 8, 100, 2)),
    "C4": (
        "one P, 256 rewards, S=512, A=8, T=50",
        partial(dense.shared_transitions, 256, 512, 8, 50, 4),
    ),
    "C5": ("one MDP, S=2000, A=16, T=20", partial(dense.one_large, 2000, 16, 20, 0.9)),
    "C6": (
        "discount 0.99, 1024 MDPs, S=64, A=8",
        partial(dense.discounted_batch, 1024, 64, 8, None, 4),
    ),
    "C7": (
        "TD(λ), 4096 episodes × 50, T=100, S=256, A=8",
        partial(dense.td, 4096, 50, 100, 256, 8, 5),
    ),
    "C8": (
        "bike stock, M=300, discount 0.99",
        partial(structured.discounted, partial(rl.problems.bike_stock, 300), 0.99, None, 4),
    ),
    "C9": (
        "slippery 200×200 grid, discount 0.999",
        partial(structured.discounted, partial(rl.problems.slippery_grid, 200), 0.999, 1e-6, 3),
    ),
    "C10": (
        "random sparse, S=1e5, A=8, K=8",
        partial(structured.discounted, structured.random_sparse, 0.99, 1e-6, 2),
    ),
    "C11": ("perishable stock, 14,641 states, cold", partial(structured.perishable, 3, 10)),
    "C12": ("the bike shop's law over 52 weeks", partial(risk.law, 2)),
    "C13": ("the bike shop's best CVaR over 52 weeks", partial(risk.cvar, 2)),
    "C14": (
        "Q-learning, 4096 episodes × 50, 100 steps, S=256, A=8",
        partial(dense.q_learning, 4096, 50, 100, 256, 8, 2),
    ),
    "G1": ("16384 MDPs, S=32, A=8, T=100", partial(dense.finite_batch, 16384, 32, 8, 100, 8)),
    "G2": ("65536 MDPs, S=16, A=4, T=100", partial(dense.finite_batch, 65536, 16, 4, 100, 8)),
    "G3": ("8192 MDPs, S=64, A=8, T=100", partial(dense.finite_batch, 8192, 64, 8, 100, 5)),
    "G4": ("one MDP, S=8192, A=16, T=50", partial(dense.one_large, 8192, 16, 50, 0.9)),
    "G5": (
        "discount 0.99, 8192 MDPs, S=64, A=8",
        partial(dense.discounted_batch, 8192, 64, 8, 1e-6, 40),
    ),
    "G6": (
        "TD(λ), 4096 episodes × 50, T=100, S=256, A=8",
        partial(dense.td, 4096, 50, 100, 256, 8, 12),
    ),
    "G7": ("perishable stock, 1,771,561 states, cold", partial(structured.perishable, 5, 2)),
    "G8": (
        "Q-learning, 4096 episodes × 50, 100 steps, S=256, A=8",
        partial(dense.q_learning, 4096, 50, 100, 256, 8, 10),
    ),
}
