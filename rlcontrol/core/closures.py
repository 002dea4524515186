"""Users' functions as pytrees.

As a static argument, a function would hide the values that it closes over from `vmap` and
`grad`, recompile whenever it is made anew, and go stale when what it refers to changes. Traced
once, it is a program (static, compared by content) and its captured arrays (leaves).
"""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend import core
from jaxtyping import Array, PyTree

from rlcontrol.core.arrays import is_key, is_traced

_NEEDS_NUMBERS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class _Program:
    """A jaxpr that equals any other which computes the same."""

    def __init__(self, jaxpr: Any, outputs: PyTree) -> None:
        # Rebuilt, since newer JAX attaches the captured values, and those may be tracers.
        self.jaxpr = core.Jaxpr(
            jaxpr.constvars,
            jaxpr.invars,
            jaxpr.outvars,
            jaxpr.eqns,
            jaxpr.effects,
            jaxpr.debug_info,
        )
        self.tree = jax.tree.structure(outputs)
        text, digest = str(jaxpr), hashlib.sha256(_inner_bytes(jaxpr))
        self.digest = digest.digest() + hashlib.sha256(text.encode()).digest()
        # Without addresses, it is the same in another process.
        digest.update(re.sub(r"0x[0-9a-f]+", "", text).encode())
        self.fingerprint = digest.digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and (self.digest, self.tree) == (
            other.digest,
            other.tree,
        )


def _inner_bytes(jaxpr: Any) -> bytes:
    numbers = (jax.random.key_data(x) if is_key(x) else x for x in _inner_constants(jaxpr))
    return b"".join(np.asarray(x).tobytes() for x in numbers)


def _inner_constants(jaxpr: Any) -> Iterator[Any]:
    """The numbers in a jaxpr, which its printed form rounds or leaves out."""
    operands = [*jaxpr.outvars, *(operand for eqn in jaxpr.eqns for operand in eqn.invars)]
    yield from (operand.val for operand in operands if isinstance(operand, core.Literal))
    for inner in jax.tree.leaves([eqn.params for eqn in jaxpr.eqns]):
        if hasattr(inner, "eqns"):
            yield from getattr(inner, "consts", ())
            yield from _inner_constants(inner)


class Closure(eqx.Module):
    """`function`, for arguments with the shapes and dtypes of `examples`."""

    captured: list[Array]
    program: _Program = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], *examples: PyTree) -> None:
        # The new lambda gets past JAX's cache of traces, which would return a stale one.
        try:
            traced, outputs = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
        except _NEEDS_NUMBERS as error:
            raise ValueError(
                "Your function gets traced arguments, which cannot index a list or a NumPy array, "
                "decide an `if`, or go into NumPy or Python's min and max. Use jnp arrays, "
                "jnp.where and jnp.minimum. The traceback above shows the line."
            ) from error
        self.captured = [c if isinstance(c, jax.Array) else jnp.array(c) for c in traced.consts]
        self.program = _Program(traced.jaxpr, outputs)

    def __call__(self, *args: PyTree) -> Any:
        flat = eval_jaxpr(self.program.jaxpr, self.captured, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.program.tree, flat)

    def _reached(self, argument: int = -1) -> set[int]:
        """The variables that may depend on an argument."""
        # Newer JAX counts the captured values among the inputs.
        inputs = [*self.program.jaxpr.constvars, *self.program.jaxpr.invars][len(self.captured) :]
        reached = {id(inputs[argument])}
        for eqn in self.program.jaxpr.eqns:
            if any(id(operand) in reached for operand in eqn.invars):
                reached.update(map(id, eqn.outvars))
        return reached

    def varies_with(self, argument: int) -> PyTree:
        """For each output, whether it may depend on this argument."""
        reached, outputs = self._reached(argument), self.program.jaxpr.outvars
        return jax.tree.unflatten(self.program.tree, [id(v) in reached for v in outputs])

    def lookups_by_last(self, *args: PyTree) -> list[tuple[Array, int]]:
        """(index, length) wherever the last argument picks one entry of an array.

        JAX clamps an index that is out of range, so that has to be looked for.
        """
        jaxpr, reached, found = self.program.jaxpr, self._reached(), []
        for eqn in jaxpr.eqns:
            if eqn.primitive is core.primitives.dynamic_slice_p:
                array, *indices = eqn.invars
                found += [
                    pair
                    for pair in zip(indices, getattr(array.aval, "shape", ()), strict=False)
                    if id(pair[0]) in reached
                ]
        indices = [index for index, _ in found]
        probe = jaxpr.replace(outvars=indices, invars=jaxpr.invars, constvars=jaxpr.constvars)
        values = eval_jaxpr(probe, self.captured, *jax.tree.leaves(args))
        return [(value, length) for value, (_, length) in zip(values, found, strict=True)]


def repeatable(name: str, function: Callable[..., Any], *examples: PyTree) -> Closure:
    """A function that samples. One that draws from NumPy would repeat its one draw for ever."""
    first, second = (Closure(function, *examples) for _ in range(2))
    pairs = zip(first.captured, second.captured, strict=False)
    known = [(a, b) for a, b in pairs if a is not b and not is_traced((a, b)) and not is_key(a)]
    same = all(np.array_equal(a, b, equal_nan=True) for a, b in known)
    if not same or _inner_bytes(first.program.jaxpr) != _inner_bytes(second.program.jaxpr):
        raise ValueError(
            f"{name} is traced once, and must draw all its noise from its key, with jax.random. It "
            "changes from call to call, as numpy.random would make it."
        )
    return first


def spec(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
    """An example argument."""
    return jax.ShapeDtypeStruct(shape, dtype)


def check_arguments(name: str, function: Any, *arguments: str) -> None:
    """Refuse what cannot be called as `name(*arguments)`."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise ValueError(f"{name} is called as {name}({', '.join(arguments)}): {error}.") from None


def as_params(params: PyTree) -> PyTree:
    """Numbers as JAX arrays: those take a traced index, and are captured, not compiled in."""
    return jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array_like(x) else x, params)


def fingerprints(tree: PyTree) -> np.ndarray:
    """Bytes that stand for the programs of all the functions in a pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Closure))
    found = b"".join(node.program.fingerprint for node in nodes if isinstance(node, Closure))
    return np.frombuffer(found, np.uint8)
