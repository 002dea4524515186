"""What planners return, and when that counts as an answer."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from rlcontrol.core.arithmetic import ROUNDING_LIMIT, default_tolerance
from rlcontrol.core.arrays import is_traced
from rlcontrol.core.checks import ConvergenceError, Fault
from rlcontrol.core.labels import Labels, state_table
from rlcontrol.objectives import AbstractObjective, AbstractUndiscounted
from rlcontrol.policies import at_time


class Solution(eqx.Module):
    """Values, with a proof of how far they can be from the truth.

    Attributes:
        values: [T + 1, S] over a finite horizon, otherwise [S].
        policy: Actions [T, S] or [S]; with a temperature, probabilities [T, S, A] or [S, A].
        error_bound: At least max |values − truth|, rounding included. For average and total
            reward it is inf where no bound can be proved.
        converged: Whether the tolerance was met; only `throw=False` lets it be False.
        steps: The number of backups.
        gain: [S]; the reward per step, for average reward. `values` is then the bias, and
            `error_bound` is on the gain.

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
    gain: Array | None = None
    labels: Labels = eqx.field(default_factory=Labels)

    def __repr__(self) -> str:
        if is_traced(self) or not eqx.is_array(self.values) or np.ndim(self.error_bound):
            batch = f"batch {np.shape(self.error_bound)}, " * bool(np.ndim(self.error_bound))
            return f"Solution({batch}values of shape {np.shape(self.values)})"
        timed = self.values.ndim == 2
        title = (
            f"Solution(error_bound={self.error_bound:.2g}, converged={self.converged}, "
            f"steps={self.steps})"
        )
        columns = {"value": self.values[0] if timed else self.values, "gain": self.gain}
        if eqx.is_array(self.policy) and self.policy.size:
            columns["action"] = at_time(self.policy, 0)
        return title + " at time 0" * timed + "\n" + state_table(self.labels, columns)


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


def convergence_faults(
    solution: Solution, settings: Settings, objective: AbstractObjective
) -> list[Fault]:
    dtype, failed = solution.values.dtype, ~solution.converged
    wider = ""
    if dtype != jnp.float64:
        wider = ' use float64 (jax.config.update("jax_enable_x64", True) and float64 arrays),'
    other = "" if settings.method is None else " use the default method or a larger max_steps,"
    goal = "the default tolerance" if settings.tol is None else "tol={tol:.3g}"
    unbounded = (
        f"the values overflow {dtype}, or rounding broke it down. To go on,{wider} scale the "
        f"rewards down, or lower the discount."
    )
    if isinstance(objective, AbstractUndiscounted):
        unbounded = (
            f"policy iteration did not stop (after {{steps}} steps), or met a chain that mixes too "
            f"slowly to evaluate. To go on,{wider}{other} pass as start= a solution for a discount "
            f"near 1, or use Discounted."
        )
        if settings.tol is not None:
            unbounded = (
                "no error bound can be proved for this model, so tol cannot be met. Leave tol out."
            )
    return [
        Fault(
            failed & ~jnp.isfinite(solution.error_bound),
            f"The solve did not converge: {unbounded}",
            kind=ConvergenceError,
            steps=solution.steps,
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
