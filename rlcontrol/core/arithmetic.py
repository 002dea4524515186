"""The one contraction, and what rounding can do to it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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


def reduce_together(
    *parts: tuple[Array, Callable[[Array, Array], Array], Any],
) -> tuple[Array, ...]:
    """Reduce the last axis of each (array, operation, identity) in one pass, without derivatives.

    Given separate reductions, XLA on a CPU stores what they have in common, which for a model is
    a second copy of it.
    """
    arrays, operations, identities = zip(*parts, strict=True)
    return jax.lax.reduce(
        jax.lax.stop_gradient(arrays),
        tuple(np.array(identity, x.dtype) for identity, x in zip(identities, arrays, strict=True)),
        lambda a, b: tuple(f(x, y) for f, x, y in zip(operations, a, b, strict=True)),
        (arrays[0].ndim - 1,),
    )


@jax.custom_jvp
def sum_and_size(terms: Float[Array, "*rows K"]) -> tuple[Array, Array]:
    """Σ x and Σ |x| over the last axis. The second bounds rounding, and has no derivative."""
    total, size = reduce_together((terms, jnp.add, 0), (jnp.abs(terms), jnp.add, 0))
    return total, size


@sum_and_size.defjvp
def _(primals: tuple[Array], changes: tuple[Array]) -> tuple:
    total, size = sum_and_size(*primals)
    return (total, size), (changes[0].sum(-1), jnp.zeros_like(size))


def extremes(values: Array) -> tuple[Scalar, Scalar]:
    """The least and the greatest; the greatest is infinite if any is NaN, which `max` can drop."""
    values = jnp.where(jnp.isnan(values), jnp.inf, values).ravel()
    least, greatest = reduce_together((values, jnp.minimum, np.inf), (values, jnp.maximum, -np.inf))
    return least, greatest


def largest(values: Array) -> Scalar:
    """max |values|, infinite if any is NaN."""
    least, greatest = extremes(values)
    return jnp.maximum(jnp.maximum(-least, greatest), 0)


def without_level(values: Array) -> tuple[Scalar, Scalar]:
    """The point in the range of `values` nearest to zero, and the greatest distance from it.

    Subtracting it removes a common level, and leaves values that reach zero as they are, so
    that tiny ones keep their digits.
    """
    least, greatest = extremes(values)
    level = jnp.clip(0, least, greatest)
    return level, jnp.maximum(greatest - level, level - least)
