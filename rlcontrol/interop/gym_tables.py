"""Models from Gymnasium's tables, and the way to the reverse."""

from typing import Any

import numpy as np

from rlcontrol.interop.layouts import from_entries
from rlcontrol.models.base import AbstractModel
from rlcontrol.models.sparse import SparseMDP

# These leave states, actions and rewards as the table has them.
_HARMLESS_WRAPPERS = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}


def from_gymnasium(env: Any) -> SparseMDP:
    """The model of an environment with a table `P`, such as FrozenLake, CliffWalking or Taxi.

    Gymnasium's state numbers are kept. A step that terminates leads to an added end state, which
    comes last. A time limit is no part of the model: give it as a `FiniteHorizon`.

    Example:
        >>> import gymnasium
        >>> lake = rl.from_gymnasium(gymnasium.make("FrozenLake-v1"))
        >>> round(float(rl.solve(lake, rl.TotalReward()).values[0]), 4)
        0.8235
    """
    while hasattr(env, "env") and env is not getattr(env, "unwrapped", env):
        if type(env).__name__ not in _HARMLESS_WRAPPERS:
            raise ValueError(
                f"The wrapper {type(env).__name__} may change what the table says. Pass "
                f"env.unwrapped for the model without it."
            )
        env = env.env
    if not hasattr(env, "P"):
        raise ValueError(
            f"from_gymnasium takes an environment with a table P, as the toy-text ones have; "
            f"got a {type(env).__name__}."
        )
    if getattr(env, "fickle_passenger", False):
        raise ValueError(
            "Taxi's table leaves out fickle_passenger=True, so its model would be wrong."
        )
    end, actions = len(env.P), len(env.P[0])
    entries = []
    for state, action in np.ndindex(end, actions):
        for chance, moved, reward, terminated in env.P[state][action]:
            if not terminated and not 0 <= moved < end:
                raise ValueError(
                    f"P[{state}][{action}] leads to state {moved}, outside 0..{end - 1}."
                )
            entries.append(
                (
                    state * actions + action,
                    end if terminated else moved,
                    float(chance),
                    float(reward),
                )
            )
    pairs, *columns = map(np.array, zip(*entries, strict=True))
    initial = getattr(env, "initial_state_distrib", None)
    return SparseMDP(
        *from_entries(pairs, (end + 1, actions), *columns),
        terminal=np.arange(end + 1) == end,
        initial=None if initial is None else np.append(initial, 0.0),
    )


def to_gymnasium(model: AbstractModel, *, horizon: int | None = None) -> Any:
    """A Gymnasium environment that samples the model. It needs the `gym` extra.

    Reaching a terminal state terminates an episode, and reaching the horizon truncates it.
    `info["action_mask"]` holds the allowed actions. A forbidden one is replaced by the lowest that
    is allowed, which keeps the optimal values; `info["action"]` says which was taken.

    Example:
        >>> env = rl.to_gymnasium(rl.problems.bike_stock(), horizon=52)
        >>> env.reset(seed=0)[0]
        0
    """
    from rlcontrol.interop.gym_environment import ModelEnv

    return ModelEnv(model, horizon)
