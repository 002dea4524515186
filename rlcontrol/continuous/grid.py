"""The HJB equation in up to three dimensions, as a Markov decision process."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from rlcontrol.continuous.problems import ControlProblem, as_candidates, check_kind, traced
from rlcontrol.continuous.schemes import SCHEMES, Box, paces
from rlcontrol.core.arithmetic import largest
from rlcontrol.core.arrays import as_count, as_floats, is_traced
from rlcontrol.core.batching import over_all_pairs
from rlcontrol.core.checks import Fault, checked, collecting, enforce
from rlcontrol.core.closures import Closure, spec
from rlcontrol.core.labels import summary
from rlcontrol.core.memory import require_memory
from rlcontrol.models.base import AbstractModel
from rlcontrol.models.sparse import SparseMDP
from rlcontrol.models.time_varying import TimeVarying
from rlcontrol.objectives import AbstractObjective, AverageReward, Discounted, FiniteHorizon
from rlcontrol.planning.distributions import occupancy, state_distributions, stationary_distribution
from rlcontrol.planning.solution import Solution
from rlcontrol.planning.verbs import solve


class GridSolution(eqx.Module):
    """The value and the policy of a chain on a grid. Outside the box, they are those of its edge.

    Attributes:
        value: At time 0 in `initial`; for a long-run average, the reward per unit of time.
        values: Shaped like the grid; over a horizon, with K + 1 times first.
        dt: The time step.
        scheme: "stencil" or "semi_lagrangian".
        model: The chain: the nodes in row-major order, then a sink.
        objective: The chain's objective.
        solution: What `solve` returned for them. Its bound does not cover the grid's own error.

    Example:
        >>> merton = rl.continuous.examples.merton()
        >>> found = rl.continuous.solve_grid(merton.problem, states=[jnp.linspace(0.3, 3, 55)],
        ...                                  actions=jnp.linspace(0, 1.5, 7))
        >>> found.policy(0.0, [1.0]).round(2).tolist(), found.scheme
        ([0.75], 'stencil')
    """

    value: Scalar
    dt: Scalar
    box: Box
    actions: Array
    reflecting: Array
    model: AbstractModel
    objective: AbstractObjective
    solution: Solution
    scheme: str = eqx.field(static=True)

    def __repr__(self) -> str:
        found = {"value": self.value}
        if not is_traced(self) and not np.ndim(self.value):
            shares = {"edge_share": self.edge_share(), "action_share": self.action_share()}
            found |= {name: round(float(share), 3) for name, share in shares.items()}
        return summary(self, f"grid={self.box.shape}", self.scheme, **found)

    @property
    def values(self) -> Array:
        values = self.solution.values
        return values[..., :-1].reshape(values.shape[:-1] + self.box.shape)

    def value_function(self, t: Any, x: Any) -> Scalar:
        """V(t, x), interpolated."""
        (nodes, weights), values = self._around(x), self.solution.values
        if values.ndim == 1:
            return (weights * values[nodes]).sum()
        place = jnp.clip(t / self.dt, 0, len(values) - 1)
        step = jnp.minimum(place.astype(jnp.int32), len(values) - 2)
        early, late = ((weights * values[step + i, nodes]).sum() for i in (0, 1))
        return early + (place - step) * (late - early)

    def policy(self, t: Any, x: Any) -> Array:
        """The action [k], interpolated between nodes."""
        (nodes, weights), table = self._around(x), self.solution.policy
        if table.ndim == 2:
            table = table[jnp.clip(t / self.dt + 1e-3, 0, len(table) - 1).astype(jnp.int32)]
        # An absorbing node has no action of its own.
        free = weights * (self.reflecting[nodes] >= 0)
        weights = jnp.where(free.any(), free / jnp.where(free.any(), free.sum(), 1), weights)
        return (weights[:, None] * self.actions[table[nodes]]).sum(0)

    def _around(self, x: Any) -> tuple[Array, Array]:
        x = jnp.atleast_1d(jnp.asarray(x, self.actions.dtype))
        if x.shape != (len(self.box.axes),):
            raise ValueError(
                f"x must be one state of shape {(len(self.box.axes),)}, got {x.shape}. For many, "
                "use jax.vmap."
            )
        return self.box.around(x)

    def _share(self, where: Array) -> Scalar:
        """The share of discounted time in these nodes, [S] or [T, S]."""
        model, policy, objective = self.model, self.solution.policy, self.objective
        if isinstance(objective, FiniteHorizon):
            time = state_distributions(model, policy, objective)[:-1]
            time *= objective.weights(jnp.arange(len(time)))[:, None]
        elif isinstance(objective, AverageReward):
            time = stationary_distribution(model, policy)
        else:
            time = occupancy(model, policy, objective)
        return jnp.where(where, time[..., :-1], 0).sum() / time.sum()

    def edge_share(self) -> Scalar:
        """The share of time spent on a reflecting edge. Unless they are real, keep it near zero."""
        return self._share(self.reflecting > 0)

    def action_share(self) -> Scalar:
        """The share of time at an end of the candidates' range. If that is no real limit, widen it."""
        low, high = self.actions.min(0), self.actions.max(0)
        extreme = (((self.actions == low) | (self.actions == high)) & (low < high)).any(1)
        return self._share(extreme[self.solution.policy[..., :-1]] & (self.reflecting >= 0))


