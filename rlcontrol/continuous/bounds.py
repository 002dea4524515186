"""Bounds on actions, and a smooth map into them."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arrays import as_floats
from rlcontrol.core.checks import Fault, enforce


class Bounds(eqx.Module):
    low: Float[Array, " k"]
    high: Float[Array, " k"]
    # False if none were given, which spares the work below.
    given: bool = eqx.field(static=True)

    @classmethod
    def of(cls, pair: Any, size: int, dtype: Any) -> "Bounds":
        ends = (-np.inf, np.inf) if pair is None else pair
        ends = [as_floats("action_bounds", x, dtype) for x in ends] if np.iterable(ends) else []
        if len(ends) != 2 or any(x.shape not in ((), (size,)) for x in ends):
            raise ValueError(
                f"action_bounds must be (low, high), each a number or of shape {(size,)}."
            )
        low, high = (x + np.zeros(size, dtype) for x in ends)
        fault = Fault(~(low <= high).all(), "action_bounds must have low ≤ high.")
        return cls(*enforce((low, high), [fault]), pair is not None)

    def clip(self, action: Any) -> Array:
        return jnp.clip(action, self.low, self.high)

    def exclude(self, actions: Float[Array, "*rows k"]) -> Array:
        return ~((actions >= self.low) & (actions <= self.high)).all(-1)

    def _ends(self) -> tuple[list[Array], Array, Array]:
        """Which entries are bounded on both sides, below, and above; and the finite ends."""
        below, above = jnp.isfinite(self.low), jnp.isfinite(self.high)
        ends = jnp.where(below, self.low, 0), jnp.where(above, self.high, 0)
        return [below & above, below, above], *ends

    def squash(self, free: Array) -> Array:
        """Any vector, mapped smoothly into the bounds."""
        if not self.given:
            return free
        (kinds, low, high), soft = self._ends(), jax.nn.softplus(free)
        cases = [low + (high - low) * jax.nn.sigmoid(2 * free), low + soft, high + free - soft]
        return jnp.select(kinds, cases, free)

    def unsquash(self, action: Array) -> Array:
        """The inverse of `squash`. An action on a bound counts as just inside."""
        if not self.given:
            return action
        kinds, low, high = self._ends()
        least = 1e-6 * jnp.where(kinds[0] & (high > low), high - low, 1)
        over, under = jnp.maximum(action - low, least), jnp.maximum(high - action, least)
        cases = [jnp.log(over / under) / 2, _unsoften(over), -_unsoften(under)]
        return jnp.select(kinds, cases, action)

    def log_slope(self, free: Array) -> Scalar | int:
        """The log of the volume by which `squash` stretches space."""
        if not self.given:
            return 0
        (kinds, low, high), log = self._ends(), jax.nn.log_sigmoid
        width = jnp.where(high > low, high - low, 1)
        both = jnp.log(2 * width) + log(2 * free) + log(-2 * free)
        return jnp.select(kinds, [both, log(free), log(-free)], 0).sum()


def _unsoften(positive: Array) -> Array:
    return positive + jnp.log(-jnp.expm1(-positive))
