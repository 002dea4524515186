"""Policies that remember the reward still needed, and their exact evaluation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Scalar

from rlcontrol.core.arithmetic import largest, rounding
from rlcontrol.core.arrays import is_traced, take
from rlcontrol.core.batching import fold
from rlcontrol.core.checks import Fault, checked
from rlcontrol.models.base import AbstractModel
from rlcontrol.objectives import AbstractObjective, FiniteHorizon, discount_weights, horizon_of
from rlcontrol.planning.solution import Settings, Solution, convergence_faults
from rlcontrol.risk.grids import (
    LARGEST_COUNT,
    is_count,
    require_grid,
    rounded_down,
    rounded_up,
    tolerance,
)
from rlcontrol.risk.laws import ReturnDistribution
from rlcontrol.risk.layers import Layer, Unrolled


class TargetPolicy(eqx.Module):
    """What the risk solvers return: a `MemoryPolicy` whose memory is the reward still needed.

    If it was solved for an array of levels, `policy[i]` is the policy for one of them.

    Example:
        >>> shop, month = rl.problems.bike_stock(), rl.FiniteHorizon(4)
        >>> policy = rl.solve_cvar(shop, month, level=[0.1, 1.0]).policy[0]
        >>> int(policy.act(policy.init(0), 0, 0, None)) > 0
        True
    """

    # The action by time, state and need above `low`; the last column serves all greater needs.
    actions: Int[Array, "T S G"]
    low: Int[Array, "T S"]
    # The need at the start, in steps of the grid.
    need: Int[Array, "*levels"]
    step: Scalar
    slack: Scalar
    complement: Scalar

    def __repr__(self) -> str:
        *_, horizon, states = self.low.shape
        return f"TargetPolicy({horizon:,} steps, {states:,} states, levels={np.size(self.need)})"

    def __getitem__(self, index: Any) -> "TargetPolicy":
        if isinstance(index, int) and not -len(self.need) <= index < len(self.need):
            raise IndexError(f"There are {len(self.need)} levels, so {index} is out of range.")
        return dataclasses.replace(self, need=self.need[index])

    def init(self, state: Array) -> Array:
        if self.need.ndim:
            raise ValueError("This holds a policy for each of several levels. Pick one: policy[i].")
        return self.need

    def act(self, memory: Array, t: Array, state: Array, key: Any) -> Array:
        if not len(self.actions):
            return jnp.zeros_like(memory)
        column = jnp.clip(memory - self.low[t, state], 0, self.actions.shape[-1] - 1)
        return self.actions[t, state, column].astype(jnp.int32)

    def update(
        self, memory: Array, t: Array, state: Array, action: Array, reward: Array, next_state: Array
    ) -> Array:
        weight = discount_weights(self.complement, t)
        earned = rounded_down(weight * reward / self.step, self.slack)[0]
        return jnp.clip(memory - earned, -4 * LARGEST_COUNT, 4 * LARGEST_COUNT)

    def check_fits(self, model: AbstractModel, horizon: int | None) -> None:
        self.init(self.need)
        if self.low.shape != (horizon, model.num_states):
            raise ValueError(
                f"This policy was solved for (horizon, states) = {self.low.shape}, and the problem "
                f"has {(horizon, model.num_states)}."
            )

    def evaluated(
        self, model: AbstractModel, objective: AbstractObjective, settings: Settings, throw: bool
    ) -> Solution:
        """What `evaluate` returns: values for a start at each time with nothing earned yet."""
        problem, size = _prepared(self, model, objective, None, everywhere=True)
        return dataclasses.replace(
            _values(problem, self, settings, size=size, throw=throw), policy=self
        )


class _Earned(NamedTuple):
    """The range of the steps earned by each time and state; empty if that is not reached."""

    low: Int[Array, "T+1 S"]
    high: Int[Array, "T+1 S"]
    # The least and the most that rounding down can have taken in all.
    lost: Array
    forbidden: Array


def _counted(layer: Layer, policy: TargetPolicy) -> tuple[Array, Array]:
    return rounded_down(layer.rewards / policy.step, policy.slack)


@functools.partial(jax.jit, static_argnums=2)
def _earned(problem: Unrolled, policy: TargetPolicy, everywhere: bool) -> _Earned:
    at, model, far = problem.steps(), problem.model, 2 * LARGEST_COUNT
    states = jnp.arange(model.num_states)[:, None]
    begins = (model.initial > 0) | everywhere
    first = jnp.where(begins, 0, far).astype(jnp.int32)

    def step(carry: tuple[Array, Array], t: Array) -> tuple:
        low, high = carry
        (layer,), last = at(t), policy.actions.shape[-1] - 1
        steps, lost = _counted(layer, policy)
        columns = [jnp.clip(policy.need - x - policy.low[t], 0, last)[:, None] for x in (high, low)]
        met = (
            (jnp.arange(last + 1) >= columns[0])
            & (jnp.arange(last + 1) <= columns[1])
            & (low <= high)[:, None]
        )
        chosen = jnp.zeros_like(layer.open).at[states, policy.actions[t]].max(met)
        used = (layer.chances > 0) & chosen[..., None]
        empty = first if everywhere else jnp.full_like(first, far)
        moved = [jnp.clip(x[:, None, None] + steps, -far, far) for x in (low, high)]
        new = (
            empty.at[layer.to].min(jnp.where(used, moved[0], far)),
            (-empty).at[layer.to].max(jnp.where(used, moved[1], -far)),
        )
        unknown = met & (policy.actions[t].astype(jnp.int32) >= model.num_actions)
        forbidden = (chosen & ~layer.open).any() | unknown.any()
        return new, (
            *new,
            jnp.stack([jnp.where(used, lost, 1).min(), jnp.where(used, lost, 0).max()]),
            forbidden,
        )

    if not problem.objective.horizon:
        return _Earned(first[None], -first[None], jnp.zeros(2, model.dtype), jnp.array(False))
    low, high, lost, forbidden = jax.lax.scan(
        step, (first, -first), jnp.arange(problem.objective.horizon)
    )[1]
    return _Earned(
        jnp.vstack([first, low]), jnp.vstack([-first, high]), lost.sum(0), forbidden.any()
    )


def _final(
    problem: Unrolled, policy: TargetPolicy, earned: _Earned
) -> tuple[Array, Array, Array, Array]:
    """The terminal rewards' steps and remainders, then the range of the whole return."""
    reached = earned.low[-1] <= earned.high[-1]
    counts = problem.end().rewards[:, 0, 0] / policy.step
    steps, lost = rounded_down(counts, tolerance(counts, reached))
    low = jnp.where(reached, earned.low[-1] + steps, 4 * LARGEST_COUNT).min()
    return (
        steps,
        jnp.where(reached, lost, jnp.nan),
        low,
        jnp.where(reached, earned.high[-1] + steps, low).max(),
    )


