"""Problems given only as a way to sample them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rlcontrol.core.arrays import as_count, expect_shape, is_integer
from rlcontrol.core.closures import Closure, check_arguments, repeatable, spec
from rlcontrol.core.labels import Labels, summary
from rlcontrol.models.base import AbstractModel
from rlcontrol.objectives import AbstractObjective, FiniteHorizon, check_objective, check_problem


class Simulator(eqx.Module):
    """Two JAX functions in place of a model, for `simulate` and the learners.

    Args:
        reset: `reset(key)` returns a first state: an integer, or any one array.
        step: `step(state, action, key)` returns (next state, reward, terminated). An episode that
            terminates earns nothing more.
        num_actions: Actions are 0, 1, ...
        num_states: If states are integers from 0, how many there are; tables need it.
        allowed: `allowed(state)` returns a mask over the actions.

    Example:
        >>> def step(place, action, key):
        ...     place += jax.random.bernoulli(key, 0.5 * action)
        ...     return place, -1.0, place == 3
        >>> walk = rl.Simulator(lambda key: 0, step, num_actions=2, num_states=4)
        >>> fit = rl.q_learning(walk, rl.Discounted(0.9), updates=20, key=jax.random.key(0))
        >>> fit.policy[:3].tolist()
        [1, 1, 1]
    """

    reset: Closure
    step: Closure
    mask: Closure
    size: int | None = eqx.field(static=True)
    num_actions: int = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)
    example: jax.ShapeDtypeStruct = eqx.field(static=True)

    def __init__(
        self,
        reset: Callable[[Array], Any],
        step: Callable[[Array, Array, Array], tuple[Any, Any, Any]],
        *,
        num_actions: int,
        num_states: int | None = None,
        allowed: Callable[[Array], Any] | None = None,
    ) -> None:
        check_arguments("reset", reset, "key")
        check_arguments("step", step, "state", "action", "key")
        actions = self.num_actions = as_count("num_actions", num_actions)
        self.size = None if num_states is None else as_count("num_states", num_states)
        dtype = self.dtype = np.dtype(jnp.result_type(float))
        key = jax.eval_shape(jax.random.key, 0)
        first = jax.eval_shape(lambda key: jnp.asarray(reset(key)), key)
        if self.size is not None and (first.shape or not is_integer(first)):
            raise ValueError(
                f"With num_states, reset must return one integer, got {first.dtype} of shape "
                f"{first.shape}."
            )
        state = self.example = spec(jnp.int32 if is_integer(first) else first.dtype, *first.shape)

        def checked_step(*arguments: Array) -> tuple[Array, Array, Array]:
            result = step(*arguments)
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise ValueError("step must return (next_state, reward, terminated).")
            moved, reward, ended = map(jnp.asarray, result)
            expect_shape("step's next state", moved, "shaped like reset's", state.shape)
            expect_shape("step's reward", reward, "one number", ())
            expect_shape("step's terminated", ended, "one boolean", ())
            if is_integer(state) and not is_integer(moved):
                raise ValueError(
                    f"reset returns integers, and step {moved.dtype}. Make both the same."
                )
            return moved.astype(state.dtype), reward.astype(dtype), ended.astype(bool)

        def checked_mask(state: Array) -> Array:
            mask = jnp.ones(actions, bool) if allowed is None else jnp.asarray(allowed(state), bool)
            expect_shape("allowed's result", mask, "[A]", (actions,))
            return mask

        self.reset = repeatable("reset", lambda key: jnp.asarray(reset(key), state.dtype), key)
        self.step = repeatable("step", checked_step, state, spec(jnp.int32), key)
        self.mask = Closure(checked_mask, state)

    def __repr__(self) -> str:
        states = (
            f"states of shape {self.example.shape}"
            if self.size is None
            else f"{self.size:,} states"
        )
        return summary(self, states, f"{self.num_actions:,} actions")

    # The rest is what a model would answer, for code that takes either.

    @property
    def num_states(self) -> int:
        if self.size is None:
            raise ValueError(
                "A table needs num_states= in the Simulator. Without it, pass features=."
            )
        return self.size

    @property
    def horizon(self) -> None:
        return None

    @property
    def labels(self) -> Labels:
        return Labels()

    @property
    def terminal(self) -> Bool[Array, " S"]:
        return jnp.zeros(self.num_states, bool)

    @property
    def initial(self) -> Float[Array, " S"]:
        """An estimate, for the history."""
        firsts = jax.vmap(lambda key: self.reset(key))(jax.random.split(jax.random.key(0), 4096))
        return (jnp.bincount(firsts, length=self.num_states) / 4096).astype(self.dtype)

    def allowed_over_time(self) -> Bool[Array, "S A"]:
        masks = jax.vmap(lambda state: self.mask(state))(
            jnp.arange(self.num_states, dtype=jnp.int32)
        )
        return masks | ~masks.any(1, keepdims=True)


Source = AbstractModel | Simulator


def has_table(source: Source) -> bool:
    return not isinstance(source, Simulator) or source.size is not None


def state_example(source: Source) -> jax.ShapeDtypeStruct:
    return source.example if isinstance(source, Simulator) else spec(jnp.int32)


def check_source(source: Any, objective: AbstractObjective) -> None:
    if not isinstance(source, Simulator):
        if hasattr(source, "observation_space"):
            raise ValueError(
                "A Gymnasium environment goes to online.run, or through from_gymnasium."
            )
        return check_problem(source, objective)
    if (
        source.size is None
        and isinstance(objective, FiniteHorizon)
        and objective.terminal_reward is not None
    ):
        raise ValueError("terminal_reward is a table, so it needs num_states= in the Simulator.")
    return check_objective(objective, source.size)
