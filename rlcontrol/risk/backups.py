"""The backup over (node, reward still needed).

Each node keeps a function of the return on a window of the grid that begins at the return it can
make sure of. Outside its window the function is known, so nothing is lost by leaving that out.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Scalar

from rlcontrol.core.arithmetic import on_cpu
from rlcontrol.core.arrays import take
from rlcontrol.core.batching import in_turn, map_in_chunks
from rlcontrol.risk.grids import LARGEST_COUNT, Grid, rounded_down, tolerance
from rlcontrol.risk.layers import Layer, Parts, Unrolled, gathered, span


class Measure(NamedTuple):
    """A function of x, the reward needed: E φ(x − W), to be made small.

    φ(y) is `below` for y < 0, `at` for y = 0, and `above + slope · y` for y > 0.
    """

    below: float
    at: float
    above: float
    slope: float = 0


MASS = Measure(0, 1, 0)
CHANCE_BELOW = Measure(0, 0, 1)
MINUS_CHANCE_TO_REACH = Measure(-1, -1, 0)
SHORTFALL = Measure(0, 0, 0, 1)


class Windows(NamedTuple):
    """For each node: the function from `low` on, the return's range, and two means, in steps."""

    values: Float[Array, "N G"]
    low: Int[Array, " N"]
    high: Int[Array, " N"]
    mean: Float[Array, " N"]
    # The mean of what rounding down has left out.
    lost: Float[Array, " N"]


class Note(NamedTuple):
    """A layer's best actions, and what rounding down took from its rewards, in steps."""

    actions: Any
    low: Any
    least_lost: Scalar
    most_lost: Scalar
    slack: Scalar


def _extended(values: Array, measure: Measure) -> Array:
    """Each window with a window's width more on both sides."""
    size = values.shape[1]
    above = jnp.full_like(values, measure.above)
    if measure.slope:
        above = values[:, -1:] + measure.slope * jnp.arange(1, size + 1, dtype=values.dtype)
    return jnp.concatenate([jnp.full_like(values, measure.below), values, above], 1)


def _best(later: Array, node: tuple[Array, ...]) -> tuple[Array, Array]:
    """min_a Σ p U(s', x − r) over one node's window, and the lowest action that attains it."""
    to, chances, starts, counts, beyond = node
    size, actions = later.shape[1] // 3, len(to)

    def expected(action: Any) -> Array:
        def add(k: Array, total: Array) -> Array:
            corner = take(to, action, k), take(starts, action, k)
            shifted = jax.lax.dynamic_slice(later, corner, (1, size), allow_negative_indices=False)
            return total + take(chances, action, k) * shifted[0]

        begin = jnp.full(size, take(beyond, action))
        if to.shape[1] == 1:
            return add(jnp.int32(0), begin)
        return jax.lax.fori_loop(jnp.int32(0), take(counts, action), add, begin)

    def compare(action: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        values = expected(action)
        return jnp.minimum(best[0], values), jnp.where(
            values < best[0], action.astype(best[1].dtype), best[1]
        )

    none = jnp.zeros(size, jnp.int8 if actions < 2**7 else jnp.int32)
    if actions == 1:
        return expected(jnp.int32(0)), none
    return jax.lax.fori_loop(
        jnp.int32(0), jnp.int32(actions), compare, (jnp.full(size, jnp.inf, later.dtype), none)
    )


def _backup(
    measure: Measure, grid: Grid, layer: Layer, reached: Array, later: Windows
) -> tuple[Windows, Note]:
    used, counts = layer.possible(reached), layer.rewards / grid.step
    slack = tolerance(counts, used)
    steps, lost = rounded_down(counts, slack)
    low, high = (
        jnp.clip(x, -LARGEST_COUNT, LARGEST_COUNT)
        for x in span(layer, steps, later.low, later.high)
    )
    shifts = low[:, None, None] - steps - take(later.low, layer.to)
    kept = jnp.clip(shifts, -grid.size, grid.size)
    beyond = measure.slope * (layer.chances * jnp.maximum(shifts - kept, 0)).sum(-1)
    outcomes = jnp.where(
        layer.open & reached[:, None], (layer.chances > 0).sum(-1, dtype=jnp.int32), 0
    )
    nodes = (
        layer.to,
        layer.chances,
        kept + grid.size,
        outcomes,
        jnp.where(layer.open, beyond, jnp.inf),
    )
    # One node's window at a time stays in a CPU's cache, and skips the outcomes that it lacks.
    budget = 1 if on_cpu() and grid.size >= 64 else 2**24
    best = functools.partial(_best, _extended(later.values, measure))
    values, actions = map_in_chunks(best, nodes, grid.size, budget)
    means = jnp.where(
        layer.open, (layer.chances * (counts + take(later.mean, layer.to))).sum(-1), -jnp.inf
    )
    # Where the need is out of reach, or the node is, all that is left to play for is the mean.
    plain = means.argmax(1).astype(actions.dtype)[:, None]
    actions = jnp.where(
        (jnp.arange(grid.size) > (high - low)[:, None]) | ~reached[:, None], plain, actions
    )
    missed = (layer.chances * (lost + take(later.lost, layer.to)))[:, 0].sum(-1)
    least, most = jnp.where(used, lost, 1).min(), jnp.where(used, lost, 0).max()
    note = Note(jnp.concatenate([actions, plain], 1), low, least, most, slack)
    return Windows(values, low, high, means.max(1), missed), note


def induct(problem: Unrolled, grid: Grid, measure: Measure) -> tuple[Windows, Parts]:
    """The start's window, without its axis of nodes, and every layer's note."""

    def one(given: tuple[Unrolled, Grid]) -> tuple[Windows, Parts]:
        return _induct(*given, measure)

    return in_turn(one)((problem, grid))


def _induct(problem: Unrolled, grid: Grid, measure: Measure) -> tuple[Windows, Parts]:
    dtype, zero = problem.model.dtype, jnp.zeros(1, jnp.int32)
    above = jnp.arange(grid.size, dtype=dtype)
    values = jnp.where(above > 0, measure.above + measure.slope * above, measure.at)[None]
    last = Windows(values, zero, zero, zero.astype(dtype), zero.astype(dtype))
    first, notes = problem.backward(functools.partial(_backup, measure, grid), last)
    return jax.tree.map(lambda x: x[0], first), notes


def rounding_range(notes: Parts) -> tuple[Scalar, Scalar]:
    """The least and the most, in steps, by which a return exceeds its count; 0 if exact."""
    least, most, slack = (
        gathered(notes, field).sum() for field in ("least_lost", "most_lost", "slack")
    )
    return jnp.where(most > 0, least - 2 * slack, 0), jnp.where(most > 0, most + 2 * slack, 0)
