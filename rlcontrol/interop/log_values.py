"""TD(λ) on logged episodes."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core.checks import fraction
from rlcontrol.core.labels import Labels
from rlcontrol.core.memory import require_memory
from rlcontrol.core.training import Loop
from rlcontrol.interop.log_models import dead_ends
from rlcontrol.interop.logs import read_log
from rlcontrol.learning.fit import AbstractFitter, Fit, fitted
from rlcontrol.learning.returns import decayed_sums
from rlcontrol.learning.tables import Estimates
from rlcontrol.learning.totals import totals
from rlcontrol.objectives import (
    AbstractObjective,
    AverageReward,
    FiniteHorizon,
    check_objective,
    horizon_of,
)


class _Replay(AbstractFitter):
    """Steps in a row, each from one entry of the flat table to another."""

    here: Array
    there: Array
    rewards: Array
    # γ λ where the next step belongs to the same episode, and otherwise 0.
    decays: Array
    discount: Scalar
    first: Array
    starts: Array
    labels: Labels

    def init(self, key: Array) -> Estimates:
        return Estimates.starting_at(self.first)

    def step(self, state: Estimates, round: Array, key: Array) -> Estimates:
        values = state.values.ravel()
        errors = self.rewards + self.discount * values[self.there] - values[self.here]
        errors = decayed_sums(errors, self.decays, reverse=True)
        sums, counts = (
            x.reshape(self.first.shape)
            for x in totals(self.here, errors, jnp.ones(len(errors), bool), values.size)
        )
        # The steps are the same in every round, so there is no noise to average away.
        moved = state.values + sums / jnp.maximum(counts, 1).astype(sums.dtype)
        return Estimates(moved, counts, state.turns, state.usual)

    def subject(self) -> PyTree:
        return self.here, self.there, self.rewards, self.discount

    def summary(self, state: Estimates) -> Scalar:
        return (self.starts * jnp.atleast_2d(state.values)[0]).sum()

    def fields(self, state: Estimates) -> dict[str, Any]:
        return {"values": state.values, "visits": state.visits}


def td_lambda_from_log(
    source: Any,
    objective: AbstractObjective,
    *,
    trace_decay: Any = 0.8,
    updates: int | None = None,
    terminal: Any = (),
    **loop: Unpack[Loop],
) -> Fit:
    """The values of the policy that made a log, by replaying all its episodes in each round.

    Args:
        source: A `Log`, or what `read_log` takes. States are numbered as by `from_log`.
        updates: By default, enough rounds to settle.
        terminal: The states, by label, in which runs end.

    Example:
        >>> steps = {"state": [0, 1], "action": [0, 0], "reward": [2, 3], "next_state": [1, 0],
        ...          "terminated": [False, True]}
        >>> rl.td_lambda_from_log(steps, rl.TotalReward()).values.tolist()
        [5.0, 3.0, 0.0]
    """
    log, dtype = read_log(source), jnp.result_type(float)
    ends = dead_ends(log, terminal)
    check_objective(objective, len(ends))
    if isinstance(objective, AverageReward) or horizon_of(objective) == 0:
        raise ValueError("TD takes Discounted, TotalReward or a horizon of at least 1.")
    if log.times is None:
        raise ValueError(
            "The rows do not join up into episodes. Sort them by time, and add a column episode "
            "or truncated."
        )
    objective, horizon = objective.astype(dtype), horizon_of(objective)
    kept = ~ends[log.states] & (log.times < (horizon or math.inf))
    times, here, there = log.times[kept], log.states[kept], log.next_states[kept]
    joined, first = np.append(times[1:] == times[:-1] + 1, False), jnp.zeros(len(ends), dtype)
    starts = np.bincount(log.states[log.times == 0], minlength=len(ends))
    if isinstance(objective, FiniteHorizon):
        require_memory(64 * objective.horizon * len(ends), "The table", "Shorten the horizon.")
        known = (np.arange(objective.horizon + 1)[:, None] == objective.horizon) | ends
        first = jnp.where(known, objective.idle_values(len(ends)), 0)
        here, there = times * len(ends) + here, (times + 1) * len(ends) + there
        if (unknown := there[~known.ravel()[there] & ~np.isin(there, here)]).size:
            t, state = divmod(int(unknown[0]), len(ends))
            raise ValueError(
                f"An episode is cut at time {t} in state {log.labels.describe('state', state)}, "
                "and none goes on from there to the horizon. Shorten the horizon, or use "
                "from_log."
            )
    elif not objective.complement and not ends[there].any():
        raise ValueError("No logged episode ends, so the total reward is unknown. Use Discounted.")
    if updates is None:
        leak = float(objective.complement) + ends[log.next_states].mean()
        updates = horizon or math.ceil(20 / min(leak, 1))
    decays = objective.discount * fraction("trace_decay", trace_decay, dtype) * joined
    arrays = (
        jnp.asarray(here, jnp.int32),
        jnp.asarray(there, jnp.int32),
        jnp.asarray(log.rewards[kept], dtype),
    )
    learner = _Replay(
        *arrays,
        decays,
        objective.discount,
        first,
        jnp.asarray(starts / starts.sum(), dtype),
        log.labels_with_end,
    )
    return fitted(learner, updates, jax.random.key(0), loop)