class _Chain(eqx.Module):
    problem: ControlProblem
    box: Box
    actions: Array
    boundary: Closure | None
    absorbing: Closure | None

    def everywhere(self, function: Callable[[Array, Array], Any]) -> Any:
        return over_all_pairs(function, self.box.places(), self.actions)

    def points(self) -> Array:
        return jax.vmap(self.box.point)(self.box.places())

    def stops(self) -> Array:
        absorbing = self.absorbing
        if absorbing is not None:
            return jax.vmap(lambda x: absorbing(x))(self.points()) != 0
        return self.box.on_edge(self.box.places()) & (self.boundary is not None)

    def or_boundary(self, t: Scalar, numbers: Array) -> Array:
        """`numbers` [..., S], with the boundary's value where a node absorbs."""
        boundary = self.boundary
        return (
            numbers
            if boundary is None
            else jnp.where(self.stops(), jax.vmap(lambda x: boundary(t, x))(self.points()), numbers)
        )

    def at(self, t: Scalar, dt: Scalar, scheme: str) -> SparseMDP:
        problem, stops = self.problem, self.stops()[:, None, None]
        nodes, chances = self.everywhere(
            functools.partial(SCHEMES[scheme], problem, self.box, dt, t)
        )
        rewards = dt * self.everywhere(lambda place, a: problem.reward(t, self.box.point(place), a))
        if problem.horizon is None:
            # With this weight and its discount, the stencil's answer does not depend on the step.
            rewards /= 1 + problem.discount_rate * dt
        count = len(nodes)
        arrays = (
            jnp.where(stops, count, nodes),
            jnp.where(stops, 1 / nodes.shape[-1], chances),
            self.or_boundary(t, rewards.T).T,
        )
        near, weights = self.box.around(problem.initial)
        initial = jnp.zeros(count + 1, weights.dtype).at[near].set(weights)
        return SparseMDP(
            *(jnp.concatenate([x, x[-1:]]) for x in arrays),
            terminal=np.arange(count + 1) == count,
            initial=initial,
        )


