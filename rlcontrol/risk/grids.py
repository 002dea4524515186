"""The grid that returns are counted on: the rewards' own lattice, if they have one."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from rlcontrol.core.arrays import as_array, as_count, as_floats, is_integer, is_traced
from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.memory import device_memory, require_memory
from rlcontrol.risk.layers import Layer, Unrolled, gathered, span

# Returns are counted in int32 steps. Rewards are cut off at twice this, so that sums cannot wrap.
LARGEST_COUNT = 2**28
_MOST_LATTICE_POINTS = 2**23
_DENOMINATORS = np.array([*range(1, 1001), 1024, 2048, 4096, 10_000, 100_000, 1_000_000])


class Grid(eqx.Module):
    """`size` multiples of `step`, from `first` on if the law allows."""

    step: Scalar
    first: Scalar
    size: int = eqx.field(static=True)


def tolerance(counts: Array, used: Any) -> Scalar:
    """How far from a whole number of steps rounding alone can have put these rewards."""
    # A huge penalty says nothing about the rounding of the others.
    peak = jnp.max(jnp.where(used & (jnp.abs(counts) < 2**20), jnp.abs(counts), 0), initial=0)
    return jnp.minimum(4 * jnp.finfo(counts.dtype).eps * peak, 0.02)


def rounded_down(counts: Array, slack: Scalar) -> tuple[Array, Array]:
    """Whole steps, and what is left over: zero if that is only rounding."""
    nearest = jnp.round(counts)
    whole = jnp.abs(counts - nearest) <= jnp.maximum(
        slack, 2 * jnp.finfo(counts.dtype).eps * jnp.abs(counts)
    )
    steps = jnp.where(whole, nearest, jnp.floor(counts))
    limit = 2 * LARGEST_COUNT
    return jnp.clip(steps, -limit, limit).astype(jnp.int32), jnp.where(whole, 0, counts - steps)


class _Note(NamedTuple):
    width: Scalar
    extent: Scalar
    stray: Scalar


class Survey(NamedTuple):
    """The return's range, the widest and farthest of any node's, and a reward off the grid."""

    low: Scalar
    high: Scalar
    width: Scalar
    extent: Scalar
    stray: Scalar


@jax.jit
def survey(problem: Unrolled, step: Scalar) -> Survey:
    """`stray` is zero if every possible reward is a multiple of `step`; a step of 0 fits only 0."""

    def rule(layer: Layer, reached: Array, later: tuple[Array, Array]) -> tuple[tuple, _Note]:
        low, high = span(layer, layer.rewards, *later)
        used, counts = layer.possible(reached), layer.rewards / jnp.where(step > 0, step, 1)
        off = jnp.where(step > 0, rounded_down(counts, tolerance(counts, used))[1], counts) != 0
        stray = jnp.where(used & off, jnp.abs(layer.rewards), jnp.inf).min()
        extent = jnp.maximum(jnp.abs(low), jnp.abs(high))
        width, extent = (jnp.where(reached, x, 0).max() for x in (high - low, extent))
        return (low, high), _Note(width, extent, stray)

    zero = jnp.zeros(1, problem.model.dtype)
    (low, high), notes = problem.backward(rule, (zero, zero))
    stray = gathered(notes, "stray").min()
    width, extent = (gathered(notes, field).max() for field in ("width", "extent"))
    return Survey(low[0], high[0], width, extent, jnp.where(stray < jnp.inf, stray, 0))


def _common_step(rewards: list[float], eps: float) -> float | None:
    """The largest step that these are multiples of, among fractions of 1 and of the smallest."""
    sample = np.array(rewards)
    for unit, denominators in [(1.0, _DENOMINATORS), (sample.min(), _DENOMINATORS[:64])]:
        counts = sample / unit * denominators[:, None]
        # A reward may be a difference of larger numbers; the survey has the last word.
        for looseness in (2, 256):
            slack = np.minimum(looseness * eps * counts.max(1, keepdims=True), 0.02)
            fitting = ((np.abs(counts - counts.round()) <= slack) & (counts > 0.5)).all(1)
            # Among hundreds of denominators, one would fit loosely by chance.
            fitting &= (looseness == 2) | (10**6 % denominators == 0)
            if fitting.any():
                best = fitting.argmax()
                return unit * math.gcd(*map(int, counts[best].round())) / denominators[best]
    return None


def _lattice(problem: Unrolled, most: int) -> tuple[float, int] | None:
    """The step and the points of the rewards' lattice, found from one misfit after another."""
    dtype, step, sample = problem.model.dtype, 0.0, []
    for _ in range(32):
        found = jax.device_get(survey(problem, dtype.type(step)))
        if step and not (found.width / step < most and found.extent / step < LARGEST_COUNT):
            return None
        if not found.stray:
            return step or 1.0, round(float(found.width) / (step or 1.0)) + 1
        if found.stray in sample or not np.isfinite(found.extent):
            return None
        sample.append(float(found.stray))
        if (step := _common_step(sample, float(np.finfo(dtype).eps))) is None:
            return None
    return None


