"""A control problem with uncontrolled noise, as a semilinear equation."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.continuous.policy_search import pilot
from rlcontrol.continuous.problems import (
    ControlProblem,
    SemilinearPDE,
    State,
    times_noise,
    traced,
    transposed_times,
)
from rlcontrol.core import draws
from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.closures import Closure, spec


class Feedback(eqx.Module):
    """The best action, given z = σᵀ∇V."""

    problem: ControlProblem
    maximiser: Closure

    def resting(self) -> Array:
        """The action that the forward paths follow."""
        return self.problem.bounds.clip(0)

    def sigma(self, t: Scalar, x: State) -> Array:
        return self.problem.diffusion(t, x, self.resting())

    def gradient(self, t: Scalar, x: State, z: Array) -> State:
        """∇V, in the directions that the noise reveals."""
        sigma = self.sigma(t, x)
        if sigma.ndim == 2:
            return times_noise(jnp.linalg.pinv(sigma.T), z)
        return jnp.where(sigma == 0, 0, z / jnp.where(sigma == 0, 1, sigma))

    def push(self, t: Scalar, x: State, action: Array) -> State:
        return self.problem.drift(t, x, action) - self.problem.drift(t, x, self.resting())

    def __call__(self, t: Scalar, x: State, z: Array) -> Array:
        return self.problem.bounds.clip(self.maximiser(t, x, self.gradient(t, x, z)))

    def gain(self, t: Scalar, x: State, z: Array, action: Array) -> Scalar:
        return (
            self.problem.reward(t, x, action)
            + (self.push(t, x, action) * self.gradient(t, x, z)).sum()
        )


def as_equation(
    problem: SemilinearPDE | ControlProblem, maximiser: Any
) -> tuple[SemilinearPDE, Feedback | None]:
    if isinstance(problem, SemilinearPDE):
        if maximiser is not None:
            raise ValueError(
                "maximiser is for a ControlProblem; an equation's driver has it built in."
            )
        return problem, None
    if maximiser is None or problem.horizon is None:
        raise ValueError(
            "For a ControlProblem, this needs a horizon and maximiser=. deep_policy needs neither."
        )
    state = spec(problem.dtype, len(problem.initial))
    feedback = _validated(
        Feedback(
            problem,
            traced(
                "maximiser",
                maximiser,
                (problem.action_size,),
                t=spec(problem.dtype),
                x=state,
                p=state,
            ),
        )
    )
    problem, rest = feedback.problem, feedback.resting()
    pde = SemilinearPDE(
        drift=lambda t, x: problem.drift(t, x, rest),
        diffusion=feedback.sigma,
        driver=lambda t, x, y, z: (
            feedback.gain(t, x, z, feedback(t, x, z)) - problem.discount_rate * y
        ),
        terminal=lambda x: problem.terminal_reward(x),
        horizon=problem.horizon,
        initial=problem.initial,
        step=None
        if problem.step is None
        else lambda t, x, dt, dw: problem.advance(t, x, dt, dw, rest),
    )
    return pde, feedback


@checked
def _validated(feedback: Feedback) -> tuple[Feedback, list[Fault]]:
    """Try the assumptions at sampled points; if one failed, the answer would be wrong in silence."""
    problem, keys = feedback.problem, jax.random.split(jax.random.key(0), 4)
    states = pilot(problem, keys[0], 16, 64)[0][8]
    t, shape = problem.duration() / 2, (len(states), problem.action_size)

    def wrong(x: State, z: Array, nudge: Array) -> Array:
        best = feedback(t, x, z)
        other = problem.bounds.clip(best + nudge * (1 + jnp.abs(best)))
        sigma, push = feedback.sigma(t, x), feedback.push(t, x, other)
        seen = feedback.gradient(t, x, transposed_times(sigma, push))
        gains = jnp.stack([feedback.gain(t, x, z, action) for action in (best, other)])
        tests = [
            jnp.abs(problem.diffusion(t, x, other) - sigma).max() > 1e-5 * jnp.abs(sigma).max(),
            jnp.abs(seen - push).max() > 1e-2 * jnp.abs(push).max(),
            gains[1] - gains[0] > 1e-4 * jnp.abs(gains).max(),
        ]
        return jnp.stack(tests)

    slopes = draws.normal(keys[1], (len(states), problem.noise_size), problem.dtype)
    nudges = draws.normal(keys[2], shape, problem.dtype) * 10 ** jax.random.uniform(
        keys[3], (len(states), 1), problem.dtype, -2, 0
    )
    found = jax.vmap(wrong)(states, slopes, nudges).any(0)
    return feedback, [
        Fault(
            found[0],
            "The action changes the noise, which deep_bsde cannot handle. Use deep_policy.",
        ),
        Fault(
            found[1],
            "The action moves the state in a direction that has no noise, which deep_bsde cannot "
            "see. Use deep_policy.",
        ),
        Fault(
            found[2],
            "maximiser(t, x, p) does not maximise reward + drift · p. Check its sign and factors.",
        ),
    ]
