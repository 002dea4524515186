"""The rules of `martingales` under the training loop: what all regimes share."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.continuous import martingales
from rlcontrol.continuous.forms import AbstractForm
from rlcontrol.continuous.martingales import AbstractImprovement, ByStep
from rlcontrol.continuous.rollouts import (
    Laws,
    States,
    Steps,
    discounted_length,
    final_rewards,
    roll_out,
)
from rlcontrol.continuous.scales import MATRIX_STATES, Scales, geometric_entries, summed_products
from rlcontrol.core.optimisers import Optimiser
from rlcontrol.core.training import AbstractLearner
from rlcontrol.learning.returns import decayed_sums

# "critic" and "actor" hold the forms' weights; "gain" and "multiplier" are numbers.
Parameters = dict[str, Any]


class Learning(eqx.Module):
    """What `record` gets. `average` is a running mean of `parameters` that favours late rounds."""

    parameters: Parameters
    average: Parameters
    optimiser: PyTree
    scales: Scales | None
    contrast: Scalar
    # Where the paths begin the next round.
    states: States
    traces: PyTree


class Batch(NamedTuple):
    """A round's paths: their steps, their last states and, at a horizon, the terminal rewards."""

    times: Array
    gaps: Array
    steps: Steps
    last: States
    final: Array | None


