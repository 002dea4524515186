"""Deep BSDE: roll the value forwards along paths, and make it end at the terminal condition."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.continuous.hamiltonian import Feedback, as_equation
from rlcontrol.continuous.neural import (
    AbstractDescent,
    Descent,
    Learned,
    Network,
    NeuralSolution,
    Units,
    optimiser_for,
    trained,
)
from rlcontrol.continuous.paths import Noise, forward, increments, mean_and_error, times_of
from rlcontrol.continuous.problems import ControlProblem, SemilinearPDE, State, check_kind
from rlcontrol.core.arrays import as_count
from rlcontrol.core.training import Loop

_CHUNK = 64


def pilot_units(pde: SemilinearPDE, states: Array) -> Units:
    """The level is a first guess at the value: the mean terminal value, carried back by the driver."""
    final, steps = jax.vmap(lambda x: pde.terminal(x))(states[-1]), len(states) - 1
    units, dt = Units.of(states, final), pde.duration() / steps

    def back(level: Scalar, inputs: tuple[Scalar, Array]) -> tuple[Scalar, None]:
        drive = jax.vmap(
            lambda x: pde.driver(inputs[0], x, level, jnp.zeros(pde.noise_size, pde.dtype))
        )(inputs[1])
        return level + dt * drive.mean(), None

    level = jax.lax.scan(
        back, units.level, (times_of(pde.duration(), steps)[1:], states[1:]), reverse=True
    )[0]
    scale = jnp.where(
        jnp.ptp(final) > 0,
        units.scale,
        jnp.maximum(jnp.abs(level - units.level), 1e-6 * units.scale),
    )
    return dataclasses.replace(units, level=level, scale=scale)


class _DeepBSDE(AbstractDescent):
    problem: SemilinearPDE
    network: Network
    feedback: Feedback | None
    steps: int = eqx.field(static=True)
    batch: int = eqx.field(static=True)
    paths: int = eqx.field(static=True)

    def units(self, key: Array) -> Units:
        return pilot_units(self.problem, forward(self.problem, self._noise(key, self.steps, 1024)))

    def slope(self, parameters: PyTree, units: Units, t: Scalar, x: State) -> Array:
        """z = σᵀ∇u. Two gated guesses stand beside the network: in high dimension it learns little alone."""
        pde, standard = self.problem, units.standard(x)
        size, count = len(x), pde.noise_size
        summary = jnp.stack(
            [
                2 * t / pde.duration() - 1,
                jnp.log1p((standard**2).mean()),
                (pde.terminal(x) - units.level) / units.scale / 4,
            ]
        )
        found = self.network(parameters[1], jnp.append(summary, standard / size**0.5))
        own = found[2:] + (found[0] * standard if size == count else 0)
        unit = units.scale / jnp.sqrt(count * pde.duration())
        return unit * own + found[1] * pde.terminal_slope(t, x)

    def act(self, parameters: PyTree, units: Units, t: Scalar, x: State) -> Array:
        assert self.feedback is not None
        return self.feedback(t, x, self.slope(parameters, units, t, x))

    def _mismatch(self, parameters: PyTree, units: Units, noise: Noise) -> tuple[Array, Array]:
        """g − Y at the horizon, and the weight with which that would move the value at time 0."""
        pde, states = self.problem, forward(self.problem, noise)
        times, dt = times_of(pde.duration(), len(noise)), pde.duration() / len(noise)
        slopes = jax.vmap(jax.vmap(lambda t, x: self.slope(parameters, units, t, x), (None, 0)))(
            times[:-1], states[:-1]
        )

        def step(carry: tuple[Scalar, Scalar], inputs: tuple[Array, ...]) -> tuple[tuple, None]:
            (y, log_weight), (t, x, later, z, dw) = carry, inputs
            drive, (by_y, by_z) = jax.value_and_grad(lambda y, z: pde.driver(t, x, y, z), (0, 1))(
                y, z
            )
            guess = y - drive * dt + (z * dw).sum()
            y = guess + (drive - pde.driver(t + dt, later, guess, z)) * dt / 2
            return (y, log_weight + by_y * dt + (by_z * (dw - by_z * dt / 2)).sum()), None

        def one(states: Array, slopes: Array, noise: Array) -> tuple[Scalar, Scalar]:
            begin = (self._start(parameters, units), jnp.zeros_like(dt))
            y, log_weight = jax.lax.scan(
                step, begin, (times[:-1], states[:-1], states[1:], slopes, noise)
            )[0]
            return pde.terminal(states[-1]) - y, jnp.exp(log_weight)

        return jax.vmap(one, 1)(states, slopes, noise)

    def _start(self, parameters: PyTree, units: Units) -> Scalar:
        return units.level + units.scale * parameters[0]

    def _noise(self, key: Array, steps: int, paths: int) -> Noise:
        return increments(self.problem, key, steps, paths, self.problem.duration())

    def loss(self, parameters: PyTree, units: Units, key: Array) -> tuple[Scalar, Scalar]:
        missed = (
            self._mismatch(parameters, units, self._noise(key, self.steps, self.batch))[0]
            / units.scale
        )
        # Linear far out, so that one runaway path cannot throw the weights.
        return (jnp.hypot(missed, 10) - 10).mean(), self._start(parameters, units)

    def conclude(self, state: Descent, key: Array) -> tuple[NeuralSolution, Array]:
        """One Newton step for the whole equation, which leaves errors of second order in z.

        Holding z fixed over a step is such an error too, so the steps here are four times finer.
        """
        keys = jax.random.split(key, -(-self.paths // _CHUNK))
        missed, weights = jax.lax.map(
            lambda key: self._mismatch(
                state.parameters, state.units, self._noise(key, 4 * self.steps, _CHUNK)
            ),
            keys,
        )
        change, error = mean_and_error(weights * missed)
        policy = None if self.feedback is None else Learned(self, state, "act")
        found = NeuralSolution(
            self._start(state.parameters, state.units) + change,
            error,
            mismatch=jnp.sqrt((missed**2).mean()),
            policy=policy,
        )
        # With all the weight on a few paths, neither the step nor its standard error means anything.
        lopsided = weights.sum() ** 2 < 1e-3 * weights.size * (weights**2).sum()
        return found, lopsided | state.units.dwarfed_by(found.mismatch, found.value)


def deep_bsde(
    problem: SemilinearPDE | ControlProblem,
    *,
    key: Array,
    maximiser: Callable[[Scalar, Array, Array], Any] | None = None,
    updates: int = 1000,
    steps: int = 20,
    batch: int = 64,
    paths: int = 2**14,
    network: Any = None,
    learning_rate: Any = None,
    optimizer: Any = None,
    **loop: Unpack[Loop],
) -> NeuralSolution:
    """Solve a semilinear equation at one point, in any dimension, after Han, Jentzen and E.

    Args:
        problem: An equation, or a control problem whose action leaves the noise alone and moves
            the state only in directions that the noise does.
        maximiser: For a control problem, `maximiser(t, x, p)` is the action that maximises
            reward + drift · p, where p = ∇V.
        network: An equinox module from 3 + d standardised inputs to 2 + m numbers: two gates, then z.

    The other arguments are those of `deep_policy`.

    Example:
        >>> hjb = rl.continuous.examples.hjb(10)
        >>> found = rl.continuous.deep_bsde(hjb.problem, updates=200, paths=4096, key=jax.random.key(0))
        >>> bool(abs(found.value / hjb.value - 1) < 0.01)
        True
    """
    check_kind(problem, "deep_bsde", SemilinearPDE, ControlProblem)
    pde, feedback = as_equation(problem, maximiser)
    network = Network.of(network, 3 + len(pde.initial), 2 + pde.noise_size, 32, pde)
    first = (jnp.zeros((), pde.dtype), network.weights)
    sizes = as_count("steps", steps), as_count("batch", batch), as_count("paths", paths)
    optimiser = optimiser_for(first, optimizer, learning_rate, as_count("updates", updates, 0))
    return trained(_DeepBSDE(pde, first, optimiser, network, feedback, *sizes), updates, key, loop)
