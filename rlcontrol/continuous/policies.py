"""The law of the action at one time and state. A randomised policy returns one.

A law draws a *choice*, from which both the action and its density follow without an inverse.
"""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from rlcontrol.continuous.bounds import Bounds
from rlcontrol.continuous.problems import AbstractControl, shaped, times_noise
from rlcontrol.core import draws
from rlcontrol.core.closures import Closure, check_arguments, spec
from rlcontrol.core.labels import summary

Action = Float[Array, " k"]
# Up to this many entries, a triangular solve written out beats a library call per path.
FEW_ACTIONS = 8


class AbstractLaw(eqx.Module):
    @property
    @abc.abstractmethod
    def centre(self) -> Action:
        """The action to take when exploring is over."""

    @abc.abstractmethod
    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        """The randomness of so many choices. It depends on shapes alone."""

    @abc.abstractmethod
    def choose(self, noise: Array) -> Array: ...

    @abc.abstractmethod
    def action(self, choice: Array) -> Action: ...

    @abc.abstractmethod
    def choice(self, action: Action) -> Array: ...

    @abc.abstractmethod
    def log_weight(self, choice: Array) -> Scalar:
        """The log density of the choice's action."""

    def sample(self, key: Array) -> Action:
        """One action."""
        return self.action(self.choose(self.draw(key, ())))

    def log_density(self, action: Any) -> Scalar:
        """log π(action)."""
        return self.log_weight(self.choice(jnp.atleast_1d(jnp.asarray(action))))


class Gaussian(AbstractLaw):
    """Normally distributed actions, with `sample(key)` and `log_density(action)`.

    Args:
        mean: [k], or a number.
        covariance: [k, k], a diagonal [k], or a number.
        bounds: (low, high). The normal draw is then mapped smoothly into them, and `mean` and
            `covariance` describe it before that.
        factor: In place of `covariance`, its lower Cholesky factor [k, k], or standard deviations [k].

    Example:
        >>> law = rl.continuous.Gaussian(1.0, 1 / (2 * np.pi))
        >>> round(float(law.log_density(2.0)), 4)
        -3.1416
    """

    mean: Action
    # The covariance is factor · factorᵀ: a lower triangle, or a diagonal.
    factor: Array
    bounds: Bounds | None

    def __init__(
        self, mean: Any, covariance: Any = None, *, bounds: Any = None, factor: Any = None
    ) -> None:
        mean = jnp.atleast_1d(jnp.asarray(mean))
        self.mean = mean = mean.astype(jnp.result_type(mean, 1.0))
        if factor is None:
            shape = None if covariance is None else jnp.asarray(covariance).shape
            if mean.ndim > 1 or shape not in ((), mean.shape, 2 * mean.shape):
                raise ValueError(
                    "A Gaussian takes a mean [k] and a covariance that is [k, k], [k] or a number; "
                    f"got shapes {mean.shape} and {shape}."
                )
            covariance = jnp.asarray(covariance, mean.dtype)
            full = covariance.ndim == 2 and mean.size > 1
            factor = (
                jnp.linalg.cholesky(covariance)
                if full
                else jnp.broadcast_to(jnp.sqrt(covariance).ravel(), mean.shape)
            )
        self.factor = factor
        ready = bounds is None or isinstance(bounds, Bounds)
        self.bounds = bounds if ready else Bounds.of(bounds, mean.size, mean.dtype)

    def __repr__(self) -> str:
        return summary(self, mean=self.mean, covariance=self.covariance)

    @property
    def covariance(self) -> Float[Array, "*batch k k"]:
        """[k, k]."""
        if self.factor.ndim == self.mean.ndim:
            return self.factor[..., None] ** 2 * jnp.eye(self.mean.shape[-1], dtype=self.mean.dtype)
        return (self.factor[..., None, :] * self.factor[..., None, :, :]).sum(-1)

    @property
    def centre(self) -> Action:
        return self.action(self.mean)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return draws.normal(key, (*shape, self.mean.shape[-1]), self.mean.dtype)

    def choose(self, noise: Array) -> Array:
        return self.mean + times_noise(self.factor, noise)

    def action(self, choice: Array) -> Action:
        return choice if self.bounds is None else self.bounds.squash(choice)

    def choice(self, action: Action) -> Array:
        return action if self.bounds is None else self.bounds.unsquash(action)

    def log_weight(self, choice: Array) -> Scalar:
        full, gap = self.factor.ndim == 2, choice - self.mean
        noise = _solve_lower(self.factor, gap) if full else gap / self.factor
        scales = jnp.diagonal(self.factor) if full else self.factor
        stretch = 0 if self.bounds is None else self.bounds.log_slope(choice)
        return -(noise**2 / 2 + jnp.log(scales) + math.log(2 * math.pi) / 2).sum() - stretch


