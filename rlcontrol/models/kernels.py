"""Transition kernels: the questions that planners ask of a model's probabilities."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rlcontrol.core.arithmetic import contract, sum_and_size
from rlcontrol.core.arrays import is_integer, take

Values = Float[Array, " S"]
Table = Float[Array, "S A"]
# Planners put the action first: a maximum over actions then runs along whole rows of states.
ByAction = Float[Array, "A S"]


class AbstractKernel(eqx.Module):
    """P(s' | s, a), in whatever form it is stored."""

    # The most roundings that one expectation goes through: adding a zero is exact.
    terms: Array
    # Whether the expectations of many vectors at once are a matrix product.
    multiplies: eqx.AbstractClassVar[bool]

    @property
    @abc.abstractmethod
    def most_terms(self) -> int:
        """What `terms` cannot exceed, given the shapes."""

    @abc.abstractmethod
    def expect(self, values: Values) -> ByAction:
        """Σ P v(s')."""

    @abc.abstractmethod
    def change(self, values: Values) -> tuple[ByAction, ByAction]:
        """Σ P (v(s') − v(s)), which keeps its digits when v is large, and Σ P |v(s') − v(s)|."""

    @abc.abstractmethod
    def outcomes(self) -> tuple[Int[Array, "K A S"], Float[Array, "K A S"]]:
        """Next states and probabilities."""

    @abc.abstractmethod
    def select(self, actions: Int[Array, " S"]) -> "AbstractKernel":
        """The kernel with only these actions."""

    def mix(self, weights: Float[Array, "S A"]) -> "AbstractKernel":
        """The kernel whose one action draws from these."""
        return MixedKernel(self.terms + weights.shape[1] + 3, self, weights.T)

    def under(self, policy: Array) -> "AbstractKernel":
        return self.select(policy) if is_integer(policy) else self.mix(policy)

    def matrix(self) -> Float[Array, "S A S"]:
        """All the probabilities."""
        next_states, probabilities = self.outcomes()
        return scattered(next_states.T, probabilities.T)

    def repeated(self) -> Callable[[Values], ByAction]:
        """`expect`, for a caller that will use it many times and can spare a copy."""
        return self.expect


class DenseKernel(AbstractKernel):
    transitions: Float[Array, "S A S"]
    multiplies: ClassVar[bool] = True

    @property
    def most_terms(self) -> int:
        return len(self.transitions)

    def expect(self, values: Values) -> ByAction:
        states, actions, _ = self.transitions.shape
        rows = self.transitions.reshape(states * actions, states)
        return contract("rn,n->r", rows, values).reshape(states, actions).T

    def change(self, values: Values) -> tuple[ByAction, ByAction]:
        change, distance = sum_and_size(self.transitions * (values - values[:, None])[:, None])
        return change.T, distance.T

    def outcomes(self) -> tuple[Array, Array]:
        order = jnp.arange(len(self.transitions), dtype=jnp.int32)[:, None, None]
        return jnp.broadcast_to(order, self.transitions.shape[::-1]), self.transitions.T

    def select(self, actions: Array) -> "DenseKernel":
        if self.transitions.shape[1] == 1:
            return self
        return DenseKernel(
            self.terms, take(self.transitions, jnp.arange(len(actions)), actions)[:, None]
        )

    def mix(self, weights: Array) -> "DenseKernel":
        states, actions = weights.shape
        rows = contract("sa,san->sn", weights, self.transitions)
        return DenseKernel(jnp.minimum(self.terms * actions, states) + actions + 3, rows[:, None])

    def matrix(self) -> Float[Array, "S A S"]:
        return self.transitions

    def repeated(self) -> Callable[[Values], ByAction]:
        states, actions, _ = self.transitions.shape
        if states >= 64:
            return self.expect
        # Short rows fill a vector register badly, so the sum runs down the columns instead.
        columns = self.transitions.transpose(2, 1, 0).reshape(states, actions * states)
        return lambda values: contract("n,nr->r", values, columns).reshape(actions, states)


class MixedKernel(AbstractKernel):
    """A kernel under a randomised policy, kept as a mixture so that it takes no more room."""

    parts: AbstractKernel
    weights: ByAction
    multiplies: ClassVar[bool] = False

    @property
    def most_terms(self) -> int:
        return self.parts.most_terms + len(self.weights)

    def _mixed(self, table: ByAction) -> ByAction:
        return (self.weights * table).sum(0, keepdims=True)

    def expect(self, values: Values) -> ByAction:
        return self._mixed(self.parts.expect(values))

    def change(self, values: Values) -> tuple[ByAction, ByAction]:
        return jax.tree.map(self._mixed, self.parts.change(values))

    def outcomes(self) -> tuple[Array, Array]:
        next_states, probabilities = self.parts.outcomes()
        shape = (-1, 1, self.weights.shape[1])
        return next_states.reshape(shape), (probabilities * self.weights).reshape(shape)

    def select(self, actions: Array) -> "MixedKernel":
        return self


def scattered(
    next_states: Int[Array, "S A K"], numbers: Float[Array, "S A K"]
) -> Float[Array, "S A S"]:
    """Add up the numbers of each pair's outcomes by next state."""
    states, actions, count = next_states.shape
    rows, columns = jnp.ogrid[:states, :actions]
    total = jnp.zeros((states, actions, states), numbers.dtype)
    # One outcome at a time, since a GPU adds duplicates in no fixed order.
    return jax.lax.fori_loop(
        0,
        count,
        lambda k, total: total.at[rows, columns, next_states[..., k]].add(numbers[..., k]),
        total,
    )
