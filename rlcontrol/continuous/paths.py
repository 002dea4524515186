"""Sampling the paths of a diffusion."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from rlcontrol.continuous.problems import (
    AbstractDiffusion,
    ControlProblem,
    SemilinearPDE,
    check_kind,
    traced,
)
from rlcontrol.core.arrays import as_count, as_key
from rlcontrol.core.checks import Fault, checked, positive
from rlcontrol.core.closures import Closure, spec
from rlcontrol.core.memory import require_memory

Noise = Float[Array, "K N m"]
Feedback = Callable[[Scalar, Array], Array]


def increments(
    problem: AbstractDiffusion,
    key: Array,
    steps: int,
    paths: int,
    duration: Scalar,
    mirrored: bool = False,
) -> Noise:
    """Increments of W. If `mirrored`, the second half of the paths is the first with signs changed."""
    normal = jax.random.normal(
        key, (steps, paths // 2 if mirrored else paths, problem.noise_size), problem.dtype
    )
    return jnp.sqrt(duration / steps) * (
        jnp.concatenate([normal, -normal], 1) if mirrored else normal
    )


def times_of(duration: Scalar, steps: int) -> Float[Array, " K+1"]:
    return duration * jnp.arange(steps + 1, dtype=duration.dtype) / steps


def controlled(
    problem: ControlProblem, policy: Feedback, noise: Float[Array, "K m"], duration: Scalar
) -> tuple[Scalar, Array, Array]:
    """One path's return, its states [K + 1, d] and its actions [K, k]."""
    dt, rate = duration / len(noise), problem.discount_rate
    # The mean of the discount over a step, without 0 / 0.
    weight = dt * jnp.where(
        rate * dt > 1e-4, -jnp.expm1(-rate * dt) / jnp.maximum(rate * dt, 1e-4), 1 - rate * dt / 2
    )

    def step(carry: tuple[Array, Scalar], inputs: tuple[Scalar, Array]) -> tuple:
        (x, total), (t, dw) = carry, inputs
        action = policy(t, x)
        total += weight * jnp.exp(-rate * t) * problem.reward(t, x, action)
        return (problem.advance(t, x, dt, dw, action), total), (x, action)

    begin = (problem.initial, jnp.zeros_like(dt))
    (last, total), (states, actions) = jax.lax.scan(
        step, begin, (times_of(duration, len(noise))[:-1], noise)
    )
    return (
        total + jnp.exp(-rate * duration) * problem.terminal_reward(last),
        jnp.vstack([states, last]),
        actions,
    )


def forward(pde: SemilinearPDE, noise: Noise) -> Float[Array, "K+1 N d"]:
    dt, first = (
        pde.duration() / len(noise),
        jnp.broadcast_to(pde.initial, (noise.shape[1], len(pde.initial))),
    )

    def step(x: Array, inputs: tuple[Scalar, Array]) -> tuple[Array, Array]:
        moved = jax.vmap(lambda x, dw: pde.advance(inputs[0], x, dt, dw))(x, inputs[1])
        return moved, moved

    return jnp.concatenate(
        [
            first[None],
            jax.lax.scan(step, first, (times_of(pde.duration(), len(noise))[:-1], noise))[1],
        ]
    )


def mean_and_error(samples: Array) -> tuple[Scalar, Scalar]:
    return samples.mean(), samples.std(ddof=1) / samples.size**0.5


class SamplePaths(eqx.Module):
    """N paths of K steps.

    Attributes:
        times: [K + 1].
        states: [N, K + 1, d].
        actions: [N, K, k].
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
    returns: Array
    value: Scalar
    standard_error: Scalar


def simulate(
    problem: ControlProblem,
    policy: Feedback,
    *,
    key: Array,
    paths: int = 10_000,
    steps: int = 200,
    duration: Any = None,
) -> SamplePaths:
    """Sample paths under `policy(t, x)`, whose actions are clipped to the bounds.

    Args:
        duration: Where to cut a run that has no horizon. Under a discount, the default is the
            time at which e^{−βt} falls to 1e-4.

    Example:
        >>> merton = rl.continuous.examples.merton()
        >>> seen = rl.continuous.simulate(merton.problem, merton.policy, key=jax.random.key(0))
        >>> bool(abs(seen.value - merton.value) < 4 * seen.standard_error)
        True
    """
    check_kind(problem, "simulate", ControlProblem)
    paths, steps, size = as_count("paths", paths, 2), as_count("steps", steps), len(problem.initial)
    numbers = paths * (steps + 1) * (size + problem.action_size + problem.noise_size)
    require_memory(
        2 * numbers * problem.dtype.itemsize,
        f"{paths:,} paths of {steps:,} steps",
        "Use fewer at a time.",
    )
    if duration is not None and problem.horizon is not None:
        raise ValueError("duration is for problems without a horizon.")
    if duration is None:
        problem.require_end("simulate, without duration=,")
    duration = (
        problem.duration() if duration is None else positive("duration", duration, problem.dtype)
    )
    feedback = traced(
        "policy", policy, (problem.action_size,), t=spec(problem.dtype), x=spec(problem.dtype, size)
    )
    return _simulate(problem, feedback, duration, as_key(key), paths=paths, steps=steps)


@checked
def _simulate(
    problem: ControlProblem,
    policy: Closure,
    duration: Scalar,
    key: Array,
    *,
    paths: int,
    steps: int,
) -> tuple[SamplePaths, list[Fault]]:
    def one(noise: Array) -> tuple[Scalar, Array, Array]:
        return controlled(
            problem, lambda t, x: jnp.clip(policy(t, x), problem.low, problem.high), noise, duration
        )

    returns, states, actions = jax.vmap(one, 1)(increments(problem, key, steps, paths, duration))
    if problem.horizon is None:
        returns /= jnp.where(problem.discount_rate > 0, 1, duration)
    message = (
        "Path {path} is not finite. Use more steps or an exact step=, and check where the "
        "functions are defined."
    )
    fault = Fault(~jnp.isfinite(returns) | ~jnp.isfinite(states[:, -1]).all(1), message, ["path"])
    return SamplePaths(
        times_of(duration, steps), states, actions, returns, *mean_and_error(returns)
    ), [fault]
