"""The one contraction, and what rounding can do to it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

# Where rounding limits the proof, a bound under this share of the scale is still an answer.
ROUNDING_LIMIT = 1e-2


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """`einsum` at the dtype's full precision."""
    # A GPU rounds float32 products coarsely unless told not to; on a CPU, asking is slow.
    plain = partial(jnp.einsum, subscripts)
    exact = partial(plain, precision="highest")
    return jax.lax.platform_dependent(left, right, cpu=plain, default=exact)


def on_cpu() -> bool:
    """Picks between equivalent programs, so it affects speed alone."""
    return jax.default_backend() == "cpu"


def unit_roundoff(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) / 2


def default_tolerance(dtype: Any) -> float:
    """The error allowed, as a share of the problem's scale."""
    return 1e-5 if jnp.finfo(dtype).bits <= 32 else 1e-10


def rounding(operations: Any, size: Array) -> Array:
    """A bound on the error of so many operations on numbers of this size."""
    unit = unit_roundoff(size.dtype)
    # XLA flushes subnormal numbers, so errors stop shrinking at the smallest normal one.
    least = float(jnp.finfo(size.dtype).tiny) / unit
    count = jnp.asarray(operations, size.dtype) * unit
    return count * (1 + 2 * count) * jnp.where(size == 0, 0, jnp.maximum(size, least))


def largest(values: Array) -> Scalar:
    """max |values|, infinite if any is NaN, which `jnp.max` can drop."""
    return jnp.max(jnp.where(jnp.isnan(values), jnp.inf, jnp.abs(values)), initial=0)


def probability_sums(rows: Float[Array, "*rows K"]) -> Float[Array, " *rows"]:
    """Sum probabilities with the error of one rounding, however long the rows are."""
    grid = 0.25 / unit_roundoff(rows.dtype)
    # Multiples of 1 / grid add exactly in any order, and the remainders are tiny.
    coarse = jnp.floor(jax.lax.stop_gradient(rows) * grid) / grid
    return coarse.sum(-1) + (rows - coarse).sum(-1)


def towards_zero(values: Array) -> Scalar:
    """The point in the range of `values` nearest to zero.

    Subtracting it removes a common level, and leaves values that reach zero as they are, so
    that tiny ones keep their digits.
    """
    return jnp.clip(0, values.min(), values.max())
