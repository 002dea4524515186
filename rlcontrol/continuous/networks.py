"""The learners' default critic and actors: a small network beside a linear-quadratic part."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Scalar

from rlcontrol.continuous.bounds import Bounds
from rlcontrol.continuous.forms import AbstractForm
from rlcontrol.continuous.neural import clock
from rlcontrol.continuous.policies import FEW_ACTIONS, Gaussian, Gibbs
from rlcontrol.continuous.problems import AbstractControl
from rlcontrol.continuous.rollouts import States, discounted_length
from rlcontrol.continuous.scales import Scales, pairs_of, state_basis, substituted, time_basis
from rlcontrol.core.arithmetic import contract

_WIDTH = 16

Weights = dict[str, Array]


def _network(problem: AbstractControl, direct: int, others: int, quadratic: bool) -> Weights:
    """Two tanh layers for all outputs. The first ones add features, and the others only time."""
    size = len(problem.initial)
    powers = 1 if problem.horizon is None else 5
    features = 1 + size + quadratic * len(pairs_of(size)[0])
    normal = np.random.default_rng(int(quadratic)).normal
    weights = {
        "first": normal(size=(_WIDTH, size + 2)) / (size + 2) ** 0.5,
        "second": normal(size=(_WIDTH, _WIDTH)) / _WIDTH**0.5,
        "last": np.zeros((direct + others, _WIDTH)),
        "direct": np.zeros((direct, features, powers)),
        "timed": np.zeros((others, powers)),
    }
    return jax.tree.map(lambda x: x.astype(problem.dtype), weights)


class AbstractNetwork(AbstractForm):
    horizon: Scalar | None
    built_in: ClassVar[bool] = True

    def outputs(self, weights: Weights, scales: Scales, t: Scalar, states: States) -> Array:
        """[outputs, N]."""
        z, first, powers = scales.standard(states), weights["first"], time_basis(self, t)
        hidden = jnp.tanh(first[:, 2:] @ z + first[:, 1:2] + clock(self, t) * first[:, :1])
        hidden = jnp.tanh(weights["second"] @ hidden)
        direct, timed = ((weights[name] * powers).sum(-1) for name in ("direct", "timed"))
        direct = direct @ state_basis(z, isinstance(self, NetworkCritic))
        timed = jnp.broadcast_to(timed[:, None], (len(timed), len(states)))
        return weights["last"] / _WIDTH @ hidden + jnp.vstack([direct, timed])

    def carried(self, weights: PyTree, old: Scales, new: Scales) -> PyTree:
        """Left alone, a narrower spread would sharpen the critic, which narrows it further."""
        slope, shift = new.spread / old.spread, (new.centre - old.centre) / old.spread
        direct = substituted(weights["direct"].mT, slope, shift).mT
        # Hidden units do follow a spread that widens, or they would saturate.
        wider = jnp.maximum(slope, 1)
        first = substituted(weights["first"][:, 1:], slope / wider, shift / wider)
        return weights | {"direct": direct, "first": weights["first"].at[:, 1:].set(first)}


def _in_units(change: Weights, units: Array) -> Weights:
    last = change["last"].at[: len(units)].multiply(units[:, None])
    return change | {"last": last, "direct": change["direct"] * units[:, None, None]}


def _times(matrix: Array | None, direct: Array) -> Array:
    if matrix is None:
        return direct
    return contract("fg,og->of", matrix, direct.reshape(len(direct), -1)).reshape(direct.shape)


class AbstractActor(AbstractNetwork):
    @abc.abstractmethod
    def units(self, scales: Scales) -> Array:
        """The size of the outputs that are linear in the state."""

    def whitened(self, gradient: PyTree, scales: Scales) -> PyTree:
        return gradient | {"direct": _times(scales.whitener, gradient["direct"])}

    def step(self, change: PyTree, direction: PyTree, scales: Scales) -> PyTree:
        # The level of a spread may have far to go, and its shape in time should not run ahead.
        pace = np.array([3, 0.3, 0.3, 0.3, 1], np.float32)[: change["timed"].shape[1]]
        change = change | {"timed": change["timed"] * pace}
        return _in_units(self.whitened(change, scales), self.units(scales))


class NetworkCritic(AbstractNetwork):
    discount_rate: Scalar

    @classmethod
    def of(cls, problem: AbstractControl) -> "NetworkCritic":
        return cls(_network(problem, 1, 0, True), problem.horizon, problem.discount_rate)

    def __call__(self, weights: PyTree, scales: Scales, t: Scalar, states: States) -> Array:
        found = self.outputs(weights, scales, t, states)[0]
        if self.horizon is None:
            return found
        left, rate = self.horizon - t, self.discount_rate
        level = scales.rate * discounted_length(rate, left) + scales.final * jnp.exp(-rate * left)
        return found + level

    def step(self, change: PyTree, direction: PyTree, scales: Scales) -> PyTree:
        """The actor trusts the critic's slopes, and only least squares finds them fast enough."""
        change = _in_units(change, scales.value[None])
        if scales.newton is None:
            return change
        return change | {"direct": _times(scales.newton, direction["direct"])}

    def finished(
        self, change: dict[str, Any], scales: Scales, times: Array, states: Array, misses: Array
    ) -> dict[str, Any]:
        """The changes to the critic and to the gain, made safe."""
        if scales.newton is None:
            return {"gain": change["gain"] * scales.reward} if self.horizon is None else {}
        direct, gain = change["critic"]["direct"], {}
        if self.horizon is None:
            # The gain took the constant's place in the least squares.
            gain, direct = {"gain": direct[0, 0, 0]}, direct.at[0, 0, 0].set(0)

        def moved(t: Scalar, states: States) -> Scalar:
            features = state_basis(scales.standard(states), True)
            return (((direct[0] * time_basis(self, t)).sum(-1) @ features) ** 2).sum()

        # The matrix knows nothing of a rare state, where the step could then be without limit.
        size, room = jax.lax.map(lambda x: moved(*x), (times, states)).sum(), (misses**2).sum()
        share = jnp.where(size > room, jnp.sqrt(room / size), 1)
        gain = {name: share * x for name, x in gain.items()}
        return gain | {"critic": change["critic"] | {"direct": share * direct}}


