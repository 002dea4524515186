"""A law on a grid, and what can be read from it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arrays import as_floats, is_traced
from rlcontrol.core.checks import Fault, enforce


def as_levels(level: Any, dtype: Any) -> Array:
    level = as_floats("level", level, dtype)
    flat = level.ravel()
    message = "level must be above 0 and at most 1, got {value:.9g}. For the worst 5%, pass 0.05."
    return enforce(level, [Fault(~((flat > 0) & (flat <= 1)), message, ["entry"], value=flat)])


def reaches(chance: Array, level: Array) -> Array:
    """Whether a value of the CDF counts as reaching the level."""
    return (chance > 0) & (chance >= level - (1e-12 if chance.dtype == jnp.float64 else 1e-6))


class ReturnDistribution(eqx.Module):
    """The law of the return. Levels and points may be arrays.

    Attributes:
        support: Evenly spaced returns.
        probabilities: The chance of each.
        exact: Whether every reward lay on the grid. If not, the mean is still exact.
        offsets: The true return lies between the one counted here plus `offsets[0]`, and plus
            `offsets[1]`, on every path.

    Example:
        >>> coin = rl.SparseMDP([[[0, 0]]], [[[0.5, 0.5]]], [[[0, 1]]])
        >>> law = rl.return_distribution(coin, [0], rl.FiniteHorizon(2))
        >>> law.probabilities.tolist(), float(law.quantile(0.5)), float(law.cvar(0.5))
        ([0.25, 0.5, 0.25], 1.0, 0.5)
    """

    support: Float[Array, " G"]
    probabilities: Float[Array, " G"]
    exact: Array
    offsets: Float[Array, " 2"]

    @classmethod
    def on_grid(
        cls, chances: Array, first: Array, step: Scalar, mean_lost: Scalar, lost: Array
    ) -> "ReturnDistribution":
        """From returns rounded down to steps, and the mean and the range of what that took."""
        support = (first + jnp.arange(len(chances), dtype=jnp.int32) + mean_lost) * step
        return cls(support, chances / chances.sum(), (lost == 0).all(), (lost - mean_lost) * step)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.support) != 1:
            return f"ReturnDistribution(support of shape {np.shape(self.support)})"
        low, middle, high = self.quantile([0.05, 0.5, 0.95])
        return (
            f"ReturnDistribution(mean={self.mean():.6g}, median={middle:.6g}, "
            f"5% to 95%: {low:.6g} to {high:.6g}, exact={self.exact})"
        )

    def mean(self) -> Scalar:
        return (self.support * self.probabilities).sum(-1)

    def variance(self) -> Scalar:
        return ((self.support - self.mean()[..., None]) ** 2 * self.probabilities).sum(-1)

    def cdf(self, point: Any) -> Array:
        """P(W ≤ point)."""
        return _each(_cdf, self, as_floats("point", point, self.support.dtype))

    def quantile(self, level: Any) -> Array:
        """The least w with P(W ≤ w) ≥ level."""
        return _each(_quantile, self, as_levels(level, self.support.dtype))

    def cvar(self, level: Any) -> Array:
        """The mean of the worst `level` share of the returns."""
        return _each(_cvar, self, as_levels(level, self.support.dtype))

    def quantile_bounds(self, level: Any) -> tuple[Array, Array]:
        """What the true quantile lies between; the two are equal if the law is exact."""
        return self._around(self.quantile(level))

    def cvar_bounds(self, level: Any) -> tuple[Array, Array]:
        return self._around(self.cvar(level))

    def _around(self, found: Array) -> tuple[Array, Array]:
        batch = self.exact.shape
        low, high = (
            self.offsets[..., i].reshape(batch + (1,) * (found.ndim - len(batch))) for i in (0, 1)
        )
        return found + low, found + high


@eqx.filter_jit
def _each(
    function: Callable[[Array, Array, Array], Array], law: ReturnDistribution, points: Array
) -> Array:
    """For every law of a batch, then every point."""

    def one(support: Array, chances: Array) -> Array:
        return jax.vmap(lambda point: function(support, chances, point))(points.ravel())

    found = jnp.vectorize(one, signature="(g),(g)->(n)")(law.support, law.probabilities)
    return found.reshape(law.support.shape[:-1] + points.shape)


def _cumulative(chances: Array) -> Array:
    """The CDF, with each half summed from its own end, where the terms are small."""
    below, above = jnp.cumsum(chances), jnp.append(jnp.cumsum(chances[:0:-1])[::-1], 0)
    return jnp.where(below < 0.5, below, 1 - above)


def _cdf(support: Array, chances: Array, point: Scalar) -> Scalar:
    # A tenth in the support and one that a user types may differ in their last digit.
    count = jnp.searchsorted(
        support - 2 * jnp.finfo(point.dtype).eps * jnp.abs(support), point, "right"
    )
    return jnp.where(jnp.isnan(point), point, jnp.pad(_cumulative(chances), (1, 0))[count])


def _place(chances: Array, level: Scalar) -> Array:
    return (reaches(_cumulative(chances), level) & (chances > 0)).argmax()


def _quantile(support: Array, chances: Array, level: Scalar) -> Scalar:
    return support[_place(chances, level)]


def _cvar(support: Array, chances: Array, level: Scalar) -> Scalar:
    before = jnp.pad(_cumulative(chances)[:-1], (1, 0))
    shares, edge = jnp.clip(level - before, 0, chances), _quantile(support, chances, level)
    return edge + (shares * (support - edge)).sum() / shares.sum()
