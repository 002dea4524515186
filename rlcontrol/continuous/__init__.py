"""Control of diffusions, and the equations that go with it. Rewards are maximised."""

from rlcontrol.continuous import examples
from rlcontrol.continuous.backward import dbdp
from rlcontrol.continuous.bsde import deep_bsde
from rlcontrol.continuous.fits import Fit
from rlcontrol.continuous.forms import Form
from rlcontrol.continuous.galerkin import deep_galerkin
from rlcontrol.continuous.grid import GridSolution, solve_grid
from rlcontrol.continuous.neural import NeuralSolution
from rlcontrol.continuous.policies import Gaussian, Gibbs
from rlcontrol.continuous.policy_search import deep_policy
from rlcontrol.continuous.problems import ControlProblem, SemilinearPDE
from rlcontrol.continuous.reinforcement import (
    actor_critic,
    policy_evaluation,
    q_learning,
    select_portfolio,
)
from rlcontrol.continuous.riccati import LinearQuadratic, linear_quadratic, solve_riccati
from rlcontrol.continuous.sampling import SamplePaths, simulate
from rlcontrol.continuous.simulators import Recording, Simulator

__all__ = [
    "ControlProblem",
    "Fit",
    "Form",
    "Gaussian",
    "Gibbs",
    "GridSolution",
    "LinearQuadratic",
    "NeuralSolution",
    "Recording",
    "SamplePaths",
    "SemilinearPDE",
    "Simulator",
    "actor_critic",
    "dbdp",
    "deep_bsde",
    "deep_galerkin",
    "deep_policy",
    "examples",
    "linear_quadratic",
    "policy_evaluation",
    "q_learning",
    "select_portfolio",
    "simulate",
    "solve_grid",
    "solve_riccati",
]