@functools.partial(jax.jit, static_argnums=2)
def _room(problem: Unrolled, policy: TargetPolicy, everywhere: bool) -> Array:
    earned = _earned(problem, policy, everywhere)
    _, _, low, high = _final(problem, policy, earned)
    return jnp.maximum((earned.high - earned.low).max(), high - low) + 1


def _prepared(
    policy: TargetPolicy,
    model: AbstractModel,
    objective: AbstractObjective,
    grid: Any,
    everywhere: bool,
) -> tuple[Unrolled, int]:
    policy.check_fits(model, horizon_of(objective))
    assert isinstance(objective, FiniteHorizon)
    problem = Unrolled.checked(model, objective, split=False)
    given = 0 if grid is None else int(grid) if is_count(grid) else len(grid)
    if is_traced((problem, policy)):
        size = max(given, 4 * policy.actions.shape[-1])
    else:
        size = rounded_up(int(_room(problem, policy, everywhere)))
    require_grid(size, 8 * model.num_states * model.dtype.itemsize)
    return problem, size


def _faults(problem: Unrolled, policy: TargetPolicy, everywhere: bool, size: int) -> list[Fault]:
    room = _room(problem, policy, everywhere)
    return [
        Fault(
            problem.objective.complement != policy.complement,
            "This policy was solved for another discount.",
        ),
        Fault(
            _earned(problem, policy, everywhere).forbidden,
            "This policy takes an action that the model does not allow.",
        ),
        Fault(
            room > size,
            f"This policy's returns need a grid of {{room}} points, not {size}.",
            room=room,
        ),
    ]


def _moves(
    layer: Layer, policy: TargetPolicy, earned: _Earned, t: Array, size: int, extra: Array
) -> Callable:
    """For every (state, steps earned): where outcome k leads, its chance, and its `extra`."""
    states = jnp.arange(len(layer.to))[:, None]
    so_far = earned.low[t][:, None] + jnp.arange(size, dtype=jnp.int32)
    actions = jnp.minimum(policy.act(policy.need - so_far, t, states, None), layer.to.shape[1] - 1)
    shifts = _counted(layer, policy)[0] - take(earned.low[t + 1], layer.to)

    def outcome(k: Array) -> tuple[Array, ...]:
        to, shift, chance, more = (
            take(x[..., k], states, actions) for x in (layer.to, shifts, layer.chances, extra)
        )
        return (
            to,
            jnp.clip(so_far + shift, 0, size - 1),
            jnp.where(so_far <= earned.high[t][:, None], chance, 0),
            more,
        )

    return outcome


