"""How a learner that knows action values chooses what to try."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rlcontrol.core.checks import fraction, positive
from rlcontrol.learning.rates import AbstractRate, Constant, as_schedule


class AbstractExploration(eqx.Module):
    @abc.abstractmethod
    def probabilities(
        self, q: Float[Array, "*rows A"], allowed: Bool[Array, "*rows A"], round: Array
    ) -> Array:
        """The chance of each action in this round; NaN if a schedule is out of range."""


class EpsilonGreedy(AbstractExploration):
    """Take any allowed action with chance ε, and otherwise a best one. Ties are drawn evenly.

    Args:
        epsilon: A number, or a function of the round.

    Example:
        >>> chances = rl.EpsilonGreedy(0.5).probabilities(jnp.array([0.0, 1.0]), jnp.ones(2, bool), 0)
        >>> chances.tolist()
        [0.25, 0.75]
    """

    epsilon: AbstractRate

    def __init__(self, epsilon: Any) -> None:
        self.epsilon = (
            as_schedule("epsilon", epsilon)
            if callable(epsilon)
            else Constant(fraction("epsilon", epsilon))
        )

    def probabilities(self, q: Array, allowed: Array, round: Array) -> Array:
        epsilon = self.epsilon.rate(round, round).astype(q.dtype)
        epsilon = jnp.where((epsilon >= 0) & (epsilon <= 1), epsilon, jnp.nan)
        q = jnp.where(allowed, q, -jnp.inf)
        best, open = (x.astype(q.dtype) for x in (q == q.max(-1, keepdims=True), allowed))
        greedy = (1 - epsilon) * best / best.sum(-1, keepdims=True)
        return greedy + epsilon * open / open.sum(-1, keepdims=True)


class Softmax(AbstractExploration):
    """Take each allowed action in proportion to exp(Q / temperature).

    Args:
        temperature: In the rewards' unit: a number, or a function of the round.

    Example:
        >>> rl.Softmax(1.0).probabilities(jnp.zeros(2), jnp.ones(2, bool), 0).tolist()
        [0.5, 0.5]
    """

    temperature: AbstractRate

    def __init__(self, temperature: Any) -> None:
        scheduled = callable(temperature)
        self.temperature = (
            as_schedule("temperature", temperature)
            if scheduled
            else Constant(positive("temperature", temperature))
        )

    def probabilities(self, q: Array, allowed: Array, round: Array) -> Array:
        temperature = self.temperature.rate(round, round).astype(q.dtype)
        return jax.nn.softmax(q / jnp.where(temperature > 0, temperature, jnp.nan), where=allowed)


def as_exploration(exploration: Any, rounds: float, floor: float) -> AbstractExploration:
    """By default ε starts at 1, has halved after `rounds`, and ends at `floor`."""
    if exploration is None:
        return EpsilonGreedy(lambda round: jnp.maximum(rounds / (rounds + round), floor))
    if not isinstance(exploration, AbstractExploration):
        raise ValueError(
            f"exploration must be EpsilonGreedy(ε) or Softmax(temperature), got {exploration!r}."
        )
    return exploration


def best_known(q: Array, allowed: Array, visits: Array) -> tuple[Array, Array]:
    """The best value and action among those that were tried, if any was."""
    tried = allowed & (visits > 0)
    q = jnp.where(tried | (allowed & ~tried.any(-1, keepdims=True)), q, -jnp.inf)
    return q.max(-1), q.argmax(-1).astype(jnp.int32)
