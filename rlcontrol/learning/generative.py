"""Learning when any state and action can be sampled at will."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rlcontrol.core.arrays import as_count, as_key
from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.memory import require_memory
from rlcontrol.core.training import Loop
from rlcontrol.learning.arena import Arena, require_table, sizes
from rlcontrol.learning.control import AbstractActionLearner, ActionValues
from rlcontrol.learning.fit import Fit, fitted
from rlcontrol.learning.rates import AbstractRate, Rescaled, as_rate
from rlcontrol.models.base import AbstractModel, check_model
from rlcontrol.models.sparse import SparseMDP
from rlcontrol.models.time_varying import TimeVarying
from rlcontrol.objectives import AbstractObjective, FiniteHorizon
from rlcontrol.sampling.environments import AbstractSampler, sampler_for
from rlcontrol.sampling.simulators import Simulator, Source


def _mask_at(source: Source, t: Any) -> Array:
    return source.allowed_over_time() if isinstance(source, Simulator) else source.at(t).allowed


def _draw_everywhere(
    sampler: AbstractSampler, t: Any, samples: int, key: Array
) -> tuple[Array, Array, Array]:
    """Next states, rewards and ends [S, A, samples]. A forbidden pair gets an allowed one's."""
    source = sampler.source
    shape = source.num_states, source.num_actions, samples
    allowed = _mask_at(source, t)
    states, actions, _ = jnp.indices(shape, jnp.int32)
    actions = jnp.where(
        allowed[..., None], actions, allowed.argmax(1).astype(jnp.int32)[:, None, None]
    )
    drawn = sampler.step(t, states.ravel(), actions.ravel(), source.terminal[states.ravel()], key)
    return jax.tree.map(lambda x: x.reshape(shape), drawn)


class _Synchronous(AbstractActionLearner):
    arena: Arena
    rate: AbstractRate | None

    def step(self, state: ActionValues, round: Array, key: Array) -> ActionValues:
        arena, allowed = self.arena, self.arena.allowed()
        values = arena.completed(jnp.where(allowed, state.q, -jnp.inf).max(-1))

        def targets(t: Array) -> Array:
            moved, rewards, ended = _draw_everywhere(
                arena.sampler, t, arena.episodes, jax.random.fold_in(key, t)
            )
            return (
                rewards + arena.objective.discount * arena.value_of(values, t + 1, moved, ended)
            ).mean(-1)

        found = (
            jax.lax.map(targets, jnp.arange(arena.length, dtype=jnp.int32))
            if arena.timed
            else targets(jnp.int32(0))
        )
        counts = arena.episodes * (allowed & ~arena.source.terminal[:, None]).astype(jnp.int32)
        rate = self.rate or Rescaled(arena.steps_ahead() * (1 if arena.timed else 2))
        table = state.table.moved((found - state.q) * counts, counts, rate, round, revisits=False)
        return ActionValues(table, table.values, state.behaviour)


def synchronous_q_learning(
    model: Source,
    objective: AbstractObjective,
    *,
    key: Array,
    samples: int = 16,
    updates: int = 1000,
    learning_rate: Any = None,
    **loop: Unpack[Loop],
) -> Fit:
    """Q-learning that draws `samples` outcomes of every (t, s, a) in each round. It need not explore.

    Example:
        >>> shop, forever = rl.problems.bike_stock(), rl.Discounted(0.9)
        >>> fit = rl.synchronous_q_learning(shop, forever, updates=200, key=jax.random.key(0))
        >>> bool(rl.optimality_gap(shop, fit.policy, forever) < 0.02)
        True
    """
    # There are no episodes here; without a horizon, the length only caps the rate's.
    length = None if isinstance(objective, FiniteHorizon) else 1000
    counts = sizes(model, objective, as_count("samples", samples), length)
    require_table(model, objective, model.num_actions)
    _require_draws(model, samples)
    return fitted(
        _learner(model, objective, as_rate(learning_rate, model.dtype), **counts),
        updates,
        key,
        loop,
    )


@checked
def _learner(
    model: Source,
    objective: AbstractObjective,
    rate: AbstractRate | None,
    *,
    episodes: int,
    length: int,
) -> tuple[_Synchronous, list[Fault]]:
    sampler = sampler_for(model, Arena.draws(episodes, model.num_states * model.num_actions))
    return _Synchronous(Arena(sampler, objective.astype(model.dtype), episodes, length), rate), []


def _require_draws(model: Source, samples: int) -> None:
    draws = model.num_states * model.num_actions * samples
    require_memory(48 * draws, f"{draws:,} samples", "Use fewer samples.")


def estimate_model(model: Source, *, key: Array, samples: int = 1000) -> AbstractModel:
    """A model made of `samples` draws from every pair, at every time if that matters. `solve` it.

    For a `Simulator`, steps that terminate lead to an added end state, which comes last.

    Example:
        >>> shop, year = rl.problems.bike_stock(), rl.FiniteHorizon(52)
        >>> plan = rl.solve(rl.estimate_model(shop, key=jax.random.key(0)), year).policy
        >>> bool(rl.optimality_gap(shop, plan, year) < 0.02)
        True
    """
    if not isinstance(model, Simulator):
        check_model(model)
    samples = as_count("samples", samples)
    _require_draws(model, samples * (model.horizon or 1))
    steps = _estimated(model, as_key(key), samples=samples)
    if model.horizon is None:
        return jax.tree.map(lambda x: x[0], steps)
    return TimeVarying(
        lambda t, steps: jax.tree.map(lambda x: x[t], steps), model.horizon, params=steps
    )


@checked
def _estimated(source: Source, key: Array, *, samples: int) -> tuple[SparseMDP, list[Fault]]:
    count = source.num_states
    sampler = sampler_for(source, count * source.num_actions * samples)

    def at(t: Array) -> SparseMDP:
        moved, rewards, ended = _draw_everywhere(sampler, t, samples, jax.random.fold_in(key, t))
        allowed, terminal, initial = _mask_at(source, t), source.terminal, source.initial
        if isinstance(source, Simulator):
            parts = (jnp.where(ended, count, moved), rewards, allowed, initial)
            moved, rewards, allowed, initial = (
                jnp.concatenate([x, jnp.zeros_like(x[:1])]) for x in parts
            )
            terminal = jnp.append(terminal, True)
        names = {"state_labels": source.labels.states, "action_labels": source.labels.actions}
        return SparseMDP(
            moved,
            jnp.full_like(rewards, 1 / samples),
            rewards,
            allowed=allowed,
            terminal=terminal,
            initial=initial,
            **names,
        )

    return jax.lax.map(at, jnp.arange(source.horizon or 1, dtype=jnp.int32)), []
