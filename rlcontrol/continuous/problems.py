"""Controlled diffusions, and semilinear equations."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arithmetic import contract
from rlcontrol.core.arrays import as_count, as_floats, float_dtype, is_traced
from rlcontrol.core.checks import Fault, enforce, not_finite, number, positive
from rlcontrol.core.closures import Closure, check_arguments, spec

State = Float[Array, " d"]


def traced(name: str, function: Any, shape: tuple[int, ...] | None, **examples: Any) -> Closure:
    """A user's function whose result has this shape; a single number stands for all entries."""
    check_arguments(name, function, *examples)
    dtype = examples["x"].dtype

    def shaped(*arguments: Array) -> Array:
        result = jnp.asarray(function(*arguments), dtype)
        if shape is None:
            return result
        if result.shape != shape and result.ndim and not result.size == math.prod(shape) == 1:
            raise ValueError(
                f"{name} must return {f'shape {shape}' if shape else 'one number'}, got shape "
                f"{result.shape}."
            )
        return jnp.broadcast_to(result.reshape(()) if result.size == 1 else result, shape)

    return Closure(shaped, *examples.values())


def times_noise(sigma: Array, noise: Array) -> State:
    """σ w, for a σ that is a number, a diagonal or a matrix."""
    return (
        (sigma * noise).sum(1)
        if sigma.ndim == 2 and sigma.size <= 1024
        else contract("dm,m->d", sigma, noise)
        if sigma.ndim == 2
        else sigma * noise
    )


def transposed_times(sigma: Array, slope: State) -> Array:
    return times_noise(sigma.T, slope)


def columns(sigma: Array, size: int) -> Float[Array, "d m"]:
    return sigma if sigma.ndim == 2 else sigma * jnp.eye(size, dtype=sigma.dtype)


class AbstractDiffusion(eqx.Module):
    """dX = drift dt + diffusion dW. In a control problem, both also take the action."""

    drift: Closure
    diffusion: Closure
    step: Closure | None
    initial: State
    horizon: Scalar | None
    noise_size: int = eqx.field(static=True)

    @property
    def dtype(self) -> np.dtype:
        return self.initial.dtype

    def _define(
        self,
        drift: Any,
        diffusion: Any,
        step: Any,
        initial: Any,
        horizon: Any,
        action_size: int | None,
    ) -> dict[str, Any]:
        """Set the fields above, and return examples of the coefficients' arguments."""
        dtype = float_dtype(initial)
        initial = as_floats("initial", initial, dtype)
        if initial.ndim > 1 or not initial.size:
            raise ValueError(
                f"initial must be one state [d], got shape {initial.shape}. For many, use jax.vmap."
            )
        initial = initial.reshape(-1) + 0
        self.initial = enforce(initial, [not_finite("initial", initial, ["entry"])])
        self.horizon = None if horizon is None else positive("horizon", horizon, dtype)
        examples = {"t": spec(dtype), "x": spec(dtype, initial.size)}
        examples |= {} if action_size is None else {"a": spec(dtype, action_size)}
        self.drift = traced("drift", drift, initial.shape, **examples)
        self.diffusion = traced("diffusion", diffusion, None, **examples)
        shape = jax.eval_shape(lambda *x: self.diffusion(*x), *examples.values()).shape
        if len(shape) > 2 or shape[:1] not in ((), initial.shape):
            raise ValueError(
                "diffusion must return a number, a diagonal [d] or a matrix [d, m] with d = "
                f"{initial.size}; got shape {shape}."
            )
        self.noise_size = shape[1] if len(shape) == 2 else initial.size
        noise = spec(dtype, self.noise_size)
        self.step = (
            None
            if step is None
            else traced("step", step, initial.shape, **examples, dt=spec(dtype), dw=noise)
        )
        return examples

    def advance(self, t: Scalar, x: State, dt: Scalar, noise: Array, *action: Array) -> State:
        """One step, given the increment of W: the user's own, or Euler's."""
        if self.step is not None:
            return self.step(t, x, *action, dt, noise)
        return (
            x + self.drift(t, x, *action) * dt + times_noise(self.diffusion(t, x, *action), noise)
        )


