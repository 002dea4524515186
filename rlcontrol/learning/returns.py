"""λ-returns: temporal-difference errors, summed backwards."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arrays import as_array, as_floats, expect_shape, float_dtype, row, with_row
from rlcontrol.core.checks import fraction


def decayed_sums(terms: Array, decays: Array, reverse: bool) -> Array:
    """S[k] = terms[k] + decays[k] · S[k + 1], or · S[k − 1] if not `reverse`."""

    def step(other: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        total = now[0] + now[1] * other
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(terms[0]), (terms, decays), reverse=reverse)[1]


def lambda_errors(
    rewards: Float[Array, "T *N"],
    ended: Array,
    value_at: Callable[[Any], Array],
    discount: Scalar,
    trace_decay: Any,
    steps: Any,
    own_at: Callable[[Any], Array] | None = None,
) -> Float[Array, "T *N"]:
    """A[t] = δ[t] + γ λ A[t + 1] over the first `steps` steps, and zero once `ended[t]`.

    δ[t] = r[t] + γ value_at(t + 1) − own_at(t), where `own_at` defaults to `value_at`.
    Unlike `decayed_sums`, it looks each value up as it goes, and stops where the episodes did.
    """

    def step(done: Array, carry: tuple) -> tuple:
        later, following, errors = carry
        t = steps - 1 - done
        value = value_at(t)
        error = row(rewards, t) + discount * following - (value if own_at is None else own_at(t))
        total = jnp.where(row(ended, t), 0, error + discount * trace_decay * later)
        return total, value, with_row(errors, t, total)

    if not len(rewards):
        return rewards
    last = value_at(steps)
    begin = (jnp.zeros_like(last), last, jnp.zeros_like(rewards))
    return jax.lax.fori_loop(0, steps, step, begin)[2]


def lambda_returns(
    rewards: Any, values: Any, terminated: Any, *, discount: Any, trace_decay: Any
) -> Float[Array, " T"]:
    """The λ-returns of one episode. A cut bootstraps from the last value; a termination does not.

    Args:
        rewards: [T].
        values: [T + 1]; the estimate for each state passed.
        terminated: [T]; whether the step ended the episode. What follows the first such step is
            padding: it is ignored, and its returns are zero.

    Example:
        >>> ends = [False, True]
        >>> rl.lambda_returns([0, 1], [0, 0, 9], ends, discount=1, trace_decay=0.5).tolist()
        [0.5, 1.0]
    """
    dtype = float_dtype(rewards, values)
    rewards, values = as_floats("rewards", rewards, dtype), as_floats("values", values, dtype)
    terminated = as_array("terminated", terminated)
    expect_shape("rewards", rewards, "[T]", (rewards.size,))
    expect_shape("values", values, "[T + 1]", (rewards.size + 1,))
    expect_shape("terminated", terminated, "[T]", rewards.shape)
    discount = fraction("discount", discount, dtype)
    decay = fraction("trace_decay", trace_decay, dtype)
    return _lambda_returns(rewards, values, terminated, discount, decay)


@jax.jit
def _lambda_returns(
    rewards: Array, values: Array, terminated: Array, discount: Scalar, decay: Scalar
) -> Array:
    ended = jnp.pad(jnp.cumsum(terminated != 0) > 0, (1, 0))
    values, rewards = jnp.where(ended, 0, values), jnp.where(ended[:-1], 0, rewards)
    return values[:-1] + lambda_errors(
        rewards, ended, lambda t: row(values, t), discount, decay, len(rewards)
    )
