"""`jax.jit` for the programs that a plain call runs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from rlcontrol.core.arithmetic import on_cpu

F = TypeVar("F", bound=Callable[..., Any])

_UNTRACED = get_opaque_trace_state()
# Before JAX 0.12, XLA's fused sums on the CPU get a large sum of sums wrong if it is then
# broadcast, as a quadratic cost is over states and actions. This keeps only its matrix products.
_WITHOUT_FUSED_SUMS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_AFFECTED = jax.__version_info__ < (0, 12)


def compiled(function: F, static_argnums: int) -> F:
    plain = jax.jit(function, static_argnums=static_argnums)
    if not _AFFECTED:
        return plain  # type: ignore
    careful = jax.jit(function, static_argnums=static_argnums, compiler_options=_WITHOUT_FUSED_SUMS)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        # Only the outermost program takes options.
        return (careful if on_cpu() and get_opaque_trace_state() == _UNTRACED else plain)(*args)

    return call  # type: ignore
