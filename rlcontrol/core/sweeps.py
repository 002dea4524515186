"""`vmap` for batches that do not fit in memory, over all devices and hosts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from rlcontrol.core.arithmetic import on_cpu
from rlcontrol.core.arrays import as_count, is_key, is_traced
from rlcontrol.core.batching import map_in_chunks
from rlcontrol.core.closures import Closure, spec
from rlcontrol.core.memory import TooLargeError, device_memory, require_memory, size_of
from rlcontrol.core.progress import progress_bar

_FIRST_GUESS = 4096
# A CPU gains nothing from larger chunks.
_CPU_BUDGET = 2**28


def sweep(
    function: Callable[[Any], PyTree],
    inputs: PyTree,
    *,
    chunk: int | None = None,
    progress: bool | None = None,
) -> PyTree:
    """What `jax.vmap(function)(inputs)` gives, run in chunks and spread over all devices.

    Build the models inside `function`, so that only a chunk of them exists at a time. Under
    `jax.distributed`, every process makes the same call and gets the whole result.

    Args:
        inputs: An array, or a pytree of arrays, with the batch on the first axis.
        chunk: The members that a device takes at a time; by default, as many as fit.
        progress: Whether to show a bar; by default, for long runs in a terminal or notebook.

    Example:
        >>> def profit(price):
        ...     shop = rl.problems.bike_stock(price=price)
        ...     return rl.solve(shop, rl.FiniteHorizon(52)).values[0, 0]
        >>> rl.sweep(profit, jnp.linspace(5, 15, 100), chunk=32).shape
        (100,)
    """
    size = _batch_size(inputs)
    member = jax.tree.map(
        lambda x: spec(x.dtype if is_key(x) else jnp.result_type(x), *x.shape[1:]), inputs
    )
    program = Closure(function, member)
    chunk = None if chunk is None else as_count("chunk", chunk)
    if size == 0 or is_traced((program, inputs)):
        chunk = chunk or _fitting_chunk(program, member, max(size, 1))
        return map_in_chunks(jax.checkpoint(lambda x: program(x)), inputs, 1, chunk)

    result = jax.eval_shape(lambda x: program(x), member)
    if size * size_of(result) > psutil.virtual_memory().total:
        raise TooLargeError(
            f"The results for {size:,} inputs would take {size * size_of(result) / 1e9:,.1f} GB, "
            f"more than this machine has. Have the function return only what you need."
        )
    share = math.ceil(size / jax.process_count())
    members = np.minimum(jax.process_index() * share + np.arange(share), size - 1)
    run = functools.partial(_run_here, program, member, inputs, members, chunk, progress)
    arrays = run() if jax.process_count() == 1 else _on_every_host(run, size)
    if size_of(arrays) < device_memory() / 4:
        arrays = jax.device_put(arrays, jax.local_devices()[0] if jax.process_count() > 1 else None)
    return _with_keys(arrays, result)


def _batch_size(inputs: PyTree) -> int:
    shapes: set[Any] = {getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves(inputs)}
    if len(shapes) != 1 or () in shapes:
        found = sorted(str(shape[0]) if shape else "no axis" for shape in shapes)
        raise ValueError(
            f"inputs must be arrays whose first axes have one length, got lengths {found}. "
            f"Make a list of numbers an array, and a list of models a stack."
        )
    return max(shapes.pop())


def _without_keys(tree: PyTree) -> PyTree:
    """NumPy cannot hold a typed key, so keys travel as their bits."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def _with_keys(tree: PyTree, like: PyTree) -> PyTree:
    def restore(x: Any, example: Any) -> Any:
        return jax.random.wrap_key_data(x, dtype=example.dtype) if is_key(example) else x

    return jax.tree.map(restore, tree, like)


@functools.partial(jax.jit, static_argnums=2)
def _run_chunk(program: Closure, inputs: PyTree, mesh: Mesh | None) -> PyTree:
    def local(program: Closure, inputs: PyTree) -> PyTree:
        return _without_keys(jax.vmap(lambda x: program(x))(inputs))

    if mesh is None:
        return local(program, inputs)
    # Each device runs its own loops; left to the partitioner, they would go in lockstep.
    split = PartitionSpec("members")
    sharded = jax.shard_map(
        local, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )
    return sharded(program, inputs)


