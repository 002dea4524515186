"""Decisions under uncertainty on JAX: a model, an objective, and a verb that takes both."""

from rlcontrol import continuous, plot, problems
from rlcontrol.core.checks import ConvergenceError
from rlcontrol.core.memory import TooLargeError
from rlcontrol.core.sweeps import sweep
from rlcontrol.interop.gym_tables import from_gymnasium, to_gymnasium
from rlcontrol.interop.layouts import from_mdptoolbox, from_quantecon, from_scipy
from rlcontrol.interop.log_models import Interval, LoggedMDP, bootstrap, from_log, value_interval
from rlcontrol.interop.log_values import td_lambda_from_log
from rlcontrol.interop.logs import Log, read_log
from rlcontrol.interop.storage import load, save
from rlcontrol.learning import online
from rlcontrol.learning.control import q_learning, sarsa
from rlcontrol.learning.exploration import EpsilonGreedy, Softmax
from rlcontrol.learning.explorers import posterior_sampling, ucbvi
from rlcontrol.learning.fit import Fit
from rlcontrol.learning.generative import estimate_model, synchronous_q_learning
from rlcontrol.learning.policy_gradient import actor_critic, policy_gradient
from rlcontrol.learning.rates import ByVisits
from rlcontrol.learning.returns import lambda_returns
from rlcontrol.learning.scores import optimality_gap, regret
from rlcontrol.learning.td import td_lambda
from rlcontrol.models.base import stack
from rlcontrol.models.dense import MDP
from rlcontrol.models.dynamics import DynamicsMDP, from_dynamics
from rlcontrol.models.post_decision import PostDecisionMDP
from rlcontrol.models.sparse import SparseMDP
from rlcontrol.models.time_varying import TimeVarying
from rlcontrol.objectives import AverageReward, Discounted, FiniteHorizon, TotalReward
from rlcontrol.planning.distributions import occupancy, state_distributions, stationary_distribution
from rlcontrol.planning.methods import PolicyIteration, ValueIteration
from rlcontrol.planning.solution import Solution
from rlcontrol.planning.verbs import evaluate, q_values, solve
from rlcontrol.policies import MemoryPolicy
from rlcontrol.risk.laws import ReturnDistribution
from rlcontrol.risk.targets import TargetPolicy
from rlcontrol.risk.verbs import (
    RiskSolution,
    return_distribution,
    solve_cvar,
    solve_quantile,
    solve_target,
)
from rlcontrol.sampling.rollouts import Episodes, simulate
from rlcontrol.sampling.simulators import Simulator

__all__ = [
    "MDP",
    "AverageReward",
    "ByVisits",
    "ConvergenceError",
    "Discounted",
    "DynamicsMDP",
    "Episodes",
    "EpsilonGreedy",
    "FiniteHorizon",
    "Fit",
    "Interval",
    "Log",
    "LoggedMDP",
    "MemoryPolicy",
    "PolicyIteration",
    "PostDecisionMDP",
    "ReturnDistribution",
    "RiskSolution",
    "Simulator",
    "Softmax",
    "Solution",
    "SparseMDP",
    "TargetPolicy",
    "TimeVarying",
    "TooLargeError",
    "TotalReward",
    "ValueIteration",
    "actor_critic",
    "bootstrap",
    "continuous",
    "estimate_model",
    "evaluate",
    "from_dynamics",
    "from_gymnasium",
    "from_log",
    "from_mdptoolbox",
    "from_quantecon",
    "from_scipy",
    "lambda_returns",
    "load",
    "occupancy",
    "online",
    "optimality_gap",
    "plot",
    "policy_gradient",
    "posterior_sampling",
    "problems",
    "q_learning",
    "q_values",
    "read_log",
    "regret",
    "return_distribution",
    "sarsa",
    "save",
    "simulate",
    "solve",
    "solve_cvar",
    "solve_quantile",
    "solve_target",
    "stack",
    "state_distributions",
    "stationary_distribution",
    "sweep",
    "synchronous_q_learning",
    "td_lambda",
    "td_lambda_from_log",
    "to_gymnasium",
    "ucbvi",
    "value_interval",
]
