"""Gamma variates for a whole array at once; on a CPU, JAX draws them one by one."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def log_gamma(key: Array, shapes: Array) -> Array:
    """By Marsaglia and Tsang's method; in logarithms, since those of small shape underflow."""
    boost_key, key = jax.random.split(key)
    centre = shapes + 2 / 3

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count, found = carry
        normal_key, test_key = jax.random.split(jax.random.fold_in(key, count))
        normal = jax.random.normal(normal_key, shapes.shape, shapes.dtype)
        step = normal / jnp.sqrt(9 * centre)
        log_cube = 3 * jnp.log1p(step)
        excess = centre * (jnp.expm1(log_cube) - log_cube) - normal**2 / 2
        accepted = jax.random.exponential(test_key, shapes.shape, shapes.dtype) > excess
        return count + 1, jnp.where(jnp.isnan(found) & accepted, log_cube, found)

    # An attempt fails less than once in twenty, so only a shape that is NaN meets the limit.
    begin = (jnp.int32(0), jnp.full_like(shapes, jnp.nan))
    found = jax.lax.while_loop(lambda c: jnp.isnan(c[1]).any() & (c[0] < 50), attempt, begin)[1]
    return (
        jnp.log(centre)
        + found
        - jax.random.exponential(boost_key, shapes.shape, shapes.dtype) / shapes
    )
