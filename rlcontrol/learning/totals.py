"""Adding up samples by table entry, exactly and in any order.

Float scatter-adds differ from run to run on a GPU, and drift on a CPU when thousands of samples
meet in one entry. So samples are cut into integer digits, which add exactly.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def totals(
    entries: Int[Array, " N"], samples: Float[Array, " N"], counted: Bool[Array, " N"], size: int
) -> tuple[Float[Array, " size"], Int[Array, " size"]]:
    """The sum and the number of the `counted` samples at each entry."""
    wide = samples.dtype == jnp.float64
    integer, width, precision = (jnp.int64, 62, 60) if wide else (jnp.int32, 30, 32)
    bits = width - (len(samples) - 1).bit_length()
    samples = jnp.where(counted, samples, 0)
    # A power of two, so that scaling is exact.
    exponent = jnp.frexp(jnp.abs(samples).max())[1]
    half = jnp.ldexp(jnp.ones((), samples.dtype), jnp.maximum(exponent - 1, -100))
    rest, digits = samples / half / 2, [counted.astype(integer)]
    for _ in range(-(-precision // bits)):
        rest = rest * 2.0**bits
        digits.append(jnp.round(rest).astype(integer))
        rest -= jnp.round(rest)
    table = jnp.zeros((size, len(digits)), integer)
    table = table.at[entries].add(
        jnp.stack(digits, 1), mode="promise_in_bounds", wrap_negative_indices=False
    )
    total = jnp.zeros(size, samples.dtype)
    for column in range(len(digits) - 1, 0, -1):
        total = (total + table[:, column].astype(samples.dtype)) * 2.0**-bits
    # Integers have no NaN, so a diverged run would otherwise look sound.
    sound = jnp.isfinite(samples).all()
    return jnp.where(sound, total * 2 * half, jnp.nan), table[:, 0].astype(jnp.int32)
