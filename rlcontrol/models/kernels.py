"""Transition kernels: the questions that planners ask of a model's probabilities."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from rlcontrol.core.arithmetic import contract, sum_and_size
from rlcontrol.core.arrays import is_integer, take

Values = Float[Array, " S"]
Table = Float[Array, "S A"]
# Planners put the action first: a maximum over actions then runs along whole rows of states.
ByAction = Float[Array, "A S"]


class AbstractKernel(eqx.Module):
    """P(s' | s, a), in whatever form it is stored."""

    # The most roundings that one expectation goes through: adding a zero is exact.
    terms: eqx.AbstractVar[Array]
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
    def under(self, policy: Array) -> "AbstractKernel":
        """The kernel with one action per state: the policy's."""

    @abc.abstractmethod
    def matrix(self) -> Float[Array, "S A S"]:
        """All the probabilities."""

    def repeated(self) -> Callable[[Values], ByAction]:
        """`expect`, for a caller that will use it many times and can spare a copy."""
        return self.expect


class DenseKernel(AbstractKernel):
    transitions: Float[Array, "S A S"]
    terms: Array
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

    def under(self, policy: Array) -> "DenseKernel":
        states, actions, _ = self.transitions.shape
        if is_integer(policy):
            rows = take(self.transitions, jnp.arange(states), policy)
            return DenseKernel(rows[:, None], self.terms)
        rows = contract("sa,san->sn", policy, self.transitions)
        return DenseKernel(rows[:, None], jnp.minimum(self.terms * actions, states) + actions + 3)

    def matrix(self) -> Float[Array, "S A S"]:
        return self.transitions

    def repeated(self) -> Callable[[Values], ByAction]:
        states, actions, _ = self.transitions.shape
        if states >= 64:
            return self.expect
        # Short rows fill a vector register badly, so the sum runs down the columns instead.
        columns = self.transitions.transpose(2, 1, 0).reshape(states, actions * states)
        return lambda values: contract("n,nr->r", values, columns).reshape(actions, states)
