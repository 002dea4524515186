"""Random models, for tests and benchmarks."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rlcontrol.core.arrays import as_count, as_key
from rlcontrol.core.draws import drawn
from rlcontrol.core.memory import require_memory
from rlcontrol.models.dense import MDP


def garnet(num_states: int, num_actions: int, branching: int | None = None, *, key: Array) -> MDP:
    """A random model with rewards uniform on [0, 1).

    Args:
        branching: How many next states each pair can reach; by default all. Their probabilities
            are uniform on the simplex.

    Example:
        >>> keys = jax.random.split(jax.random.key(0), 100)
        >>> jax.vmap(lambda key: rl.problems.garnet(10, 3, key=key))(keys).transitions.shape
        (100, 10, 3, 10)
    """
    states, actions = as_count("num_states", num_states), as_count("num_actions", num_actions)
    branching = states if branching is None else as_count("branching", branching)
    if branching > states:
        raise ValueError(f"branching is {branching}, but there are only {states} states.")
    require_memory(12 * states * actions * states, "This dense model", "Use a SparseMDP.")
    return MDP(*_draw(as_key(key), states, actions, branching))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _draw(key: Array, states: int, actions: int, branching: int) -> tuple[Array, Array]:
    weight_key, support_key, reward_key = jax.random.split(key, 3)
    # The floor keeps a draw of exactly zero from emptying a row.
    weights = jnp.maximum(
        drawn(jax.random.exponential, weight_key, (states, actions, branching), float), 1e-7
    )
    weights /= weights.sum(-1, keepdims=True)
    if branching < states:
        ranks = drawn(jax.random.uniform, support_key, (states, actions, states), jnp.float32)
        support = jax.lax.top_k(ranks, branching)[1]
        empty = jnp.zeros((states, actions, states), weights.dtype)
        weights = jnp.put_along_axis(empty, support, weights, -1, inplace=False)
    return weights, drawn(jax.random.uniform, reward_key, (states, actions), float)
