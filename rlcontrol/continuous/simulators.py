"""Control problems given only as a way to sample them, or as paths that were recorded."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.continuous.problems import AbstractControl, AbstractSampled, State, shaped
from rlcontrol.core.arrays import as_count, as_floats, expect_shape, float_dtype
from rlcontrol.core.checks import Fault, checked, enforce, not_finite
from rlcontrol.core.closures import Closure, check_arguments, repeatable, spec
from rlcontrol.core.labels import summary


class Simulator(AbstractSampled):
    """One JAX function in place of a `ControlProblem`, for `simulate` and the learners.

    Args:
        step: `step(t, x, a, dt, key)` returns the state at t + dt, and the reward per unit of time.
        initial: The state at time 0.
        action_size: The length of an action.
        horizon: T, or None.
        terminal_reward: `terminal_reward(x)`; zero by default.
        discount_rate: β.
        action_bounds: (low, high), numbers or [k].

    Example:
        >>> def step(t, x, a, dt, key):
        ...     return x + a * dt + jax.random.poisson(key, dt), -x @ x
        >>> queue = rl.continuous.Simulator(step, initial=[0.0], action_size=1, horizon=1.0)
        >>> rl.continuous.simulate(queue, lambda t, x: -x, paths=4, key=jax.random.key(0)).states.shape
        (4, 201, 1)
    """

    step: Closure

    def __init__(
        self,
        step: Callable[..., Any],
        *,
        initial: Any,
        action_size: int,
        horizon: Any,
        terminal_reward: Callable[[Array], Any] | None = None,
        discount_rate: Any = 0.0,
        action_bounds: tuple[Any, Any] | None = None,
    ) -> None:
        check_arguments("step", step, "t", "x", "a", "dt", "key")
        examples = self._start(initial, horizon, as_count("action_size", action_size))
        self._limit(discount_rate, action_bounds, action_size)
        shape, dtype = self.initial.shape, self.dtype

        def checked_step(*arguments: Array) -> tuple[State, Scalar]:
            result = step(*arguments)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ValueError("step must return (next_state, reward_rate).")
            return (
                shaped("step, as its next state,", result[0], shape, dtype),
                shaped("step, as its reward,", result[1], (), dtype),
            )

        key = jax.eval_shape(jax.random.key, 0)
        self.step = repeatable("step", checked_step, *examples.values(), spec(dtype), key)
        self._end(terminal_reward, examples["x"], any(self.step.varies_with(0)))

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.split(key, math.prod(shape)).reshape(shape)

    def move(self, t: Scalar, x: State, a: Array, dt: Scalar, noise: Array) -> tuple[State, Scalar]:
        return self.step(t, x, a, dt, noise)


class Recording(AbstractControl):
    """N recorded paths of K steps, for `q_learning`. Any policy that varies its actions may make them.

    Args:
        times: [K + 1], rising, and the same for all paths. They count from the first.
        states: [N, K + 1, d], or [N, K + 1] if d = 1.
        actions: [N, K, k], or [N, K] if k = 1.
        rewards: [N, K], per unit of time: divide an amount by the length of its step.
        terminal_rewards: [N]; zero by default.
        endless: Whether the paths are pieces of a run without a horizon, instead of whole episodes.
        discount_rate: β.
        action_bounds: (low, high), numbers or [k].

    Example:
        >>> day = rl.continuous.Recording(
        ...     times=[0, 0.5, 1], states=[[1, 2, 3]], actions=[[0.3, -0.1]], rewards=[[0, 1]])
        >>> day.states.shape, float(day.horizon)
        ((1, 3, 1), 1.0)
    """

    times: Float[Array, " K+1"]
    gaps: Float[Array, " K"]
    states: Float[Array, "N K+1 d"]
    actions: Float[Array, "N K k"]
    rewards: Float[Array, "N K"]
    terminal_rewards: Float[Array, " N"]

    def __init__(
        self,
        *,
        times: Any,
        states: Any,
        actions: Any,
        rewards: Any,
        terminal_rewards: Any = None,
        endless: bool = False,
        discount_rate: Any = 0.0,
        action_bounds: tuple[Any, Any] | None = None,
    ) -> None:
        dtype = float_dtype(states)
        rewards = as_floats("rewards", rewards, dtype)
        if rewards.ndim != 2 or not rewards.size:
            raise ValueError(
                f"rewards must be [paths, steps], got shape {rewards.shape}. For one path, add a "
                "first axis to states, actions and rewards."
            )
        if endless and terminal_rewards is not None:
            raise ValueError("An endless recording has no terminal rewards.")
        paths, steps = rewards.shape
        states = _vectors("states", states, "[N, K + 1, d]", (paths, steps + 1), dtype)
        actions = _vectors("actions", actions, "[N, K, k]", (paths, steps), dtype)
        final = np.zeros(paths) if terminal_rewards is None else terminal_rewards
        final = as_floats("terminal_rewards", final, dtype)
        expect_shape("terminal_rewards", final, "[N]", (paths,))
        # Differences come before rounding, since clock times are large beside their steps.
        times = as_floats("times", times, None if isinstance(times, jax.Array) else np.float64)
        expect_shape("times", times, "[K + 1]", (steps + 1,))
        times, gaps = (x.astype(dtype) for x in (times - times[0], times[1:] - times[:-1]))
        self._start(np.zeros(states.shape[-1], dtype), None, None)
        self._limit(discount_rate, action_bounds, actions.shape[-1])
        place = ["path", "step"]
        faults = [
            Fault(~(gaps > 0), "times must rise, but do not after step {step}.", ["step"]),
            not_finite("states", states, [*place, "entry"]),
            not_finite("actions", actions, [*place, "entry"]),
            not_finite("rewards", rewards, place),
            not_finite("terminal_rewards", final, ["path"]),
            Fault(
                self.bounds.exclude(actions),
                "The action at path {path}, step {step} is outside action_bounds.",
                place,
            ),
        ]
        arrays = jax.device_put(enforce((times, gaps, states, actions, rewards, final), faults))
        self.times, self.gaps, self.states, self.actions, self.rewards, self.terminal_rewards = (
            arrays
        )
        self.initial, self.horizon = self.states[0, 0], None if endless else self.times[-1]

    def __repr__(self) -> str:
        *_, paths, steps = self.rewards.shape
        return summary(self, f"{paths:,} paths of {steps:,} steps", horizon=self.horizon)


def _vectors(name: str, value: Any, axes: str, leading: tuple[int, int], dtype: Any) -> Array:
    array = as_floats(name, value, dtype)
    array = array[..., None] if array.ndim == 2 else array
    expect_shape(name, array, f"{axes} to fit rewards", (*leading, *(array.shape[2:3] or (1,))))
    return array


@checked
def require_variety(log: Recording) -> tuple[Recording, list[Fault]]:
    """Refuse actions that time and state explain, by a linear rule or by the nearest other state."""
    states, actions = log.states[:, :-1], log.actions
    if log.horizon is None:
        states, actions = (x.reshape(-1, 1, x.shape[-1]) for x in (states, actions))
    rows, steps = -(-len(actions) // 1024), -(-actions.shape[1] // 8)
    states, actions = (x[::rows, ::steps].swapaxes(0, 1) for x in (states, actions))

    def unexplained(x: Array, a: Array) -> Array:
        z, a = (x - x.mean(0)) / jnp.where(x.std(0) > 0, x.std(0), 1), a - a.mean(0)
        linear = (a - z @ jnp.linalg.lstsq(z, a)[0]).var(0)
        distances = ((z[:, None] - z) ** 2).sum(-1) + jnp.diag(jnp.full(len(z), jnp.inf))
        # A rule may jump, so the greatest differences do not count.
        near = jnp.sort((a - a[distances.argmin(1)]) ** 2, 0)[: len(a) - len(a) // 100].mean(0) / 2
        return jnp.minimum(linear, near)

    left = jax.lax.map(lambda x: unexplained(*x), (states, actions)).max(0)
    message = (
        "In this recording, entry {entry} of the action follows from the time and the state, so it "
        "cannot show what other actions would do. Record more paths of a policy that explores."
    )
    floor = 1e-3 * actions.var((0, 1)) + (1e-5 * actions.mean((0, 1))) ** 2
    return log, [Fault(left <= floor, message, ["entry"])]
