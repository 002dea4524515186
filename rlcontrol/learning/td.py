"""TD(λ): the values of a policy, from many episodes at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core.arrays import as_count, row, take, with_row
from rlcontrol.core.checks import Fault, checked, fraction
from rlcontrol.core.training import AbstractLearner, train
from rlcontrol.learning.fit import Fit, run_of, unless_diverged
from rlcontrol.learning.rates import AbstractRate, Rescaled, as_rate
from rlcontrol.learning.returns import lambda_errors
from rlcontrol.learning.tables import Estimates
from rlcontrol.learning.totals import totals
from rlcontrol.models.base import AbstractModel
from rlcontrol.objectives import (
    AbstractObjective,
    AverageReward,
    FiniteHorizon,
    as_values,
    check_problem,
    horizon_of,
)
from rlcontrol.policies import as_table
from rlcontrol.sampling.actors import AbstractActor, actor_for
from rlcontrol.sampling.environments import Sampler
from rlcontrol.sampling.rollouts import Paths, episode_length, require_room, roll_out

# Sampling tables are judged over a fixed number of rounds, so that resuming changes nothing.
_TYPICAL_ROUNDS = 64


class _State(Estimates):
    """With the steps, and the episodes that ended, in a mean round."""

    pace: Array


class _TD(AbstractLearner):
    sampler: Sampler
    actor: AbstractActor
    policy: Array
    objective: AbstractObjective
    trace_decay: Scalar
    rate: AbstractRate | None
    start: Array | None
    episodes: int = eqx.field(static=True)
    length: int = eqx.field(static=True)

    def init(self, key: Array) -> _State:
        model, objective = self.sampler.model, self.objective
        values = jnp.zeros(model.num_states, model.dtype) if self.start is None else self.start
        if isinstance(objective, FiniteHorizon):
            # Where nothing more can happen, the objective gives the value.
            left = jnp.arange(objective.horizon, -1, -1)[:, None]
            known = objective.weights(left) * objective.final_values(model.num_states)
            values = jnp.where((left == 0) | model.terminal, known, values)
        else:
            values = jnp.where(model.terminal, 0, values)
        return _State.starting_at(values, pace=jnp.zeros(2, model.dtype))

    def step(self, state: _State, round: Array, key: Array) -> _State:
        if not self.length:
            return state
        paths = roll_out(self.sampler, self.actor, key, self.episodes, self.length, stop_early=True)
        timed, rate = isinstance(self.objective, FiniteHorizon), self.rate
        if rate is None and timed:
            rate = Rescaled(
                (1 - self.trace_decay) * jnp.minimum(self.length, 1 / self.objective.complement)
            )
        elif rate is None:
            state, rate = self._default_without_horizon(state, paths, round)
        values = state.values

        def value_at(t: Array) -> Array:
            return take(row(values, t) if timed else values, row(paths.states, t))

        errors = lambda_errors(
            paths.rewards,
            paths.ended,
            value_at,
            self.objective.discount,
            self.trace_decay,
            paths.steps,
        )
        sums, counts = _by_entry(paths, errors, values.shape)
        return state.moved(sums, counts, rate, round, revisits=not timed)

    def _default_without_horizon(
        self, state: _State, paths: Paths, round: Array
    ) -> tuple[_State, AbstractRate]:
        """The error that all states share dies slowest: start near the level, and allow for it."""
        run = (jnp.arange(self.length) < paths.steps)[:, None] & ~paths.ended[:-1]
        seen = jnp.stack([run.sum(), (run & paths.ended[1:]).sum()]).astype(state.pace.dtype)
        # A rate that followed this round's episode lengths would be biased by them.
        pace = state.pace + (seen - state.pace) / (round + 1)
        steps, ends = jnp.maximum(pace[0], 1), pace[1]
        leak = self.objective.complement + self.objective.discount * ends / steps
        leak = jnp.where(leak > 0, leak, 1 / self.length)
        level = jnp.where(self.sampler.model.terminal, 0, paths.rewards.sum() / steps / leak)
        state = dataclasses.replace(
            state,
            values=jnp.where((round == 0) & (self.start is None), level, state.values),
            pace=pace,
        )
        # Bootstraps from a cut are backups too, so even λ = 1 has some to wait for.
        cuts = (self.episodes - ends) / steps
        return state, Rescaled(2 * (1 - leak) * (1 - self.trace_decay + cuts) / leak)

    def subject(self) -> PyTree:
        return self.sampler.model, self.policy, self.objective

    def summary(self, state: Estimates) -> Scalar:
        first = state.values[0] if state.values.ndim == 2 else state.values
        return (self.sampler.model.initial * first).sum()


def _by_entry(paths: Paths, errors: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The sum and the count of the errors in a table [T + 1, S] or [S]."""
    length, episodes = errors.shape
    states, timed = shape[-1], len(shape) == 2
    # Each pass touches a whole row of the table, so it should bring as many samples.
    group = 1 if timed else min(length, -(-max(states, 4096) // episodes))

    def add(index: Array, tables: tuple[Array, Array]) -> tuple[Array, Array]:
        first = jnp.minimum(index * group, length - group)
        times = (first + jnp.arange(group))[:, None]
        entries, samples, ended = (
            jax.lax.dynamic_slice_in_dim(x, first, group)
            for x in (paths.states, errors, paths.ended)
        )
        counted = ~ended & (times >= index * group) & (times < paths.steps)
        parts = totals(entries.ravel(), samples.ravel(), counted.ravel(), states)
        return jax.tree.map(lambda t, p: with_row(t, index, p) if timed else t + p, tables, parts)

    empty = (jnp.zeros(shape, errors.dtype), jnp.zeros(shape, jnp.int32))
    return jax.lax.fori_loop(0, -(-paths.steps // group), add, empty)


def td_lambda(
    model: AbstractModel,
    policy: Any,
    objective: AbstractObjective,
    *,
    trace_decay: Any,
    episodes: int,
    updates: int,
    key: Array,
    learning_rate: Any = None,
    length: int | None = None,
    start: Any = None,
    record: Callable[[Estimates], PyTree] | None = None,
    resume: Fit | None = None,
    progress: bool | None = None,
) -> Fit:
    """Estimate a policy's values from samples: V(s_t) += η Σ_{u ≥ t} (γλ)^{u−t} δ_u.

    Args:
        policy: A table, as for `evaluate`.
        trace_decay: λ, from 0 for one-step TD to 1 for Monte Carlo.
        episodes: How many run in parallel in each round.
        updates: The number of rounds.
        learning_rate: A number, a function of the round (0, 1, ...), or `ByVisits(f)`. The
            default needs no tuning.
        length: Where to cut episodes that have no horizon. Under a discount, the default is the
            step at which γ^t falls to 1e-3.
        start: Values to begin from, shaped like the result.
        record: What `history` keeps of the `Estimates` after each round.
        resume: An earlier fit. With the same key, the result is that of one longer run.
        progress: Whether to show a bar; by default, for long runs in a terminal or notebook.

    Example:
        >>> cliff, objective = rl.problems.windy_cliff(), rl.FiniteHorizon(30)
        >>> best = rl.solve(cliff, objective)
        >>> fit = rl.td_lambda(cliff, best.policy, objective, trace_decay=0.8, episodes=1024,
        ...                    updates=50, key=jax.random.key(0))
        >>> bool(abs(fit.history[-1] - cliff.initial @ best.values[0]) < 0.02)
        True
    """
    check_problem(model, objective)
    if isinstance(objective, AverageReward):
        raise ValueError(
            "td_lambda estimates a sum of rewards, and under AverageReward that has no limit. "
            "The returns of simulate estimate the gain."
        )
    episodes, length = as_count("episodes", episodes), episode_length(objective, length, 1e-3)
    require_room(episodes, length, model.dtype)
    learner = _learner(
        model,
        as_table(policy, model, horizon_of(objective)),
        objective,
        fraction("trace_decay", trace_decay, model.dtype),
        as_rate(learning_rate, model.dtype),
        None if start is None else as_values("start", start, model, objective),
        episodes=episodes,
        length=length,
    )
    run, history = train(
        learner, updates=updates, key=key, record=record, resume=run_of(resume), progress=progress
    )
    return unless_diverged(Fit(run.state.values, run.state.visits, history, run))


@checked
def _learner(
    model: AbstractModel,
    policy: Array,
    objective: AbstractObjective,
    trace_decay: Scalar,
    rate: AbstractRate | None,
    start: Array | None,
    *,
    episodes: int,
    length: int,
) -> tuple[_TD, list[Fault]]:
    draws = episodes * length * _TYPICAL_ROUNDS
    actor, faults = actor_for(policy, model, draws)
    sampler = Sampler(model, draws, actor)
    return _TD(
        sampler,
        actor,
        policy,
        objective.astype(model.dtype),
        trace_decay,
        rate,
        start,
        episodes,
        length,
    ), faults
