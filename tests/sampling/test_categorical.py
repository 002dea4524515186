import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlcontrol.sampling.categorical import AliasRows, CumulativeRows, PlainRows, masses


def awkward_rows(size):
    rng = np.random.default_rng(size)
    rows = rng.random((60, size)) ** rng.choice([0, 1, 20], (60, 1)) * (
        rng.random((60, size)) < rng.random((60, 1))
    )
    rows[np.arange(60), rng.integers(size, size=60)] += 1
    rows[0] = 1
    rows /= rows.sum(1, keepdims=True)
    if size > 1:
        rows[1] = np.pad([1e-8, 1 - 1e-8], (size - 2, 0))
    return rows.astype(np.float32)


def decode(words):
    """The exact chance of each outcome, in units of 2⁻³¹."""
    full = 2**31 // len(words)
    threshold, alias = words.astype(np.int64) % (2 * full), words.astype(np.int64) // (2 * full)
    return threshold + np.bincount(alias, full - threshold, len(words))


@pytest.mark.parametrize("size", [1, 2, 7, 256, 1000])
def test_the_table_decodes_to_the_probabilities(size):
    rows = awkward_rows(size)
    decoded = np.array([decode(words) for words in np.asarray(jax.jit(AliasRows)(rows).words)])
    np.testing.assert_array_equal(decoded[:, :size], jax.jit(jax.vmap(masses))(rows))
    assert (decoded.sum(1) == 2**31).all() and not decoded[:, size:].any()
    assert not decoded[:, :size][rows == 0].any()
    np.testing.assert_allclose(decoded[:, :size] / 2**31, rows, atol=2e-7)
    if size > 1:
        np.testing.assert_allclose(decoded[1, size - 2] / 2**31, 1e-8, rtol=0.05)


@pytest.mark.parametrize("kind", [AliasRows, CumulativeRows, PlainRows])
def test_evenly_spread_bits_give_the_frequencies_and_extreme_bits_no_impossible_outcome(kind):
    row = np.array([0, 0.2, 0, 0.7, 0.1, 0], np.float32)
    bits = np.linspace(0, 2**32 - 1, 100_003).astype(np.uint32)
    drawn = jax.jit(jax.vmap(lambda b: kind(jnp.array([row])).draw((0,), b)))(bits)
    frequencies = np.bincount(drawn, minlength=6) / len(bits)
    np.testing.assert_allclose(frequencies, row, atol=3e-4)
    assert not frequencies[row == 0].any()


def test_a_very_long_uniform_row_stays_uniform():
    counts = np.asarray(jax.jit(masses)(np.full(3_000_000, 1 / 3_000_000, np.float32)), np.int64)
    assert counts.sum() == 2**31 and np.abs(counts / 2**31 - 1 / 3e6).max() < 3e-6
