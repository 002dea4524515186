"""The features of time and state, on scales that follow the paths, so that units do not matter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.continuous.neural import clock, spread_or_size
from rlcontrol.continuous.problems import AbstractControl, AbstractSampled, State
from rlcontrol.continuous.rollouts import States, Steps
from rlcontrol.core.arithmetic import contract

# Up to this many states, the critic has every product of two of them; beyond, only squares.
_FEW_STATES = 8
# Beyond this many, matrices over the features would cost more than a round.
MATRIX_STATES = 32


def time_basis(process: Any, t: Scalar) -> Array:
    """Cubics in the time, and a spike for the rush before a heavy terminal cost."""
    time = clock(process, t)
    powers = [time**0, time, time**2 - 1 / 3, time**3 - 0.6 * time, 1 / (26 - 25 * time)]
    return jnp.stack(powers[:1] if process.horizon is None else powers)


def pairs_of(size: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(size) if size <= _FEW_STATES else np.diag_indices(size)


def state_basis(z: Float[Array, "d N"], quadratic: bool) -> Float[Array, "f N"]:
    rows = [jnp.ones_like(z[:1]), z]
    if quadratic and len(z) > _FEW_STATES:
        rows += [z * z - 1]
    elif quadratic:
        rows += [z[i] * z[j] - int(i == j) for i, j in zip(*pairs_of(len(z)), strict=True)]
    return jnp.vstack(rows)


def substituted(weights: Float[Array, "... f"], slope: State, shift: State) -> Array:
    """The weights of the same polynomial in y, where z = slope · y + shift."""
    constant, linear, quadratic = jnp.split(weights, [1, 1 + len(slope)], -1)
    constant += (linear * shift).sum(-1, keepdims=True)
    if quadratic.size:
        i, j = pairs_of(len(slope))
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
        found = (
            state_basis(self.standard(states), quadratic)[:, None] * time_basis(process, t)[:, None]
        )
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


def geometric_entries(problem: AbstractSampled, dt: Scalar, key: Array) -> Array:
    """The entries of the state that stay at zero once there, as wealth and populations do."""
    entries, noise = jnp.arange(len(problem.initial)), problem.draw(key, (8,))
    action = problem.bounds.squash(jnp.full(problem.action_size, 0.3, problem.dtype))
    step = jax.vmap(lambda x, w: problem.move(0 * dt, x, action, dt, w)[0], (None, 0))

    def stays(entry: Array) -> Array:
        moves = step(problem.initial, noise)[:, entry]
        from_zero = step(jnp.where(entries == entry, 0, problem.initial), noise)[:, entry]
        return (from_zero == 0).all() & (moves > 0).all() & (jnp.ptp(moves) > 0)

    return (problem.initial > 0) & jax.lax.map(stays, entries)
