"""Objectives: what to maximise."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arrays import as_array, as_count, as_floats, expect_shape, is_traced
from rlcontrol.core.checks import Fault, enforce, not_finite
from rlcontrol.core.labels import brief
from rlcontrol.models.base import check_horizon, check_model


def discount_weights(complement: Scalar, times: Any) -> Array:
    """γ^t, from 1 − γ."""
    return jnp.where(times == 0, 1, jnp.exp(times * jnp.log1p(-complement)))


class AbstractObjective(eqx.Module):
    """A way to add up rewards."""

    # 1 − γ, since float32 cannot hold a discount near 1 to the digits that matter.
    complement: eqx.AbstractVar[Scalar]

    @property
    def discount(self) -> Scalar:
        return 1 - self.complement

    def weights(self, times: Any) -> Array:
        """γ^t."""
        return discount_weights(self.complement, times)

    def astype(self, dtype: Any) -> Self:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self)


class FiniteHorizon(AbstractObjective):
    """Maximise E[Σ_{t<T} γ^t r_t + γ^T g(s_T)].

    Args:
        horizon: The number of decisions, T.
        terminal_reward: g, one number for each state; zero by default.
        discount: γ, from 0 to 1.

    Example:
        >>> rl.FiniteHorizon(52, terminal_reward=[0.0, 1.0]).horizon
        52
    """

    horizon: int = eqx.field(static=True)
    terminal_reward: Float[Array, " S"] | None
    complement: Scalar

    def __init__(self, horizon: int, *, terminal_reward: Any = None, discount: Any = 1.0) -> None:
        self.horizon = as_count("horizon", horizon, least=0)
        discount = _wide("discount", discount)
        message = "discount must be between 0 and 1, got {value:.12g}."
        faults = [Fault(~((discount >= 0) & (discount <= 1)), message, value=discount)]
        if terminal_reward is not None:
            terminal_reward = _wide("terminal_reward", terminal_reward)
            if terminal_reward.ndim == 0:
                raise ValueError("terminal_reward must be [state], got a single number.")
            advice = " To rule out a final state, give it a large finite penalty."
            faults.append(not_finite("terminal_reward", terminal_reward, ["state"], advice))
        self.terminal_reward, self.complement = enforce((terminal_reward, 1 - discount), faults)

    def final_values(self, num_states: int) -> Float[Array, " S"]:
        if self.terminal_reward is None:
            return jnp.zeros(num_states, self.complement.dtype)
        return self.terminal_reward

    def idle_values(self, num_states: int) -> Float[Array, "T+1 S"]:
        """The values of staying put and earning nothing, as in a terminal state."""
        left = jnp.arange(self.horizon, -1, -1)[:, None]
        return self.weights(left) * self.final_values(num_states)

    def __repr__(self) -> str:
        ending = "" if self.terminal_reward is None else ", with a terminal reward"
        return f"FiniteHorizon({self.horizon}, discount={brief(self.discount, 10)}{ending})"


class Discounted(AbstractObjective):
    """Maximise E[Σ_t γ^t r_t] over an unending run.

    Args:
        discount: γ, at least 0 and below 1.
        complement: 1 − γ, in place of `discount`. A traced float32 discount is already rounded,
            so sweep or differentiate this when γ is near 1.

    Example:
        >>> float(rl.Discounted(complement=0.25).discount)
        0.75
    """

    complement: Scalar

    def __init__(self, discount: Any = None, *, complement: Any = None) -> None:
        if (discount is None) == (complement is None):
            raise ValueError("Discounted takes either a discount or complement=1 - discount.")
        rest = (
            _wide("complement", complement) if discount is None else 1 - _wide("discount", discount)
        )
        undiscounted = (
            "discount must be below 1, got 1. Without discounting, use FiniteHorizon, TotalReward "
            "or AverageReward. If it was rounded to 1, pass complement=1 - discount."
        )
        outside = "discount must be at least 0 and below 1, got {value:.9g}."
        faults = [
            Fault(rest == 0, undiscounted),
            Fault(~((rest > 0) & (rest <= 1)), outside, value=1 - rest),
        ]
        self.complement = enforce(rest, faults)

    def __repr__(self) -> str:
        return f"Discounted({brief(self.discount, 10)})"


class AbstractUndiscounted(AbstractObjective):
    complement: Any

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class AverageReward(AbstractUndiscounted):
    """Maximise the gain: the mean reward per step in the long run, which may differ by state.

    A solution's `values` is then the bias h of its policy, with a long-run mean of zero.

    Example:
        >>> flip = rl.MDP([[[0, 1]], [[1, 0]]], [[0], [4]])
        >>> best = rl.solve(flip, rl.AverageReward())
        >>> best.gain.tolist(), best.values.tolist()
        ([2.0, 2.0], [-1.0, 1.0])
    """

    def __init__(self) -> None:
        self.complement = np.zeros(())


class TotalReward(AbstractUndiscounted):
    """Maximise the sum of all rewards: the limit of the discounted value as γ goes to 1.

    It is -inf where the gain is negative. A positive gain is an error.

    Example:
        >>> leaky = rl.MDP([[[0.5, 0.5]], [[0, 1]]], [[1], [0]], terminal=[False, True])
        >>> rl.solve(leaky, rl.TotalReward()).values.tolist()
        [2.0, 0.0]
    """

    def __init__(self) -> None:
        self.complement = np.zeros(())


def _wide(name: str, value: Any) -> Any:
    """Floats with all their digits: float64 on the host, unless they are traced."""
    array = as_array(name, value)
    return as_floats(name, array) if is_traced(array) else np.array(array, np.float64)


def check_problem(model: Any, objective: Any) -> None:
    """Refuse what is not one model and one objective that fit together."""
    check_model(model)
    check_objective(objective, model.num_states)
    check_horizon(model, horizon_of(objective))


def check_objective(objective: Any, num_states: Any) -> None:
    if isinstance(objective, type):
        raise ValueError(
            f"objective is a class; pass an instance, as in {objective.__name__}(...)."
        )
    if not isinstance(objective, AbstractObjective):
        raise ValueError(
            f"objective must be one such as FiniteHorizon(52) or Discounted(0.9), got "
            f"{type(objective).__name__}. The order is model, policy (if any), objective, "
            "values (if any)."
        )
    if np.ndim(objective.complement):
        raise ValueError(
            f"The objective holds a batch of discounts, of shape {np.shape(objective.complement)}. "
            f"A verb takes one; for a batch, use jax.vmap."
        )
    if isinstance(objective, FiniteHorizon) and objective.terminal_reward is not None:
        expect_shape("terminal_reward", objective.terminal_reward, "[state]", (num_states,))


def horizon_of(objective: AbstractObjective) -> int | None:
    return objective.horizon if isinstance(objective, FiniteHorizon) else None


def as_values(
    name: str, values: Any, model: Any, objective: AbstractObjective, finite: bool = True
) -> Array:
    """A table of values for this problem, from an array or from a result that holds one."""
    values = as_floats(name, getattr(values, "values", values), model.dtype)
    horizon, states = horizon_of(objective), model.num_states
    if horizon is None:
        expect_shape(name, values, "values [S]", (states,))
    else:
        expect_shape(name, values, "values [T + 1, S]", (horizon + 1, states))
    return enforce(
        values, [not_finite(name, values, ["time", "state"][-values.ndim :])] if finite else []
    )
