"""Refusing bad input and unproved answers, in a plain call and under any transformation.

A check yields `Fault`s: masks with a message. With concrete arrays, the first that holds is
raised at once. Under a transformation, they become one guard that raises at run time.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, PyTree

from rlcontrol.core.arrays import as_scalar, is_key, is_traced
from rlcontrol.core.compiling import compiled
from rlcontrol.core.labels import Labels, labels_in

T = TypeVar("T")


class ConvergenceError(RuntimeError):
    """A solver could not prove its answer to the tolerance asked for, or training diverged.

    Example:
        >>> try:
        ...     rl.solve(rl.problems.bike_stock(), rl.Discounted(0.99), tol=1e-20)
        ... except rl.ConvergenceError as error:
        ...     print(error)
        The solve did not converge: ...
    """


class Fault(eqx.Module):
    """Something that must hold nowhere.

    Args:
        where: True at each place that is wrong.
        message: A format string over `axes` (the first such place) and `details` (taken there).
        axes: A name for each axis of `where`.
        kind: The exception that a plain call raises.
        details: Numbers, or arrays shaped like `where`.
    """

    where: Array
    details: dict[str, Array]
    message: str = eqx.field(static=True)
    axes: tuple[str, ...] = eqx.field(static=True)
    kind: type[Exception] = eqx.field(static=True)
    labels: Labels

    def __init__(
        self,
        where: Any,
        message: str,
        axes: Sequence[str] = (),
        kind: type[Exception] = ValueError,
        labels: Labels | None = None,
        **details: Any,
    ) -> None:
        self.where, self.message, self.axes, self.kind = where, message, tuple(axes), kind
        self.labels = labels or Labels()
        self.details = {name: _with_rank(value, np.ndim(where)) for name, value in details.items()}

    def restated(self, prefix: str = "", labels: Labels | None = None, **details: Any) -> "Fault":
        labels = self.labels if self.labels != Labels() else labels
        return Fault(
            self.where,
            prefix + self.message,
            self.axes,
            self.kind,
            labels,
            **details,
            **self.details,
        )

    def error(self) -> Exception:
        """The exception for the first place that is wrong."""
        where, *details = np.broadcast_arrays(self.where, *self.details.values())
        place = tuple(int(i) for i in np.unravel_index(np.argmax(where), where.shape))
        member = place[: len(place) - len(self.axes)]
        fields = dict(zip(self.axes, place[len(member) :], strict=True))
        found = {name: d[place].item() for name, d in zip(self.details, details, strict=True)}
        text = self.message.format(
            **{k: self.labels.describe(k, x) for k, x in (fields | found).items()}
        )
        if member:
            text += f" (Batch member {', '.join(map(str, member))}.)"
        return self.kind(text)


def _with_rank(value: Any, rank: int) -> Any:
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    return value.reshape((1,) * (rank - value.ndim) + value.shape)


def raise_first(faults: Sequence[Fault]) -> None:
    for fault in faults:
        if np.asarray(fault.where).any():
            raise fault.error()


def any_fault(faults: Sequence[Fault]) -> Array:
    return functools.reduce(jnp.logical_or, [jnp.any(f.where) for f in faults], jnp.array(False))


def _raise_at_run_time(faults: Sequence[Fault]) -> np.int32:
    raise_first(jax.tree.map(np.asarray, faults))
    return np.int32(1)


@custom_vmap
def _guard(faults: list[Fault]) -> Array:
    """One, once no fault holds in the whole batch."""
    one = jnp.ones((), jnp.int32)
    report = functools.partial(jax.pure_callback, _raise_at_run_time, one)
    return jax.lax.cond(any_fault(faults), report, lambda _: one, faults)


@_guard.def_vmap
def _guard_batch(_: int, batched: list, faults: list[Fault]) -> tuple[Array, bool]:
    # A batched `cond` would run the callback every time, so the batch gets a single one.
    return _guard(jax.tree.map(lambda x, b: x if b else x[None], faults, batched[0])), False


_compiled_guard = jax.jit(_guard)


def _depend_on(passed: Array, leaf: Any) -> Any:
    if not eqx.is_array(leaf) or is_key(leaf):
        return leaf
    leaf = jnp.asarray(leaf)
    if jnp.issubdtype(leaf.dtype, jnp.inexact):
        return leaf * passed.astype(leaf.dtype)
    # XLA would fold a product with a constant zero, and lose the guard.
    return leaf ^ (1 - passed).astype(leaf.dtype)


_collector: contextvars.ContextVar[tuple[Any, list[Fault]]] = contextvars.ContextVar("collector")


@contextlib.contextmanager
def collecting() -> Iterator[list[Fault]]:
    """Gather the faults of the checks inside, for the caller to enforce or to drop."""
    faults: list[Fault] = []
    token = _collector.set((get_opaque_trace_state(), faults))
    try:
        yield faults
    finally:
        _collector.reset(token)


def _collected(faults: Sequence[Fault]) -> bool:
    """Hand the faults to the collector, if they can leave the trace that they were made in."""
    trace, collector = _collector.get((None, None))
    if collector is None or trace != get_opaque_trace_state():
        return False
    collector.extend(faults)
    return True


def enforce(result: T, faults: Sequence[Fault]) -> T:
    """Return `result` if no fault holds."""
    if not is_traced(faults):
        raise_first(faults)
        return result
    if _collected(faults):
        return result
    # JAX drops what nothing depends on, so every output, and with it every tangent, must.
    passed = _compiled_guard(jax.lax.stop_gradient(list(faults)))
    return jax.tree.map(functools.partial(_depend_on, passed), result)


def checked(function: Callable[..., tuple[T, Sequence[Fault]]]) -> Callable[..., T]:
    """Compile a function that returns a result and its faults, and enforce them.

    Positional arguments are pytrees of arrays; keyword arguments are static. Messages use any
    labels among the arguments.
    """

    def labelled(args: PyTree, static: Any) -> tuple[T, list[Fault]]:
        result, faults = function(*args, **dict(static))
        labels = labels_in(args)
        return result, [fault.restated(labels=labels) for fault in faults]

    @functools.partial(compiled, static_argnums=1)
    def plain(args: PyTree, static: tuple) -> tuple[T, Sequence[Fault], Array]:
        result, faults = labelled(args, static)
        return result, faults, any_fault(faults)

    @functools.partial(jax.jit, static_argnums=1)
    def guarded(args: PyTree, static: tuple) -> T:
        return enforce(*labelled(args, static))

    @functools.wraps(function)
    def call(*args: Any, **static: Any) -> T:
        if _collected([]):
            return enforce(*labelled(jax.tree.map(jnp.asarray, args), static))
        if is_traced(args):
            return guarded(args, tuple(static.items()))
        result, faults, failed = plain(args, tuple(static.items()))
        return enforce(result, faults) if faults and (is_traced(failed) or failed) else result

    return call


def number(name: str, value: Any, valid: Callable[[Any], Any], rule: str, dtype: Any = None) -> Any:
    """One float for which `valid` holds; `rule` says so in words."""
    value = as_scalar(name, value, dtype)
    fault = Fault(~valid(value), f"{name} must be {rule}, got {{value:.9g}}.", value=value)
    return enforce(value, [fault])


def finite(name: str, value: Any, dtype: Any = None) -> Any:
    return number(name, value, lambda x: abs(x) < np.inf, "finite", dtype)


def positive(name: str, value: Any, dtype: Any = None) -> Any:
    return number(name, value, lambda x: (x > 0) & (x < np.inf), "positive and finite", dtype)


def not_negative(name: str, value: Any, dtype: Any = None) -> Any:
    return number(name, value, lambda x: (x >= 0) & (x < np.inf), "finite and not negative", dtype)


def fraction(name: str, value: Any, dtype: Any = None) -> Any:
    return number(name, value, lambda x: (x >= 0) & (x <= 1), "between 0 and 1", dtype)


def not_finite(name: str, array: Any, axes: Sequence[str], advice: str = "") -> Fault:
    """The fault of an array that holds NaN or an infinity."""
    place = ", ".join(f"{axis} {{{axis}}}" for axis in axes)
    message = f"{name} must be finite, got {{value}} at {place}.{advice}"
    return Fault(~(abs(array) < np.inf), message, axes, value=array)


def without_derivative(tree: T, message: str) -> T:
    """Refuse to differentiate with respect to `tree`, where JAX would return a wrong zero."""

    @jax.custom_jvp
    def same(tree: T) -> T:
        return tree

    @same.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise ValueError(message)

    return same(tree) if is_traced(tree) else tree