class AbstractDiffusionLearner(AbstractLearner):
    problem: Any
    critic: AbstractForm
    actor: AbstractForm
    improvement: AbstractImprovement | None
    temperature: Scalar
    # None stands for 0, which needs no trace.
    trace_decay: Scalar | None
    # If given, the mean that the first state must end with, at least variance.
    target: Scalar | None
    dt: Scalar
    first: Parameters
    optimiser: Optimiser
    steps: int = eqx.field(static=True)
    episodes: int = eqx.field(static=True)
    group: int = eqx.field(static=True)

    def subject(self) -> PyTree:
        policy = self.actor if self.improvement is None else None
        return self.problem, policy, self.temperature, self.target, self.dt

    def summary(self, state: Learning) -> Scalar:
        values = self.values(state.average, state.scales, 0 * self.dt, self.judged())
        return self.estimate(state.average, values.mean())

    def judged(self) -> States:
        """The states whose mean value is reported."""
        return self.starts(1)

    def starts(self, count: int) -> States:
        return jnp.broadcast_to(self.problem.initial, (count, len(self.problem.initial)))

    def values(self, parameters: Parameters, scales: Any, t: Scalar, states: States) -> Array:
        found = self.critic(parameters["critic"], scales, t, states)
        if self.target is None or not self.critic.built_in:
            return found
        # A network would lag behind the multiplier, so it learns only what J adds to the end's reward.
        return found + self.final(parameters, states)

    def laws(self, parameters: Parameters, scales: Any) -> Laws:
        return lambda t, states: self.actor(parameters["actor"], scales, t, states)

    def gain(self, parameters: Parameters) -> Any:
        """Taken off the rewards of an endless run. A user's discounted critic holds its own level."""
        if self.problem.horizon is not None:
            return 0
        centred = self.critic.built_in | (self.problem.discount_rate == 0)
        return jnp.where(centred, parameters["gain"], 0)

    def with_level(self, parameters: Parameters, values: Array) -> Array:
        rate = self.problem.discount_rate
        return values + jnp.where(rate > 0, self.gain(parameters) / jnp.where(rate > 0, rate, 1), 0)

    def estimate(self, parameters: Parameters, value: Array) -> Array:
        """The value that is reported, given the critic's."""
        if self.problem.horizon is not None:
            return value
        discounted = self.problem.discount_rate > 0
        return jnp.where(discounted, self.with_level(parameters, value), parameters["gain"])

    def final(self, parameters: Parameters, last: States) -> Array | None:
        if self.target is None:
            return None if self.problem.horizon is None else final_rewards(self.problem, last)
        miss = last[:, 0] - self.target
        return miss * (2 * (parameters["multiplier"] - self.target) - miss)

    def sampled(
        self, parameters: Parameters, scales: Any, states: States, key: Array, group: int
    ) -> Batch:
        laws = self.laws(parameters, scales)
        last, steps = roll_out(self.problem, laws, states, self.dt, key, self.steps, group)
        return Batch(*self.clock(), steps, last, self.final(parameters, last))

    def clock(self) -> tuple[Array, Array]:
        count = jnp.arange(self.steps, dtype=self.dt.dtype)
        return self.dt * count, jnp.full((self.steps, 1), self.dt)

    def errors(
        self, parameters: Parameters, now: Array, then: Array, seen: Steps, gap: Array
    ) -> Array:
        rate = self.problem.discount_rate
        earned = (seen.rewards - self.temperature * seen.log_densities) * gap
        earned -= self.gain(parameters) * discounted_length(rate, gap)
        return (then - now) + jnp.expm1(-rate * gap) * then + earned

    def assessed(self, parameters: Parameters, scales: Any, batch: Batch) -> ByStep:
        """The errors along the paths."""
        values = jax.lax.map(
            lambda now: self.values(parameters, scales, *now), (batch.times, batch.steps.states)
        )
        end = batch.final
        end = self.values(parameters, scales, 0 * self.dt, batch.last) if end is None else end
        later = jnp.vstack([values[1:], end])
        return self.errors(parameters, values, later, batch.steps, batch.gaps)

    def misses(self, errors: ByStep, gaps: Array) -> ByStep:
        """What the return from each step exceeds the critic's value by."""
        decays = jnp.exp(-self.problem.discount_rate * gaps)
        return decayed_sums(errors, decays, reverse=True)

    def trace_decays(self, gaps: Array) -> Array:
        if self.trace_decay is None:
            return 0 * gaps
        return self.trace_decay**gaps * jnp.exp(-self.problem.discount_rate * gaps)

    def trace_weight(self, gaps: Array) -> Any:
        """A trace is an integral over time, so that one rate suits every time step."""
        return 1 if self.trace_decay is None else jnp.where(self.trace_decay > 0, gaps, 1)

    def for_actor(self, errors: ByStep, times: Array, gaps: Array) -> ByStep:
        if self.improvement is None:
            return errors
        errors = martingales.against_others(errors, self.group)
        rate = self.problem.discount_rate
        return self.improvement.weights(errors, times[:, None], gaps, rate, self.temperature)

    def ascent(
        self, state: Learning, t: Scalar, seen: Steps, weights: tuple[Any, Array, Array]
    ) -> Parameters:
        """The mean over paths of ∇J, ∇ log π and ∇ gain, each with its weights."""

        def total(parameters: Parameters) -> Scalar:
            found = weights[2] * self.gain(parameters)
            if weights[0] is not None:
                found += weights[0] * self.values(parameters, state.scales, t, seen.states)
            if self.improvement is not None:
                found += weights[1] * self.log_densities(parameters, state.scales, t, seen)
            return found.mean()

        return jax.grad(total)(state.parameters)

    def log_densities(self, parameters: Parameters, scales: Any, t: Scalar, seen: Steps) -> Array:
        laws = self.laws(parameters, scales)(t, seen.states)
        return jax.vmap(lambda law, choice: law.log_weight(choice))(laws, seen.choices)

    def shortfall(self, last: States) -> Scalar:
        assert self.target is not None
        return self.target - last[:, 0].mean()

    def climbed(
        self, state: Learning, direction: Parameters, times: Array, states: Array, misses: ByStep
    ) -> Learning:
        """The state after a step in this direction, which came from these misses in these states."""
        old, scales = state.parameters, state.scales
        whitened = direction | {"actor": self.actor.whitened(direction["actor"], scales)}
        change, optimiser = self.optimiser.change(
            jax.tree.map(jnp.negative, whitened), state.optimiser, old
        )
        change["critic"] = self.critic.step(change["critic"], direction["critic"], scales)
        change["actor"] = self.actor.step(change["actor"], direction["actor"], scales)
        change |= self.critic.finished(change, scales, times, states, misses)
        if self.target is not None:
            start = self.problem.initial[0]
            reach = jnp.maximum(abs(old["multiplier"] - start), abs(self.target - start))
            change["multiplier"] *= reach
        parameters = jax.tree.map(jnp.add, old, change)
        return dataclasses.replace(state, parameters=parameters, optimiser=optimiser)

    def init(self, key: Array) -> Learning:
        parameters, scales, one = self.first, None, jnp.ones_like(self.dt)
        if self.critic.built_in or self.actor.built_in:
            scales = Scales.plain(self.problem, self.geometric(key))
            batch = self.pilot(scales, key)
            rate = (batch.steps.rewards - self.temperature * batch.steps.log_densities).mean()
            ends = batch.final is not None and self.target is None
            scales = scales._replace(rate=rate, final=batch.final.mean() if ends else 0 * one)  # type: ignore
            if "gain" in parameters and self.critic.built_in:
                parameters = parameters | {"gain": rate}
            errors = self.assessed(parameters, scales, batch)
            scales = self.rescaled(parameters, scales, -4 * one, batch, errors)
            scales = self.with_system(scales, one, 0 * one, batch)
        states = self.starts(self.episodes)
        return Learning(parameters, parameters, self.optimiser.first, scales, one, states, None)

    def geometric(self, key: Array) -> Array:
        return geometric_entries(self.problem, self.dt, key)

    def pilot(self, scales: Scales, key: Array) -> Batch:
        return self.sampled(self.first, scales, self.starts(256), key, 1)

    def rescaled(
        self, parameters: Parameters, scales: Scales, count: Any, batch: Batch, errors: ByStep
    ) -> Scales:
        """The scales after `count` rounds; -4 is the pilot, which counts in full."""
        misses, share = self.misses(errors, batch.gaps), 4 / (count + 8)
        value = misses.var() / 16 + misses.mean() ** 2
        reward = ((batch.steps.rewards - self.gain(parameters)) ** 2).mean()
        scales = scales.moved(share, batch.steps, value, reward)
        if len(self.problem.initial) > MATRIX_STATES or not self.actor.built_in:
            return scales
        stride = -(-self.steps // 50)
        features = jax.vmap(lambda t, x: scales.features(self.problem, t, x, False))(
            batch.times[::stride], batch.steps.states[::stride, :64]
        )
        return scales.with_products(share, features)

    def with_system(self, scales: Scales, contrast: Scalar, count: Any, batch: Batch) -> Scales:
        """Renew the matrix of the critic's Newton step, from some whole groups of the batch."""
        if len(self.problem.initial) > MATRIX_STATES or not self.critic.built_in:
            return scales
        groups, rate = len(batch.last) // self.group, self.problem.discount_rate
        some = (
            np.arange(len(batch.last)).reshape(self.group, groups)[:, : 128 // self.group].ravel()
        )
        gaps = batch.gaps[:, None, some] if batch.gaps.shape[1] > 1 else batch.gaps[:, None]
        at = functools.partial(scales.features, self.problem, quadratic=True)
        features = jax.vmap(at)(batch.times, batch.steps.states[:, some])
        last = at(0 * self.dt, batch.last[some]) * (self.problem.horizon is None)
        falls = features - jnp.exp(-rate * gaps) * jnp.concatenate([features[1:], last[None]])
        if self.problem.horizon is None:
            falls = falls.at[:, :1].set(discounted_length(rate, gaps))
        falls = martingales.contrasted(self.traced(falls, gaps), self.group, contrast)
        # Few paths make a noisy matrix and a noisy gradient.
        trust = min(self.episodes / 256, 1) ** 0.5
        rate = 0.25 * trust / jnp.sqrt(1 + count / 50)
        return scales.with_system(0.2 * trust, summed_products(features, falls), rate)

    def after_round(
        self,
        state: Learning,
        round: Array,
        key: Array,
        batch: Batch,
        errors: ByStep,
    ) -> Learning:
        """Move the averages and scales on, and decide where the next round's paths begin."""
        count, scales, contrast = round.astype(self.dt.dtype), state.scales, state.contrast
        if scales is not None:
            scales = self.rescaled(state.parameters, scales, count, batch, errors)
        if self.group > 1:
            best = martingales.best_contrast(self.traced(errors, batch.gaps), self.group)
            contrast *= (best / contrast) ** 0.1
        if scales is not None:
            scales = self.with_system(scales, contrast, count, batch)
        average = jax.tree.map(
            lambda mean, new: mean + 5 / (count + 5) * (new - mean), state.average, state.parameters
        )

        def carried(old: Parameters) -> Parameters:
            forms = {"critic": self.critic, "actor": self.actor}.items()
            return old | {name: x.carried(old[name], state.scales, scales) for name, x in forms}

        parameters, average = carried(state.parameters), carried(average)
        states, traces = state.states, jax.tree.map(jnp.zeros_like, state.traces)
        if self.problem.horizon is None:
            # Restarting at the discount rate visits states as often as the discounted value counts them.
            chance = jnp.exp(-self.problem.discount_rate * self.steps * self.dt)
            goes_on = jax.random.bernoulli(key, chance, (self.episodes // self.group,))
            goes_on = jnp.tile(goes_on, self.group)
            states, traces = jax.tree.map(
                lambda old, new: jnp.where(goes_on, old.T, new.T).T,
                (batch.last, state.traces),
                (self.starts(self.episodes), traces),
            )
        return Learning(parameters, average, state.optimiser, scales, contrast, states, traces)

    def traced(self, errors: ByStep, gaps: Array) -> ByStep:
        """What multiplies ∇J at each step: the sum over an episode of trace · error, turned round."""
        if self.trace_decay is None:
            return errors
        sums = decayed_sums(errors, self.trace_decays(gaps), reverse=True)
        return sums * self.trace_weight(gaps)
