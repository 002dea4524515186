"""The learning rules: each asks that sampled errors be uncorrelated with something known before.

The error of a step is δ = e^{−βΔ} J(next) − J + (reward − temperature · log π − gain) Δ. Since a
normalised q-function is temperature · log π, it is also q-learning's error.

Paths come in groups that share their noise, and differ in their actions alone. What a group has in
common says nothing about the actions, so it is taken off for the actor, and weighs less for the
critic. A path's error has mean zero whatever the others did, so neither adds a bias.
"""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from rlcontrol.learning.returns import decayed_sums

ByStep = Float[Array, "K N"]


def _common(errors: Array, group: int) -> Array:
    """For each path, the mean over its group."""
    return jnp.tile(sum(jnp.split(errors, group, -1)) / group, group)  # type: ignore


def against_others(errors: Array, group: int) -> Array:
    """Each error, less the mean of the others in its group."""
    return errors if group == 1 else (errors - _common(errors, group)) * group / (group - 1)


def contrasted(errors: Array, group: int, contrast: Scalar) -> Array:
    """The errors with differences within a group magnified, as generalised least squares does."""
    return errors if group == 1 else errors + (contrast - 1) * (errors - _common(errors, group))


def best_contrast(errors: ByStep, group: int) -> Scalar:
    """How much more noise there is between groups than within them."""
    common = _common(errors, group)
    between, within = (group - 1) * common.var(), ((errors - common) ** 2).mean()
    return jnp.where(within > 0, jnp.clip(between / within, 1, 1000), 1)


class AbstractImprovement(eqx.Module):
    """What multiplies ∇ log π at each step."""

    @abc.abstractmethod
    def weights(
        self, errors: ByStep, times: Array, gaps: Array, rate: Scalar, temperature: Scalar
    ) -> ByStep: ...


class PolicyGradient(AbstractImprovement):
    def weights(
        self, errors: ByStep, times: Array, gaps: Array, rate: Scalar, temperature: Scalar
    ) -> ByStep:
        return jnp.exp(-rate * times) * errors


class QErrors(AbstractImprovement):
    def weights(
        self, errors: ByStep, times: Array, gaps: Array, rate: Scalar, temperature: Scalar
    ) -> ByStep:
        return temperature * errors


class QMartingale(AbstractImprovement):
    """Descent on ½ Σ G² Δ, where G sums the errors still to come."""

    def weights(
        self, errors: ByStep, times: Array, gaps: Array, rate: Scalar, temperature: Scalar
    ) -> ByStep:
        decays = jnp.exp(-rate * gaps)
        to_come = decayed_sums(errors, decays, reverse=True)
        earlier = decayed_sums(to_come * gaps, jnp.roll(decays, 1, 0), reverse=False)
        return temperature * earlier * gaps
