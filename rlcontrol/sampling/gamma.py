"""Gamma variates for a whole array at once; on a CPU, JAX draws them one by one."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

_FEW = 2**14


def log_gamma(key: Array, shapes: Array) -> Array:
    """By Marsaglia and Tsang's method; in logarithms, since those of small shape underflow."""
    boost_key, key = jax.random.split(key)
    flat = shapes.ravel()
    centre, boost = flat + 2 / 3, jax.random.exponential(boost_key, flat.shape, flat.dtype) / flat
    return (jnp.log(centre) + _accepted(key, centre) - boost).reshape(shapes.shape)


def _attempt(key: Array, centre: Array) -> Array:
    """log(variate / centre), or NaN where it is rejected: less than once in twenty."""
    normal_key, test_key = jax.random.split(key)
    normal = jax.random.normal(normal_key, centre.shape, centre.dtype)
    log_cube = 3 * jnp.log1p(normal / jnp.sqrt(9 * centre))
    excess = centre * (jnp.expm1(log_cube) - log_cube) - normal**2 / 2
    accepted = jax.random.exponential(test_key, centre.shape, centre.dtype) > excess
    return jnp.where(accepted, log_cube, jnp.nan)


def _accepted(key: Array, centre: Array) -> Array:
    def retry(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (count, found), size = carry, len(centre)
        retry_key, rejected = jax.random.fold_in(key, count), jnp.isnan(found)
        if size <= _FEW:
            return count + 1, jnp.where(rejected, _attempt(retry_key, centre), found)
        # Only the rejected are drawn again; any that find no place wait for the next pass.
        ranks = jnp.arange(1, size // 16, dtype=jnp.int32)
        places = jnp.searchsorted(jnp.cumsum(rejected, dtype=jnp.int32), ranks)
        return count + 1, found.at[places].set(_accepted(retry_key, centre[places]), mode="drop")

    begin = jnp.int32(0), jnp.full_like(centre, jnp.nan)
    if len(centre) > _FEW:
        begin = jnp.int32(1), _attempt(jax.random.fold_in(key, 0), centre)
    # Only a shape that is NaN meets the limit.
    return jax.lax.while_loop(lambda c: jnp.isnan(c[1]).any() & (c[0] < 16), retry, begin)[1]
