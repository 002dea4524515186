"""The deep Galerkin method: a network that makes the equation's residual small."""

from collections.abc import Callable
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.continuous.bsde import pilot_units
from rlcontrol.continuous.neural import (
    AbstractDescent,
    Descent,
    Learned,
    Network,
    NeuralSolution,
    Units,
    clock,
    optimiser_for,
    trained,
)
from rlcontrol.continuous.paths import forward, increments
from rlcontrol.continuous.policy_search import Actor, pilot
from rlcontrol.continuous.problems import (
    ControlProblem,
    SemilinearPDE,
    State,
    check_kind,
    columns,
    traced,
    transposed_times,
)
from rlcontrol.core import draws
from rlcontrol.core.arrays import as_count, as_floats
from rlcontrol.core.checks import Fault, enforce
from rlcontrol.core.closures import Closure, spec
from rlcontrol.core.training import Loop

_STEPS = 32


class _Galerkin(AbstractDescent):
    network: Network
    actor: Actor | None
    domain: Array | None
    boundary: Closure | None
    batch: int = eqx.field(static=True)

    def units(self, key: Array) -> Units:
        problem = self.problem
        if self.actor is None:
            units = pilot_units(
                problem,
                forward(problem, increments(problem, key, _STEPS, 1024, problem.duration())),
            )
        else:
            units = Units.of(*pilot(problem, key, 4 * _STEPS, 1024))
        if self.domain is None:
            return units
        return Units(
            self.domain.mean(0), jnp.ptp(self.domain, axis=0) / 4, units.level, units.scale
        )

    def _span(self) -> Scalar:
        return (
            1 / self.problem.discount_rate if self.problem.horizon is None else self.problem.horizon
        )

    def value_at(self, parameters: PyTree, units: Units, t: Scalar, x: State) -> Scalar:
        problem = self.problem
        found = (
            units.scale
            * self.network(parameters[0], jnp.append(clock(problem, t), units.standard(x)))[0]
        )
        if problem.horizon is None:
            return units.level + found
        # This form meets the terminal condition exactly.
        final = problem.terminal(x) if self.actor is None else problem.terminal_reward(x)
        return final + (1 - t / problem.horizon) * found

    def act(self, parameters: PyTree, units: Units, t: Scalar, x: State) -> Array:
        assert self.actor is not None
        return self.actor(self.problem, parameters[1], units, t, x)

    def _residual(self, parameters: PyTree, units: Units, t: Scalar, x: State) -> Scalar:
        problem = self.problem
        action = () if self.actor is None else (self.act(parameters, units, t, x),)
        first = jax.value_and_grad(lambda t, x: self.value_at(parameters, units, t, x), (0, 1))
        (value, (by_time, slope)), along = jax.linearize(lambda x: first(t, x), x)
        sigma = problem.diffusion(t, x, *action)
        curvature = jax.vmap(lambda column: (column * along(column)[1][1]).sum(), 1)(
            columns(sigma, len(x))
        ).sum()
        residual = by_time + (problem.drift(t, x, *action) * slope).sum() + curvature / 2
        if self.actor is None:
            return residual + problem.driver(t, x, value, transposed_times(sigma, slope))
        return residual + problem.reward(t, x, *action) - problem.discount_rate * value

    def _points(
        self, parameters: PyTree, units: Units, key: Array, count: int
    ) -> tuple[Array, Array]:
        """Points of the domain; without one, those that paths reach, widened a little."""
        problem, keys = self.problem, jax.random.split(key, 3)
        shape, dtype = (count, len(problem.initial)), problem.dtype
        times = self._span() * jax.random.uniform(keys[0], (count,), dtype)
        if self.domain is not None:
            return times, jax.random.uniform(keys[1], shape, dtype, *self.domain)
        reach = times if problem.horizon is not None else 3 * times

        def path(end: Scalar, noise: Array, start: State) -> State:
            def step(x: State, inputs: tuple[Scalar, Array]) -> tuple[State, None]:
                t, dt = inputs[0] * end / _STEPS, end / _STEPS
                action = () if self.actor is None else (self.act(parameters, units, t, x),)
                return problem.advance(t, x, dt, jnp.sqrt(dt) * inputs[1], *action), None

            return jax.lax.scan(step, start, (jnp.arange(_STEPS, dtype=dtype), noise))[0]

        starts = problem.initial + units.spread / 2 * draws.normal(keys[1], shape, dtype)
        return times, jax.lax.stop_gradient(
            jax.vmap(path)(
                reach,
                draws.normal(keys[2], (count, _STEPS, problem.noise_size), dtype),
                starts,
            )
        )

    def _residuals(self, parameters: PyTree, units: Units, points: tuple[Array, Array]) -> Array:
        return (
            jax.vmap(lambda t, x: self._residual(parameters, units, t, x))(*points)
            * self._span()
            / units.scale
        )

    def loss(self, parameters: PyTree, units: Units, key: Array) -> tuple[Scalar, Scalar]:
        point_key, face_key = jax.random.split(key)
        points = self._points(parameters, units, point_key, self.batch)
        frozen = jax.lax.stop_gradient(parameters)
        # The value is fitted for the policy as it is, and the policy improved for the value as it is.
        loss = (self._residuals((parameters[0], frozen[1]), units, points) ** 2).mean()
        if self.actor is not None:
            loss -= self._residuals((frozen[0], parameters[1]), units, points).mean()
        if self.boundary is not None and self.domain is not None:
            (times, inside), size, boundary = points, len(self.problem.initial), self.boundary
            faces = jax.random.randint(face_key, (self.batch, 1), 0, 2 * size)
            edges = jnp.where(
                faces % size == jnp.arange(size), self.domain[faces[:, 0] // size], inside
            )
            missed = jax.vmap(lambda t, x: self.value_at(parameters, units, t, x) - boundary(t, x))(
                times, edges
            )
            loss += 30 * ((missed / units.scale) ** 2).mean()
        return loss, self.value_at(parameters, units, jnp.zeros_like(loss), self.problem.initial)

    def conclude(self, state: Descent, key: Array) -> tuple[NeuralSolution, Array]:
        def size(parameters: PyTree) -> Scalar:
            points = self._points(parameters, state.units, key, 8 * self.batch)
            return jnp.sqrt((self._residuals(parameters, state.units, points) ** 2).mean())

        after, before = jax.lax.map(
            size, jax.tree.map(lambda *x: jnp.stack(x), state.parameters, self.first)
        )
        value = Learned(self, state, "value_at")
        policy = None if self.actor is None else Learned(self, state, "act")
        found = NeuralSolution(
            value(0, self.problem.initial),
            mismatch=after * state.units.scale / self._span(),
            policy=policy,
            value_function=value,
        )
        return found, after > 2 * before + 0.1


def deep_galerkin(
    problem: SemilinearPDE | ControlProblem,
    *,
    key: Array,
    domain: tuple[Any, Any] | None = None,
    boundary: Callable[[Scalar, Array], Any] | None = None,
    updates: int = 4000,
    batch: int = 128,
    network: Any = None,
    actor: Any = None,
    learning_rate: Any = None,
    optimizer: Any = None,
    **loop: Unpack[Loop],
) -> NeuralSolution:
    """Fit a network to the equation itself, after Sirignano and Spiliopoulos.

    The terminal condition must be smooth. A small `mismatch` on the points sampled does not prove
    that `value` is accurate.

    Args:
        domain: (low, high), the box to sample. By default, points come from paths.
        boundary: `boundary(t, x)` is the value on the faces of `domain`.
        network: An equinox module from 1 + d standardised inputs to one number.
        actor: For a control problem, the policy's network, as in `deep_policy`.

    The other arguments are those of `deep_policy`.

    Example:
        >>> lq = rl.continuous.examples.lq()
        >>> found = rl.continuous.deep_galerkin(lq.problem, updates=300, key=jax.random.key(0))
        >>> bool(abs(found.value / lq.value - 1) < 0.1)
        True
    """
    check_kind(problem, "deep_galerkin", SemilinearPDE, ControlProblem)
    size, dtype, policy, box = len(problem.initial), problem.dtype, None, None
    if isinstance(problem, ControlProblem):
        problem.require_end("deep_galerkin")
        policy = Actor.of(problem, actor)
    if domain is not None:
        box = jnp.stack([jnp.broadcast_to(as_floats("domain", x, dtype), (size,)) for x in domain])
        inside = (
            jnp.isfinite(box).all()
            & ((box[0] <= problem.initial) & (problem.initial <= box[1]) & (box[0] < box[1])).all()
        )
        box = enforce(
            box, [Fault(~inside, "domain must be a finite box (low, high) around initial.")]
        )
    elif boundary is not None:
        raise ValueError("boundary needs domain=.")
    edge = (
        None
        if boundary is None
        else traced("boundary", boundary, (), t=spec(dtype), x=spec(dtype, size))
    )
    network = Network.of(network, 1 + size, 1, 32, problem, seed=1)
    first = (network.weights, None if policy is None else policy.first)
    optimiser = optimiser_for(first, optimizer, learning_rate, as_count("updates", updates, 0))
    return trained(
        _Galerkin(problem, first, optimiser, network, policy, box, edge, as_count("batch", batch)),
        updates,
        key,
        loop,
    )
