"""What planners return, and when that counts as an answer."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.core.arithmetic import ROUNDING_LIMIT, default_tolerance
from rlcontrol.core.checks import ConvergenceError, Fault


class Solution(eqx.Module):
    """Values, with a proof of how far they can be from the truth.

    Attributes:
        values: [T + 1, S] over a finite horizon, otherwise [S].
        policy: Actions [T, S] or [S]; with a temperature, probabilities [T, S, A] or [S, A].
        error_bound: At least max |values − truth|, rounding included.
        converged: Whether the tolerance was met; only `throw=False` lets it be False.
        steps: The number of backups.

    Example:
        >>> best = rl.solve(rl.MDP([[[1.0]]], [[2.0]]), rl.Discounted(0.5))
        >>> best.values.tolist(), bool(best.error_bound < 1e-4)
        ([4.0], True)
    """

    values: Array
    policy: Array
    error_bound: Scalar
    converged: Array
    steps: Array


class Settings(eqx.Module):
    """How to look for the answer; none of it changes what the answer is."""

    tol: Scalar | None = None
    start: Array | None = None
    method: Any = None

    def goal(self, scale: Scalar) -> Scalar:
        return default_tolerance(scale.dtype) * scale if self.tol is None else self.tol

    def accepts(self, bound: Scalar, scale: Scalar, at_floor: Any = True) -> Array:
        """Whether the goal was met, or only rounding kept the proof from the default goal."""
        met = bound <= self.goal(scale)
        if self.tol is None:
            met |= at_floor & (bound <= ROUNDING_LIMIT * scale)
        return met & jnp.isfinite(bound) & jnp.isfinite(scale)


def convergence_faults(solution: Solution, settings: Settings) -> list[Fault]:
    dtype, failed = solution.values.dtype, ~solution.converged
    wider = ""
    if dtype != jnp.float64:
        wider = ' use float64 (jax.config.update("jax_enable_x64", True) and float64 arrays),'
    other = "" if settings.method is None else " use the default method or a larger max_steps,"
    goal = "the default tolerance" if settings.tol is None else "tol={tol:.3g}"
    return [
        Fault(
            failed & ~jnp.isfinite(solution.error_bound),
            f"The solve did not converge: the values overflow {dtype}, or rounding broke it down. "
            f"To go on,{wider} scale the rewards down, or lower the discount.",
            kind=ConvergenceError,
        ),
        Fault(
            failed,
            f"The solve did not converge: after {{steps}} steps in {dtype} its error bound is "
            f"{{bound:.3g}}, which misses {goal}. To go on,{wider}{other} pass a larger tol, or "
            f"pass throw=False and read `converged` and `error_bound`.",
            kind=ConvergenceError,
            steps=solution.steps,
            bound=solution.error_bound,
            tol=0 if settings.tol is None else settings.tol,
        ),
    ]
