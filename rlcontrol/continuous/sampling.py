"""`simulate`, for users."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.continuous.paths import (
    mean_and_error,
    step_count,
    steps_within,
    times_of,
    usual_step,
)
from rlcontrol.continuous.policies import as_policy
from rlcontrol.continuous.problems import AbstractSampled, ControlProblem, check_kind
from rlcontrol.continuous.rollouts import discounted_length, final_rewards, roll_out
from rlcontrol.continuous.simulators import Simulator
from rlcontrol.core.arrays import as_count, as_key
from rlcontrol.core.checks import Fault, checked, not_negative, positive
from rlcontrol.core.closures import Closure
from rlcontrol.core.labels import summary
from rlcontrol.core.memory import require_memory


class SamplePaths(eqx.Module):
    """N paths of K steps.

    Attributes:
        times: [K + 1].
        states: [N, K + 1, d].
        actions: [N, K, k].
        rewards: [N, K], per unit of time.
        terminal_rewards: [N], or None without a horizon.
        returns: [N]; for a long-run average, the reward per unit of time.
        value: The mean return. It is off by a multiple of the time step.
        standard_error: Of that mean.

    Example:
        >>> merton = rl.continuous.examples.merton()
        >>> rl.continuous.simulate(merton.problem, merton.policy, paths=8, key=jax.random.key(0)).states.shape
        (8, 201, 1)
    """

    times: Array
    states: Array
    actions: Array
    rewards: Array
    terminal_rewards: Array | None
    returns: Array
    value: Scalar
    standard_error: Scalar

    def __repr__(self) -> str:
        *_, paths, steps = self.rewards.shape
        sizes = f"{paths:,} paths of {steps:,} steps"
        return summary(self, sizes, value=self.value, standard_error=self.standard_error)


def simulate(
    problem: ControlProblem | Simulator,
    policy: Callable[[Scalar, Array], Any],
    *,
    key: Array,
    paths: int | None = None,
    steps: int | None = None,
    time_step: Any = None,
    duration: Any = None,
    temperature: Any = 0.0,
) -> SamplePaths:
    """Sample paths under `policy(t, x)`: an action, a `Gaussian` or a `Gibbs`.

    Actions are clipped to the bounds.

    Args:
        paths: 10,000 by default, or fewer if that would pass 20 million steps in all.
        steps: 200 over a horizon. Without one, enough for a time step of 0.02 / max(β, 1).
        time_step: In place of `steps`.
        duration: Where to cut a run that has no horizon. Under a discount, the default is the
            time at which e^{−βt} falls to 1e-4.
        temperature: Adds the bonus −temperature · log π to `returns`, but not to `rewards`.

    Example:
        >>> merton = rl.continuous.examples.merton()
        >>> seen = rl.continuous.simulate(merton.problem, merton.policy, key=jax.random.key(0))
        >>> bool(abs(seen.value - merton.value) < 4 * seen.standard_error)
        True
    """
    check_kind(problem, "simulate", ControlProblem, Simulator)
    if duration is not None and problem.horizon is not None:
        raise ValueError("duration is for problems without a horizon.")
    if duration is None:
        problem.require_end("simulate, without duration=,")
    duration = (
        problem.duration() if duration is None else positive("duration", duration, problem.dtype)
    )
    steps = _steps(problem, duration, steps, time_step)
    paths = as_count(
        "paths", min(10_000, max(20_000_000 // steps, 16)) if paths is None else paths, 2
    )
    require_room(problem, paths, steps, "Use fewer at a time.")
    temperature = not_negative("temperature", temperature, problem.dtype)
    feedback = as_policy(policy, problem)
    return _simulate(
        problem, feedback, duration, temperature, as_key(key), paths=paths, steps=steps
    )


def _steps(problem: AbstractSampled, duration: Any, steps: Any, time_step: Any) -> int:
    if steps is not None and time_step is not None:
        raise ValueError("Pass steps or time_step, not both.")
    if steps is not None or (time_step is None and problem.horizon is not None):
        return as_count("steps", 200 if steps is None else steps)
    dt = usual_step(problem) if time_step is None else positive("time_step", time_step)
    if problem.horizon is None:
        return max(round(step_count(duration, dt)), 1)
    return steps_within(duration, dt)


def require_room(problem: Any, paths: int, steps: int, advice: str) -> None:
    width = len(problem.initial) + 2 * problem.action_size + getattr(problem, "noise_size", 2) + 3
    size = 2 * paths * (steps + 1) * width * problem.dtype.itemsize
    require_memory(size, f"{paths:,} paths of {steps:,} steps", advice)


@checked
def _simulate(
    problem: AbstractSampled,
    policy: Closure,
    duration: Scalar,
    temperature: Scalar,
    key: Array,
    *,
    paths: int,
    steps: int,
) -> tuple[SamplePaths, list[Fault]]:
    first = jnp.broadcast_to(problem.initial, (paths, len(problem.initial)))
    laws, dt = jax.vmap(lambda t, x: policy(t, x), (None, 0)), duration / steps
    last, seen = roll_out(problem, laws, first, dt, key, steps)
    times, final = times_of(duration, steps), final_rewards(problem, last)
    discounts = jnp.exp(-problem.discount_rate * times)
    rates = seen.rewards - temperature * seen.log_densities
    returns = discounted_length(problem.discount_rate, dt) * (discounts[:-1, None] * rates).sum(0)
    returns += discounts[-1] * final
    if problem.horizon is None:
        returns /= jnp.where(problem.discount_rate > 0, 1, duration)
    message = (
        "Path {path} is not finite. Use more steps or an exact step=, and check where the "
        "functions are defined, and that a policy's covariance is positive."
    )
    fault = Fault(~jnp.isfinite(returns) | ~jnp.isfinite(last).all(1), message, ["path"])
    found = SamplePaths(
        times,
        jnp.vstack([seen.states, last[None]]).swapaxes(0, 1),
        seen.actions.swapaxes(0, 1),
        seen.rewards.T,
        None if problem.horizon is None else final,
        returns,
        *mean_and_error(returns),
    )
    return found, [fault]
