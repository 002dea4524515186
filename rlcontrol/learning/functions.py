"""Parametric functions of (t, state), in place of a table."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from rlcontrol.core.batching import map_in_chunks
from rlcontrol.core.closures import Closure, check_arguments, spec
from rlcontrol.learning.arena import Arena
from rlcontrol.sampling.rollouts import Paths
from rlcontrol.sampling.simulators import Source, state_example


class Function(eqx.Module):
    """`scale · network(features(t, state))`. Call it as `function(t, state)`."""

    apply: Closure
    parameters: PyTree
    scale: Any
    example: jax.ShapeDtypeStruct = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        name: str,
        network: Any,
        features: Callable | None,
        source: Source,
        shape: tuple[int, ...],
    ) -> "Function":
        """Without a network it is linear, from zero. Without features, it gets the state itself."""
        if features is not None:
            check_arguments("features", features, "t", "state")
        time, state = spec(jnp.int32), state_example(source)

        def inputs(t: Array, state: Array) -> Array:
            return jnp.asarray(
                state if features is None else features(t, state), source.dtype
            ).ravel()

        if network is None:
            network = _Linear(
                jnp.zeros((*shape, jax.eval_shape(inputs, time, state).size), source.dtype)
            )
        parameters, rest = eqx.partition(network, eqx.is_inexact_array)

        def apply(parameters: PyTree, t: Array, state: Array) -> Array:
            found = jnp.asarray(eqx.combine(parameters, rest)(inputs(t, state)), source.dtype)
            if found.shape != shape and (shape or found.size != 1):
                raise ValueError(
                    f"{name} must return {f'{shape[0]} logits' if shape else 'one value'}, got "
                    f"shape {found.shape}."
                )
            return found.reshape(shape)

        return cls(
            Closure(apply, parameters, time, state), parameters, jnp.ones((), source.dtype), state
        )

    def __call__(self, t: Any, state: Any) -> Array:
        return self.scale * self.apply(
            self.parameters, jnp.asarray(t, jnp.int32), jnp.asarray(state, self.example.dtype)
        )

    def of_many(self, t: Array, states: Array) -> Array:
        return jax.vmap(lambda state: self(t, state))(states)


class _Linear(eqx.Module):
    weights: Array

    def __call__(self, features: Array) -> Array:
        return (self.weights * features).sum(-1)


def tabulated(function: Callable[[Any, Any], Array], arena: Arena) -> Array:
    states = jnp.arange(arena.source.num_states, dtype=jnp.int32)

    def at(t: Array) -> Array:
        return map_in_chunks(lambda state: function(t, state), states, 1, 2**14)

    return (
        jax.lax.map(at, jnp.arange(arena.length, dtype=jnp.int32))
        if arena.timed
        else at(jnp.int32(0))
    )


def summed_gradient(
    score: Callable[..., Array], parameters: PyTree, arena: Arena, paths: Paths, weights: Array
) -> PyTree:
    """Σ weight · ∇score(parameters, t, state, action) over the steps that were taken."""

    def add(total: PyTree, times: Array, cut: Callable, counted: Array) -> PyTree:
        def objective(parameters: PyTree) -> Array:
            over_episodes = jax.vmap(lambda *x: score(parameters, *x), (None, 0, 0))
            scores = jax.vmap(over_episodes)(times, cut(paths.states), cut(paths.actions))
            return jnp.where(counted, cut(weights) * scores, 0).sum()

        return jax.tree.map(jnp.add, total, jax.grad(objective)(parameters))

    group = min(arena.length, -(-2048 // arena.episodes))
    return arena.in_groups(paths, group, add, jax.tree.map(jnp.zeros_like, parameters))
