"""Policies: tables of actions or of probabilities, and objects with a memory."""

from typing import Any, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from rlcontrol.core.arrays import as_array, as_floats, as_indices, is_integer, row
from rlcontrol.core.checks import Fault
from rlcontrol.models.validation import normalised


@runtime_checkable
class MemoryPolicy(Protocol):
    """A policy that depends on the history. Its methods handle one episode, in JAX.

    Example:
        >>> class Alternate:
        ...     init = lambda self, state: 0
        ...     act = lambda self, memory, t, state, key: memory
        ...     update = lambda self, memory, *step: 1 - memory
        >>> arms, key = rl.MDP([[[1], [1]]], [[0, 1]]), jax.random.key(0)
        >>> rl.simulate(arms, Alternate(), rl.FiniteHorizon(3), episodes=1, key=key).actions.tolist()
        [[0, 1, 0]]
    """

    def init(self, state: Array) -> PyTree:
        """The memory at the start."""

    def act(self, memory: Any, t: Array, state: Array, key: Array) -> Any:
        """The action to take."""

    def update(
        self, memory: Any, t: Array, state: Array, action: Array, reward: Array, next_state: Array
    ) -> PyTree:
        """The memory after a step."""


def as_table(policy: Any, model: Any, horizon: int | None) -> Array:
    """Actions as int32 or probabilities in the model's dtype, with the shape checked."""
    if isinstance(policy, MemoryPolicy):
        raise ValueError("A policy with a memory has no table of values. Use simulate for it.")
    if callable(policy):
        raise ValueError(
            "policy must be an array, got a function. Tabulate it: jax.vmap(f)(jnp.arange(S))."
        )
    if hasattr(policy, "policy"):
        raise ValueError(
            f"policy must be an array, got a {type(policy).__name__}: pass its .policy."
        )
    if isinstance(policy, dict) or (
        isinstance(policy, list) and any(isinstance(x, str) for x in policy)
    ):
        raise ValueError(
            "policy must hold action numbers, one for each state: "
            "model.action_labels.index(name) gives one."
        )
    table = as_array("policy", policy)
    states, actions = model.num_states, model.num_actions
    one = (states,) if is_integer(table) else (states, actions)
    if table.dtype == bool or table.shape not in (one, (horizon, *one)):
        timed, one_short = ("", ""), table.shape in ((states - 1,), (horizon, states - 1))
        if horizon is not None:
            timed = (
                f" or [T, S] = {(horizon, states)}",
                f" or [T, S, A] = {(horizon, states, actions)}",
            )
        raise ValueError(
            f"policy must be integer actions [S] = {(states,)}{timed[0]}, or float probabilities "
            f"[S, A] = {(states, actions)}{timed[1]}; got {table.dtype} of shape {table.shape}. "
            f"The dtype decides which it is, and only a finite horizon allows a time axis."
            + " A model's added end state needs an entry too."
            * one_short
        )
    if is_integer(table):
        return as_indices("policy", table)
    return as_floats("policy", table, model.dtype)


def has_time_axis(table: Array) -> bool:
    return table.ndim == (2 if is_integer(table) else 3)


def at_time(table: Array, t: Any) -> Array:
    return row(table, t) if has_time_axis(table) else table


def weigh(table: Array, numbers: Array) -> Array:
    """Σ_a π(a | s) x(s, a)."""
    if is_integer(table):
        chosen = table[..., None] == jnp.arange(numbers.shape[-1])
        return jnp.where(chosen, numbers, 0).sum(-1)
    return (table * numbers).sum(-1)


def validated(table: Array, model: Any) -> tuple[Array, list[Fault]]:
    """The table with rows normalised and terminal states filled in, and what is wrong with it."""
    allowed = model.allowed_over_time()
    timed = has_time_axis(table) or allowed.ndim == 3
    axes = ["time", "state"] if timed else ["state"]
    place = "at time {time} in state {state}" if timed else "in state {state}"
    live = ~model.terminal
    if is_integer(table):
        outside = (table < 0) | (table >= model.num_actions)
        message = f"policy takes action {{action}} {place}, outside 0..{model.num_actions - 1}."
        shape = jnp.broadcast_shapes(table.shape, allowed.shape[:-1])
        faults = [Fault(jnp.broadcast_to(outside & live, shape), message, axes, action=table)]
        table = jnp.where(outside, 0, table)
        forbidden, action = weigh(table, allowed) == 0, table
    else:
        name = "policy " + (place if has_time_axis(table) else "in state {state}")
        table, rows = normalised(table, jnp.arange(model.num_actions) == 0)
        faults = rows.faults(name, axes[1 - table.ndim :], live)
        wasted: Bool[Array, "... S A"] = (table > 0) & ~allowed
        forbidden, action = wasted.any(-1), wasted.argmax(-1)
    message = f"policy takes action {{action}} {place}, where it is not allowed."
    return table, [
        *faults,
        Fault(forbidden & live, message, axes, action=action),
    ]
