"""A model as a Gymnasium environment. Importing this needs Gymnasium."""

from typing import Any

import gymnasium
import jax
import numpy as np
from jaxtyping import Array

from rlcontrol.core.arrays import as_count
from rlcontrol.models.base import AbstractModel, check_horizon, check_model
from rlcontrol.sampling.categorical import search


@jax.jit
def _step(
    model: AbstractModel, t: Array, state: Array, action: Array, bits: Array
) -> tuple[Array, ...]:
    now = model.at(t)
    moved, reward = now.outcome(
        state, action, search(now.outcome_probabilities(state, action), bits)
    )
    moved, reward = jax.tree.map(
        lambda x, y: jax.numpy.where(now.terminal[state], x, y), (state, 0), (moved, reward)
    )
    later = t + 1 if model.horizon is None else jax.numpy.minimum(t + 1, model.horizon - 1)
    return moved, reward, model.at(later).allowed[moved]


class ModelEnv(gymnasium.Env):
    def __init__(self, model: AbstractModel, horizon: int | None) -> None:
        check_model(model)
        self.model = model
        self.horizon = model.horizon if horizon is None else as_count("horizon", horizon)
        check_horizon(model, self.horizon)
        self.observation_space = gymnasium.spaces.Discrete(model.num_states)
        self.action_space = gymnasium.spaces.Discrete(model.num_actions)
        self._starts = np.cumsum(np.asarray(model.initial, np.float64))
        self._terminal, self._first_masks = np.asarray(model.terminal), np.asarray(model.allowed)
        self._time, self._state, self._mask = 0, None, self._first_masks[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        state = int(
            np.searchsorted(self._starts, self.np_random.random() * self._starts[-1], "right")
        )
        self._time, self._state, self._mask = 0, state, self._first_masks[state]
        return state, {"action_mask": self._mask.astype(np.int8)}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._state is None or self._time == self.horizon:
            raise gymnasium.error.ResetNeeded("Call reset before step, and after the horizon.")
        if not self.action_space.contains(np.asarray(action)):
            raise ValueError(
                f"action must be an integer in 0..{self.model.num_actions - 1}, got {action!r}."
            )
        action = int(action if self._mask[action] else self._mask.argmax())
        indices = map(np.int32, (self._time, self._state, action))
        bits = self.np_random.integers(2**32, dtype=np.uint32)
        moved, reward, self._mask = map(np.asarray, _step(self.model, *indices, bits))
        self._time, self._state = self._time + 1, int(moved)
        info = {"action_mask": self._mask.astype(np.int8), "action": action}
        return (
            self._state,
            float(reward),
            bool(self._terminal[moved]),
            self._time == self.horizon,
            info,
        )
