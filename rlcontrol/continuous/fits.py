"""What the continuous-time learners return, and measuring it on fresh paths."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.continuous.learners import AbstractDiffusionLearner, Learning, Parameters
from rlcontrol.continuous.paths import mean_and_error
from rlcontrol.continuous.policies import AbstractLaw
from rlcontrol.continuous.problems import as_point
from rlcontrol.continuous.regimes import Replay
from rlcontrol.core.checks import ConvergenceError, Fault, checked
from rlcontrol.core.labels import summary
from rlcontrol.core.training import Loop, Run, train

# The rounds over which a discounted run is followed, at most.
_MOST_ROUNDS = 16


class Fit(eqx.Module):
    """What a continuous-time learner found. Its methods take one time and one state.

    Attributes:
        value: The learned policy's value at time 0 in `initial`, or its long-run average reward,
            with the entropy bonus and at the time step used. It is measured on fresh paths; from
            a recording, it is the critic's estimate.
        standard_error: Of `value`, from sampling; None from a recording.
        history: The critic's estimate of `value` after each update.
        terminal_mean: The mean last state of those fresh paths, [d]; None without a horizon.
        terminal_variance: Its variance, likewise.

    Example:
        >>> lq = rl.continuous.examples.lq()
        >>> fit = rl.continuous.q_learning(lq.problem, temperature=0.1, updates=5, key=jax.random.key(0))
        >>> fit.policy(0.0, [1, 0]).shape, fit.distribution(0.0, [1, 0]).covariance.shape
        ((1,), (1, 1))
    """

    value: Scalar
    standard_error: Any
    terminal_mean: Any
    terminal_variance: Any
    history: Any
    run: Run
    learner: AbstractDiffusionLearner

    @property
    def parameters(self) -> Parameters:
        """The learned "critic" and "actor", and the "gain" or "multiplier" if there is one."""
        found, learner = self.run.state.average, self.learner
        return found | {
            "critic": learner.critic.shown(found["critic"]),
            "actor": learner.actor.shown(found["actor"]),
        }

    def policy(self, t: Any, x: Any) -> Array:
        """The mean action, or the likeliest of finite ones."""
        return self.distribution(t, x).centre

    def distribution(self, t: Any, x: Any) -> Any:
        """The `Gaussian` or `Gibbs` that actions are drawn from."""
        return _law(self.learner, self.run.state, *self._point(t, x))

    def value_function(self, t: Any, x: Any) -> Scalar:
        """The critic's J(t, x). For a long-run average, only its differences mean something."""
        return _value(self.learner, self.run.state, *self._point(t, x))

    def q_function(self, t: Any, x: Any, a: Any) -> Scalar:
        """temperature · log π(a | t, x), which estimates the rate of advantage."""
        return self.learner.temperature * self.distribution(t, x).log_density(a)

    def _point(self, t: Any, x: Any) -> tuple[Scalar, Array]:
        problem = self.learner.problem
        t, x = as_point(problem, t, x)
        # Polynomials in time mean nothing outside the horizon.
        return jnp.clip(t, 0, 0 if problem.horizon is None else problem.horizon), x

    def __repr__(self) -> str:
        names = ["value", "standard_error"]
        names += [] if self.learner.target is None else ["terminal_mean", "terminal_variance"]
        return summary(
            self, **{name: getattr(self, name) for name in names}, updates=self.run.rounds
        )


@jax.jit
def _law(learner: AbstractDiffusionLearner, state: Learning, t: Scalar, x: Array) -> AbstractLaw:
    return jax.tree.map(lambda y: y[0], learner.laws(state.average, state.scales)(t, x[None]))


@jax.jit
def _value(learner: AbstractDiffusionLearner, state: Learning, t: Scalar, x: Array) -> Scalar:
    value = learner.values(state.average, state.scales, t, x[None])[0]
    return learner.with_level(state.average, value)


def fitted(
    learner: AbstractDiffusionLearner, updates: int, key: Array, paths: int, loop: Loop
) -> Fit:
    run, history = train(learner, updates=updates, key=key, **loop)
    measured = _measured(learner, run.state, key, paths=paths)
    return Fit(**measured, history=history, run=run, learner=learner)


