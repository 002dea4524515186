"""When a learner updates, and from what: offline, online, or from a recording."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rlcontrol.continuous import martingales
from rlcontrol.continuous.learners import AbstractDiffusionLearner, Batch, Learning, Parameters
from rlcontrol.continuous.rollouts import States, Steps, randomness, step_all
from rlcontrol.continuous.scales import Scales


class Offline(AbstractDiffusionLearner):
    """One update for each batch of paths."""

    def batch(self, state: Learning, key: Array) -> Batch:
        return self.sampled(state.parameters, state.scales, state.states, key, self.group)

    def step(self, state: Learning, round: Array, key: Array) -> Learning:
        batch_key, restart_key = jax.random.split(key)
        batch = self.batch(state, batch_key)
        errors = self.assessed(state.parameters, state.scales, batch)
        weights = (
            martingales.contrasted(self.traced(errors, batch.gaps), self.group, state.contrast),
            self.for_actor(errors, batch.times, batch.gaps),
            errors,
        )

        def add(total: Parameters, now: tuple) -> tuple[Parameters, None]:
            return jax.tree.map(jnp.add, total, self.ascent(state, *now)), None

        zero = jax.tree.map(jnp.zeros_like, state.parameters)
        direction = jax.lax.scan(add, zero, (batch.times, batch.steps, weights))[0]
        if self.target is not None:
            direction["multiplier"] = self.shortfall(batch.last)
        misses = self.misses(errors, batch.gaps)
        state = self.climbed(state, direction, batch.times, batch.steps.states, misses)
        return self.after_round(state, round, restart_key, batch, errors)


class Replay(Offline):
    """Offline, on paths or pieces of paths drawn from a `Recording`."""

    def judged(self) -> States:
        return self.problem.states[:, 0]

    def geometric(self, key: Array) -> Array:
        """The entries that are positive, and far from symmetric unless taken in logarithms."""
        states = self.problem.states.reshape(-1, len(self.problem.initial))

        def skew(x: Array) -> Array:
            return abs((((x - x.mean(0)) / x.std(0)) ** 3).mean(0))

        return (states > 0).all(0) & (skew(states) > 1 + skew(jnp.log(states)))

    def pilot(self, scales: Scales, key: Array) -> Batch:
        return self.drawn(self.first, scales, key)

    def batch(self, state: Learning, key: Array) -> Batch:
        return self.drawn(state.parameters, state.scales, key)

    def drawn(self, parameters: Parameters, scales: Any, key: Array) -> Batch:
        log, (path_key, place_key) = self.problem, jax.random.split(key)
        paths, length = log.rewards.shape
        rows = jax.random.randint(path_key, (self.episodes,), 0, paths)
        places = jnp.arange(self.steps + 1)[:, None]
        if self.steps < length:
            places += jax.random.randint(place_key, (self.episodes,), 0, length - self.steps + 1)
        states, actions = log.states[rows, places], log.actions[rows, places[:-1]]
        times = log.times[: self.steps]
        law = jax.tree.map(lambda x: x[0], self.laws(parameters, scales)(times[0], states[0, :1]))
        choices = jax.vmap(jax.vmap(law.choice))(actions)
        seen = Steps(states[:-1], choices, actions, None, log.rewards[rows, places[:-1]])  # type: ignore
        logs = jax.lax.map(lambda now: self.log_densities(parameters, scales, *now), (times, seen))
        final = None if log.horizon is None else log.terminal_rewards[rows]
        return Batch(
            times, log.gaps[places[:-1]], seen._replace(log_densities=logs), states[-1], final
        )


class Online(AbstractDiffusionLearner):
    """One update for each step of the paths."""

    def init(self, key: Array) -> Learning:
        state = super().init(key)
        if self.trace_decay is None:
            return state
        traces = jax.tree.map(
            lambda x: jnp.zeros((self.episodes, *x.shape), x.dtype), self.first["critic"]
        )
        return dataclasses.replace(state, traces=traces)

    def step(self, state: Learning, round: Array, key: Array) -> Learning:
        (noise_key, restart_key), (times, gaps) = jax.random.split(key), self.clock()
        laws = self.laws(state.parameters, state.scales)
        noise = randomness(self.problem, laws, noise_key, self.steps, state.states, self.group)
        ends = None if self.problem.horizon is None else jnp.arange(self.steps) == self.steps - 1
        later, (seen, errors) = jax.lax.scan(
            lambda *x: self._learn(*x), state, (times, ends, noise)
        )
        batch = Batch(times, gaps, seen, later.states, None)
        later = dataclasses.replace(later, states=state.states)
        return self.after_round(later, round, restart_key, batch, errors)

    def _learn(self, state: Learning, now: tuple) -> tuple[Learning, tuple]:
        (t, ends, noise), parameters, scales = now, state.parameters, state.scales
        laws = self.laws(parameters, scales)(t, state.states)
        moved, seen = step_all(self.problem, laws, t, self.dt, state.states, noise)
        values = self.values(parameters, scales, t, state.states)
        later = self.values(parameters, scales, t + self.dt, moved)
        if ends is not None:
            later = jnp.where(ends, self.final(parameters, moved), later)  # type: ignore
        errors = self.errors(parameters, values, later, seen, self.dt)
        weights, traces = martingales.contrasted(errors, self.group, state.contrast), state.traces
        for_actor = self.for_actor(errors[None], t[None], self.dt)[0]
        direction = self.ascent(
            state, t, seen, (weights if traces is None else None, for_actor, errors)
        )
        if traces is not None:
            slope = jax.grad(lambda w, x: self.critic(w, scales, t, x[None])[0])
            traces = jax.tree.map(
                lambda old, new: (
                    self.trace_decays(self.dt) * old + self.trace_weight(self.dt) * new
                ),
                traces,
                jax.vmap(slope, (None, 0))(parameters["critic"], state.states),
            )
            direction["critic"] = jax.tree.map(lambda x: (x.T * weights).mean(-1).T, traces)
        if self.target is not None:
            direction["multiplier"] = jnp.where(ends, self.shortfall(moved), 0)  # type: ignore
        state = self.climbed(state, direction, t[None], state.states[None], errors[None])
        state = dataclasses.replace(state, states=moved, traces=traces)
        return state, (seen, errors)
