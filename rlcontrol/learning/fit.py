"""What learners return."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from rlcontrol.core.checks import ConvergenceError, Fault, checked
from rlcontrol.core.training import Run


class Fit(eqx.Module):
    """The outcome of a training run. Pass it as `resume=` to carry on.

    Attributes:
        values: Estimates [T + 1, S] over a finite horizon, otherwise [S].
        visits: The samples behind each estimate. Where there are none, it is only a guess.
        history: One entry per update of this call: the estimated value at `initial`, or what
            `record` returned.
        run: The learner's full state.

    Example:
        >>> fit = rl.td_lambda(rl.MDP([[[1.0]]], [[2.0]]), [0], rl.FiniteHorizon(1), trace_decay=0,
        ...                    episodes=4, updates=2, key=jax.random.key(0), learning_rate=0.5)
        >>> fit.history.tolist(), fit.visits.tolist()
        ([1.0, 1.5], [[8], [0]])
    """

    values: Array
    visits: Array
    history: PyTree
    run: Run


def run_of(resume: Any) -> Run | None:
    if resume is not None and not isinstance(resume, Fit):
        raise ValueError(f"resume must be the Fit of an earlier call, got {type(resume).__name__}.")
    return None if resume is None else resume.run


@checked
def unless_diverged(fit: Fit) -> tuple[Fit, list[Fault]]:
    message = (
        "Training diverged: the estimates are no longer finite. Check that learning_rate stays "
        "between 0 and 1, and that the returns fit the model's dtype."
    )
    return fit, [Fault(~jnp.isfinite(fit.values).all(), message, kind=ConvergenceError)]
