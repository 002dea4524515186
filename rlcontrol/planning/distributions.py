"""Where a policy spends its time."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rlcontrol.core.checks import ConvergenceError, Fault, checked
from rlcontrol.core.memory import require_memory
from rlcontrol.models.base import AbstractModel
from rlcontrol.objectives import (
    AbstractObjective,
    AverageReward,
    FiniteHorizon,
    TotalReward,
    check_problem,
    horizon_of,
)
from rlcontrol.planning import gradients, undiscounted
from rlcontrol.planning.backup import Greedy, Problem
from rlcontrol.policies import as_table, validated


def state_distributions(
    model: AbstractModel, policy: Any, horizon: int | FiniteHorizon
) -> Float[Array, "T+1 S"]:
    """The law of the state at each time 0..T, starting from the model's `initial`.

    Example:
        >>> leaky = rl.MDP([[[0.5, 0.5]], [[0, 1]]], [[0], [0]], initial=0)
        >>> rl.state_distributions(leaky, [0, 0], 2).tolist()
        [[1.0, 0.0], [0.5, 0.5], [0.25, 0.75]]
    """
    objective = FiniteHorizon(horizon.horizon if isinstance(horizon, FiniteHorizon) else horizon)
    return _weights(model, policy, objective)


def occupancy(
    model: AbstractModel, policy: Any, objective: AbstractObjective
) -> Float[Array, " S"]:
    """The expected discounted number of decisions in each state, Σ_t γ^t P(s_t = s).

    Under `Discounted` it sums to 1 / (1 − γ). Over a finite horizon, t runs from 0 to T − 1.
    Under `TotalReward` it counts visits, which are infinite in the states where runs end or recur.

    Example:
        >>> flip = rl.MDP([[[0, 1]], [[1, 0]]], [[0], [0]], initial=0)
        >>> np.round(3 * rl.occupancy(flip, [0, 0], rl.Discounted(0.5))).tolist()
        [4.0, 2.0]
    """
    check_problem(model, objective)
    if isinstance(objective, AverageReward):
        raise ValueError(
            "For the long-run share of time in each state, use stationary_distribution."
        )
    if isinstance(objective, TotalReward):
        return jnp.where(
            stationary_distribution(model, policy) > 0, jnp.inf, _weights(model, policy, objective)
        )
    weights = _weights(model, policy, objective)
    return weights[:-1].sum(0) if isinstance(objective, FiniteHorizon) else weights


def stationary_distribution(model: AbstractModel, policy: Any) -> Float[Array, " S"]:
    """The long-run share of time in each state, from `initial`. Any chain has one.

    Example:
        >>> flip = rl.MDP([[[0, 1]], [[1, 0]]], [[0], [0]], initial=0)
        >>> rl.stationary_distribution(flip, [0, 0]).tolist()
        [0.5, 0.5]
    """
    return _weights(model, policy, AverageReward())


def _weights(model: AbstractModel, policy: Any, objective: AbstractObjective) -> Array:
    check_problem(model, objective)
    horizon = horizon_of(objective)
    require_memory(
        3 * (horizon or 1) * model.num_states * model.dtype.itemsize,
        "The result",
        "Shorten the horizon.",
    )
    return _pulled_back(model, as_table(policy, model, horizon), objective)


@checked
def _pulled_back(
    model: AbstractModel, policy: Array, objective: AbstractObjective
) -> tuple[Array, list[Fault]]:
    """The value is linear in the rewards, and its weights on them are the time spent."""
    policy, faults = validated(policy, model)
    problem, start = Problem(model, objective.astype(model.dtype), Greedy()), model.initial
    if isinstance(objective, FiniteHorizon):
        start = jnp.pad(start[None], ((0, objective.horizon), (0, 0)))

    def values(rewards: Array) -> Array:
        if isinstance(objective, AverageReward | TotalReward):
            gain, bias = undiscounted.long_run(problem.every_action().under(policy), rewards)
            return gain if isinstance(objective, AverageReward) else bias
        return gradients.accumulated(problem, policy, rewards)

    (weights,) = jax.vjp(values, jnp.zeros_like(start))[1](start)
    message = "The policy's chain mixes too slowly for its long run to be computed at this size."
    unsound = Fault(~jnp.isfinite(weights).all(), message, kind=ConvergenceError)
    # Rounding can leave a state that is never visited just below zero.
    return weights - jax.lax.stop_gradient(jnp.minimum(weights, 0)), [*faults, unsound]