class ControlProblem(AbstractDiffusion):
    """Maximise E[∫ e^{−βt} reward dt + e^{−βT} terminal_reward(X_T)], with dX = drift dt + diffusion dW.

    The functions are written in JAX, for one time, state x[d] and action a[k].

    Args:
        drift: `drift(t, x, a)` returns [d].
        diffusion: `diffusion(t, x, a)` returns [d, m], a diagonal [d], or a number.
        reward: `reward(t, x, a)` returns a rate; zero by default.
        terminal_reward: `terminal_reward(x)`; zero by default.
        horizon: T. With None the run never ends, and without a discount rate the long-run
            average is maximised.
        discount_rate: β.
        action_bounds: (low, high), numbers or [k]; either may be infinite.
        step: `step(t, x, a, dt, dw)` returns the next state, in place of an Euler step.

    Example:
        >>> problem = rl.continuous.ControlProblem(
        ...     drift=lambda t, x, a: a, diffusion=lambda t, x, a: 0.5,
        ...     reward=lambda t, x, a: -(x @ x + a @ a), horizon=1.0, initial=[1.0], action_size=1)
        >>> problem.noise_size
        1
    """

    reward: Closure
    terminal_reward: Closure
    discount_rate: Scalar
    low: Float[Array, " k"]
    high: Float[Array, " k"]

    def __init__(
        self,
        *,
        drift: Callable[..., Any],
        diffusion: Callable[..., Any],
        initial: Any,
        action_size: int,
        horizon: Any,
        reward: Callable[..., Any] | None = None,
        terminal_reward: Callable[[Array], Any] | None = None,
        discount_rate: Any = 0.0,
        action_bounds: tuple[Any, Any] | None = None,
        step: Callable[..., Any] | None = None,
    ) -> None:
        size = as_count("action_size", action_size)
        examples = self._define(drift, diffusion, step, initial, horizon, size)
        self.reward = traced("reward", reward or (lambda *_: 0), (), **examples)
        self.terminal_reward = traced(
            "terminal_reward", terminal_reward or (lambda _: 0), (), x=examples["x"]
        )
        self.discount_rate = number(
            "discount_rate",
            discount_rate,
            lambda x: (x >= 0) & (x < np.inf),
            "finite and not negative",
            self.dtype,
        )
        bounds = [
            as_floats("action_bounds", x, self.dtype)
            for x in ((-np.inf, np.inf) if action_bounds is None else action_bounds)
        ]
        if len(bounds) != 2 or any(x.shape not in ((), (size,)) for x in bounds):
            raise ValueError(
                f"action_bounds must be (low, high), each a number or of shape {(size,)}."
            )
        low, high = (x + np.zeros(size, self.dtype) for x in bounds)
        self.low, self.high = enforce(
            (low, high), [Fault(~(low <= high).all(), "action_bounds must have low ≤ high.")]
        )
        if horizon is None and (terminal_reward is not None or self.depends_on_time):
            raise ValueError(
                "Without a horizon there is no terminal reward, and nothing may depend on t."
            )

    @property
    def action_size(self) -> int:
        return self.low.shape[-1]

    @property
    def depends_on_time(self) -> bool:
        return any(f.varies_with(0) for f in (self.drift, self.diffusion, self.reward))

    def duration(self) -> Scalar:
        """The horizon, or the time after which discounting leaves 1e-4."""
        if self.horizon is not None:
            return self.horizon
        return math.log(1e4) / self.discount_rate

    def require_end(self, verb: str) -> None:
        if self.horizon is None and not is_traced(self.discount_rate) and not self.discount_rate:
            raise ValueError(
                f"{verb} needs a horizon or a discount rate. For the long-run average, use "
                "solve_grid."
            )

    def bounded(self, free: Array) -> Array:
        """Any vector, mapped smoothly into the bounds."""
        below, above = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(below, self.low, 0), jnp.where(above, self.high, 0)
        soft = jax.nn.softplus(free)
        cases = [low + (high - low) * jax.nn.sigmoid(2 * free), low + soft, high + free - soft]
        return jnp.select([below & above, below, above], cases, free)


class SemilinearPDE(AbstractDiffusion):
    """∂u/∂t + drift · ∇u + ½ tr(σσᵀ ∇²u) + driver(t, x, u, σᵀ∇u) = 0, with u(T, x) = terminal(x).

    Args:
        drift: `drift(t, x)` returns [d].
        diffusion: `diffusion(t, x)` returns σ: [d, m], a diagonal [d], or a number.
        driver: `driver(t, x, y, z)`, with z of shape [m].
        initial: The point at which u(0, ·) is wanted.
        step: `step(t, x, dt, dw)` returns the next state, in place of an Euler step.

    Example:
        >>> heat = rl.continuous.SemilinearPDE(
        ...     drift=lambda t, x: 0.0, diffusion=lambda t, x: 1.0, driver=lambda t, x, y, z: 0.0,
        ...     terminal=lambda x: x @ x, horizon=1.0, initial=jnp.zeros(100))
        >>> heat.noise_size
        100
    """

    driver: Closure
    terminal: Closure

    def __init__(
        self,
        *,
        drift: Callable[..., Any],
        diffusion: Callable[..., Any],
        driver: Callable[..., Any],
        terminal: Callable[[Array], Any],
        horizon: Any,
        initial: Any,
        step: Callable[..., Any] | None = None,
    ) -> None:
        if horizon is None:
            raise ValueError("A SemilinearPDE needs a horizon.")
        examples = self._define(drift, diffusion, step, initial, horizon, None)
        self.driver = traced(
            "driver",
            driver,
            (),
            **examples,
            y=spec(self.dtype),
            z=spec(self.dtype, self.noise_size),
        )
        self.terminal = traced("terminal", terminal, (), x=examples["x"])

    def duration(self) -> Scalar:
        assert self.horizon is not None
        return self.horizon

    def terminal_slope(self, t: Scalar, x: State) -> Array:
        """σᵀ∇g, which is z at the horizon and a good guess before it."""
        slope = jax.grad(lambda x: self.terminal(x))(x)
        return transposed_times(self.diffusion(t, x), jnp.where(jnp.isfinite(slope), slope, 0))


def check_kind(problem: Any, verb: str, *kinds: type) -> None:
    if not isinstance(problem, kinds):
        hint = " Pass its .problem." if hasattr(problem, "problem") else ""
        raise ValueError(
            f"{verb} takes a {' or a '.join(kind.__name__ for kind in kinds)}, got a "
            f"{type(problem).__name__}.{hint}"
        )
    if problem.initial.ndim != 1:  # type: ignore
        raise ValueError(f"This is a batch of problems. {verb} takes one; use jax.vmap.")
