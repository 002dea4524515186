"""An ordinary differential equation's solution, with a quick derivative of where it ends."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core.arithmetic import default_tolerance

Slope = Callable[[Array, PyTree], Array]


def _solution(slope: Callable, first: PyTree, times: Array, *given: PyTree, most: int) -> PyTree:
    tolerance = default_tolerance(times.dtype) / 30
    return odeint(slope, first, times, *given, rtol=tolerance, atol=1e-3 * tolerance, mxstep=most)


def flow(slope: Slope, first: Array, times: Array, given: PyTree) -> tuple[Array, Array]:
    """y at each time and at the last, for y' = slope(y, given). `slope` may close over no array."""
    table = _solution(lambda y, _, given: slope(y, given), first, times, given, most=1000)
    return table, _last(slope, table, first, times, given)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _last(slope: Slope, table: Array, first: Array, times: Array, given: PyTree) -> Array:
    """The table's own derivative starts afresh at each time, which takes far longer."""
    return table[-1]


def _saved(slope: Slope, table: Array, first: Array, times: Array, given: PyTree) -> tuple:
    return table[-1], (table, times, given)


def _between(table: Array, slopes: Array, times: Array, t: Scalar) -> Array:
    """Hermite's cubic."""
    i = jnp.clip(jnp.searchsorted(times, t, method="compare_all") - 1, 0, len(times) - 2)
    gap, rise = times[i + 1] - times[i], table[i + 1] - table[i]
    share = (t - times[i]) / gap
    bend = (1 - share) * (gap * slopes[i] - rise) + share * (rise - gap * slopes[i + 1])
    return table[i] + share * (rise + (1 - share) * bend)


def _pulled_back(slope: Slope, saved: tuple, weights: Array) -> tuple:
    """The adjoint equation. It reads y from the table, since y is unstable going back."""
    table, times, given = saved
    slopes = jax.vmap(slope, (0, None))(table, given)
    # The tolerance is partly absolute, so the weights are brought to size one.
    size = jax.lax.stop_gradient(jnp.where(weights.any(), jnp.abs(weights).max(), 1))

    def back(now: tuple, gone: Scalar, known: tuple[Array, Array, Array], given: PyTree) -> tuple:
        return jax.vjp(slope, _between(*known, known[2][-1] - gone), given)[1](now[0])

    begin = weights / size, jax.tree.map(jnp.zeros_like, given)
    span, most = jnp.stack([0 * times[0], times[-1] - times[0]]), 1000 * len(times)
    found = _solution(back, begin, span, (table, slopes, times), given, most=most)
    by_first, by_given = jax.tree.map(lambda x: size * x[-1], found)
    by_times = jnp.zeros_like(times).at[-1].set((weights * slopes[-1]).sum())
    return None, by_first, by_times.at[0].set(-by_times[-1]), by_given


_last.defvjp(_saved, _pulled_back)
