"""BiCGStab, made safe for the systems of Markov chains.

On its own it can break down, diverge, or report a residual that it does not have. So it runs in
bursts, each judged by the true residual, and plain sweeps, which cannot fail, replace a burst that
does not help.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.core.arithmetic import largest, unit_roundoff
from rlcontrol.models.kernels import Values

Operator = Callable[[Values], Values]
_BURST = 100


def _burst(operator: Operator, source: Values, goal: Scalar) -> tuple[Values, Array]:
    """BiCGStab from zero, for a source of size one."""
    # Sources are often a single spike, against which the usual choice breaks down at once.
    shadow = source + jnp.sin(jnp.arange(len(source), dtype=source.dtype))

    def dot(a: Values, b: Values) -> Scalar:
        return (a * b).sum()

    def step(carry: tuple) -> tuple:
        x, residual, direction, overlap, _, count = carry
        image = operator(direction)
        alpha = overlap / dot(shadow, image)
        half = residual - alpha * image
        other = operator(half)
        omega = dot(other, half) / jnp.maximum(dot(other, other), jnp.finfo(source.dtype).tiny)
        moved, residual = x + alpha * direction + omega * half, half - omega * other
        size, new = largest(residual), dot(shadow, residual)
        direction = residual + (new / overlap) * (alpha / omega) * (direction - omega * image)
        return jnp.where(size < 1e6, moved, x), residual, direction, new, size, count + 2

    def unfinished(carry: tuple) -> Array:
        return (carry[4] > goal) & (carry[4] < 1e6) & (carry[5] < 2 * _BURST)

    begin = (
        jnp.zeros_like(source),
        source,
        source,
        dot(shadow, source),
        jnp.ones_like(goal),
        jnp.int32(0),
    )
    x, *_, count = jax.lax.while_loop(unfinished, step, begin)
    return x, count


def solve(
    operator: Operator, source: Values, goal: Scalar, limit: Any
) -> tuple[Values, Scalar, Array]:
    """x with max |source − operator(x)| near `goal`, that maximum, and the products it took."""
    unit = unit_roundoff(source.dtype)

    def unfinished(carry: tuple) -> Array:
        x, _, size, count, _, _ = carry
        return (
            (size > jnp.maximum(goal, 8 * unit * largest(x)))
            & jnp.isfinite(size)
            & (count < limit)
            & ~carry[5]
        )

    def attempt(carry: tuple) -> tuple:
        x, residual, size, count, sweeps, _ = carry
        change, products = _burst(
            operator, residual / size, jnp.maximum(goal / size, 16 * unit) / 2
        )
        tried = x + size * change
        helped = largest(source - operator(tried)) < size / 2
        sweeps = jnp.where(helped, 0, jnp.clip(2 * sweeps, _BURST, 2**20))

        def sweep(_: Array, state: tuple[Values, Values]) -> tuple[Values, Values]:
            total, term = state
            return total + term, term - operator(term)

        swept = x + jax.lax.fori_loop(0, sweeps, sweep, (jnp.zeros_like(x), residual))[0]
        x = jnp.where(helped, tried, swept)
        residual = source - operator(x)
        stalled = ~helped & (size < 1000 * unit * largest(x))
        return x, residual, largest(residual), count + products + sweeps, sweeps, stalled

    begin = (
        jnp.zeros_like(source),
        source,
        largest(source),
        jnp.int32(0),
        jnp.int32(0),
        jnp.array(False),
    )
    x, _, size, count, _, _ = jax.lax.while_loop(unfinished, attempt, begin)
    return x, size, count