def _solve_lower(lower: Array, right: Array) -> Array:
    if len(right) > FEW_ACTIONS:
        return jax.scipy.linalg.solve_triangular(lower, right, lower=True)
    found: list[Array] = []
    for i in range(len(right)):
        found.append((right[i] - sum(lower[i, j] * x for j, x in enumerate(found))) / lower[i, i])
    return jnp.stack(found)


class Gibbs(AbstractLaw):
    """A choice among a few actions, with probabilities in proportion to exp(logits).

    Args:
        actions: The candidates, [n, k] or [n].
        logits: [n].

    Example:
        >>> law = rl.continuous.Gibbs([-1.0, 1.0], jnp.log(jnp.array([1.0, 3.0])))
        >>> np.round(law.probabilities, 2).tolist(), law.sample(jax.random.key(0)).shape
        ([0.25, 0.75], (1,))
    """

    actions: Float[Array, "n k"]
    logits: Float[Array, " n"]

    def __init__(self, actions: Any, logits: Any) -> None:
        actions, logits = jnp.asarray(actions), jnp.asarray(logits)
        if logits.ndim != 1 or actions.ndim > 2 or actions.shape[:1] != logits.shape:
            raise ValueError(
                "Gibbs takes actions [n, k] or [n], and logits [n]; got shapes "
                f"{actions.shape} and {logits.shape}."
            )
        self.logits = logits.astype(jnp.result_type(logits, 1.0))
        self.actions = actions.reshape(len(logits), -1).astype(self.logits.dtype)

    def __repr__(self) -> str:
        return summary(self, probabilities=self.probabilities)

    @property
    def probabilities(self) -> Float[Array, "*batch n"]:
        """[n]."""
        return jax.nn.softmax(self.logits)

    @property
    def centre(self) -> Action:
        return self.action(self.logits.argmax())

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return draws.drawn(jax.random.uniform, key, shape, self.logits.dtype)

    def choose(self, noise: Array) -> Array:
        totals = jnp.cumsum(self.probabilities)
        return (totals[:-1] <= noise * totals[-1]).sum(dtype=jnp.int32)

    def action(self, choice: Array) -> Action:
        return self.actions[choice]

    def choice(self, action: Action) -> Array:
        return jnp.abs(self.actions - action).sum(1).argmin().astype(jnp.int32)

    def log_weight(self, choice: Array) -> Scalar:
        chosen = jnp.arange(len(self.logits)) == choice
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0).sum()


class Sure(AbstractLaw):
    """The one action of a policy that is not randomised."""

    only: Action

    @property
    def centre(self) -> Action:
        return self.only

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.zeros((*shape, 0))

    def choose(self, noise: Array) -> Array:
        return self.only

    def action(self, choice: Array) -> Action:
        return choice

    def choice(self, action: Action) -> Array:
        return action

    def log_weight(self, choice: Array) -> Scalar:
        return jnp.zeros((), self.only.dtype)


def as_law(name: str, result: Any, problem: AbstractControl) -> AbstractLaw:
    """What a user's policy returned, as a law in the problem's dtype."""
    size = problem.action_size
    if not isinstance(result, AbstractLaw):
        return Sure(shaped(name, result, (size,), problem.dtype))
    if result.centre.shape != (size,):
        raise ValueError(f"{name} must give actions of shape {(size,)}, got {result.centre.shape}.")
    return jax.tree.map(lambda x: jnp.asarray(x, problem.dtype), result)


def as_policy(policy: Any, problem: AbstractControl) -> Closure:
    """A user's `policy(t, x)`, as one that returns a law."""
    if not callable(policy) and hasattr(policy, "policy"):
        raise ValueError(
            f"policy must be a function, got a {type(policy).__name__}: pass its .policy."
        )
    check_arguments("policy", policy, "t", "x")
    examples = spec(problem.dtype), spec(problem.dtype, len(problem.initial))
    return Closure(lambda t, x: as_law("policy", policy(t, x), problem), *examples)
