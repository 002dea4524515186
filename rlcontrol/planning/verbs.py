"""`solve`, `evaluate` and `q_values`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rlcontrol.core.checks import Fault, checked, not_finite, positive
from rlcontrol.core.memory import require_memory
from rlcontrol.models.base import AbstractModel
from rlcontrol.objectives import (
    AbstractObjective,
    AbstractUndiscounted,
    FiniteHorizon,
    TotalReward,
    as_values,
    check_problem,
    horizon_of,
)
from rlcontrol.planning import gradients
from rlcontrol.planning.backup import AbstractChoice, Follow, Greedy, Problem, Soft
from rlcontrol.planning.dispatch import solution_of
from rlcontrol.planning.methods import AbstractMethod, ValueIteration
from rlcontrol.planning.solution import Settings, Solution, convergence_faults
from rlcontrol.policies import as_table, validated


def solve(
    model: AbstractModel,
    objective: AbstractObjective,
    *,
    temperature: Any = None,
    tol: Any = None,
    method: AbstractMethod | None = None,
    start: Any = None,
    throw: bool = True,
) -> Solution:
    """Find the best policy and its values.

    Args:
        model: One model; for a batch, use `jax.vmap`.
        objective: What to maximise.
        temperature: If given, each step also earns this times the policy's entropy, and the
            policy is returned as probabilities.
        tol: The largest error allowed in the values. By default it is 1e-5 of their scale in
            float32, and 1e-10 in float64.
        method: `ValueIteration()` or `PolicyIteration()`, in place of the adaptive default.
        start: Values [S] to start from, or an earlier solution.
        throw: If False, a missed tolerance shows in `converged` instead of raising.

    Example:
        >>> best = rl.solve(rl.problems.bike_stock(), rl.FiniteHorizon(52))
        >>> best.values.shape, best.policy.shape
        ((53, 21), (52, 21))
    """
    settings = _settings(model, objective, tol, method, start)
    if temperature is None:
        _check_size(model, objective, 2)
        return _plan(model, objective, Greedy(), settings, throw=throw)
    _check_size(model, objective, 1 + model.num_actions)
    choice = Soft(positive("temperature", temperature, model.dtype))
    return _plan(model, objective, choice, settings, throw=throw)


def evaluate(
    model: AbstractModel,
    policy: Any,
    objective: AbstractObjective,
    *,
    tol: Any = None,
    method: AbstractMethod | None = None,
    start: Any = None,
    throw: bool = True,
) -> Solution:
    """Find the values of a policy. The options are those of `solve`.

    Args:
        policy: Integer actions [S] or [T, S], or float probabilities [S, A] or [T, S, A]; or
            what a risk solver returned.

    Example:
        >>> coin = rl.MDP([[[1.0], [1.0]]], [[0.0, 2.0]])
        >>> rl.evaluate(coin, [[0.5, 0.5]], rl.FiniteHorizon(2)).values[:, 0].tolist()
        [2.0, 1.0, 0.0]
    """
    settings = _settings(model, objective, tol, method, start)
    if hasattr(policy, "evaluated"):
        return policy.evaluated(model, objective, settings, throw)
    _check_size(model, objective, 1)
    choice = Follow(as_table(policy, model, horizon_of(objective)))
    return _plan(model, objective, choice, settings, throw=throw)


def q_values(model: AbstractModel, objective: AbstractObjective, values: Any) -> Array:
    """The value of each action followed by `values`: [T, S, A] or [S, A], -inf where forbidden.

    For average reward it is r + P h, whose maximum is the gain plus the bias.

    Example:
        >>> coin, objective = rl.MDP([[[1.0], [1.0]]], [[0.0, 2.0]]), rl.Discounted(0.5)
        >>> rl.q_values(coin, objective, rl.solve(coin, objective).values).tolist()
        [[2.0, 4.0]]
    """
    check_problem(model, objective)
    _check_size(model, objective, model.num_actions)
    return _q_values(model, objective, as_values("values", values, model, objective, finite=False))


@checked
def _q_values(
    model: AbstractModel, objective: AbstractObjective, values: Array
) -> tuple[Array, list[Fault]]:
    problem = Problem(model, objective.astype(model.dtype), Greedy())
    doomed = jnp.isneginf(values) & isinstance(objective, TotalReward)
    values = jnp.where(doomed, 0, values)
    q = gradients.over_time(problem, lambda look, _, v: gradients.action_values(look, v).T, values)
    if isinstance(objective, TotalReward):
        q = jnp.where(problem.every_action().future(doomed.astype(q.dtype)).T > 0, -jnp.inf, q)
    return q, [not_finite("values", values, ["time", "state"][-values.ndim :])]


def _check_size(model: AbstractModel, objective: AbstractObjective, numbers: int) -> None:
    size = (horizon_of(objective) or 1) * model.num_states * numbers * model.dtype.itemsize
    way_out = "Shorten the horizon, or use an objective without one, such as Discounted."
    require_memory(size, "The result", way_out)


def _settings(
    model: AbstractModel, objective: AbstractObjective, tol: Any, method: Any, start: Any
) -> Settings:
    check_problem(model, objective)
    if isinstance(objective, FiniteHorizon) and (method is not None or start is not None):
        raise ValueError(
            "method and start have no meaning over a finite horizon, where backward induction is "
            "exact. To end on given values, pass terminal_reward to FiniteHorizon."
        )
    if method is not None and not isinstance(method, AbstractMethod):
        raise ValueError(f"method must be ValueIteration() or PolicyIteration(), got {method!r}.")
    if isinstance(objective, AbstractUndiscounted) and isinstance(method, ValueIteration):
        raise ValueError(
            "Without a discount, value iteration can oscillate or settle on values that no policy "
            "earns. Leave method out, for policy iteration."
        )
    start = None if start is None else as_values("start", start, model, objective)
    return Settings(None if tol is None else positive("tol", tol, model.dtype), start, method)


@checked
def _plan(
    model: AbstractModel,
    objective: AbstractObjective,
    choice: AbstractChoice,
    settings: Settings,
    *,
    throw: bool,
) -> tuple[Solution, list[Fault]]:
    faults: list[Fault] = []
    if isinstance(choice, Follow):
        policy, faults = validated(choice.policy, model)
        choice = Follow(policy)
    problem = Problem(model, objective.astype(model.dtype), choice)
    solution = solution_of(problem, jax.lax.stop_gradient(settings))
    if isinstance(choice, Follow):
        solution = dataclasses.replace(solution, policy=choice.policy)
    if isinstance(objective, TotalReward):
        message = (
            "The total reward is unbounded at state {state}: a cycle through it gains for ever. "
            "Use AverageReward or Discounted, or mark the states that end a run as terminal."
        )
        message += " With a temperature, entropy counts as reward." * isinstance(choice, Soft)
        faults.append(Fault(jnp.isposinf(solution.values), message, ["state"]))
    faults += convergence_faults(solution, settings, objective) if throw else []
    return dataclasses.replace(solution, labels=model.labels), faults
