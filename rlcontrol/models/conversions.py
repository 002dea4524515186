"""From any form of model to the dense and the sparse one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from rlcontrol.core.arrays import is_traced
from rlcontrol.core.memory import require_memory
from rlcontrol.models.base import AbstractStationaryModel, Outcomes, check_model
from rlcontrol.models.dense import MDP
from rlcontrol.models.kernels import scattered
from rlcontrol.models.sparse import SparseMDP


def masks_of(model: AbstractStationaryModel) -> dict[str, Any]:
    """The keyword arguments that every constructor takes."""
    names = ("allowed", "terminal", "initial", "state_labels", "action_labels")
    return {name: getattr(model, name) for name in names}


def require_outcomes(model: AbstractStationaryModel, what: str, width: int) -> None:
    """Refuse an [S, A, width] form, with the copies that checking it takes, if it cannot fit."""
    check_model(model)
    size = model.num_states * model.num_actions * width * model.dtype.itemsize
    require_memory(
        5 * size,
        f"{what}, with {model.num_states:,} × {model.num_actions:,} × {width:,} probabilities "
        f"({size / 1e9:,.1f} GB) and what goes with them,",
        "solve, evaluate and simulate take the model as it is.",
    )


def to_dense(model: AbstractStationaryModel) -> MDP:
    require_outcomes(model, "The dense form", max(model.num_states, model.num_outcomes))
    return MDP(*_dense_arrays(model), **masks_of(model))


@jax.jit
def _dense_arrays(model: AbstractStationaryModel) -> tuple[jax.Array, jax.Array]:
    next_states, probabilities, rewards = model.outcomes()
    if model.lists_states:
        return probabilities, rewards
    transitions = scattered(next_states, probabilities)
    if rewards.ndim == 3:
        # An outcome of probability zero keeps its reward, which derivatives need.
        chance = jnp.take_along_axis(transitions, next_states, -1)
        repeats = jnp.take_along_axis(
            scattered(next_states, jnp.ones_like(rewards)), next_states, -1
        )
        shares = jnp.where(
            chance > 0, probabilities / jnp.where(chance > 0, chance, 1), 1 / repeats
        )
        rewards = scattered(next_states, shares * rewards)
    return transitions, rewards


def to_sparse(model: AbstractStationaryModel) -> SparseMDP:
    require_outcomes(model, "The sparse form", model.num_outcomes)
    return SparseMDP(*_outcomes(model, known_width(model)), **masks_of(model))


def compact(model: AbstractStationaryModel) -> AbstractStationaryModel:
    """The sparse form, if at least half of the model's outcomes are known to be impossible."""
    width = known_width(model)
    if 2 * width > model.num_outcomes:
        return model
    return SparseMDP(*_outcomes(model, width), **masks_of(model))


def known_width(model: AbstractStationaryModel) -> int:
    """The most outcomes that any pair can have, as far as is known before a trace runs."""
    found = None if is_traced(model) else _widest_row(model)
    return model.num_outcomes if found is None or is_traced(found) else int(found)


@jax.jit
def _widest_row(model: AbstractStationaryModel) -> jax.Array:
    return (model.stages()[-1].probabilities > 0).sum(-1).max()


@functools.partial(jax.jit, static_argnums=1)
def _outcomes(model: AbstractStationaryModel, width: int) -> Outcomes:
    outcomes = model.outcomes()
    return outcomes if width == model.num_outcomes else outcomes.possible_first(width)
