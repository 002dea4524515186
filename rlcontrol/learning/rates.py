"""Learning rates for tables."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from rlcontrol.core.checks import fraction
from rlcontrol.core.closures import Closure, spec


class AbstractRate(eqx.Module):
    @abc.abstractmethod
    def rate(self, round: Array, turns: Array) -> Array:
        """η in this round, for entries that have been visited in `turns` rounds, this included."""

    def rounds(self, round: Array, turns: Array) -> Array:
        """The rounds over which an entry's visits are averaged: those on the rate's clock."""
        return round + 1


class Constant(AbstractRate):
    value: Array

    def rate(self, round: Array, turns: Array) -> Array:
        return self.value


class Scheduled(AbstractRate):
    schedule: Closure

    def rate(self, round: Array, turns: Array) -> Array:
        return self.schedule(jnp.asarray(round, jnp.int32))


class ByVisits(AbstractRate):
    """A learning rate `f(k)` for each entry, where k = 1, 2, ... counts the rounds that visit it.

    Example:
        >>> one, average = rl.MDP([[[1.0]]], [[2.0]]), rl.ByVisits(lambda k: 1 / k)
        >>> fit = rl.td_lambda(one, [0], rl.FiniteHorizon(1), trace_decay=0, episodes=1, updates=3,
        ...                    key=jax.random.key(0), learning_rate=average)
        >>> fit.history.tolist()
        [2.0, 2.0, 2.0]
    """

    function: Closure

    def __init__(self, function: Callable[[Array], Any]) -> None:
        self.function = _one_number("ByVisits's function", function, spec(jnp.result_type(float)))

    def rate(self, round: Array, turns: Array) -> Array:
        return jnp.vectorize(lambda k: self.function(k))(jnp.maximum(turns, 1).astype(float))

    def rounds(self, round: Array, turns: Array) -> Array:
        return turns


class Rescaled(AbstractRate):
    """(H + 1) / (H + k) at an entry's k-th round, which forgets errors made H backups away."""

    horizon: Array

    def rate(self, round: Array, turns: Array) -> Array:
        return (self.horizon + 1) / (self.horizon + jnp.maximum(turns, 1))

    def rounds(self, round: Array, turns: Array) -> Array:
        return turns


def _one_number(name: str, function: Callable[[Array], Any], example: Any) -> Closure:
    def checked_shape(count: Array) -> Array:
        rate = jnp.asarray(function(count), float)
        if rate.ndim:
            raise ValueError(f"{name} must return one number, got shape {rate.shape}.")
        return rate

    return Closure(checked_shape, example)


def as_schedule(name: str, function: Callable[[Array], Any]) -> Scheduled:
    return Scheduled(_one_number(name, function, spec(jnp.int32)))


def as_rate(learning_rate: Any, dtype: Any) -> AbstractRate | None:
    """None stands for the learner's default."""
    if learning_rate is None or isinstance(learning_rate, AbstractRate):
        return learning_rate
    if callable(learning_rate):
        return as_schedule("learning_rate", learning_rate)
    return Constant(fraction("learning_rate", learning_rate, dtype))
