"""Controlled diffusions, and semilinear equations."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.continuous.bounds import Bounds
from rlcontrol.core import draws
from rlcontrol.core.arithmetic import contract
from rlcontrol.core.arrays import as_count, as_floats, float_dtype, is_traced
from rlcontrol.core.checks import Fault, enforce, not_finite, not_negative, positive
from rlcontrol.core.closures import Closure, check_arguments, spec
from rlcontrol.core.labels import summary

State = Float[Array, " d"]


def shaped(name: str, result: Any, shape: tuple[int, ...] | None, dtype: Any) -> Array:
    """What a user's function returned, in this shape; a single number stands for all entries."""
    result = jnp.asarray(result, dtype)
    if shape is None:
        return result
    if result.shape != shape and result.ndim and not result.size == math.prod(shape) == 1:
        raise ValueError(
            f"{name} must return {f'shape {shape}' if shape else 'one number'}, got shape "
            f"{result.shape}."
        )
    return jnp.broadcast_to(result.reshape(()) if result.size == 1 else result, shape)


def traced(name: str, function: Any, shape: tuple[int, ...] | None, **examples: Any) -> Closure:
    """A user's function whose result has this shape."""
    check_arguments(name, function, *examples)
    dtype = examples["x"].dtype
    return Closure(lambda *x: shaped(name, function(*x), shape, dtype), *examples.values())


def times_noise(sigma: Array, noise: Array) -> State:
    """σ w, for a σ that is a number, a diagonal or a matrix."""
    if sigma.ndim < 2:
        return sigma * noise
    return (sigma * noise).sum(1) if sigma.size <= 1024 else contract("dm,m->d", sigma, noise)


def transposed_times(sigma: Array, slope: State) -> Array:
    return times_noise(sigma.T, slope)


def columns(sigma: Array, size: int) -> Float[Array, "d m"]:
    return sigma if sigma.ndim == 2 else sigma * jnp.eye(size, dtype=sigma.dtype)


class AbstractProcess(eqx.Module):
    """Something that starts in `initial` and runs until the horizon, or for ever."""

    initial: State
    horizon: Scalar | None

    @property
    def dtype(self) -> np.dtype:
        return self.initial.dtype

    def __repr__(self) -> str:
        return summary(self, f"d={self.initial.shape[-1]}", str(self.dtype), horizon=self.horizon)

    def _start(self, initial: Any, horizon: Any, action_size: int | None) -> dict[str, Any]:
        """Set the fields above, and return examples of the arguments of users' functions."""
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
        return examples | ({} if action_size is None else {"a": spec(dtype, action_size)})


class AbstractControl(AbstractProcess):
    """What a controller knows without knowing the dynamics."""

    discount_rate: Scalar
    bounds: Bounds

    def __repr__(self) -> str:
        sizes = f"d={self.initial.shape[-1]}, k={self.action_size}, {self.dtype}"
        return summary(self, sizes, horizon=self.horizon, discount_rate=self.discount_rate)

    def _limit(self, discount_rate: Any, action_bounds: Any, action_size: int) -> None:
        self.discount_rate = not_negative("discount_rate", discount_rate, self.dtype)
        self.bounds = Bounds.of(action_bounds, action_size, self.dtype)

    @property
    def action_size(self) -> int:
        return self.bounds.low.shape[-1]

    def duration(self) -> Scalar:
        """The horizon, or the time after which discounting leaves 1e-4."""
        if self.horizon is not None:
            return self.horizon
        return math.log(1e4) / self.discount_rate

    def require_end(self, verb: str) -> None:
        if self.horizon is None and not is_traced(self.discount_rate) and not self.discount_rate:
            raise ValueError(
                f"{verb} needs a horizon or a discount rate. For the long-run average, use "
                "solve_grid or q_learning."
            )


class AbstractSampled(AbstractControl):
    """A control problem that can be sampled, which is all that the learners ask of it."""

    terminal_reward: Closure

    @abc.abstractmethod
    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        """The randomness of so many steps."""

    @abc.abstractmethod
    def move(self, t: Scalar, x: State, a: Array, dt: Scalar, noise: Array) -> tuple[State, Scalar]:
        """The next state, and the rate of reward over the step."""

    def _end(self, terminal_reward: Any, state: Any, depends_on_time: bool) -> None:
        if self.horizon is None and (terminal_reward is not None or depends_on_time):
            raise ValueError(
                "Without a horizon there is no terminal reward, and nothing may depend on t."
            )
        self.terminal_reward = traced(
            "terminal_reward", terminal_reward or (lambda _: 0), (), x=state
        )


class AbstractDiffusion(AbstractProcess):
    """dX = drift dt + diffusion dW. In a control problem, both also take the action."""

    drift: Closure
    diffusion: Closure
    step: Closure | None
    noise_size: int = eqx.field(static=True)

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
        examples = self._start(initial, horizon, action_size)
        initial, dtype = self.initial, self.dtype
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


class ControlProblem(AbstractDiffusion, AbstractSampled):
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
        self._limit(discount_rate, action_bounds, size)
        self._end(terminal_reward, examples["x"], self.depends_on_time)

    @property
    def depends_on_time(self) -> bool:
        return any(f.varies_with(0) for f in (self.drift, self.diffusion, self.reward))

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return draws.normal(key, (*shape, self.noise_size), self.dtype)

    def move(self, t: Scalar, x: State, a: Array, dt: Scalar, noise: Array) -> tuple[State, Scalar]:
        return self.advance(t, x, dt, jnp.sqrt(dt) * noise, a), self.reward(t, x, a)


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


def as_candidates(problem: AbstractControl, actions: Any) -> Float[Array, "n k"]:
    """A finite set of actions."""
    actions = as_floats("actions", actions, problem.dtype)
    actions = actions[:, None] if actions.ndim == 1 and problem.action_size == 1 else actions
    if actions.shape[1:] != (problem.action_size,) or not len(actions):
        raise ValueError(f"actions must be [n, {problem.action_size}], got shape {actions.shape}.")
    message = "Candidate {row}, which begins {value:.6g}, is outside action_bounds."
    fault = Fault(problem.bounds.exclude(actions), message, ["row"], value=actions[:, 0])
    return jnp.asarray(enforce(actions, [fault]))


def as_point(problem: AbstractProcess, t: Any, x: Any) -> tuple[Scalar, State]:
    """The arguments of a result's policy or value function."""
    t, x = jnp.asarray(t, problem.dtype), jnp.atleast_1d(jnp.asarray(x, problem.dtype))
    if problem.initial.ndim > 1:
        raise ValueError("This is a batch of results. Call its functions under jax.vmap.")
    if t.ndim or x.shape != problem.initial.shape:
        raise ValueError(
            f"This takes one time and one state {problem.initial.shape}, got {t.shape} and "
            f"{x.shape}. For many, use jax.vmap."
        )
    return t, x
