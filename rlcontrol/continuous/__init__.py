"""Control of diffusions, and the equations that go with it. Rewards are maximised."""

from rlcontrol.continuous import examples
from rlcontrol.continuous.backward import dbdp
from rlcontrol.continuous.bsde import deep_bsde
from rlcontrol.continuous.galerkin import deep_galerkin
from rlcontrol.continuous.grid import GridSolution, solve_grid
from rlcontrol.continuous.neural import NeuralSolution
from rlcontrol.continuous.paths import SamplePaths, simulate
from rlcontrol.continuous.policy_search import deep_policy
from rlcontrol.continuous.problems import ControlProblem, SemilinearPDE
from rlcontrol.continuous.riccati import LinearQuadratic, linear_quadratic

__all__ = [
    "ControlProblem",
    "GridSolution",
    "LinearQuadratic",
    "NeuralSolution",
    "SamplePaths",
    "SemilinearPDE",
    "dbdp",
    "deep_bsde",
    "deep_galerkin",
    "deep_policy",
    "examples",
    "linear_quadratic",
    "simulate",
    "solve_grid",
]
