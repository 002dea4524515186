"""Where samples come from: many episodes at once, behind `reset` and `step`."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from rlcontrol.core.arrays import take
from rlcontrol.core.batching import map_in_chunks
from rlcontrol.models.base import AbstractModel, AbstractStationaryModel
from rlcontrol.sampling.actors import AbstractActor, Deterministic
from rlcontrol.sampling.categorical import AbstractRows, PlainRows, random_bits, rows_for, search
from rlcontrol.sampling.simulators import Simulator, Source


class AbstractSampler(eqx.Module):
    source: eqx.AbstractVar[Source]

    @abc.abstractmethod
    def reset(self, key: Array, episodes: int) -> tuple[Array, Array]:
        """First states, and whether the episodes have ended in them."""

    @abc.abstractmethod
    def step(
        self, t: Any, states: Array, actions: Array, ended: Array, key: Array
    ) -> tuple[Array, Array, Array]:
        """Next states, rewards, and whether the episodes have ended."""


class SimulatorSampler(AbstractSampler):
    source: Simulator

    def reset(self, key: Array, episodes: int) -> tuple[Array, Array]:
        states = jax.vmap(lambda key: self.source.reset(key))(jax.random.split(key, episodes))
        return states, jnp.zeros(episodes, bool)

    def step(
        self, t: Any, states: Array, actions: Array, ended: Array, key: Array
    ) -> tuple[Array, Array, Array]:
        size = self.source.size

        def one(
            state: Array, action: Array, ended: Array, key: Array
        ) -> tuple[Array, Array, Array]:
            moved, reward, ends = self.source.step(state, action, key)
            if size is not None:
                # A table would clamp a state that is out of range; as NaN, it is reported.
                inside = (state >= 0) & (state < size) & (ends | ((moved >= 0) & (moved < size)))
                moved, reward = jnp.clip(moved, 0, size - 1), jnp.where(inside, reward, jnp.nan)
            return jnp.where(ended, state, moved), jnp.where(ended, 0, reward), ended | ends

        return jax.vmap(one)(states, actions, ended, jax.random.split(key, len(states)))


class ModelSampler(AbstractSampler):
    """A model, made ready for about `draws` steps.

    If `actor` takes one action per state, only the rows that it takes are prepared.
    """

    source: AbstractModel
    rows: AbstractRows | None
    by_state: bool = eqx.field(static=True)

    def __init__(
        self, model: AbstractModel, draws: int, actor: AbstractActor | None = None
    ) -> None:
        self.source = model
        rows = None if model.horizon is not None else model.at(0).outcome_rows()
        states = model.num_states
        policy = actor.table if isinstance(actor, Deterministic) else None
        fixed = policy is not None and policy.ndim == 1
        self.by_state = fixed and rows is not None and rows.size > states * rows.shape[-1]
        if self.by_state and policy is not None:
            rows = jax.vmap(model.at(0).outcome_probabilities)(jnp.arange(states), policy)
        self.rows = None if rows is None else rows_for(rows, draws)

    def reset(self, key: Array, episodes: int) -> tuple[Array, Array]:
        states = search(self.source.initial, random_bits(key, episodes))
        return states, take(self.source.terminal, states)

    def step(
        self, t: Any, states: Array, actions: Array, ended: Array, key: Array
    ) -> tuple[Array, Array, Array]:
        model = self.source.at(t)
        outcomes = self._outcomes(model, states, actions, random_bits(key, len(states)))
        moved, rewards = jax.vmap(model.outcome)(states, actions, outcomes)
        if self.source.horizon is not None:
            # A step's own model may halt a state that a later one lets go on.
            ended = take(model.terminal, states)
        moved = jnp.where(ended, states, moved)
        return moved, jnp.where(ended, 0, rewards), take(self.source.terminal, moved)

    def _outcomes(
        self, model: AbstractStationaryModel, states: Array, actions: Array, bits: Array
    ) -> Array:
        rows = self.rows
        if rows is None and (stored := model.outcome_rows()) is not None:
            rows = rows_for(stored, len(states))

        def draw(inputs: tuple[Array, Array, Array]) -> Array:
            state, action, bits = inputs
            if rows is None:
                return search(model.outcome_probabilities(state, action), bits)
            return rows.draw((state,) if self.by_state else model.row_of(state, action), bits)

        width = jax.eval_shape(model.outcome_probabilities, states[0], actions[0]).size
        cost = width if rows is None or isinstance(rows, PlainRows) else 0
        return map_in_chunks(draw, (states, actions, bits), cost, 2**22)


def sampler_for(source: Source, draws: int, actor: AbstractActor | None = None) -> AbstractSampler:
    return (
        SimulatorSampler(source)
        if isinstance(source, Simulator)
        else ModelSampler(source, draws, actor)
    )


def allowed_at(source: Source, t: Any, state: Array) -> Array:
    """The mask [A] of one state."""
    if not isinstance(source, Simulator):
        return take(source.at(t).allowed, state)
    mask = source.mask(state)
    return mask | ~mask.any()
