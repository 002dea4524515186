"""What learners return."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from rlcontrol.core.arrays import is_traced
from rlcontrol.core.checks import ConvergenceError, Fault, checked
from rlcontrol.core.labels import Labels, labels_in, state_table
from rlcontrol.core.training import AbstractLearner, Loop, Run, train
from rlcontrol.policies import at_time


class Fit(eqx.Module):
    """The outcome of a training run. A field that a learner has no use for is None.

    Every learner takes these options:

    - `record`: a function of the learner's state, whose results `history` keeps instead.
    - `resume`: an earlier fit. With the same key, the result is that of one longer run.
    - `progress`: whether to show a bar; by default, for long runs in a terminal or notebook.
    - `checkpoint`: a file that the run saves itself to, and carries on from if it exists.

    Attributes:
        values: Estimates [T + 1, S] over a finite horizon, otherwise [S].
        visits: The samples behind each value, or each action value. Without any, it is a guess:
            see `visited`.
        history: One entry per update of this call: the estimated value at `initial`.
        policy: The best actions found, [T, S] or [S].
        probabilities: The randomised policy that policy gradient learned.
        q: Action values, [T, S, A] or [S, A]; -inf where forbidden.
        value_function: `value_function(t, state)`, from features or a network.
        policy_function: `policy_function(t, state, key)` draws an action, likewise.
        labels: The names of the states and actions.
        run: The learner's full state.

    Example:
        >>> fit = rl.td_lambda(rl.MDP([[[1.0]]], [[2.0]]), [0], rl.FiniteHorizon(1), trace_decay=0,
        ...                    episodes=4, updates=2, key=jax.random.key(0), learning_rate=0.5)
        >>> fit.history.tolist(), fit.visits.tolist()
        ([1.0, 1.5], [[8], [0]])
    """

    history: PyTree
    run: Run
    values: Any = None
    visits: Any = None
    policy: Any = None
    probabilities: Any = None
    q: Any = None
    value_function: Any = None
    policy_function: Any = None
    labels: Labels = eqx.field(default_factory=Labels)

    @property
    def visited(self) -> Any:
        """Where `values` and `policy` rest on samples: [T, S] or [S]; None without `visits`."""
        if self.visits is None:
            return None
        by_action = self.policy is not None and self.probabilities is None
        seen = (self.visits > 0).any(-1) if by_action else self.visits > 0
        batch = np.ndim(self.run.rounds)
        if self.values.ndim == batch + 1:
            return seen
        steps = self.values.shape[-2] - 1
        seen = seen[..., :steps, :] if seen.ndim > batch + 1 else seen[..., None, :]
        return jnp.broadcast_to(seen, self.values[..., 1:, :].shape)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.run.rounds) or not eqx.is_array(self.values):
            batch = f"batch {np.shape(self.run.rounds)}, " * bool(np.ndim(self.run.rounds))
            return f"Fit({batch}values of shape {np.shape(self.values)})"
        timed = self.values.ndim == 2
        columns = {
            "value": self.values[0] if timed else self.values,
            "action": None if self.policy is None else at_time(self.policy, 0),
        }
        title = f"Fit(after {self.run.rounds} updates)" + " at time 0" * timed
        seen = None if self.visits is None else np.atleast_2d(self.visited)[0]
        if seen is not None and not seen.all():
            title += f", in the {seen.sum():,} of {len(seen):,} states visited"
        return f"{title}\n{state_table(self.labels, columns, seen)}"


class AbstractFitter(AbstractLearner):
    @abc.abstractmethod
    def fields(self, state: Any) -> dict[str, Any]:
        """The fields of the `Fit` that this state stands for."""


def fitted(learner: AbstractFitter, updates: int, key: Array, loop: Loop) -> Fit:
    run, history = train(learner, updates=updates, key=key, **loop)
    return dataclasses.replace(_fit(learner, run), history=history)


@checked
def _fit(learner: AbstractFitter, run: Run) -> tuple[Fit, list[Fault]]:
    message = (
        "Training diverged: the estimates are no longer finite. Check the learning rate (a table's "
        "lies between 0 and 1), that rewards are finite and returns fit the dtype, and that a "
        "simulator's states and a policy's actions stay in range and allowed; simulate names "
        "such a step."
    )
    sound = [
        jnp.isfinite(leaf).all()
        for leaf in jax.tree.leaves(run.state)
        if eqx.is_inexact_array(leaf)
    ]
    fit = Fit(None, run, **learner.fields(run.state), labels=labels_in(learner))
    return fit, [Fault(~jnp.array(sound).all(), message, kind=ConvergenceError)]
