"""The learners' default critic and actors: a small network beside a linear-quadratic part.

Inputs and the optimiser's steps are scaled by what the paths show, so units do not matter.
"""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Scalar

from rlcontrol.continuous.bounds import Bounds
from rlcontrol.continuous.forms import AbstractForm
from rlcontrol.continuous.neural import clock, spread_or_size
from rlcontrol.continuous.policies import FEW_ACTIONS, Gaussian, Gibbs
from rlcontrol.continuous.problems import AbstractControl, State
from rlcontrol.continuous.rollouts import States, Steps, discounted_length
from rlcontrol.core.arithmetic import contract

_WIDTH = 16
# Up to this many states, the critic has every product of two of them; beyond, only squares.
_FEW_STATES = 8
# Beyond this many, matrices over the features would cost more than a round.
MATRIX_STATES = 32

Weights = dict[str, Array]


def _powers(process: Any, t: Scalar) -> Array:
    """Cubics in the time, and a spike for the rush before a heavy terminal cost."""
    time = clock(process, t)
    powers = [time**0, time, time**2 - 1 / 3, time**3 - 0.6 * time, 1 / (26 - 25 * time)]
    return jnp.stack(powers[:1] if process.horizon is None else powers)


def _pairs(size: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(size) if size <= _FEW_STATES else np.diag_indices(size)


def _features(z: Float[Array, "d N"], quadratic: bool) -> Float[Array, "f N"]:
    rows = [jnp.ones_like(z[:1]), z]
    if quadratic and len(z) > _FEW_STATES:
        rows += [z * z - 1]
    elif quadratic:
        rows += [z[i] * z[j] - int(i == j) for i, j in zip(*_pairs(len(z)), strict=True)]
    return jnp.vstack(rows)


def _substituted(weights: Float[Array, "... f"], slope: State, shift: State) -> Array:
    """The weights of the same polynomial in y, where z = slope · y + shift."""
    constant, linear, quadratic = jnp.split(weights, [1, 1 + len(slope)], -1)
    constant += (linear * shift).sum(-1, keepdims=True)
    if quadratic.size:
        i, j = _pairs(len(slope))
        extra = shift[i] * shift[j] + (i == j) * (slope[i] ** 2 - 1)
        constant += (quadratic * extra).sum(-1, keepdims=True)
        linear = linear.at[..., i].add(quadratic * shift[j]).at[..., j].add(quadratic * shift[i])
        quadratic *= slope[i] * slope[j]
    return jnp.concatenate([constant, linear * slope, quadratic], -1)


class Scales(NamedTuple):
    """Where states lie, and how large actions, values and rewards are. They follow the paths."""

    # Where positive, that entry grows by multiplication, and is taken in logarithms above this.
    floor: State
    centre: State
    spread: State
    action: Float[Array, " k"]
    value: Scalar
    reward: Scalar
    # The first policy's mean rate of reward and terminal reward, which the critic starts from.
    rate: Scalar
    final: Scalar
    # The mean products of the actor's features, and the inverse root of that.
    products: Any = None
    whitener: Any = None
    # How the critic's gradient falls with its linear weights, and a step's share of the inverse.
    system: Any = None
    newton: Any = None

    @classmethod
    def plain(cls, problem: AbstractControl, geometric: Array) -> "Scales":
        state, one = jnp.ones_like(problem.initial), jnp.ones((), problem.dtype)
        floor = jnp.where(geometric, 1e-9 * problem.initial, 0)
        return cls(
            floor, 0 * state, state, jnp.ones_like(problem.bounds.low), one, one, 0 * one, 0 * one
        )

    def warped(self, states: Array) -> Array:
        return jnp.where(
            self.floor > 0, jnp.log(jnp.maximum(states, self.floor + (self.floor == 0))), states
        )

    def standard(self, states: States) -> Float[Array, "d N"]:
        """With the paths last, every loop over them is a long one."""
        return ((self.warped(states) - self.centre) / self.spread).T

    def moved(self, share: Scalar, seen: Steps, value: Scalar, reward: Scalar) -> "Scales":
        """A share of the way to those of these steps. `value` and `reward` are mean squares."""

        def towards(old: Array, square: Array) -> Array:
            return jnp.sqrt((1 - share) * old**2 + share * square)

        states, choices = self.warped(seen.states), seen.choices
        centre = self.centre + share * (states.mean((0, 1)) - self.centre)
        spread = towards(self.spread, ((states - centre) ** 2).mean((0, 1)))
        squares = (choices**2).mean((0, 1)) if choices.ndim == 3 else self.action**2
        return self._replace(
            centre=centre,
            spread=spread_or_size(spread, centre),
            action=towards(self.action, squares),
            value=towards(self.value, value),
            reward=towards(self.reward, reward),
        )

    def features(self, process: Any, t: Scalar, states: States, quadratic: bool) -> Array:
        """What the linear weights multiply, [F, N]."""
        found = _features(self.standard(states), quadratic)[:, None] * _powers(process, t)[:, None]
        return found.reshape(-1, len(states))

    def with_products(self, share: Scalar, features: Float[Array, "K F N"]) -> "Scales":
        """Paths fan out from one point, so time and state are hard to tell apart. This parts them."""
        products = summed_products(features, features) / len(features)
        products = _blend(self.products, products, share)
        sizes, axes = jnp.linalg.eigh(products)
        whitener = axes / jnp.sqrt(jnp.maximum(sizes, 0) + 0.1) @ axes.T
        return self._replace(products=products, whitener=whitener)

    def with_system(self, share: Scalar, system: Array, rate: Scalar) -> "Scales":
        system = _blend(self.system, system, share)
        sizes = jnp.abs(jnp.diagonal(system))
        inverse = jnp.linalg.inv(system + 1e-5 * jnp.diag(sizes + sizes[0]))
        return self._replace(system=system, newton=rate * inverse)


def summed_products(left: Float[Array, "K F N"], right: Float[Array, "K F N"]) -> Array:
    """Σ over steps of the mean over paths of left · rightᵀ."""
    return contract("kfn,kgn->fg", left, right) / left.shape[-1]


def _blend(old: Array | None, new: Array, share: Scalar) -> Array:
    return new if old is None else old + share * (new - old)


def _network(problem: AbstractControl, direct: int, others: int, quadratic: bool) -> Weights:
    """Two tanh layers for all outputs. The first ones add features, and the others only time."""
    size = len(problem.initial)
    powers = 1 if problem.horizon is None else 5
    features = 1 + size + quadratic * len(_pairs(size)[0])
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

    def outputs(self, weights: Weights, scales: Scales, t: Scalar, states: States) -> Array:
        """[outputs, N]."""
        z, first, powers = scales.standard(states), weights["first"], _powers(self, t)
        hidden = jnp.tanh(first[:, 2:] @ z + first[:, 1:2] + clock(self, t) * first[:, :1])
        hidden = jnp.tanh(weights["second"] @ hidden)
        direct, timed = ((weights[name] * powers).sum(-1) for name in ("direct", "timed"))
        direct = direct @ _features(z, isinstance(self, NetworkCritic))
        timed = jnp.broadcast_to(timed[:, None], (len(timed), len(states)))
        return weights["last"] / _WIDTH @ hidden + jnp.vstack([direct, timed])

    def carried(self, weights: PyTree, old: Scales, new: Scales) -> PyTree:
        """Left alone, a narrower spread would sharpen the critic, which narrows it further."""
        slope, shift = new.spread / old.spread, (new.centre - old.centre) / old.spread
        direct = _substituted(weights["direct"].mT, slope, shift).mT
        # Hidden units do follow a spread that widens, or they would saturate.
        wider = jnp.maximum(slope, 1)
        first = _substituted(weights["first"][:, 1:], slope / wider, shift / wider)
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
            features = _features(scales.standard(states), True)
            return (((direct[0] * _powers(self, t)).sum(-1) @ features) ** 2).sum()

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
