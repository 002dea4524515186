"""A table of estimates, and how a round of errors moves it."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from rlcontrol.learning.rates import AbstractRate

_MOST = 2**31 - 1


class Estimates(eqx.Module):
    """What a tabular learner knows; `record` receives it after each round.

    Attributes:
        values: The estimates.
        visits: The samples behind each, up to 2³¹ − 1.
        turns: The rounds in which each was visited.
        usual: The mean visits in those rounds.
    """

    values: Array
    visits: Array
    turns: Array
    usual: Array

    @classmethod
    def starting_at(cls, values: Array, **more: Any) -> Self:
        none = jnp.zeros(values.shape, jnp.int32)
        return cls(values, none, none, jnp.zeros_like(values), **more)

    def moved(
        self, sums: Array, counts: Array, rate: AbstractRate, round: Array, revisits: bool
    ) -> Self:
        """Move each entry along the sum of its errors.

        Where an episode `revisits` entries, the count depends on how it went, and dividing by it
        would be biased. The usual count takes its place, unless the step would overshoot.
        """
        seen, dtype = counts > 0, self.values.dtype
        turns = self.turns + seen
        usual = self.usual + jnp.where(seen, (counts - self.usual) / jnp.maximum(turns, 1), 0)
        step = rate.rate(round, turns).astype(dtype)
        # Any other rate could run away unseen; as NaN it is reported.
        step = jnp.where((step >= 0) & (step <= 1 + 1e-6), step, jnp.nan)
        divisor: Any = counts.astype(dtype)
        if revisits:
            share = turns.astype(dtype) / jnp.maximum(rate.rounds(round, turns), 1).astype(dtype)
            divisor = jnp.maximum(usual * share, step * divisor)
        values = self.values + jnp.where(seen, step * sums / jnp.where(seen, divisor, 1), 0)
        visits = self.visits + jnp.minimum(counts, _MOST - self.visits)
        return dataclasses.replace(
            self, values=values, visits=visits, turns=turns, usual=usual.astype(dtype)
        )
