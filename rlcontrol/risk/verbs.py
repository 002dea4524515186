"""`return_distribution`, `solve_quantile`, `solve_cvar` and `solve_target`."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rlcontrol.core.arrays import as_floats, is_traced
from rlcontrol.core.checks import Fault, checked, enforce, not_finite
from rlcontrol.core.labels import summary
from rlcontrol.models.base import AbstractModel
from rlcontrol.objectives import (
    AbstractObjective,
    Discounted,
    FiniteHorizon,
    check_problem,
    horizon_of,
)
from rlcontrol.policies import as_table, validated
from rlcontrol.risk import backups
from rlcontrol.risk.grids import LARGEST_COUNT, Grid, grid_for, is_count, rounded_down
from rlcontrol.risk.laws import ReturnDistribution, as_levels, reaches
from rlcontrol.risk.layers import Unrolled, gathered
from rlcontrol.risk.targets import TargetPolicy, law_of
from rlcontrol.sampling.rollouts import episode_length


def return_distribution(
    model: AbstractModel, policy: Any, objective: AbstractObjective, *, grid: Any = None
) -> ReturnDistribution:
    """The law of the return from the model's `initial`, using the reward of each outcome.

    It is exact if the rewards lie on a lattice, such as whole numbers or cents. Otherwise it has
    proved bounds on every quantile, which narrow as the grid is refined.

    Args:
        policy: A table, as for `evaluate`, or what a risk solver returned.
        objective: `FiniteHorizon` or `Discounted`.
        grid: A number of points, or evenly spaced returns that cover all that are possible.
            `jit` and `vmap` need one.

    Example:
        >>> shop, year = rl.problems.bike_stock(), rl.FiniteHorizon(52)
        >>> law = rl.return_distribution(shop, rl.solve(shop, year).policy, year)
        >>> bool(law.exact), bool(law.cvar(0.05) < law.quantile(0.05) < law.mean())
        (True, True)
    """
    check_problem(model, objective)
    if isinstance(policy, TargetPolicy):
        law, count = law_of(policy, model, objective, grid)
    else:
        policy = _valid(model, as_table(policy, model, horizon_of(objective)))
        endless = isinstance(objective, Discounted)
        problem = _unrolled(model, _cut(objective, grid) if endless else objective, policy)
        law, count = _law(
            problem, grid_for(problem, grid, _bytes_per_point(problem)), endless=endless
        )
    if grid is not None or is_traced(law):
        return law
    # On the host, since a slice of each new length would compile.
    support, chances = (
        jax.device_put(np.asarray(x)[: int(count)]) for x in (law.support, law.probabilities)
    )
    return dataclasses.replace(law, support=support, probabilities=chances)


@checked
def _valid(model: AbstractModel, policy: Array) -> tuple[Array, list[Fault]]:
    return validated(policy, model)


def _cut(objective: Any, grid: Any) -> FiniteHorizon:
    """The horizon beyond which all that is left is less than a step of the grid."""
    if is_traced(objective):
        raise ValueError(
            "The discount is traced, so no horizon follows from it. Use FiniteHorizon(T, "
            "discount=)."
        )
    points = 2**17 if grid is None else int(grid) if is_count(grid) else len(grid)
    return FiniteHorizon(
        episode_length(objective, None, 1 / max(points, 2)), discount=objective.discount
    )


def _unrolled(
    model: AbstractModel, objective: AbstractObjective, policy: Array | None = None
) -> Unrolled:
    if not isinstance(objective, FiniteHorizon):
        raise ValueError(
            f"This needs a FiniteHorizon, got {type(objective).__name__}. To discount, use "
            f"FiniteHorizon(T, discount=) with T so long that γ^T is negligible."
        )
    return Unrolled.checked(model, objective, policy)


def _bytes_per_point(problem: Unrolled) -> int:
    shapes = problem.shapes()
    table = problem.objective.horizon * shapes[0][0] * (1 if shapes[0][1] < 2**7 else 4)
    return 6 * max(shape[0] for shape in shapes) * problem.model.dtype.itemsize + 2 * table * (
        problem.policy is None
    )


@checked
def _law(problem: Unrolled, grid: Grid, *, endless: bool) -> tuple[tuple, list[Fault]]:
    start, notes = backups.induct(problem, grid, backups.MASS)
    lost, mean_lost = jnp.stack(backups.rounding_range(notes)), start.lost
    if endless:
        tail = _tail(problem) / grid.step
        lost, mean_lost = lost + tail, mean_lost + tail.mean()
    first = jnp.clip(
        jnp.round((grid.first / grid.step) - mean_lost), -LARGEST_COUNT, LARGEST_COUNT
    ).astype(jnp.int32)
    first = jnp.clip(first, start.high - grid.size + 1, start.low)
    law = ReturnDistribution.on_grid(
        jnp.roll(start.values, start.low - first), first, grid.step, mean_lost, lost
    )
    return (law, start.high - first + 1), []


def _tail(problem: Unrolled) -> Array:
    """The least and the most that the steps after the horizon can add."""
    low = high = 0
    for layer in problem.steps()(jnp.int32(problem.objective.horizon)):
        low += jnp.where(layer.chances > 0, layer.rewards, jnp.inf).min()
        high += jnp.where(layer.chances > 0, layer.rewards, -jnp.inf).max()
    return jnp.stack([low, high]) / problem.objective.complement


class RiskSolution(eqx.Module):
    """The best quantile, CVaR or chance, for each level or target asked for.

    Attributes:
        value: What the policy attains: exactly if `exact`, and otherwise at least.
        policy: A `TargetPolicy`, for `simulate`, `return_distribution` and `evaluate`.
        upper_bound: What no policy can beat. It equals `value` if `exact`.
        exact: Whether every reward lay on the grid.

    Example:
        >>> best = rl.solve_cvar(rl.problems.bike_stock(), rl.FiniteHorizon(4), level=0.1)
        >>> bool(best.exact and best.value == best.upper_bound)
        True
    """

    value: Array
    policy: TargetPolicy
    upper_bound: Array
    exact: Array

    def __repr__(self) -> str:
        return summary(self, f"exact={self.exact}", value=self.value, upper_bound=self.upper_bound)


def solve_quantile(
    model: AbstractModel, objective: AbstractObjective, *, level: Any, grid: Any = None
) -> RiskSolution:
    """Maximise a quantile of the return, over policies that may depend on the history.

    Args:
        level: Above 0 and at most 1; 0.05 is a bad run. An array costs no more than one number.
        grid: As for `return_distribution`.

    Example:
        >>> bet = rl.SparseMDP([[[0, 0], [0, 0]]], [[[0.5, 0.5]] * 2], [[[1, 1], [0, 4]]])
        >>> rl.solve_quantile(bet, rl.FiniteHorizon(1), level=[0.25, 0.75]).value.tolist()
        [1.0, 4.0]
    """
    check_problem(model, objective)
    return _planned(model, objective, as_levels(level, model.dtype), grid, backups.CHANCE_BELOW)


def solve_cvar(
    model: AbstractModel, objective: AbstractObjective, *, level: Any, grid: Any = None
) -> RiskSolution:
    """Maximise the mean of the worst `level` share of the returns. See `solve_quantile`.

    Example:
        >>> bet = rl.SparseMDP([[[0, 0], [0, 0]]], [[[0.5, 0.5]] * 2], [[[1, 1], [0, 4]]])
        >>> rl.solve_cvar(bet, rl.FiniteHorizon(1), level=[0.5, 1.0]).value.tolist()
        [1.0, 2.0]
    """
    check_problem(model, objective)
    return _planned(model, objective, as_levels(level, model.dtype), grid, backups.SHORTFALL)


def solve_target(
    model: AbstractModel, objective: AbstractObjective, *, target: Any, grid: Any = None
) -> RiskSolution:
    """Maximise the chance of a return of at least `target`, which may be an array.

    Example:
        >>> bet = rl.SparseMDP([[[0, 0], [0, 0]]], [[[0.5, 0.5]] * 2], [[[1, 1], [0, 4]]])
        >>> rl.solve_target(bet, rl.FiniteHorizon(2), target=[2, 5, 9]).value.tolist()
        [1.0, 0.5, 0.0]
    """
    check_problem(model, objective)
    target = as_floats("target", target, model.dtype)
    target = enforce(target, [not_finite("target", target.ravel(), ["entry"])])
    return _planned(model, objective, target, grid, backups.MINUS_CHANCE_TO_REACH)


def _planned(
    model: AbstractModel,
    objective: AbstractObjective,
    goals: Array,
    grid: Any,
    measure: backups.Measure,
) -> RiskSolution:
    problem = _unrolled(model, objective)
    return _plan(
        problem, grid_for(problem, grid, _bytes_per_point(problem)), goals, measure=measure
    )


@checked
def _plan(
    problem: Unrolled, grid: Grid, goals: Array, *, measure: backups.Measure
) -> tuple[RiskSolution, list[Fault]]:
    start, notes = backups.induct(problem, grid, measure)
    (least, most), step = backups.rounding_range(notes), grid.step
    places = jnp.arange(grid.size)
    inside = places <= start.high - start.low

    def best(goal: Array) -> tuple[Array, Array, Array]:
        """The need to begin with, the value that it makes sure of, and the most possible."""
        if measure is backups.MINUS_CHANCE_TO_REACH:
            needs = -rounded_down(jnp.stack([least, most]) - goal / step, jnp.zeros_like(step))[0]
            chances = jnp.pad(-start.values, 1, constant_values=(1, 0))[
                jnp.clip(needs - start.low + 1, 0, grid.size + 1)
            ]
            return needs[0], *jnp.minimum(jnp.abs(chances), 1)
        if measure is backups.SHORTFALL:
            # CVaR is the most that x − E (x − W)⁺ / level can be.
            counts = jnp.where(inside, places - start.values / goal, -jnp.inf)
        else:
            counts = jnp.where(inside & ~reaches(start.values, goal), places, -jnp.inf)
        total = start.low + counts.max()
        return start.low + counts.argmax(), (total + least) * step, (total + most) * step

    need, value, upper = (x.reshape(goals.shape) for x in jax.vmap(best)(goals.ravel()))
    chosen = notes.steps[0]
    slack = 2 * gathered(notes, "slack").max()
    policy = TargetPolicy(
        chosen.actions,
        chosen.low,
        need.astype(jnp.int32),
        step,
        slack,
        problem.objective.complement,
    )
    return RiskSolution(value, policy, upper, most == 0), []