class GaussianActor(AbstractActor):
    """Its outputs are the mean, the log of the factor's diagonal, and the rest of the factor.

    Only the mean is linear in the state: a spread that was would explode far out.
    """

    bounds: Bounds
    spread: Float[Array, " k"]

    @classmethod
    def of(cls, problem: AbstractControl, spread: Array) -> "GaussianActor":
        size = problem.action_size
        others = size * (size + 1) // 2 if size <= FEW_ACTIONS else size
        return cls(_network(problem, size, others, False), problem.horizon, problem.bounds, spread)

    def __call__(self, weights: PyTree, scales: Scales, t: Scalar, states: States) -> Gaussian:
        size = len(self.spread)

        def law(outputs: Array) -> Gaussian:
            mean, logs, rest = jnp.split(outputs, [size, 2 * size])
            factor = self.spread * jnp.exp(logs)
            if rest.size:
                lower = jnp.eye(size, dtype=rest.dtype).at[np.tril_indices(size, -1)].set(rest)
                factor = factor[:, None] * lower
            return Gaussian(mean, factor=factor, bounds=self.bounds if self.bounds.given else None)

        return jax.vmap(law, 1)(self.outputs(weights, scales, t, states))

    def units(self, scales: Scales) -> Array:
        return scales.action


class GibbsActor(AbstractActor):
    actions: Float[Array, "n k"]

    @classmethod
    def of(cls, problem: AbstractControl, actions: Array) -> "GibbsActor":
        return cls(_network(problem, len(actions), 0, False), problem.horizon, actions)

    def __call__(self, weights: PyTree, scales: Scales, t: Scalar, states: States) -> Gibbs:
        logits = self.outputs(weights, scales, t, states)
        return jax.vmap(lambda logits: Gibbs(self.actions, logits), 1)(logits)

    def units(self, scales: Scales) -> Array:
        # Logits are advantages over a small temperature, so they have far to go.
        return jnp.full(len(self.actions), 8, self.actions.dtype)
