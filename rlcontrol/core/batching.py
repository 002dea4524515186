"""What `jax.vmap` does to a loop.

Left alone, `vmap` moves the batch inside the loop, so each step streams every member through
memory. A CPU is several times faster when it finishes one member, in cache, before the next.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from rlcontrol.core.arithmetic import on_cpu
from rlcontrol.core.memory import require_memory, size_of

In = TypeVar("In")
Out = TypeVar("Out")


def in_turn(
    function: Callable[[In], Out],
    *,
    member: Callable[[In], Out] | None = None,
    together: Callable[[In], bool] = lambda _: False,
    chunk: int = 1,
) -> Callable[[In], Out]:
    """`function`, with a batching rule that takes the members one by one on a CPU.

    Args:
        function: Takes one pytree of arrays, and closes over none.
        member: The same function, tuned for being one of many.
        together: Given which leaves are batched, whether plain `vmap` is faster.
        chunk: How many members to take at a time, if one is too small to keep a core busy.
    """

    def wrap(single: Callable[[In], Out], batch: int) -> Callable[[In], Out]:
        wrapped = custom_vmap(single)

        @wrapped.def_vmap
        def _(size: int, is_batched: list, argument: In) -> tuple[Out, PyTree]:
            batched, shared = eqx.partition(argument, is_batched[0])
            step = chunk if on_cpu() and not together(is_batched[0]) else size
            one = wrap(member or function, batch * size) if step == 1 < size else function
            result = map_in_chunks(lambda part: one(eqx.combine(part, shared)), batched, 1, step)
            require_memory(
                batch * size_of(result),
                f"The results for a batch of {batch * size:,}",
                "Use rlcontrol.sweep with a function that returns only what you need.",
            )
            return result, jax.tree.map(lambda _: True, result)

        return wrapped

    return wrap(function, 1)


@custom_vmap
def anywhere(flags: Array) -> Array:
    """Whether any flag is set in the whole batch, so that a branch on it stays a branch."""
    return jnp.any(flags)


@anywhere.def_vmap
def _anywhere_batch(_: int, __: list, flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def map_in_chunks(function: Callable[[In], Out], inputs: In, cost: int, budget: int = 2**20) -> Out:
    """`vmap(function)(inputs)`, with about `budget / cost` members in memory at a time."""
    chunk = max(1, budget // max(cost, 1))
    if chunk == 1 < len(jax.tree.leaves(inputs)[0]):
        return jax.lax.map(function, inputs)
    return in_chunks(jax.vmap(function), inputs, chunk)


def in_chunks(function: Callable[[In], Out], inputs: In, chunk: int) -> Out:
    """`function(inputs)` for one that treats each row by itself, at most `chunk` rows at a time."""
    size = len(jax.tree.leaves(inputs)[0])
    if size <= chunk:
        return function(inputs)
    chunk = math.ceil(size / math.ceil(size / chunk))

    def fill(index: Array, results: Out) -> Out:
        # The last chunk overlaps the one before, which saves compiling for a remainder.
        start = jnp.minimum(index * chunk, size - chunk)
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, chunk), inputs)
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, results, function(part))

    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[:chunk], inputs))
    empty = jax.tree.map(lambda s: jnp.zeros((size, *s.shape[1:]), s.dtype), shapes)
    return jax.lax.fori_loop(0, math.ceil(size / chunk), fill, empty)


def fold(term: Callable[[Array], Out], count: int, unroll: int = 16) -> Out:
    """Σ term(k) for k below `count`, one at a time, so that the terms are never all in memory."""

    def join(total: Out, index: Array) -> Out:
        return jax.tree.map(jnp.add, total, term(index))

    if count <= unroll:
        return functools.reduce(join, map(np.int32, range(1, count)), term(np.int32(0)))  # type: ignore
    zero = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(term, np.int32(0)))
    step = jax.checkpoint(lambda total, index: (join(total, index), None))
    return jax.lax.scan(
        step, zero, jnp.arange(count, dtype=jnp.int32), unroll=1 if on_cpu() else 16
    )[0]


def over_all_pairs(function: Callable[[Array, Array], Out], firsts: Array, seconds: Array) -> Out:
    """`function` for each row of `firsts` with each of `seconds`, as [firsts, seconds, ...].

    One flat batch, since nested ones broadcast users' sums, which `compiling` explains is unsafe.
    """
    index = jnp.arange(len(firsts) * len(seconds))
    found = jax.vmap(function)(firsts[index // len(seconds)], seconds[index % len(seconds)])
    return jax.tree.map(lambda x: x.reshape(len(firsts), len(seconds), *x.shape[1:]), found)
