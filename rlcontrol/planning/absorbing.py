"""The linear system of a chain that is sure to stop, on the host in float64."""

import functools
import warnings
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

# The expected jumps before stopping are the condition number. Elimination serves the first
# limit well, refinement makes up for it to the second, and beyond that nothing is left.
_EASY_JUMPS, _MOST_JUMPS = 1e5, 1e11
_CHEAP_STATES, _MOST_DENSE_STATES = 1000, 6000


def inverse_without_subtraction(moves: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The inverse of diag(outflow) − moves, to full precision, however ill-conditioned."""
    if len(stops) == 1:
        return 1 / stops[:, None]
    first, rest = slice(len(stops) // 2), slice(len(stops) // 2, None)
    inner = inverse_without_subtraction(
        moves[first, first], stops[first] + moves[first, rest].sum(1)
    )
    entering, leaving = moves[rest, first] @ inner, inner @ moves[first, rest]
    outer = inverse_without_subtraction(
        moves[rest, rest] + entering @ moves[first, rest], stops[rest] + entering @ stops[first]
    )
    across = leaving @ outer
    return np.block([[inner + across @ entering, across], [outer @ entering, outer]])


class Absorbing:
    """x = b + P x, for the chances `moves` of going to another state and `stops` of stopping.

    Attributes:
        sound: False if the system is too ill-conditioned to solve at its size.
    """

    def __init__(self, moves: Any, stops: np.ndarray) -> None:
        size = len(stops)
        self.outflow = moves.sum(1) + stops
        # Steps that stay put are divided out, so a state that is seldom left costs no digits.
        self.sources = np.repeat(np.arange(size), np.diff(moves.indptr))
        self.jumps = scipy.sparse.csr_array(
            (moves.data / self.outflow[self.sources], moves.indices, moves.indptr), moves.shape
        )
        self.stops = stops / self.outflow
        self.dense = size <= 200 or (moves.nnz > size**2 / 20 and size <= _MOST_DENSE_STATES)
        self.iterative, self.inverse = size > 2000 and not self.dense, None
        counts = self._solve(np.ones(size), transpose=False)
        worst = counts.max(initial=0) if (counts > 0.5).all() else np.inf
        self.sound = worst <= _MOST_JUMPS
        if (worst > _EASY_JUMPS and size <= _CHEAP_STATES) or (
            not self.sound and size <= _MOST_DENSE_STATES
        ):
            self.inverse = inverse_without_subtraction(self.jumps.toarray(), self.stops)
            self.sound = bool(np.isfinite(self.inverse).all())

    @functools.cached_property
    def _matrix(self) -> Any:
        # The nudge keeps a matrix that rounds to a singular one from stopping the factorisation.
        return scipy.sparse.eye_array(len(self.stops), format="csr") * (1 + 2e-16) - self.jumps

    @functools.cached_property
    def _factors(self) -> Any:
        if not self.dense:
            return scipy.sparse.linalg.splu(self._matrix.tocsc())
        with warnings.catch_warnings(action="ignore", category=scipy.linalg.LinAlgWarning):
            return scipy.linalg.lu_factor(
                np.eye(len(self.stops)) - self.jumps.toarray(), check_finite=False
            )

    def _solve(self, source: np.ndarray, transpose: bool) -> np.ndarray:
        if not source.any():
            return source
        if self.inverse is not None:
            return source @ self.inverse if transpose else self.inverse @ source
        if self.iterative:
            # Well-connected chains fill a factorisation in, and are the ones that iterate fast.
            matrix, scale = self._matrix.T if transpose else self._matrix, np.abs(source).max()
            guess = np.sin(np.arange(len(source)))
            x, _ = scipy.sparse.linalg.bicgstab(
                matrix, source / scale, guess, rtol=1e-12, maxiter=300
            )
            if np.abs(matrix @ x - source / scale).max() <= 1e-9 + 1e-14 * min(
                np.abs(x).max(), 1e9
            ):
                return x * scale
            self.iterative = False
        if self.dense:
            return scipy.linalg.lu_solve(self._factors, source, int(transpose), check_finite=False)
        return self._factors.solve(source, "T" if transpose else "N")

    def total(self, rewards: np.ndarray) -> np.ndarray:
        """The expected sum of the rewards until the chain stops."""
        source = rewards / self.outflow
        x = self._solve(source, transpose=False)
        for _ in range(0 if self.inverse is not None else 1 if self.dense else 2):
            changes = self.jumps.data * (x[self.jumps.indices] - x[self.sources])
            residual = source - self.stops * x + np.bincount(self.sources, changes, len(x))
            x = x + self._solve(residual, transpose=False)
        return x

    def visits(self, start: np.ndarray) -> np.ndarray:
        """The expected steps in each state until the chain stops: the transpose of `total`."""
        return self._solve(start, transpose=True) / self.outflow
