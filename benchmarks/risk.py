"""The bike shop's year: its exact law, and its best CVaR.

The NumPy programs work in float32 on whole rows of the lattice, skip impossible outcomes, go
through the post-decision states, and keep only the returns that can occur by each step.
"""

import numpy as np

import rlcontrol as rl
from benchmarks.harness import Contender, Race, timed

WEEKS, LEVEL = 52, 0.1


def _arrays(shop: rl.PostDecisionMDP) -> tuple[np.ndarray, ...]:
    costs, takings = (np.asarray(x).astype(int) for x in (shop.rewards, shop.outcome_rewards))
    return np.asarray(shop.after), np.asarray(shop.transitions), costs, takings


def numpy_law(arrays: tuple[np.ndarray, ...], policy: np.ndarray) -> float:
    after, transitions, costs, takings = arrays
    states = np.arange(len(after))
    mass, low = np.eye(len(after), 1, dtype=np.float32), 0
    for actions in policy:
        shelf = after[states, actions]
        chances, paid = transitions[shelf], costs[states, actions][:, None] + takings[shelf]
        least, width = paid[chances > 0].min(), mass.shape[1]
        later = np.zeros((len(after), width + paid[chances > 0].max() - least), np.float32)
        for here, there in zip(*np.nonzero(chances), strict=True):
            shift = paid[here, there] - least
            later[there, shift : shift + width] += chances[here, there] * mass[here]
        mass, low = later, low + least
    chances = mass.sum(0, dtype=np.float64)
    return (
        np.diff(np.minimum(np.cumsum(chances), LEVEL), prepend=0)
        @ (low + np.arange(len(chances)))
        / LEVEL
    )


def numpy_cvar(arrays: tuple[np.ndarray, ...]) -> float:
    """U(s, x) = min E (x − return)⁺, on the x between the least and the most return."""
    after, transitions, costs, takings = arrays
    states = len(after)
    down, up = -costs.min(), takings[transitions > 0].max()
    shortfall, low, policy = np.zeros((states, 1), np.float32), 0, []
    for _ in range(WEEKS):
        width = shortfall.shape[1] + down + up
        rising = shortfall[:, -1:] + np.arange(1, 2 * down + up + 1, dtype=np.float32)
        padded = np.hstack([np.zeros((states, down + up), np.float32), shortfall, rising])
        shelves = np.zeros((len(transitions), width + down), np.float32)
        for shelf, there in zip(*np.nonzero(transitions), strict=True):
            start = up - takings[shelf, there]
            shelves[shelf] += (
                transitions[shelf, there] * padded[there, start : start + width + down]
            )
        windows = np.lib.stride_tricks.sliding_window_view(shelves, width, 1)
        shortfall = np.full((states, width), np.inf, np.float32)
        actions = np.zeros((states, width), np.int8)
        for action in range(after.shape[1]):
            values = windows[after[:, action], -costs[:, action]]
            np.putmask(actions, values < shortfall, action)
            np.minimum(shortfall, values, out=shortfall)
        policy.append(actions)
        low -= down
    return (low + np.arange(shortfall.shape[1]) - shortfall[0] / LEVEL).max()


def _shop() -> rl.PostDecisionMDP:
    return rl.problems.bike_stock(20, holding_cost=1.0)


def law(target: float) -> Race:
    (built, shop), year = timed(_shop), rl.FiniteHorizon(WEEKS)
    policy, arrays = rl.solve(shop, year).policy, _arrays(shop)
    ours = Contender(
        "rlcontrol",
        "float32",
        lambda: rl.return_distribution(shop, policy, year).cvar(LEVEL),
        np.atleast_1d,
    )
    peer = Contender(
        "NumPy", "float32", lambda: numpy_law(arrays, np.asarray(policy)), np.atleast_1d
    )
    return Race(ours, [peer], 1e-4, target, built)


def cvar(target: float) -> Race:
    (built, shop), year = timed(_shop), rl.FiniteHorizon(WEEKS)
    arrays = _arrays(shop)
    ours = Contender(
        "rlcontrol",
        "float32",
        lambda: rl.solve_cvar(shop, year, level=LEVEL),
        lambda best: [best.value],
    )
    return Race(
        ours,
        [Contender("NumPy", "float32", lambda: numpy_cvar(arrays), np.atleast_1d)],
        1e-4,
        target,
        built,
    )
