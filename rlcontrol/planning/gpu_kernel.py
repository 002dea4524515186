"""When a batch goes to the Triton kernel, and how it gets there."""

import functools
import importlib.util
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from rlcontrol.models.kernels import Values
from rlcontrol.planning.backup import Greedy, Lookahead, Problem, tie_share

# Half of the registers of one multiprocessor.
_MOST_BYTES = 2**17

Induction = Callable[[Lookahead, Values], tuple[Array, Array]]


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _bytes(states: int, actions: int, dtype: Any) -> int:
    return _padded(states) ** 2 * _padded(actions) * dtype.itemsize


def available() -> bool:
    """The kernel has not been timed on a GPU, so it runs only on request."""
    return (
        os.environ.get("RLCONTROL_GPU_KERNEL") == "1"
        and jax.default_backend() == "gpu"
        and importlib.util.find_spec("jax_triton") is not None
    )


def serves(problem: Problem) -> bool:
    model = problem.model
    return (
        available()
        and type(problem.choice) is Greedy
        and not problem.varies
        and _bytes(model.num_states, model.num_actions, model.dtype) <= _MOST_BYTES
    )


def when_batched(plain: Induction, horizon: int) -> Induction:
    """`plain`, which gives values and actions [T, S], with the kernel as its batching rule."""
    wrapped = custom_vmap(plain)

    @wrapped.def_vmap
    def _(size: int, batched: list, *arguments: Any) -> tuple[tuple, tuple]:
        flags, axes = batched[0], jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        shared = not any(jax.tree.leaves(flags.kernel))
        kernel = arguments[0].kernel
        matrix = (
            kernel.matrix() if shared else jax.vmap(type(kernel).matrix, (axes[0].kernel,))(kernel)
        )
        rest = jax.vmap(
            lambda x, final: (x.rewards, x.terminal.astype(jnp.int32), final, 1 - x.complement),
            axes,
            axis_size=size,
        )(*arguments)
        return _flat(horizon)(matrix, *rest), (True, True)

    return wrapped


@functools.cache
def _flat(horizon: int) -> Callable[..., tuple[Array, Array]]:
    """The kernel on one batch axis. Further ones are folded into it."""

    @custom_vmap
    def flat(matrix: Array, rewards: Array, *others: Array) -> tuple[Array, Array]:
        size, actions, states = rewards.shape
        results = [
            jax.ShapeDtypeStruct((size, horizon, states), x) for x in (rewards.dtype, jnp.int32)
        ]
        found = launch(
            (matrix, rewards, *others),
            results,
            min(max(_bytes(states, actions, rewards.dtype) // 2**13, 1), 8),
            states=states,
            actions=actions,
            horizon=horizon,
            padded_states=_padded(states),
            padded_actions=_padded(actions),
            shared_transitions=matrix.ndim == 3,
            tie=tie_share(rewards.dtype),
        )
        return tuple(found)

    @flat.def_vmap
    def _(size: int, batched: list, *arrays: Array) -> tuple[tuple, tuple]:
        matrix, *rest = (x if flag else x[None] for x, flag in zip(arrays, batched, strict=True))
        lead = (size, rest[0].shape[1])

        def merged(array: Array) -> Array:
            inner = array.shape[2:]
            return jnp.broadcast_to(array, lead + inner).reshape(math.prod(lead), *inner)

        if matrix.ndim == 4:
            matrix = merged(matrix[:, None]) if batched[0] else matrix[0]
        else:
            matrix = merged(matrix)
        found = flat(matrix, *map(merged, rest))
        return tuple(x.reshape(*lead, *x.shape[1:]) for x in found), (True, True)

    return flat


def launch(arrays: tuple[Array, ...], results: list, warps: int, **sizes: Any) -> Any:
    import jax_triton  # type: ignore

    from rlcontrol.planning.triton_induction import induction

    return jax_triton.triton_call(
        *arrays,
        kernel=induction,
        out_type=results,
        grid=results[0].shape[0],
        num_warps=warps,
        **sizes,
    )
