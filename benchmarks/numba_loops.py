"""Compiled loops over episodes, on one core."""

import numba
import numpy as np


@numba.njit
def td_lambda(
    transitions: np.ndarray,
    rewards: np.ndarray,
    policy: np.ndarray,
    decay: float,
    episodes: int,
    updates: int,
) -> np.ndarray:
    np.random.seed(0)
    horizon, size = policy.shape
    cumulative = np.empty_like(transitions)
    for state in range(size):
        for action in range(transitions.shape[1]):
            cumulative[state, action] = np.cumsum(transitions[state, action])
    values, states = np.zeros((horizon + 1, size)), np.empty(horizon + 1, np.int64)
    ahead = (1 - decay) * horizon
    for k in range(updates):
        total, count = np.zeros_like(values), np.zeros_like(values)
        for _ in range(episodes):
            states[0] = np.random.randint(size)
            for t in range(horizon):
                row = cumulative[states[t], policy[t, states[t]]]
                states[t + 1] = min(np.searchsorted(row, np.random.random()), size - 1)
            later = 0.0
            for t in range(horizon - 1, -1, -1):
                state = states[t]
                error = (
                    rewards[state, policy[t, state]]
                    + values[t + 1, states[t + 1]]
                    - values[t, state]
                )
                later = error + decay * later
                total[t, state] += later
                count[t, state] += 1
        values += (ahead + 1) / (ahead + k + 1) * total / np.maximum(count, 1)
    return values


@numba.njit
def q_learning(
    transitions: np.ndarray, rewards: np.ndarray, discount: float, steps: int, length: int
) -> np.ndarray:
    np.random.seed(0)
    size, actions = rewards.shape
    cumulative = np.empty_like(transitions)
    for state in range(size):
        for action in range(actions):
            cumulative[state, action] = np.cumsum(transitions[state, action])
    q = np.zeros((size, actions))
    visits = np.zeros((size, actions))
    ahead = 2 / (1 - discount)
    state = 0
    for step in range(steps):
        if step % length == 0:
            state = np.random.randint(size)
        action = np.random.randint(actions) if np.random.random() < 0.2 else q[state].argmax()
        moved = min(np.searchsorted(cumulative[state, action], np.random.random()), size - 1)
        visits[state, action] += 1
        error = rewards[state, action] + discount * q[moved].max() - q[state, action]
        q[state, action] += (ahead + 1) / (ahead + visits[state, action]) * error
        state = moved
    return q
