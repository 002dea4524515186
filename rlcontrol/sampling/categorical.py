"""Drawing from rows of probabilities, with 32 random bits per draw.

Probabilities become whole numbers of 2⁻³¹ first, so all that follows is exact: an outcome of
probability zero is never drawn, and one of 1e-8 is drawn at its rate.
"""

import abc
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from rlcontrol.core.arrays import count_up_to, take
from rlcontrol.core.batching import map_in_chunks
from rlcontrol.core.checks import without_derivative

_BITS = 31


def masses(probabilities: Float[Array, " K"]) -> UInt32[Array, " K"]:
    """Whole numbers in proportion to the probabilities, which sum to 2³¹."""
    probabilities = without_derivative(
        probabilities,
        "Samples cannot be differentiated with respect to probabilities. Differentiate evaluate.",
    )
    size = len(probabilities)
    # In a very long row, a sum rounded above 1 could exceed what the largest entry can give up.
    scaled = probabilities * (2.0**_BITS * (1 - 2.0**-21 * (size > 2**16)))
    whole = jnp.floor(scaled)
    # The fractions are carried along the row, so that they do not pile up on one outcome.
    digits = _BITS - (size - 1).bit_length()
    carried = jnp.cumsum(((scaled - whole) * 2.0**digits).astype(jnp.uint32)) >> digits
    counts = whole.astype(jnp.uint32) + jnp.diff(carried, prepend=jnp.uint32(0))
    rest = jnp.uint32(2**_BITS) - counts.sum(dtype=jnp.uint32)
    return counts + jnp.where(jnp.arange(size) == probabilities.argmax(), rest, jnp.uint32(0))


def search(probabilities: Float[Array, " K"], bits: UInt32[Array, "..."]) -> Array:
    """Draw from one row through its cumulative sums."""
    method = "scan" if bits.ndim else "compare_all"
    found = jnp.searchsorted(jnp.cumsum(masses(probabilities)), bits >> 1, "right", method=method)
    return found.astype(jnp.int32)


def _alias_row(probabilities: Float[Array, " K"], width: int) -> UInt32[Array, " width"]:
    """Each column's threshold, with its alias in the bits above.

    Outcomes with mass to spare fill the short ones in order. Running sums of both say who fills
    whom, so no loop over outcomes is needed.
    """
    shift = _BITS - (width - 1).bit_length()
    full = jnp.uint32(2**shift)
    mass = jnp.pad(masses(probabilities), (0, width - len(probabilities)))
    short, spare = full - jnp.minimum(mass, full), jnp.maximum(mass, full) - full
    needed, offered = jnp.cumsum(short), jnp.cumsum(spare)

    # A short column looks for its donor. A donor that runs out finishes the column that it is
    # filling, so it looks for that, and the next donor repays it. One search serves both.
    sums, gives = jnp.concatenate([offered, needed]), spare > 0
    found = count_up_to(
        lambda place: take(sums, place + width * gives),
        jnp.where(gives, offered - 1, needed - short),
        width,
    )
    donors = jnp.where(gives, jnp.arange(width, dtype=jnp.int32), width - 1)
    next_donor = jnp.roll(jax.lax.cummin(donors, reverse=True), -1)
    alias, overdrawn = jnp.where(gives, next_donor, found), take(needed, found) - offered
    threshold = jnp.where(spare > 0, full - overdrawn, mass)
    return threshold | (alias.astype(jnp.uint32) << (shift + 1))


def _by_row(function: Callable[[Array], Array], probabilities: Float[Array, "*rows K"]) -> Array:
    *shape, size = probabilities.shape
    found = map_in_chunks(function, probabilities.reshape(-1, size), size, 2**16)
    return found.reshape(*shape, found.shape[-1])


class AbstractRows(eqx.Module):
    @abc.abstractmethod
    def draw(self, row: tuple[Array, ...], bits: UInt32[Array, ""]) -> Array:
        """An outcome from the row with these indices."""


class PlainRows(AbstractRows):
    """O(K) per draw, with nothing to build."""

    probabilities: Float[Array, "*rows K"]

    def draw(self, row: tuple[Array, ...], bits: UInt32[Array, ""]) -> Array:
        return search(take(self.probabilities, *row), bits)


class CumulativeRows(AbstractRows):
    """O(log K) per draw, and quick to build. The draws are those of `PlainRows`."""

    sums: UInt32[Array, "*rows K"]

    def __init__(self, probabilities: Float[Array, "*rows K"]) -> None:
        self.sums = _by_row(lambda row: jnp.cumsum(masses(row)), probabilities)

    def draw(self, row: tuple[Array, ...], bits: UInt32[Array, ""]) -> Array:
        size = self.sums.shape[-1]
        return count_up_to(lambda place: take(self.sums, *row, place), bits >> 1, size)


class AliasRows(AbstractRows):
    """O(1) per draw: one lookup in a table whose width is a power of two."""

    words: UInt32[Array, "*rows width"]

    def __init__(self, probabilities: Float[Array, "*rows K"]) -> None:
        width = max(2, 2 ** (probabilities.shape[-1] - 1).bit_length())
        self.words = _by_row(lambda row: _alias_row(row, width), probabilities)

    def draw(self, row: tuple[Array, ...], bits: UInt32[Array, ""]) -> Array:
        shift = _BITS - (self.words.shape[-1] - 1).bit_length()
        column = (bits >> (shift + 1)).astype(jnp.int32)
        word = take(self.words, *row, column)
        own = (bits & jnp.uint32(2**shift - 1)) < (word & jnp.uint32(2 ** (shift + 1) - 1))
        return jnp.where(own, column, (word >> (shift + 1)).astype(jnp.int32))


def rows_for(probabilities: Float[Array, "*rows K"], draws: int) -> AbstractRows:
    """The cheapest way to make so many draws in all."""
    *shape, size = probabilities.shape
    if size == 1 or draws < math.prod(shape):
        return PlainRows(probabilities)
    # A search of cumulative sums costs about as much as building two entries of an alias table.
    return (AliasRows if 2 * draws >= probabilities.size else CumulativeRows)(probabilities)


def random_bits(key: Array, count: int) -> UInt32[Array, " count"]:
    return jax.random.bits(key, (count,), jnp.uint32)
