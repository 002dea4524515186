"""A feedback policy as a network, trained by differentiating through the paths."""

from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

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
from rlcontrol.continuous.paths import Noise, controlled, increments, mean_and_error
from rlcontrol.continuous.problems import ControlProblem, State, check_kind, times_noise
from rlcontrol.core import draws
from rlcontrol.core.arrays import as_count
from rlcontrol.core.training import Loop

_CHUNK = 1024


class Actor(eqx.Module):
    """A network on (time, state). The default one has a linear feedback law beside it."""

    network: Network
    linear: Array | None

    @classmethod
    def of(cls, problem: ControlProblem, module: Any) -> "Actor":
        size, count = len(problem.initial), problem.action_size
        linear = jnp.zeros((count, 2 * size), problem.dtype) if module is None else None
        return cls(Network.of(module, 1 + size, count, 32, problem), linear)

    @property
    def first(self) -> PyTree:
        return self.network.weights, self.linear

    def __call__(
        self, problem: ControlProblem, parameters: PyTree, units: Units, t: Scalar, x: State
    ) -> Array:
        (weights, linear), x, time = parameters, units.standard(x), clock(problem, t)
        free = self.network(weights, jnp.append(time, x))
        return problem.bounds.squash(
            free if linear is None else free + times_noise(linear, jnp.append(x, time * x))
        )


def pilot(problem: ControlProblem, key: Array, steps: int, paths: int) -> tuple[Array, Array]:
    """States [K + 1, N, d] and returns under modest actions, one drawn for each path."""
    action_key, noise_key = jax.random.split(key)
    actions = jax.vmap(problem.bounds.squash)(
        draws.normal(action_key, (paths, problem.action_size), problem.dtype) / 2
    )
    noise = increments(problem, noise_key, steps, paths, problem.duration())
    returns, states, _ = jax.vmap(
        lambda a, dw: controlled(problem, lambda *_: a, dw, problem.duration()), (0, 1), (0, 1, 0)
    )(actions, noise)
    return states, returns


class _PolicySearch(AbstractDescent):
    problem: ControlProblem
    actor: Actor
    steps: int = eqx.field(static=True)
    batch: int = eqx.field(static=True)
    paths: int = eqx.field(static=True)

    def act(self, parameters: PyTree, units: Units, t: Scalar, x: State) -> Array:
        return self.actor(self.problem, parameters, units, t, x)

    def units(self, key: Array) -> Units:
        return Units.of(*pilot(self.problem, key, self.steps, 1024))

    def _noise(self, key: Array, steps: int, paths: int) -> Noise:
        return increments(self.problem, key, steps, paths, self.problem.duration(), mirrored=True)

    def _returns(self, parameters: PyTree, units: Units, noise: Noise) -> Array:
        """The mean return of each path and its mirror image."""

        def one(noise: Array) -> Scalar:
            return controlled(
                self.problem,
                lambda t, x: self.act(parameters, units, t, x),
                noise,
                self.problem.duration(),
            )[0]

        return jax.vmap(one, 1)(noise).reshape(2, -1).mean(0)

    def loss(self, parameters: PyTree, units: Units, key: Array) -> tuple[Scalar, Scalar]:
        value = self._returns(parameters, units, self._noise(key, self.steps, self.batch)).mean()
        return -value, value

    def conclude(self, state: Descent, key: Array) -> tuple[NeuralSolution, Array]:
        """Many paths give the value on coarse steps; fewer, on fine steps too, give its bias."""
        keys, chunks = jax.random.split(key, 3), -(-self.paths // _CHUNK)

        few = -(-self.steps // 4)

        def coarse(key: Array, parameters: PyTree = state.parameters) -> Array:
            return self._returns(parameters, state.units, self._noise(key, few, _CHUNK))

        def refinement(key: Array) -> Array:
            noise = self._noise(key, 8 * few, _CHUNK)
            finest, fine, plain = (
                self._returns(
                    state.parameters, state.units, noise.reshape(-1, n, *noise.shape[1:]).sum(1)
                )
                for n in (1, 2, 8)
            )
            return 2 * finest - fine - plain

        value, error = mean_and_error(jax.lax.map(coarse, jax.random.split(keys[0], chunks)))
        bias, bias_error = mean_and_error(
            jax.lax.map(refinement, jax.random.split(keys[1], -(-chunks // 16)))
        )
        untrained = coarse(keys[2], self.first)
        found = NeuralSolution(
            value + bias, jnp.hypot(error, bias_error), -bias, policy=Learned(self, state, "act")
        )
        margin = untrained.std() + jnp.abs(untrained.mean()) / 10 + state.units.scale
        return found, value < untrained.mean() - margin


def deep_policy(
    problem: ControlProblem,
    *,
    key: Array,
    updates: int = 1000,
    steps: int = 160,
    batch: int = 64,
    paths: int = 2**17,
    network: Any = None,
    learning_rate: Any = None,
    optimizer: Any = None,
    **loop: Unpack[Loop],
) -> NeuralSolution:
    """Train a feedback policy by gradient ascent on sampled returns. The noise may be controlled.

    `value` is that of the returned policy on fresh paths, extrapolated to a time step of zero.

    Args:
        steps: The time steps of a training path.
        batch: The paths in each update.
        paths: The fresh paths that measure the value.
        network: An equinox module from 1 + d standardised inputs (time, then state) to k numbers,
            which are then mapped into the bounds.
        learning_rate: Adam's: a number or a schedule.
        optimizer: From optax, in place of Adam.
        loop: `record`, `resume`, `progress` and `checkpoint`; see `rlcontrol.Fit`.

    Example:
        >>> lq = rl.continuous.examples.lq()
        >>> found = rl.continuous.deep_policy(lq.problem, updates=50, paths=2048, key=jax.random.key(0))
        >>> bool(abs(found.value / lq.value - 1) < 0.03)
        True
    """
    check_kind(problem, "deep_policy", ControlProblem)
    problem.require_end("deep_policy")
    actor = Actor.of(problem, network)
    sizes = as_count("steps", steps), as_count("batch", batch, 2), as_count("paths", paths)
    optimiser = optimiser_for(
        actor.first, optimizer, learning_rate, as_count("updates", updates, 0)
    )
    return trained(
        _PolicySearch(problem, actor.first, optimiser, actor, *sizes), updates, key, loop
    )
