"""Turning what users pass into arrays of a known dtype and shape."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, PyTree


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf belongs to a running JAX transformation."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def as_array(name: str, value: Any) -> Any:
    """A NumPy or JAX array of real numbers or booleans, left on the side where it lives."""
    if not isinstance(value, jax.Array):
        nested = isinstance(value, list | tuple)
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
        except ValueError as error:
            cause = "its rows differ in length" if nested else str(error)
            raise ValueError(f"{name} is not a rectangular array: {cause}.") from None
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, got dtype {value.dtype}.")
    return value


def float_dtype(*values: Any) -> np.dtype:
    """The widest float dtype among the arrays; lists and integers take JAX's default."""
    dtypes = [
        value.dtype
        for value in values
        if isinstance(value, np.ndarray | jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
    ]
    wide = not dtypes or any(dtype.itemsize >= 8 for dtype in dtypes)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32))


def as_floats(name: str, value: Any, dtype: Any = None) -> Array:
    """`value` in `dtype`, or in its own float dtype."""
    dtype = dtype or float_dtype(value)
    array = as_array(name, value)
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)
    # What overflows becomes infinite, which the caller's checks report.
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def as_indices(name: str, value: Any) -> Array:
    """Integers as int32; those too large stay out of range instead of wrapping into it."""
    array = as_array(name, value)
    if not is_integer(array):
        raise ValueError(f"{name} must hold integers, got dtype {array.dtype}.")
    if array.dtype == np.int32:
        return array
    limits = np.iinfo(array.dtype)
    return array.clip(max(limits.min, -(2**31)), min(limits.max, 2**31 - 1)).astype(np.int32)


def as_scalar(name: str, value: Any, dtype: Any = None) -> Array:
    """One float."""
    array = as_floats(name, value, dtype)
    if array.ndim:
        raise ValueError(
            f"{name} must be one number, got shape {array.shape}. To sweep it, use jax.vmap."
        )
    return array


def as_count(name: str, value: Any, least: int = 1) -> int:
    """A size, which fixes array shapes and so must be known when JAX traces."""
    if isinstance(value, Tracer):
        raise ValueError(f"{name} fixes array shapes, so it must be a Python int, not traced.")
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool) or count < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return count


def as_key(key: Any) -> Array:
    """One typed random key, from a typed or a raw one."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    if not is_key(key):
        raise ValueError(f"key must be a JAX key, such as jax.random.key(0), got {key!r}.")
    if shape:
        raise ValueError(f"key must be one key, got shape {shape}. For many seeds, use jax.vmap.")
    return key


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_integer(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def expect_shape(name: str, array: Any, axes: str, shape: tuple[int, ...]) -> None:
    """Refuse any other shape, naming the axes that were expected."""
    if array.shape != shape:
        raise ValueError(f"{name} must be {axes}, here {shape}, got shape {array.shape}.")


def take(array: Array, *indices: Any) -> Array:
    """`array[indices]` for indices known to be in range, which spares a clamp and a wrap."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def row(array: Array, index: Any) -> Array:
    """`array[index]` for one index in range, as a slice."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def with_row(array: Array, index: Any, value: Array) -> Array:
    """`array` with one row replaced, which a loop does in place."""
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def count_up_to(entry: Callable[[Array], Array], bound: Array, size: int) -> Array:
    """How many of the first `size` − 1 sorted entries are at most `bound`."""
    # A binary search; unrolled, it fuses into one loop over the queries.
    found = jnp.zeros(bound.shape, jnp.int32)
    for power in reversed(range((size - 1).bit_length())):
        probe = jnp.minimum(found + 2**power, size) - 1
        found = jnp.where(entry(probe) <= bound, probe + 1, found)
    return jnp.minimum(found, size - 1)
