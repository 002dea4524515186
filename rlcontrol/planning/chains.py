"""The long run of a Markov chain, on the host in float64.

Which states recur is a question about a graph, and no rounding may decide it. Each recurrent class
gets a reference state; stopped there, the chain is absorbing, and all else follows from that.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from rlcontrol.planning.absorbing import Absorbing


class Chain:
    """The chain with these outcomes [K, S]. Periodic and reducible ones are fine."""

    def __init__(
        self, next_states: np.ndarray, probabilities: np.ndarray, terminal: np.ndarray
    ) -> None:
        size = len(terminal)
        here = np.broadcast_to(np.arange(size), next_states.shape)
        probabilities = probabilities / probabilities.sum(0, dtype=np.float64)
        kept = (probabilities > 0) & (next_states != here) & ~terminal
        here, there = here[kept], next_states[kept]
        self.moves = scipy.sparse.csr_array((probabilities[kept], (here, there)), (size, size))
        _, components = csgraph.connected_components(self.moves, connection="strong")
        self.recurrent = ~np.isin(
            components, components[here[components[here] != components[there]]]
        )
        self.members = np.flatnonzero(self.recurrent)
        self.classes = np.unique(components[self.members], return_inverse=True)[1]
        weights = (self.recurrent @ self.moves) / np.maximum(self.moves.sum(1), 1e-300)
        # Times to reach a rare state are huge and cancel, so the reference is a likely one.
        for _ in range(4):
            self._stop_at(self._heaviest(weights))
            weights = self.visits(self.is_reference @ self.moves) + self.is_reference
            if np.abs(weights[self.members]).max() <= 100:
                break
        weights = np.maximum(weights[self.members], 0)
        self.stationary = weights / np.bincount(self.classes, weights)[self.classes]
        self.sound = self.stopped.sound

    def _heaviest(self, weights: np.ndarray) -> np.ndarray:
        order = np.lexsort(
            (-np.nan_to_num(np.abs(weights[self.members]), nan=np.inf), self.classes)
        )
        return self.members[order[np.unique(self.classes[order], return_index=True)[1]]]

    def _stop_at(self, references: np.ndarray) -> None:
        self.references = references
        self.is_reference = np.isin(np.arange(len(self.recurrent)), references)
        self.others = np.flatnonzero(~self.is_reference)
        rows = self.moves[self.others]
        self.stopped = Absorbing(rows[:, self.others], rows @ self.is_reference.astype(float))

    def total(self, rewards: np.ndarray) -> np.ndarray:
        """The expected sum of the rewards before a reference state is reached."""
        result = np.zeros(len(rewards))
        result[self.others] = self.stopped.total(rewards[self.others])
        return result

    def visits(self, start: np.ndarray) -> np.ndarray:
        result = np.zeros(len(start))
        result[self.others] = self.stopped.visits(start[self.others])
        return result

    def means(self, values: np.ndarray) -> np.ndarray:
        """The stationary mean in each class."""
        return np.bincount(self.classes, self.stationary * values[self.members])

    def spread(self, by_class: np.ndarray) -> np.ndarray:
        """For each state, the mean of these numbers over the class that it ends in."""
        if (by_class == by_class[0]).all():
            return np.full(len(self.recurrent), by_class[0])
        values = np.zeros(len(self.recurrent))
        values[self.references] = by_class
        values = self.total(self.moves @ values)
        values[self.members] = by_class[self.classes]
        return values

    def absorbed(self, start: np.ndarray) -> np.ndarray:
        """The mass that ends in each class: the transpose of `spread`."""
        if len(self.references) == 1:
            return start.sum(keepdims=True)
        return (start + self.visits(start) @ self.moves)[self.references]

    def limit(self, start: np.ndarray) -> np.ndarray:
        """The long-run share of time in each state."""
        shares = np.zeros(len(start))
        shares[self.members] = self.stationary * self.absorbed(start)[self.classes]
        return shares

    def reaches(self, targets: np.ndarray) -> np.ndarray:
        """Which states can get to one of these, with however small a chance."""
        if not targets.size:
            return np.zeros(len(self.recurrent), bool)
        return np.isfinite(
            csgraph.dijkstra(self.moves.T, indices=targets, unweighted=True, min_only=True)
        )

    def solve(self, sources: np.ndarray) -> np.ndarray:
        """Gain g, bias h and second bias w from (I − P) g, g + (I − P) h and h + (I − P) w.

        At a reference state, where the first equation says nothing new, it gives w instead.
        """
        first, second, third = sources.astype(np.float64)
        gain = self.total(first)
        gain += self.spread(self.means(second - gain))
        bias = self.total(second - gain)
        bias += self.spread(self.means(third - bias))
        return np.stack(
            [gain, bias, self.total(third - bias) + self.spread(first[self.references])]
        )

    def solve_transposed(self, weights: np.ndarray) -> np.ndarray:
        on_gain, on_bias, on_second = weights.astype(np.float64)
        third = self.visits(on_second)
        settled = self.limit(on_bias - third)
        second = self.visits(on_bias - third - settled)
        share = self.limit(on_gain - second)
        first = self.visits(on_gain - second - share)
        first[self.references] += self.absorbed(on_second)
        return np.stack([first, second + share, third + settled])


class Evaluation(NamedTuple):
    """A policy's long run.

    Attributes:
        levels: [3, 2, S]: gain, bias and second bias, each as a rounded part and the remainder.
        steps: The expected steps before a recurrent state.
        signs: -1 where some chance of a negative gain is ahead; 1 in a class with a positive one.
    """

    levels: np.ndarray
    steps: np.ndarray
    recurrent: np.ndarray
    signs: np.ndarray


def evaluate(chain: Chain, rewards: np.ndarray, errors: np.ndarray, *, total: bool) -> Evaluation:
    """With `total`, a gain within the rewards' rounding `errors` counts as exactly zero."""
    none = np.zeros(len(rewards))
    levels, signs = chain.solve(np.stack([none, rewards, none])), none.copy()
    if total:
        gains = chain.means(rewards)
        gains[np.abs(gains) <= chain.means(errors)] = 0
        doomed = chain.reaches(chain.references[gains < 0])
        least = np.finfo(rewards.dtype).tiny / np.finfo(rewards.dtype).eps ** 2
        levels[0] = np.where(doomed, np.minimum(chain.spread(gains), -least), 0)
        signs[doomed] = -1
        signs[chain.members[gains[chain.classes] > 0]] = 1
    if not chain.sound:
        levels[:] = np.nan
    rounded = levels.astype(rewards.dtype)
    steps = chain.total(1.0 * ~chain.recurrent) if total else none
    return Evaluation(np.stack([rounded, levels - rounded], 1), steps, chain.recurrent, signs)
