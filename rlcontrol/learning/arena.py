"""What all episodic learners share: where they sample, and how samples map to table entries."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree, Scalar

from rlcontrol.core.arrays import as_count, row, take, with_row
from rlcontrol.core.memory import require_memory
from rlcontrol.learning.totals import totals
from rlcontrol.objectives import AbstractObjective, AverageReward, FiniteHorizon
from rlcontrol.sampling.actors import AbstractActor
from rlcontrol.sampling.environments import AbstractSampler, sampler_for
from rlcontrol.sampling.rollouts import Paths, episode_length, require_room, roll_out
from rlcontrol.sampling.simulators import Simulator, Source, check_source

# Sampling tables are judged over a fixed number of rounds, so that resuming changes nothing.
_TYPICAL_ROUNDS = 256


def sizes(
    source: Source, objective: AbstractObjective, episodes: Any, length: Any
) -> dict[str, int]:
    """Check the problem, and return the episodes and the steps of a round."""
    check_source(source, objective)
    if isinstance(objective, AverageReward):
        raise ValueError(
            "The learners estimate sums of rewards, and under AverageReward those have no limit. "
            "Use Discounted, or solve the model from estimate_model."
        )
    episodes, length = as_count("episodes", episodes), episode_length(objective, length, 1e-3)
    if not length:
        raise ValueError("With a horizon of 0 there is nothing to learn.")
    require_room(source, episodes, length)
    return {"episodes": episodes, "length": length}


def require_table(source: Source, objective: AbstractObjective, width: int) -> None:
    rows = objective.horizon + 1 if isinstance(objective, FiniteHorizon) else 1
    entries = rows * source.num_states * width
    require_memory(
        64 * entries, f"A table of {entries:,} entries", "Pass features=, or shorten the horizon."
    )


class Arena(eqx.Module):
    """A source of episodes, and an objective. Tables have a time axis if that has a horizon."""

    sampler: AbstractSampler
    objective: AbstractObjective
    episodes: int = eqx.field(static=True)
    length: int = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        source: Source,
        objective: AbstractObjective,
        episodes: int,
        length: int,
        actor: AbstractActor | None = None,
    ) -> "Arena":
        sampler = sampler_for(source, cls.draws(episodes, length), actor)
        return cls(sampler, objective.astype(source.dtype), episodes, length)

    @staticmethod
    def draws(episodes: int, length: int) -> int:
        return episodes * length * _TYPICAL_ROUNDS

    @property
    def source(self) -> Source:
        return self.sampler.source

    @property
    def timed(self) -> bool:
        return isinstance(self.objective, FiniteHorizon)

    def steps_ahead(self) -> Scalar:
        return jnp.minimum(self.length, 1 / self.objective.complement)

    def run(self, actor: AbstractActor, key: Array) -> Paths:
        return roll_out(self.sampler, actor, key, self.episodes, self.length, stop_early=True)

    def allowed(self) -> Bool[Array, "*T S A"]:
        allowed = self.source.allowed_over_time()
        return jnp.broadcast_to(allowed, (self.length,) * self.timed + allowed.shape[-2:])

    def completed(self, values: Array) -> Array:
        """Values [T, S] or [S], with those that the objective alone decides put in."""
        if not isinstance(self.objective, FiniteHorizon):
            return jnp.where(self.source.terminal, 0, values)
        known = self.objective.idle_values(self.source.num_states)
        return jnp.where(self.source.terminal, known, jnp.vstack([values, known[-1]]))

    def at_start(self, values: Array) -> Scalar:
        return (self.source.initial * (values[0] if self.timed else values)).sum()

    def value_of(self, values: Array, t: Any, states: Array, ended: Array) -> Array:
        """From a completed table."""
        found = take(row(values, t) if self.timed else values, states)
        # A simulator ends an episode by a flag, in a state that others may pass through.
        return jnp.where(ended, 0, found) if isinstance(self.source, Simulator) else found

    def along(self, values: Array, paths: Paths) -> Callable[[Any], Array]:
        return lambda t: self.value_of(values, t, row(paths.states, t), row(paths.ended, t))

    def in_groups(
        self,
        paths: Paths,
        group: int,
        add: Callable[[Any, Array, Callable, Array], Any],
        total: PyTree,
    ) -> PyTree:
        """Fold `add(total, times, cut, counted)` over groups of steps; `cut` slices a group out."""

        def step(index: Array, total: PyTree) -> PyTree:
            first = jnp.minimum(index * group, self.length - group)
            times = first + jnp.arange(group, dtype=jnp.int32)
            cut = lambda array: jax.lax.dynamic_slice_in_dim(array, first, group)  # noqa: E731
            counted = (
                ~cut(paths.ended) & ((times >= index * group) & (times < paths.steps))[:, None]
            )
            return add(total, times, cut, counted)

        return jax.lax.fori_loop(jnp.int32(0), -(-paths.steps // group), step, total)

    def by_entry(
        self, paths: Paths, entries: Array, samples: Array, size: int
    ) -> tuple[Array, Array]:
        """The sums and the counts of samples [T, N], in a table [T, size] or [size]."""
        # Each pass touches a whole row of the table, so it should bring as many samples.
        group = 1 if self.timed else min(self.length, -(-max(size, 4096) // self.episodes))

        def add(tables: tuple, times: Array, cut: Callable, counted: Array) -> tuple:
            parts = totals(cut(entries).ravel(), cut(samples).ravel(), counted.ravel(), size)
            return jax.tree.map(
                lambda t, p: with_row(t, times[0], p) if self.timed else t + p, tables, parts
            )

        shape = (self.length,) * self.timed + (size,)
        return self.in_groups(
            paths, group, add, (jnp.zeros(shape, samples.dtype), jnp.zeros(shape, jnp.int32))
        )

    def by_pair(self, paths: Paths, samples: Array) -> tuple[Array, Array]:
        states, actions = self.source.num_states, self.source.num_actions
        tables = self.by_entry(
            paths, paths.states[:-1] * actions + paths.actions, samples, states * actions
        )
        return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], states, actions), tables)


def live(paths: Paths) -> Bool[Array, "T N"]:
    """The steps that were really taken."""
    return (jnp.arange(len(paths.rewards)) < paths.steps)[:, None] & ~paths.ended[:-1]
