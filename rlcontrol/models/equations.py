"""A system equation as a kernel: outcomes are worked out when needed, in chunks of states."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rlcontrol.core.arrays import row, take
from rlcontrol.core.batching import fold, in_chunks, over_all_pairs
from rlcontrol.core.closures import Closure
from rlcontrol.models.kernels import AbstractKernel, ByAction, Values

# The pairs worked on at a time, and the probabilities if each pair has its own.
_PAIRS, _PROBABILITIES = 2**18, 2**21


class Space(eqx.Module):
    """States that are numbers, or vectors numbered in row-major order."""

    sizes: tuple[int, ...] = eqx.field(static=True)
    scalar: bool = eqx.field(static=True)

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def _strides(self) -> list[int]:
        return [math.prod(self.sizes[i + 1 :]) for i in range(len(self.sizes))]

    def vector(self, number: Array) -> Array:
        if self.scalar:
            return number
        div, rem = jax.lax.div, jax.lax.rem
        digits = zip(self._strides(), self.sizes, strict=True)
        return jnp.stack(
            [rem(div(number, jnp.int32(step)), jnp.int32(size)) for step, size in digits], -1
        )

    def _parts(self, vector: Array) -> list[Array]:
        return [vector] if self.scalar else [vector[..., i] for i in range(len(self.sizes))]

    def number(self, vector: Array) -> Array:
        parts = zip(self._parts(vector), self._strides(), strict=True)
        return sum((part.astype(jnp.int32) * step for part, step in parts), jnp.int32(0))

    def holds(self, vector: Array) -> Array:
        inside = jnp.array(True)
        for part, size in zip(self._parts(vector), self.sizes, strict=True):
            inside &= (part >= 0) & (part < size) & (part == jnp.floor(part))
        return inside


class Equation(eqx.Module):
    """`step(state, action, w)`, and the probabilities of w: an array, or a function of the pair."""

    step: Closure
    actions: Array
    noise: Array
    chances: Float[Array, " W"] | Closure
    space: Space

    def raw(self, state: Array, action: Array, index: Array) -> tuple[Array, Array]:
        """The next state's vector and the reward, as the user's function gives them."""
        return self.step(
            self.space.vector(state), take(self.actions, action), take(self.noise, index)
        )

    def outcome(self, state: Array, action: Array, index: Array) -> tuple[Array, Array]:
        vector, reward = self.raw(state, action, index)
        # What is out of range or not finite has been refused, unless it is never used.
        number = jnp.clip(self.space.number(vector), 0, self.space.count - 1)
        return number, jnp.where(jnp.isfinite(reward), reward, 0)

    def given_probabilities(self, state: Array, action: Array) -> Float[Array, " W"]:
        if isinstance(self.chances, Closure):
            return self.chances(self.space.vector(state), take(self.actions, action))
        return self.chances

    def over_noise(self, function: Callable[..., Any], state: Array, action: Array) -> Any:
        return jax.vmap(lambda index: function(state, action, index))(
            jnp.arange(len(self.noise), dtype=jnp.int32)
        )

    def over_pairs(
        self,
        function: Callable[[Array, Array], Any],
        policy: Array | None = None,
        flat: bool = False,
    ) -> Any:
        """`function(state, action)` as [S, A, ...], or as [S, 1, ...] for a policy's actions.

        `flat` is slower, and safe for rewards: see `over_all_pairs`.
        """
        count = len(self.actions) if policy is None else 1

        def block(states: Array) -> Any:
            # With states on the last axis, loops over the noise run on long vectors.
            if policy is not None:
                found = jax.vmap(function)(states, take(policy, states))
                return jax.tree.map(lambda x: x[:, None], found)
            if flat:
                return over_all_pairs(function, states, jnp.arange(count, dtype=jnp.int32))
            by_action = jax.vmap(jax.vmap(function, (0, None)), (None, 0), 1)
            return by_action(states, jnp.arange(count, dtype=jnp.int32))

        pairs = _PROBABILITIES // len(self.noise) if isinstance(self.chances, Closure) else _PAIRS
        states = jnp.arange(self.space.count, dtype=jnp.int32)
        return in_chunks(jax.checkpoint(block), states, max(1, pairs // count))


class EquationKernel(AbstractKernel):
    equation: Equation
    # The sum of each pair's probabilities, or zero if they are invalid; None if all share theirs.
    sums: Float[Array, "S A"] | None
    policy: Int[Array, " S"] | None = None
    multiplies: ClassVar[bool] = False

    @property
    def most_terms(self) -> int:
        return len(self.equation.noise)

    def probabilities(self, state: Array, action: Array) -> Float[Array, " W"]:
        given = self.equation.given_probabilities(state, action)
        if self.sums is None:
            return given
        total = take(self.sums, state, action)
        valid = jnp.where(total > 0, jnp.where(given < 0, 0, given), jnp.arange(len(given)) == 0)
        return valid / jnp.where(total > 0, total, 1)

    def _next_states(self, state: Array, action: Array) -> Int[Array, " W"]:
        return self.equation.over_noise(self.equation.outcome, state, action)[0]

    def _sums(self, term: Callable[[Array, Array], Any]) -> Any:
        """Σ P term(s, s') for each pair."""

        def at_pair(state: Array, action: Array) -> Any:
            chances = self.probabilities(state, action)

            def weighted(index: Array) -> Any:
                found = term(state, self.equation.outcome(state, action, index)[0])
                return jax.tree.map(lambda x: row(chances, index) * x, found)

            return fold(weighted, len(chances), unroll=1)

        return jax.tree.map(jnp.transpose, self.equation.over_pairs(at_pair, self.policy))

    def expect(self, values: Values) -> ByAction:
        return self._sums(lambda _, there: take(values, there))

    def change(self, values: Values) -> tuple[ByAction, ByAction]:
        def move(here: Array, there: Array) -> tuple[Array, Array]:
            difference = take(values, there) - take(values, here)
            return difference, jnp.abs(difference)

        return self._sums(move)

    def outcomes(self) -> tuple[Array, Array]:
        found = self.equation.over_pairs(
            lambda *pair: (self._next_states(*pair), self.probabilities(*pair)), self.policy
        )
        return found[0].T, found[1].T

    def select(self, actions: Array) -> AbstractKernel:
        if self.policy is not None:
            return self
        return EquationKernel(self.terms, self.equation, self.sums, actions)