def _returns(
    learner: AbstractDiffusionLearner, state: Learning, paths: int, key: Array
) -> tuple[Array, Array]:
    """The returns of independent paths, and their last states."""
    problem, parameters, length = learner.problem, state.average, learner.steps * learner.dt
    rate, states, rounds = problem.discount_rate, learner.starts(paths), 1
    if problem.horizon is None:
        # An average is measured from where training left the paths, since those have settled.
        states = jnp.where(rate > 0, states, jnp.resize(state.states, states.shape))
        rounds = jnp.where(rate > 0, jnp.minimum(jnp.ceil(5 / (rate * length)), _MOST_ROUNDS), 1)
        rounds = rounds.astype(jnp.int32)

    def follow(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        batch = learner.sampled(
            parameters, state.scales, carry[0], jax.random.fold_in(key, index), 1
        )
        errors = learner.assessed(parameters, state.scales, batch)
        discounts = jnp.exp(-rate * (index.astype(length.dtype) * length + batch.times))
        if problem.horizon is None:
            # What is left of a discounted run is taken to repeat the later half of these rounds.
            repeated = -jnp.expm1(-rate * length * (rounds - rounds // 2))
            discounts /= jnp.where((rate > 0) & (index >= rounds // 2), repeated, 1)
        return batch.last, carry[1] + (discounts[:, None] * errors).sum(0)

    # Summed, the errors are what the return exceeds the critic's value by.
    last, excess = jax.lax.fori_loop(
        jnp.int32(0), jnp.int32(rounds), follow, (states, jnp.zeros(paths, problem.dtype))
    )
    if problem.horizon is None:
        excess /= jnp.where(rate > 0, 1, length)
    return learner.summary(state) + excess, last


def _fresh(learner: AbstractDiffusionLearner, state: Learning, key: Array, paths: int) -> tuple:
    """The returns of the untrained policy; and the returns and last states of the trained one."""
    size = min(paths, 1024)
    keys = jax.random.split(jax.random.fold_in(key, 2**31 - 1), -(-paths // size) + 1)

    def chunk(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        actor = jax.tree.map(
            lambda old, new: jnp.where(inputs[0] == 0, old, new),
            learner.first["actor"],
            state.average["actor"],
        )
        chosen = dataclasses.replace(state, average=state.average | {"actor": actor})
        return _returns(learner, chosen, size, inputs[1])

    returns, lasts = jax.lax.map(chunk, (jnp.arange(len(keys)), keys))
    return returns[0], returns[1:], lasts[1:].reshape(-1, lasts.shape[-1])


@checked
def _measured(
    learner: AbstractDiffusionLearner, state: Learning, key: Array, *, paths: int
) -> tuple[dict[str, Any], list[Fault]]:
    found: dict[str, Any] = dict.fromkeys(["standard_error", "terminal_mean", "terminal_variance"])
    found["value"], faults = learner.summary(state), []
    if not isinstance(learner, Replay):
        untrained, returns, lasts = _fresh(learner, state, key, paths)
        (value, error), (first, first_error) = mean_and_error(returns), mean_and_error(untrained)
        found |= {"value": value, "standard_error": error}
        # A handful of paths cannot tell their own error.
        worse = (paths >= 32) & (
            value < first - 5 * jnp.hypot(error, first_error) - 1e-4 * abs(first)
        )
        faults = [_diverged(worse, "the policy is worse than the untrained one")]
        if learner.problem.horizon is not None:
            found |= {"terminal_mean": lasts.mean(0), "terminal_variance": lasts.var(0)}
        if learner.target is not None:
            faults.append(_off_target(learner.target, learner.problem.initial[0], lasts[:, 0]))
    sound = jnp.array(
        [jnp.isfinite(x).all() for x in jax.tree.leaves((found, state.average))]
    ).all()
    return found, [_diverged(~sound, "the result is not finite"), *faults]


def _diverged(where: Array, sign: str) -> Fault:
    message = (
        f"Training diverged: {sign}. Check that paths stay where the functions are defined "
        "(action_bounds can keep them there), and that the optimum is finite. Or try more steps, "
        "updates or episodes, a smaller action_scale, or a lower learning_rate."
    )
    return Fault(where, message, kind=ConvergenceError)


def _off_target(target: Scalar, start: Scalar, wealth: Array) -> Fault:
    mean, error = mean_and_error(wealth)
    message = (
        "The mean final wealth is {mean:.6g}, which misses the target. Either the market and the "
        "action_bounds cannot reach it, or it takes more updates."
    )
    missed = abs(mean - target) > 5 * error + 0.1 * abs(target - start) + 1e-3 * abs(target)
    return Fault(missed, message, kind=ConvergenceError, mean=mean)
