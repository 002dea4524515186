"""Derivatives of solutions, without unrolling.

By the envelope theorem the policy may be held fixed. The change in the values then solves that
policy's linear system, with the change in one backup as its source.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from rlcontrol.core.arithmetic import without_level
from rlcontrol.core.batching import in_turn, map_in_chunks
from rlcontrol.models.kernels import ByAction, Values
from rlcontrol.objectives import AbstractUndiscounted, FiniteHorizon
from rlcontrol.planning import finite_horizon, linear, undiscounted
from rlcontrol.planning.backup import Follow, Lookahead, Problem, Soft, safe_log
from rlcontrol.planning.solution import Solution
from rlcontrol.policies import at_time, weigh


def action_values(lookahead: Lookahead, values: Values) -> ByAction:
    """Q, with the common level kept out of the sum, where it would cost digits."""
    level = without_level(values)[0]
    return lookahead(values - level) + (1 - lookahead.complement) * level


def over_time(
    problem: Problem, function: Callable[[Lookahead, Any, Values], Any], values: Array
) -> Any:
    """`function(lookahead, t, next values)` for each step, or once if there is no horizon."""
    if not isinstance(problem.objective, FiniteHorizon):
        return function(problem.every_action(), 0, values)
    if problem.model.horizon is None:
        fixed = problem.every_action()
        lookahead_at, together = lambda _: fixed, fixed.kernel.multiplies
    else:
        lookahead_at, together = problem.every_action, False

    def step(inputs: tuple[Array, Values]) -> Any:
        t, following = inputs
        return function(lookahead_at(t), t, following)

    inputs = (jnp.arange(problem.objective.horizon), values[1:])
    if together or not problem.objective.horizon:
        return map_in_chunks(jax.checkpoint(step), inputs, problem.model.allowed.size, 2**24)
    # Recomputing a step spares reverse mode a copy of the model for each.
    return jax.lax.map(jax.checkpoint(step), inputs)


def tangents(problem: Problem, change: Problem, solution: Solution) -> dict[str, Any]:
    """The derivatives of a solution's fields along `change`."""
    if isinstance(problem.objective, AbstractUndiscounted):
        return _undiscounted_tangents(problem, change, solution)

    def backups(problem: Problem) -> Array:
        def one(lookahead: Lookahead, t: Any, following: Values) -> Values:
            q = action_values(lookahead, following)
            return problem.choice.worth(
                q, lookahead.terminal, at_time(_followed(problem, solution.policy), t)
            )

        return _with_final(problem, over_time(problem, one, solution.values))

    source = _derivative(backups, (problem,), (change,))
    slope = accumulated(problem, _followed(problem, solution.policy), source)
    return {
        "values": slope,
        "policy": _policy_slope(problem, change, solution.policy, solution.values, slope),
    }


def _undiscounted_tangents(problem: Problem, change: Problem, solution: Solution) -> dict[str, Any]:
    def levels(problem: Problem, policy: Array) -> Array:
        lookahead, policy = problem.every_action(), _followed(problem, policy)
        rewards = problem.choice.worth(lookahead.rewards, lookahead.terminal, policy)
        return undiscounted.long_run(lookahead.under(policy), rewards)

    finite, primals = jnp.isfinite(solution.values), (problem, solution.policy)
    gain, bias = _derivative(levels, primals, (change, None))
    policy = _policy_slope(
        problem, change, solution.policy, jnp.where(finite, solution.values, 0), bias
    )
    if policy is not None:
        # The bias is centred on the policy's long run, which moves with a soft policy.
        gain, bias = _derivative(levels, primals, (change, policy))
    return {
        "values": jnp.where(finite, bias, 0),
        "policy": policy,
        "gain": None if solution.gain is None else gain,
    }


def _followed(problem: Problem, policy: Array) -> Array:
    return problem.choice.policy if isinstance(problem.choice, Follow) else policy


def _policy_slope(
    problem: Problem, change: Problem, policy: Array, values: Array, slope: Array
) -> Array | None:
    if not isinstance(problem.choice, Soft):
        return None
    temperature = problem.choice.temperature

    def logits(problem: Any, values: Array) -> Array:
        q = over_time(problem, lambda lookahead, _, v: action_values(lookahead, v).T, values)
        # It has the derivative of Q / τ, up to a constant per state, and never holds -inf.
        return (
            jnp.where(policy > 0, q, 0) - safe_log(policy) * problem.choice.temperature
        ) / temperature

    moved = _derivative(logits, (problem, values), (change, slope))
    return policy * (moved - weigh(policy, moved)[..., None])


def _derivative(function: Callable[..., Array], primals: tuple, changes: tuple) -> Array:
    result, slope = eqx.filter_jvp(function, primals, changes)
    return jnp.zeros_like(result) if slope is None else slope


def _with_final(problem: Problem, backups: Array) -> Array:
    if not isinstance(problem.objective, FiniteHorizon):
        return backups
    return jnp.concatenate([backups, problem.objective.final_values(backups.shape[1])[None]])


def accumulated(problem: Problem, policy: Array, source: Array) -> Array:
    """The x for which x = source + γ P x along the policy."""

    def operator(x: Array) -> Array:
        def future(lookahead: Lookahead, t: Any, following: Values) -> Values:
            return weigh(at_time(policy, t), lookahead.future(following).T)

        ahead = over_time(problem, future, x)
        return x - (ahead if x.ndim == 1 else jnp.pad(ahead, ((0, 1), (0, 0))))

    def solver(transpose: bool) -> Callable[[Any, Array], Array]:
        def solve(arguments: tuple[Problem, Array, Array]) -> Array:
            problem, policy, source = arguments
            if isinstance(problem.objective, FiniteHorizon):
                return finite_horizon.accumulate(
                    problem, lambda t: at_time(policy, t), source, transpose
                )
            return linear.accumulate(problem.every_action().under(policy), source, transpose)

        # Many sources for one policy, as in a Jacobian, share the work.
        shared = lambda batched: not any(jax.tree.leaves(batched[:2]))  # noqa: E731
        return lambda _, source: in_turn(solve, together=shared)((problem, policy, source))

    return jax.lax.custom_linear_solve(operator, source, solver(False), solver(True))