def solve_grid(
    problem: ControlProblem,
    *,
    states: Any,
    actions: Any,
    boundary: Callable[[Scalar, Array], Any] | None = None,
    absorbing: Callable[[Array], Any] | None = None,
    scheme: str | None = None,
    steps: int | None = None,
) -> GridSolution:
    """Solve a problem in one to three dimensions on a grid. Edges reflect unless `boundary` is given.

    Args:
        states: The coordinates along each axis. Reach several standard deviations past `initial`.
        actions: Candidates [n, k], or [n] if k is 1.
        boundary: `boundary(t, x)` is the value on reaching an edge, which then absorbs.
        absorbing: `absorbing(x)` says which nodes absorb, in place of all those on an edge.
        scheme: "stencil" or "semi_lagrangian". By default, the stencil where it is valid.
        steps: The time steps over the horizon, in place of the fewest that suit the scheme.

    Example:
        >>> merton = rl.continuous.examples.merton()
        >>> found = rl.continuous.solve_grid(merton.problem, states=[jnp.linspace(0.3, 3, 55)],
        ...                                  actions=jnp.linspace(0, 1.5, 7))
        >>> bool(abs(found.value / merton.value - 1) < 1e-3)
        True
    """
    check_kind(problem, "solve_grid", ControlProblem)
    if scheme not in (None, *SCHEMES):
        raise ValueError(f'scheme must be "stencil" or "semi_lagrangian", got {scheme!r}.')
    if steps is not None and problem.horizon is None:
        raise ValueError("steps divides a horizon, and this problem has none.")
    chain = _chain(problem, states, actions, boundary, absorbing)
    if is_traced(chain) and problem.horizon is not None and steps is None:
        raise ValueError(
            "Under jit, vmap or grad, the time step cannot be picked. Pass steps=, from the dt "
            "of a plain call."
        )
    average = (
        problem.horizon is None
        and not is_traced(problem.discount_rate)
        and not problem.discount_rate
    )
    if average and boundary is not None:
        raise ValueError("A long-run average has no use for absorbing edges.")
    pace = _survey(chain)
    if scheme is None:
        scheme = "semi_lagrangian" if not is_traced(pace) and pace[3] else "stencil"
    dt = 1 / jnp.maximum(1.001 * pace[0], 1e-30)
    if scheme == "semi_lagrangian":
        # Its error is of order dt + h² / dt, least for a step in proportion to the spacing.
        span = problem.horizon
        if span is None:
            span = 1 if average else 1 / problem.discount_rate
        dt = jnp.minimum(0.7 * jnp.sqrt(span / pace[1]), jnp.minimum(4 / pace[2], span / 20))
    if problem.horizon is not None:
        steps = (
            max(math.ceil(float(problem.horizon / dt)), 20)
            if steps is None
            else as_count("steps", steps)
        )
        size = 2 * steps * math.prod(chain.box.shape) * problem.dtype.itemsize
        require_memory(
            size,
            f"The values at {steps:,} time steps",
            'Use a coarser grid, or scheme="semi_lagrangian".',
        )
        dt = jnp.asarray(problem.horizon / steps)
    if scheme == "stencil":
        hint = ' Use scheme="semi_lagrangian"'
        faults = [
            Fault(
                pace[3] > 0,
                f"The noise is too correlated for the stencil.{hint}, or spacings in proportion "
                "to it.",
            ),
            Fault(
                dt * pace[0] > 1 + 1e-7,
                "The stencil needs a time step of at most {most:.4g}. Use more steps.",
                most=1 / pace[0],
            ),
        ]
        dt = enforce(dt, faults)
    model, objective = _model(chain, dt, scheme=scheme, steps=steps, average=average)
    solution = solve(model, objective)
    first = solution.gain / dt if solution.gain is not None else jnp.atleast_2d(solution.values)[0]
    return GridSolution(
        (model.initial * first).sum(),
        dt,
        chain.box,
        chain.actions,
        _edges(chain),
        model,
        objective,
        solution,
        scheme,
    )


