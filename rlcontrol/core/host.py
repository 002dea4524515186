"""Calling NumPy and SciPy from inside a compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree


def on_host(function: Callable[..., PyTree], like: PyTree, *args: PyTree) -> PyTree:
    """`function(*args)` on NumPy arrays, with results cast to the shapes and dtypes of `like`."""

    # Under `with jax.enable_x64()`, the callback's thread has x64 off and would round float64.
    def packed(x: Any) -> Any:
        return jax.lax.bitcast_convert_type(x, jnp.uint32) if x.dtype == np.float64 else x

    def unpacked(x: Any, example: Any) -> Any:
        return jax.lax.bitcast_convert_type(x, example.dtype) if example.dtype == np.float64 else x

    def read(x: Any, dtype: np.dtype) -> np.ndarray:
        return np.ascontiguousarray(x).view(dtype)[..., 0] if dtype == np.float64 else np.asarray(x)

    def write(x: Any, example: Any) -> np.ndarray:
        x = np.array(x, example.dtype, order="C")
        return x[..., None].view(np.uint32) if example.dtype == np.float64 else x

    dtypes = jax.tree.map(lambda x: x.dtype, args)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)

    def call(*sent: PyTree) -> PyTree:
        with np.errstate(all="ignore"):
            return jax.tree.map(write, function(*jax.tree.map(read, sent, dtypes)), like)

    shapes = jax.eval_shape(lambda tree: jax.tree.map(packed, tree), like)
    results = jax.pure_callback(call, shapes, *jax.tree.map(packed, args), vmap_method="sequential")
    return jax.tree.map(unpacked, results, like)