@checked
def _values(
    problem: Unrolled, policy: TargetPolicy, settings: Settings, *, size: int, throw: bool
) -> tuple[Solution, list[Fault]]:
    earned, at, objective = _earned(problem, policy, True), problem.steps(), problem.objective
    final = objective.final_values(problem.model.num_states)
    plain = problem.steps(discounted=False)

    def step(carry: tuple[Array, Scalar], t: Array) -> tuple:
        later, bound = carry
        (layer,) = at(t)
        outcome = _moves(layer, policy, earned, t, size, plain(t)[0].rewards)

        def term(k: Array) -> tuple[Array, Array]:
            to, column, chance, reward = outcome(k)
            ahead = objective.discount * take(later, to, column)
            return chance * (reward + ahead), chance * (jnp.abs(reward) + jnp.abs(ahead))

        values, sizes = fold(term, layer.to.shape[-1], unroll=1)
        bound += rounding((layer.chances > 0).sum(-1).max() + 8, largest(sizes))
        return (values, bound), (
            take(values, jnp.arange(len(final)), jnp.minimum(-earned.low[t], size - 1)),
            largest(sizes),
        )

    values, bound, scale = final[None], rounding(1, largest(final)), largest(final)
    if objective.horizon:
        begin = (jnp.broadcast_to(final[:, None], (len(final), size)), bound)
        (_, bound), (rows, scales) = jax.lax.scan(
            step, begin, jnp.arange(objective.horizon), reverse=True
        )
        values, scale = jnp.vstack([rows, final]), jnp.maximum(scale, scales.max())
    solution = Solution(
        values,
        policy.need,
        bound,
        settings.accepts(bound, scale),
        jnp.int32(objective.horizon),
        labels=problem.model.labels,
    )
    missed = convergence_faults(solution, settings, objective) if throw else []
    return solution, _faults(problem, policy, True, size) + missed


def law_of(
    policy: TargetPolicy, model: AbstractModel, objective: AbstractObjective, grid: Any
) -> tuple[ReturnDistribution, Array]:
    """The law, and how many of its points are in use."""
    problem, size = _prepared(policy, model, objective, grid, everywhere=False)
    return _law(problem, policy, size=size)


@checked
def _law(problem: Unrolled, policy: TargetPolicy, *, size: int) -> tuple[tuple, list[Fault]]:
    """Push the mass forwards over (state, steps earned), which is all that the policy remembers."""
    earned, at, model = _earned(problem, policy, False), problem.steps(), problem.model

    def step(t: Array, carry: tuple[Array, Scalar]) -> tuple[Array, Scalar]:
        (layer,) = at(t)
        outcome = _moves(layer, policy, earned, t, size, _counted(layer, policy)[1])

        def add(k: Array, sums: tuple[Array, Scalar]) -> tuple[Array, Scalar]:
            to, column, chance, lost = outcome(k)
            flow = carry[0] * chance
            mass = sums[0].at[to, column].add(flow, mode="promise_in_bounds")
            return mass, sums[1] + (flow * lost).sum()

        count = (layer.chances > 0).sum(-1).max()
        return jax.lax.fori_loop(0, count, add, (jnp.zeros_like(carry[0]), carry[1]))

    mass = jnp.zeros((model.num_states, size), model.dtype).at[:, 0].set(model.initial)
    mean_lost = jnp.zeros((), model.dtype)
    if problem.objective.horizon:
        mass, mean_lost = jax.lax.fori_loop(0, problem.objective.horizon, step, (mass, mean_lost))
    steps, lost, low, high = _final(problem, policy, earned)
    columns = jnp.clip((earned.low[-1] + steps - low)[:, None] + jnp.arange(size), 0, size - 1)
    chances = jnp.zeros(size, model.dtype).at[columns].add(mass)
    mean_lost += (mass.sum(1) * jnp.nan_to_num(lost)).sum()
    range_lost = earned.lost + jnp.stack([jnp.nanmin(lost), jnp.nanmax(lost)])
    margin = (
        (problem.objective.horizon + 1) * policy.slack * jnp.array([-1, 1]) * (range_lost[1] > 0)
    )
    law = ReturnDistribution.on_grid(chances, low, policy.step, mean_lost, range_lost + margin)
    return (law, high - low + 1), _faults(problem, policy, False, size)