def _chain(
    problem: ControlProblem, states: Any, actions: Any, boundary: Any, absorbing: Any
) -> _Chain:
    size, dtype = len(problem.initial), problem.dtype
    if size > 3:
        raise ValueError(
            f"A grid serves up to 3 dimensions, and this problem has {size}. Use deep_policy."
        )
    axes = [
        as_floats("states", axis, dtype)
        for axis in ([states] if getattr(states, "ndim", 0) == 1 else states)
    ]
    if len(axes) != size or any(axis.ndim != 1 or len(axis) < 2 for axis in axes):
        raise ValueError(
            f"states must hold {size} flat arrays of at least 2 coordinates, got shapes "
            f"{[x.shape for x in axes][:4]}."
        )
    actions = as_candidates(problem, actions)
    if absorbing is not None and boundary is None:
        raise ValueError("absorbing needs boundary=, the value that those nodes pay.")
    pairs = math.prod(map(len, axes)) * len(actions)
    require_memory(
        30 * dtype.itemsize * pairs * (size**2 + size + 1),
        f"The chain for {pairs:,} nodes and actions",
        "Use a coarser grid.",
    )
    t, x = spec(dtype), spec(dtype, size)
    boundary = None if boundary is None else traced("boundary", boundary, (), t=t, x=x)
    return _Chain(
        problem,
        Box(jax.device_put(axes)),
        jnp.asarray(actions),
        boundary,
        None if absorbing is None else traced("absorbing", absorbing, (), x=x),
    )


@checked
def _survey(chain: _Chain) -> tuple[Array, list[Fault]]:
    """The greatest `paces` over nodes, actions and a sample of times."""
    problem, box = jax.lax.stop_gradient((chain.problem, chain.box))

    def greatest(t: Scalar) -> Array:
        found = chain.everywhere(functools.partial(paces, problem, box, t))
        return jax.vmap(largest, 2)(jnp.where(chain.stops()[:, None, None], 0, found))

    timed = problem.drift.varies_with(0) or problem.diffusion.varies_with(0)
    times = (
        jnp.linspace(0, problem.duration(), 257, dtype=problem.dtype)
        if timed
        else jnp.zeros(1, problem.dtype)
    )
    # Between the sampled times a rate may be a little higher.
    pace = jax.lax.map(greatest, times).max(0) * (1.02 if timed else 1)
    gaps = [jnp.diff(axis) for axis in box.axes]
    ends = jnp.array([(axis[0], axis[-1]) for axis in box.axes])

    faults = [
        Fault(
            jnp.array([~(gap > 0).all() for gap in gaps]),
            "Axis {axis} of states must be increasing.",
            ["axis"],
        ),
        Fault(
            (problem.initial < ends[:, 0]) | (problem.initial > ends[:, 1]),
            "initial lies outside the grid on axis {axis}.",
            ["axis"],
        ),
        Fault(~jnp.isfinite(pace).all(), "drift or diffusion is not finite somewhere on the grid."),
        Fault(
            ~jnp.isfinite(jax.vmap(lambda x: problem.terminal_reward(x))(chain.points()))
            & ~chain.stops(),
            "terminal_reward is not finite at node {node}, where x[0] = {value:.6g}. Keep the "
            "grid to where it is defined.",
            ["node"],
            value=chain.points()[:, 0],
        ),
    ]
    return jax.lax.stop_gradient(pace), faults


@jax.jit
def _edges(chain: _Chain) -> Array:
    """1 where a node reflects, -1 where it absorbs, and 0 inside."""
    return jnp.where(chain.stops(), -1, chain.box.on_edge(chain.box.places()))


@checked
def _model(
    chain: _Chain, dt: Scalar, *, scheme: str, steps: int | None, average: bool
) -> tuple[tuple, list[Fault]]:
    problem, zero = chain.problem, jnp.zeros_like(dt)
    decay = problem.discount_rate * dt
    with collecting() as faults:
        if steps is None:
            objective = AverageReward() if average else Discounted(complement=decay / (1 + decay))
        else:
            final = chain.or_boundary(
                problem.duration(), jax.vmap(lambda x: problem.terminal_reward(x))(chain.points())
            )
            objective = FiniteHorizon(steps, terminal_reward=jnp.append(final, 0))
            objective = eqx.tree_at(lambda x: x.complement, objective, -jnp.expm1(-decay))
        if steps is not None and (
            problem.depends_on_time
            or (chain.boundary is not None and chain.boundary.varies_with(0))
        ):
            model = TimeVarying(lambda t, _: chain.at(t * dt, dt, scheme), steps)
        else:
            model = chain.at(zero, dt, scheme)
    return (model, objective), [
        fault.restated("In the grid's chain, whose states are its nodes: ") for fault in faults
    ]
