"""Policies as they act in many episodes at once."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from rlcontrol.core.arrays import is_integer, take
from rlcontrol.core.checks import Fault
from rlcontrol.core.closures import Closure, check_arguments, spec
from rlcontrol.policies import MemoryPolicy, as_table, at_time, has_time_axis, validated
from rlcontrol.sampling.categorical import AbstractRows, CumulativeRows, random_bits, rows_for
from rlcontrol.sampling.simulators import Source, state_example


class AbstractActor(eqx.Module):
    """The methods of a `MemoryPolicy`, with an axis of episodes in every argument but t and key."""

    def init(self, states: Array) -> PyTree:
        return None

    @abc.abstractmethod
    def act(self, memory: PyTree, t: Array, states: Array, key: Array) -> Array: ...

    def update(self, memory: PyTree, t: Array, *transition: Array) -> PyTree:
        return memory


class Deterministic(AbstractActor):
    table: Array

    def act(self, memory: PyTree, t: Array, states: Array, key: Array) -> Array:
        return take(at_time(self.table, t), states)


class Randomised(AbstractActor):
    rows: AbstractRows
    timed: bool = eqx.field(static=True)

    def act(self, memory: PyTree, t: Array, states: Array, key: Array) -> Array:
        def draw(state: Array, bits: Array) -> Array:
            return self.rows.draw((t, state) if self.timed else (state,), bits)

        return jax.vmap(draw)(states, random_bits(key, len(states)))


def drawing_from(probabilities: Array) -> Randomised:
    """An actor for one round."""
    return Randomised(CumulativeRows(probabilities), has_time_axis(probabilities))


class _Memoryless:
    def __init__(self, function: Any) -> None:
        check_arguments("policy", function, "t", "state", "key")
        self.function = function

    def init(self, state: Array) -> None:
        return None

    def act(self, memory: None, t: Array, state: Array, key: Array) -> Any:
        return self.function(t, state, key)

    def update(self, *_: Any) -> None:
        return None


class Remembering(AbstractActor):
    """A user's policy with a memory. It may be any object, so its methods are traced here."""

    begin: Closure
    choose: Closure
    remember: Closure

    def __init__(self, policy: Any, source: Source) -> None:
        if isinstance(policy, type):
            raise ValueError(f"policy is a class; pass an instance, such as {policy.__name__}().")
        index, place, reward = spec(jnp.int32), state_example(source), spec(source.dtype)
        key = jax.eval_shape(jax.random.key, 0)
        first = jax.eval_shape(lambda state: policy.init(state), place)
        later = jax.eval_shape(
            lambda *x: policy.update(*x), first, index, place, index, reward, place
        )
        if _shapes(first) != _shapes(later):
            raise ValueError(
                f"The policy's update must return a memory shaped like its init's: got "
                f"{_shapes(later)} and {_shapes(first)}."
            )
        # A memory that starts as 0 and then adds up rewards is a float all along.
        memory = jax.tree.map(lambda a, b: spec(jnp.result_type(a, b), *a.shape), first, later)

        def conform(new: PyTree) -> PyTree:
            return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), new, memory)

        def choose(*arguments: Any) -> Array:
            action = jnp.asarray(policy.act(*arguments))
            if action.ndim or not (is_integer(action) or action.dtype == bool):
                raise ValueError(
                    f"The policy's act must return one integer action, got {action.dtype} of "
                    f"shape {action.shape}."
                )
            return action.astype(jnp.int32)

        self.begin = Closure(lambda state: conform(policy.init(state)), place)
        self.choose = Closure(choose, memory, index, place, key)
        self.remember = Closure(
            lambda *x: conform(policy.update(*x)), memory, index, place, index, reward, place
        )

    def init(self, states: Array) -> PyTree:
        return jax.vmap(lambda state: self.begin(state))(states)

    def act(self, memory: PyTree, t: Array, states: Array, key: Array) -> Array:
        keys = jax.random.split(key, len(states))
        return jax.vmap(lambda m, state, key: self.choose(m, t, state, key))(memory, states, keys)

    def update(self, memory: PyTree, t: Array, *transition: Array) -> PyTree:
        return jax.vmap(lambda m, *x: self.remember(m, t, *x))(memory, *transition)


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape, tree)


def as_behaviour(policy: Any, model: Source, horizon: int | None) -> Array | Remembering:
    """Any policy, as a pytree of arrays."""
    if hasattr(policy, "check_fits"):
        policy.check_fits(model, horizon)
    if (
        callable(policy)
        and not isinstance(policy, type)
        and (isinstance(policy, AbstractActor) or not isinstance(policy, MemoryPolicy))
    ):
        policy = _Memoryless(policy)
    if isinstance(policy, MemoryPolicy):
        return Remembering(policy, model)
    return as_table(policy, model, horizon)


def actor_for(
    behaviour: Array | Remembering, model: Source, draws: int
) -> tuple[AbstractActor, list[Fault]]:
    if isinstance(behaviour, Remembering):
        return behaviour, []
    table, faults = validated(behaviour, model)
    if is_integer(table):
        return Deterministic(table), faults
    return Randomised(rows_for(table, draws), has_time_axis(table)), faults
