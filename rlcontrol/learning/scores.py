"""Judging what was learned against the exact optimum."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Scalar

from rlcontrol.models.base import AbstractModel
from rlcontrol.objectives import AbstractObjective
from rlcontrol.planning.solution import Solution
from rlcontrol.planning.verbs import evaluate, solve


def start_value(model: AbstractModel, solution: Solution) -> Scalar:
    """The value at `initial`, or the gain."""
    values = solution.values if solution.gain is None else solution.gain
    return (model.initial * jnp.where(model.initial > 0, jnp.atleast_2d(values)[0], 0)).sum()


def optimality_gap(model: AbstractModel, policy: Any, objective: AbstractObjective) -> Scalar:
    """A policy's exact loss at `initial`: 0 for the optimum, and 1 for acting at random.

    Example:
        >>> arms = rl.MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
        >>> float(rl.optimality_gap(arms, [[0.25, 0.75]], rl.FiniteHorizon(1)))
        0.5
    """
    best, allowed = start_value(model, solve(model, objective)), model.allowed_over_time()
    random = (allowed / allowed.sum(-1, keepdims=True)).astype(model.dtype)
    loss, unit = (
        best - start_value(model, evaluate(model, x, objective)) for x in (policy, random)
    )
    # Where acting at random loses everything, or nothing, the loss is given as it is.
    return loss / jnp.where((unit > 1e-5 * jnp.abs(best)) & (unit < jnp.inf), unit, 1)


def regret(model: AbstractModel, objective: AbstractObjective) -> Callable[[Any], Scalar]:
    """For `record=`: the exact value that each round's episodes lose against the optimum, each.

    It works for `q_learning`, `sarsa`, `ucbvi` and `posterior_sampling`. The regret curve is
    `fit.history.cumsum()`.

    Example:
        >>> arms, once = rl.MDP([[[1.0], [1.0]]], [[0.0, 1.0]]), rl.FiniteHorizon(1)
        >>> rl.q_learning(arms, once, updates=2, exploration=rl.EpsilonGreedy(0.5),
        ...               record=rl.regret(arms, once), key=jax.random.key(0)).history.tolist()
        [0.5, 0.25]
    """
    best = start_value(model, solve(model, objective))

    def record(state: Any) -> Scalar:
        if not hasattr(state, "behaviour"):
            raise ValueError("regret works for q_learning, sarsa, ucbvi and posterior_sampling.")
        return best - start_value(model, evaluate(model, state.behaviour, objective))

    return record
