"""`solve`, `evaluate` and `q_values`."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from rlcontrol.core.batching import in_turn
from rlcontrol.core.checks import Fault, checked, not_finite, positive
from rlcontrol.core.memory import require_memory
from rlcontrol.models.base import AbstractModel
from rlcontrol.objectives import (
    AbstractObjective,
    Discounted,
    FiniteHorizon,
    as_values,
    check_problem,
    horizon_of,
)
from rlcontrol.planning import discounted, finite_horizon, gradients
from rlcontrol.planning.backup import AbstractChoice, Follow, Greedy, Problem, Softmax
from rlcontrol.planning.methods import AbstractMethod
from rlcontrol.planning.solution import Settings, Solution, convergence_faults
from rlcontrol.policies import as_table, validated

_SOLVERS = {FiniteHorizon: finite_horizon.solve, Discounted: discounted.solve}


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
    choice = Softmax(positive("temperature", temperature, model.dtype))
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
        policy: Integer actions [S] or [T, S], or float probabilities [S, A] or [T, S, A].

    Example:
        >>> coin = rl.MDP([[[1.0], [1.0]]], [[0.0, 2.0]])
        >>> rl.evaluate(coin, [[0.5, 0.5]], rl.FiniteHorizon(2)).values[:, 0].tolist()
        [2.0, 1.0, 0.0]
    """
    settings = _settings(model, objective, tol, method, start)
    _check_size(model, objective, 1)
    choice = Follow(as_table(policy, model, horizon_of(objective)))
    return _plan(model, objective, choice, settings, throw=throw)


def q_values(model: AbstractModel, objective: AbstractObjective, values: Any) -> Array:
    """The value of each action followed by `values`: [T, S, A] or [S, A], -inf where forbidden.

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
    q = gradients.over_time(problem, lambda look, _, v: gradients.action_values(look, v).T, values)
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
    solution = _differentiable(problem, jax.lax.stop_gradient(settings))
    if isinstance(choice, Follow):
        solution = dataclasses.replace(solution, policy=choice.policy)
    return solution, faults + (convergence_faults(solution, settings) if throw else [])


def _run(arguments: tuple[Problem, Settings], member: bool) -> Solution:
    problem, settings = arguments
    solution = _SOLVERS[type(problem.objective)](problem, settings, member)
    return (
        dataclasses.replace(solution, policy=None)
        if isinstance(problem.choice, Follow)
        else solution
    )


def _is_matrix_product(batched: tuple[Problem, Settings]) -> bool:
    """Whether a batch shares its probabilities, so that one product backs up all members."""
    model, objective, choice = batched[0].model, batched[0].objective, batched[0].choice
    if not isinstance(objective, FiniteHorizon) or model.horizon is not None:
        return False
    kernel = model.at(0).kernel
    policy = choice.policy if isinstance(choice, Follow) else False
    return kernel.multiplies and not any(jax.tree.leaves((kernel, policy)))


@eqx.filter_custom_jvp
def _differentiable(problem: Problem, settings: Settings) -> Solution:
    tiny = problem.model.allowed.size * problem.model.num_states <= 200
    batchable = in_turn(
        functools.partial(_run, member=False),
        member=functools.partial(_run, member=True),
        together=_is_matrix_product,
        chunk=32 if tiny and isinstance(problem.objective, FiniteHorizon) else 1,
    )
    return batchable((problem, settings))


@_differentiable.def_jvp
def _(
    primals: tuple[Problem, Settings], changes: tuple[Problem, Settings]
) -> tuple[Solution, Solution]:
    # Calling the function itself lets the rule be differentiated again.
    solution = _differentiable(*primals)
    values, policy = gradients.tangents(primals[0], changes[0], solution)
    unchanged = jax.tree.map(lambda _: None, solution)
    return solution, dataclasses.replace(unchanged, values=values, policy=policy)