def _fitting_chunk(program: Closure, member: PyTree, most: int) -> int:
    """The chunk whose compiled program fits the budget, and divides `most` about evenly."""
    budget = min(_CPU_BUDGET, device_memory() // 4) if on_cpu() else device_memory() // 3
    abstract = jax.tree.map(lambda x: spec(x.dtype, *x.shape), program)

    def even(chunk: float) -> int:
        return math.ceil(most / math.ceil(most / max(int(chunk), 1)))

    def needs(chunk: int) -> float:
        inputs = jax.tree.map(lambda x: spec(x.dtype, chunk, *x.shape), member)
        try:
            use: Any = _run_chunk.lower(abstract, inputs, None).compile().memory_analysis()
        except TooLargeError:
            if chunk == 1:
                raise
            return 8.0 * device_memory()
        return use.temp_size_in_bytes + use.output_size_in_bytes + size_of(inputs)

    chunk = even(_FIRST_GUESS)
    needed = needs(chunk)
    if needed < budget / 16 and chunk < most:
        chunk = even(chunk * budget / 2 / max(needed, 1))
        needed = needs(chunk)
    while needed > budget and chunk > 1:
        smaller = even(0.9 * chunk * budget / needed)
        less = needs(smaller)
        # What the members share does not shrink with the chunk.
        if needed - less < 0.1 * needed and needed < device_memory() / 2:
            break
        chunk, needed = smaller, less
    require_memory(needed, "One member of the sweep", "Make the problem smaller.")
    return chunk


def _run_here(
    program: Closure,
    member: PyTree,
    inputs: PyTree,
    members: np.ndarray,
    chunk: int | None,
    progress: bool | None,
) -> PyTree:
    """The results for `members`, from this process's devices, in NumPy arrays."""
    devices, count = jax.local_devices(), len(members)
    most = math.ceil(count / len(devices))
    step = len(devices) * (min(chunk, most) if chunk else _fitting_chunk(program, member, most))
    mesh = Mesh(np.array(devices), ("members",)) if len(devices) > 1 else None
    if mesh is not None:
        program = jax.device_put(program, NamedSharding(mesh, PartitionSpec()))
    host, results = jax.tree.map(np.asarray, _without_keys(inputs)), None
    with progress_bar(count, "problem", progress if jax.process_index() == 0 else False) as advance:
        for start in range(0, count, step):
            # The last chunk repeats its last member, so that one program serves all.
            rows = members[np.minimum(start + np.arange(step), count - 1)]
            part = _with_keys(jax.tree.map(lambda x, rows=rows: x[rows], host), member)
            if mesh is not None:
                part = jax.device_put(part, NamedSharding(mesh, PartitionSpec("members")))
            try:
                found = jax.device_get(_run_chunk(program, part, mesh))
            except Exception as error:
                error.add_note(
                    f"This came from inputs {rows[0]} to {rows[-1]} of the sweep; batch members "
                    "count from the first of them."
                )
                raise
            if results is None:
                results = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), found)
            for whole, new in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
                whole[start : start + step] = new[: count - start]
            advance(min(step, count - start))
    return results


def _on_every_host(run: Callable[[], PyTree], size: int) -> PyTree:
    def failures(failed: bool) -> np.ndarray:
        return np.flatnonzero(multihost_utils.process_allgather(np.array(failed)))

    try:
        share = run()
    except Exception:
        # The others would wait for this process for ever.
        failures(True)
        raise
    if (failed := failures(False)).size:
        raise RuntimeError(f"The sweep failed in process {failed[0]}; its error is printed there.")

    def gather(mine: np.ndarray) -> np.ndarray:
        pieces = np.array_split(mine, min(len(mine), 1 + mine.nbytes // 2**26))
        whole = np.concatenate([multihost_utils.process_allgather(piece) for piece in pieces], 1)
        return whole.reshape(len(whole) * len(mine), *mine.shape[1:])[:size]

    return jax.tree.map(gather, share)
