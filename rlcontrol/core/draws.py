"""Random arrays that compile quickly."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array


def drawn(sampler: Callable[..., Array], key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """`sampler(key, shape, dtype)`. Drawn with several axes, it can take seconds to compile."""
    return sampler(key, (math.prod(shape),), dtype).reshape(shape)


def normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return drawn(jax.random.normal, key, shape, dtype)
