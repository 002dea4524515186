"""Stepping many paths at once under a randomised policy, by sampling alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from rlcontrol.continuous.policies import AbstractLaw
from rlcontrol.continuous.problems import AbstractSampled

States = Float[Array, "N d"]
# The laws of the actions in many states at one time.
Laws = Callable[[Scalar, States], AbstractLaw]


class Steps(NamedTuple):
    """One step of N paths, or K of them along a first axis. The rewards are rates."""

    states: States
    choices: Array
    actions: Array
    log_densities: Array
    rewards: Array


def randomness(
    problem: AbstractSampled, laws: Laws, key: Array, steps: int, states: States, group: int
) -> tuple[Array, Array]:
    """For each step, the noise of N choices, and that of N / `group` moves."""
    action_key, move_key = jax.random.split(key)
    law = laws(jnp.zeros((), problem.dtype), states)
    return (
        law.draw(action_key, (steps, len(states))),
        problem.draw(move_key, (steps, len(states) // group)),
    )


def step_all(
    problem: AbstractSampled, laws: AbstractLaw, t: Scalar, dt: Scalar, states: States, noise: Any
) -> tuple[States, Steps]:
    """The next states, and what happened. Paths a multiple of N / `group` apart share their noise."""

    def one(law: AbstractLaw, x: Array, own: Array, shared: Array) -> tuple[Array, Steps]:
        choice = law.choose(own)
        action = law.action(choice)
        action = problem.bounds.clip(action) if problem.bounds.given else action
        moved, reward = problem.move(t, x, action, dt, shared)
        return moved, Steps(x, choice, action, law.log_weight(choice), reward)

    own, shared = noise
    return jax.vmap(one)(laws, states, own, jnp.concatenate([shared] * (len(own) // len(shared))))


def roll_out(
    problem: AbstractSampled,
    laws: Laws,
    states: States,
    dt: Scalar,
    key: Array,
    steps: int,
    group: int = 1,
) -> tuple[States, Steps]:
    """The last states, and all the steps that led there from time 0."""

    def step(states: States, inputs: tuple) -> tuple[States, Steps]:
        t, noise = inputs
        return step_all(problem, laws(t, states), t, dt, states, noise)

    times = dt * jnp.arange(steps, dtype=problem.dtype)
    return jax.lax.scan(step, states, (times, randomness(problem, laws, key, steps, states, group)))


def final_rewards(problem: AbstractSampled, states: States) -> Array:
    return jax.vmap(lambda x: problem.terminal_reward(x))(states)


def discounted_length(rate: Scalar, length: Any) -> Array:
    """∫ e^{−βt} dt up to `length`, without 0 / 0."""
    decay = rate * length
    return length * jnp.where(
        decay > 1e-4, -jnp.expm1(-decay) / jnp.maximum(decay, 1e-4), 1 - decay / 2
    )
