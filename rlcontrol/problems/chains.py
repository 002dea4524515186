"""Small problems whose states lie on a line."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from rlcontrol.core.arrays import as_count, float_dtype
from rlcontrol.core.checks import Fault, enforce, finite, fraction
from rlcontrol.core.memory import require_memory
from rlcontrol.models.sparse import SparseMDP


def forest(
    ages: int = 3, *, fire: Any = 0.1, wait_reward: Any = 4.0, cut_reward: Any = 2.0
) -> SparseMDP:
    """When to cut a forest. Action 0 waits and action 1 cuts; a cut or a fire resets its age.

    At the oldest age, waiting pays `wait_reward` and cutting pays `cut_reward`. At other ages
    waiting pays nothing, and cutting pays 1 (0 at age 0). It starts at age 0.

    Example:
        >>> round(float(rl.solve(rl.problems.forest(), rl.Discounted(0.9)).values[0]), 3)
        26.244
    """
    age = np.arange(as_count("ages", ages, least=2))
    dtype = float_dtype(fire, wait_reward, cut_reward)
    fire = fraction("fire", fire, dtype)
    next_states = np.zeros((ages, 2, 2), int)
    next_states[:, 0, 1] = np.minimum(age + 1, ages - 1)
    oldest = jnp.array(
        [finite("wait_reward", wait_reward, dtype), finite("cut_reward", cut_reward, dtype)]
    )
    rewards = jnp.array(np.outer(age > 0, [0, 1]), dtype).at[-1].set(oldest)
    probabilities = jnp.broadcast_to(jnp.array([fire, 1 - fire]), next_states.shape)
    return SparseMDP(next_states, probabilities, rewards, initial=0, action_labels=["wait", "cut"])


def gambler(goal: int = 100, *, win: Any = 0.4) -> SparseMDP:
    """Bet on coin flips until ruin or the goal, which pays 1. It starts with half the goal.

    The state is the capital, and the action the stake: at least 1, and at most what the gambler
    has or still needs.

    Example:
        >>> round(float(rl.solve(rl.problems.gambler(), rl.TotalReward()).values[50]), 4)
        0.4
    """
    goal, dtype = as_count("goal", goal, least=2), float_dtype(win)
    require_memory(100 * goal**2, "This game", "Use a smaller goal.")
    win = fraction("win", win, dtype)
    capital, stake = np.ogrid[: goal + 1, : goal // 2 + 1]
    next_states = np.stack([capital + stake, capital - stake], -1)
    return SparseMDP(
        next_states,
        jnp.broadcast_to(jnp.array([win, 1 - win]), next_states.shape),
        (next_states == goal).astype(dtype),
        allowed=(stake >= 1) & (stake <= np.minimum(capital, goal - capital)),
        terminal=capital[:, 0] % goal == 0,
        initial=goal // 2,
    )


def river_swim(
    length: int = 6,
    *,
    advance: Any = 0.35,
    slip: Any = 0.05,
    small_reward: Any = 0.005,
    large_reward: Any = 1.0,
) -> SparseMDP:
    """A test of exploration. Action 0 drifts downstream; action 1 swims up, and often fails.

    Drifting at the bottom, where it starts, pays `small_reward`. Swimming at the top pays
    `large_reward`.

    Args:
        advance: The chance that swimming gains a place.
        slip: The chance that it loses one.

    Example:
        >>> rl.solve(rl.problems.river_swim(), rl.AverageReward()).policy.tolist()
        [1, 1, 1, 1, 1, 1]
    """
    place = np.arange(as_count("length", length, least=2))
    dtype = float_dtype(advance, slip, small_reward, large_reward)
    advance, slip = fraction("advance", advance, dtype), fraction("slip", slip, dtype)
    stay = enforce(
        1 - advance - slip, [Fault(advance + slip > 1 + 1e-6, "advance + slip must be at most 1.")]
    )
    next_states = np.broadcast_to(
        (place[:, None, None] + np.array([-1, 0, 1])).clip(0, length - 1), (length, 2, 3)
    )
    probabilities = jnp.broadcast_to(
        jnp.array([[1, 0, 0], [slip, stay, advance]], dtype), next_states.shape
    )
    rewards = (
        jnp.zeros((length, 2), dtype).at[0, 0].set(finite("small_reward", small_reward, dtype))
    )
    rewards = rewards.at[-1, 1].set(finite("large_reward", large_reward, dtype))
    return SparseMDP(
        next_states, probabilities, rewards, initial=0, action_labels=["drift", "swim"]
    )