def rounded_up(size: int) -> int:
    """To four sizes per doubling, so that similar problems share a compilation."""
    unit = max(256, 2 ** (size.bit_length() - 3))
    return -(-size // unit) * unit


def is_count(grid: Any) -> bool:
    array = as_array("grid", grid)
    if (
        array.ndim > 1
        or (array.ndim == 1 and len(array) < 2)
        or (array.ndim == 0 and not is_integer(array))
    ):
        raise ValueError(
            "grid must be a number of points, or an array of evenly spaced returns such as "
            "np.arange(-5, 9, 0.01); got "
            f"{array.dtype} of shape {array.shape}."
        )
    return array.ndim == 0


def require_grid(size: int, bytes_per_point: int) -> None:
    require_memory(size * bytes_per_point, f"A grid of {size:,} points", "Pass a smaller grid=.")


def grid_for(problem: Unrolled, grid: Any, bytes_per_point: int) -> Grid:
    """The grid that the user's `grid` stands for. A window's last point lies beyond its range."""
    # Rounding down can widen a range by a step in every layer.
    margin = problem.objective.horizon * len(problem.shapes()) + 3
    dtype = problem.model.dtype
    if grid is not None and not is_count(grid):
        points = as_floats("grid", grid, dtype)
        require_grid(len(points) + margin, bytes_per_point)
        return _given(problem, points, size=max(len(points), 2), margin=margin)
    if grid is None and is_traced(problem):
        raise ValueError("Under jit or vmap the rewards cannot be inspected, so pass grid=.")
    size = int(np.clip(64 * margin, 2**13, 2**17)) if grid is None else as_count("grid", grid, 2)
    require_grid(size, bytes_per_point)
    if not is_traced(problem):
        most = (
            min(_MOST_LATTICE_POINTS, device_memory() // 4 // bytes_per_point)
            if grid is None
            else size - 1
        )
        if (found := _lattice(problem, most)) is not None:
            return Grid(
                dtype.type(found[0]),
                dtype.type(np.inf),
                rounded_up(found[1]) if grid is None else size,
            )
    return _spread(problem, size=max(size, margin + size // 2 + 1), margin=margin)


def _overflow(found: Survey) -> Fault:
    return Fault(
        ~jnp.isfinite(found.width + found.extent), "The return overflows the model's dtype."
    )


def _coarsest(found: Survey, intervals: int) -> Scalar:
    return jnp.maximum(found.width / intervals, 2 * found.extent / LARGEST_COUNT)


@checked
def _spread(problem: Unrolled, *, size: int, margin: int) -> tuple[Grid, list[Fault]]:
    # With a power of two, whole numbers and halves stay exact, and finer grids refine coarser ones.
    found = survey(problem, jnp.zeros((), problem.model.dtype))
    least = _coarsest(found, size - margin)
    step = jnp.where(least > 0, jnp.ldexp(jnp.ones_like(least), jnp.frexp(least)[1]), 1)
    return Grid(step, step + jnp.inf, size), [_overflow(found)]


@checked
def _given(problem: Unrolled, points: Array, *, size: int, margin: int) -> tuple[Grid, list[Fault]]:
    step = (points[-1] - points[0]) / (len(points) - 1)
    found = survey(problem, step)
    slack = step / 100 + 4 * jnp.finfo(step.dtype).eps * jnp.abs(points).max()
    uneven = ~(step > 0) | ~(jnp.abs(jnp.diff(points) - step) <= slack).all()
    short = (found.low < points[0] - slack) | (found.high > points[-1] + slack)
    fits = (
        (found.stray == 0)
        & (found.width / step < size - 0.5)
        & (found.extent / step < LARGEST_COUNT)
    )
    size = max(size, margin + 1)
    message = (
        "grid runs from {first:.7g} to {last:.7g}, but the return can be from {low:.7g} to "
        "{high:.7g}."
    )
    faults = [
        Fault(uneven, "grid must be evenly spaced and increasing, as from jnp.linspace."),
        _overflow(found),
        Fault(short, message, first=points[0], last=points[-1], low=found.low, high=found.high),
    ]
    return Grid(
        jnp.where(fits, step, jnp.maximum(step, _coarsest(found, size - margin))), points[0], size
    ), faults
