"""The paths of a diffusion as functions of its noise, for the solvers that know the model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.continuous.problems import AbstractDiffusion, ControlProblem, SemilinearPDE
from rlcontrol.continuous.rollouts import discounted_length
from rlcontrol.core import draws
from rlcontrol.core.arrays import is_traced

Noise = Float[Array, "K N m"]
Policy = Callable[[Scalar, Array], Array]


def increments(
    problem: AbstractDiffusion,
    key: Array,
    steps: int,
    paths: int,
    duration: Scalar,
    mirrored: bool = False,
) -> Noise:
    """Increments of W. If `mirrored`, the second half of the paths is the first with signs changed."""
    normal = draws.normal(
        key, (steps, paths // 2 if mirrored else paths, problem.noise_size), problem.dtype
    )
    return jnp.sqrt(duration / steps) * (
        jnp.concatenate([normal, -normal], 1) if mirrored else normal
    )


def times_of(duration: Scalar, steps: int) -> Float[Array, " K+1"]:
    return duration * jnp.arange(steps + 1, dtype=duration.dtype) / steps


def controlled(
    problem: ControlProblem, policy: Policy, noise: Float[Array, "K m"], duration: Scalar
) -> tuple[Scalar, Array, Array]:
    """One path's return, its states [K + 1, d] and its actions [K, k]."""
    dt, rate = duration / len(noise), problem.discount_rate
    weight = discounted_length(rate, dt)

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
    dt = pde.duration() / len(noise)
    first = jnp.broadcast_to(pde.initial, (noise.shape[1], len(pde.initial)))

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


def step_count(length: Any, time_step: Any) -> float:
    if is_traced((length, time_step)):
        raise ValueError(
            "The number of time steps fixes array shapes, so under jit or vmap, pass steps=."
        )
    return float(length) / float(time_step)


def steps_within(horizon: Any, time_step: Any) -> int:
    count = step_count(horizon, time_step)
    if abs(count - round(count)) > 1e-5 * count:
        raise ValueError(f"time_step must divide the horizon, which holds {count:.6g} of them.")
    return round(count)


def usual_step(problem: Any) -> Scalar:
    """For a run without a horizon. A slow discount does not mean slow dynamics."""
    rate = problem.discount_rate
    return 0.02 / (jnp if is_traced(rate) else np).maximum(rate, 1)
