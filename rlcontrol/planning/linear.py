"""The linear system of a fixed policy: (I − γ P) x = b."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arithmetic import sum_and_size, unit_roundoff, without_level
from rlcontrol.core.checks import ConvergenceError, Fault, enforce
from rlcontrol.models.kernels import Values
from rlcontrol.planning import krylov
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
    matrix = jnp.where(diagonal, (chain.complement + sum_and_size(away)[0])[:, None], -away)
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

    def once(_: Array, carry: tuple[Values, Values]) -> tuple[Values, Values]:
        return carry[0] + carry[1], chain.future(carry[1])[0]

    def sweep(carry: tuple) -> tuple:
        (level, offsets), term, _, count = carry
        # Unrolled, XLA would fuse one sweep into the next and compute it over and over.
        offsets, term = jax.lax.fori_loop(0, SWEEPS_PER_CHECK, once, (offsets, term))
        # A constant's series is known, so only the rest has to die out.
        shift, size = without_level(term)
        total = Split(level + shift, offsets)
        return total, term - shift, size, count + SWEEPS_PER_CHECK

    zero = jnp.zeros((), source.dtype)
    begin = (Split(zero, jnp.zeros_like(source)), source, zero + jnp.inf, jnp.int32(0))
    (level, offsets), term, size, count = jax.lax.while_loop(unfinished, sweep, begin)
    return Split(level, offsets + term), count, size <= goal


def _anchor(chain: Lookahead) -> Values:
    """Weights on the terminal states if there are any, whose values are known, or else on all."""
    chosen = (chain.terminal | ~chain.terminal.any()).astype(chain.complement.dtype)
    return chosen / chosen.sum()


def _deflated(chain: Lookahead) -> Callable[[Values], Values]:
    """I − γ P with the constant's eigenvalue, 1 − γ, moved to 1."""
    anchor = (1 - chain.complement) * _anchor(chain)
    return lambda x: x - chain.future(x)[0] + (anchor * x).sum()


def by_krylov(
    chain: Lookahead, source: Values, goal: Scalar, limit: Any
) -> tuple[Split, Array, Array]:
    """Like `by_sweeping`, in far fewer steps if the chain mixes slowly."""
    x, size, count = krylov.solve(_deflated(chain), source, goal, limit)
    return Split((1 - chain.complement) * (_anchor(chain) * x).sum(), x), count, size <= goal


def accumulate(chain: Lookahead, source: Values, transpose: bool) -> Values:
    """Solve (I − γ P) x = source, or the transposed system."""
    if not chain.factorable:
        return _accumulate_iteratively(chain, source, transpose)
    matrix = bordered_matrix(chain)
    factors = lu_factor(matrix)
    if transpose:
        matrix, source = matrix.T, source.at[-1].set(source.sum() / chain.complement)
    x = lu_solve(factors, source, trans=int(transpose))
    # One refinement makes small entries accurate beside large ones.
    x += lu_solve(factors, source - (matrix * x).sum(1), trans=int(transpose))
    return x if transpose else Split(x[-1], x.at[-1].set(0)).values(chain.complement)


def _accumulate_iteratively(chain: Lookahead, source: Values, transpose: bool) -> Values:
    operator, complement = _deflated(chain), chain.complement
    anchor = (1 - complement) / complement * _anchor(chain)
    unit = unit_roundoff(source.dtype)
    goal = unit * jnp.abs(source).max()
    if transpose:
        pull = jax.vjp(operator, source)[1]
        operator, source = lambda x: pull(x)[0], source + anchor * source.sum()
    x, size, _ = krylov.solve(operator, source, goal, jnp.minimum(100 / complement + 1000, 2e9))
    # Infinities that came in are passed on, like those of any other derivative.
    failed = size > 64 * unit * (chain.terms + 8) * (jnp.abs(x).max() + jnp.abs(source).max())
    message = "The linear system for a derivative or an occupancy did not converge. Use float64."
    x = x if transpose else x + (anchor * x).sum()
    return enforce(x, [Fault(failed & jnp.isfinite(source).all(), message, kind=ConvergenceError)])
