"""The linear system of a fixed policy: (I − γ P) x = b."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arithmetic import without_level
from rlcontrol.models.kernels import Values
from rlcontrol.planning.backup import Lookahead

SWEEPS_PER_CHECK = 4


class Split(NamedTuple):
    """Values as level / (1 − γ) + offsets, so that a large common part costs no digits."""

    level: Scalar
    offsets: Values

    def values(self, complement: Scalar) -> Values:
        return self.level / complement + self.offsets

    def plus(self, other: "Split") -> "Split":
        return Split(self.level + other.level, self.offsets + other.offsets)


def bordered_matrix(chain: Lookahead) -> Float[Array, "S S"]:
    """I − γ P with ones in its last column, whose unknown is the level.

    Unlike I − γ P itself, it stays well conditioned as γ goes to 1.
    """
    states = jnp.arange(len(chain.terminal))
    diagonal = states[:, None] == states
    away = jnp.where(diagonal | chain.terminal[:, None], 0, chain.kernel.matrix()[:, 0])
    away = (1 - chain.complement) * away
    # From the chance of leaving, since 1 − γ P(s, s) cancels in a state that is seldom left.
    matrix = jnp.where(diagonal, (chain.complement + away.sum(1))[:, None], -away)
    return jnp.where(states == states[-1], 1, matrix)


def by_factoring(chain: Lookahead, source: Values) -> Split:
    unknowns = lu_solve(lu_factor(bordered_matrix(chain)), source)
    return Split(unknowns[-1], unknowns.at[-1].set(0))


def by_sweeping(
    chain: Lookahead, source: Values, goal: Scalar, limit: Array
) -> tuple[Split, Array, Array]:
    """Add up Σ (γ P)^k source until a term is below `goal`, for at most `limit` sweeps.

    Returns the sum, the sweeps made, and whether the goal was met.
    """

    def unfinished(carry: tuple) -> Array:
        _, _, size, count = carry
        return (size > goal) & (count < limit)

    def sweep(carry: tuple) -> tuple:
        (level, offsets), term, _, count = carry
        for _ in range(SWEEPS_PER_CHECK):
            term = chain.future(term)[0]
            offsets = offsets + term
        # A constant's series is known, so only the rest has to die out.
        shift, size = without_level(term)
        total = Split(level + shift, offsets - shift)
        return total, term - shift, size, count + SWEEPS_PER_CHECK

    zero = jnp.zeros((), source.dtype)
    begin = (Split(zero, source), source, zero + jnp.inf, jnp.int32(0))
    total, _, size, count = jax.lax.while_loop(unfinished, sweep, begin)
    return total, count, size <= goal


def accumulate(chain: Lookahead, source: Values, transpose: bool) -> Values:
    """Solve (I − γ P) x = source, or the transposed system."""
    matrix = bordered_matrix(chain)
    factors = lu_factor(matrix)
    if transpose:
        matrix, source = matrix.T, source.at[-1].set(source.sum() / chain.complement)
    x = lu_solve(factors, source, trans=int(transpose))
    # One refinement makes small entries accurate beside large ones.
    x += lu_solve(factors, source - (matrix * x).sum(1), trans=int(transpose))
    return x if transpose else Split(x[-1], x.at[-1].set(0)).values(chain.complement)
