"""What online agents share: an update after every step, along eligibility traces."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from rlcontrol.core.arrays import (
    as_array,
    as_count,
    as_indices,
    as_scalar,
    expect_shape,
    is_traced,
    take,
)
from rlcontrol.core.checks import Fault, checked, fraction
from rlcontrol.core.labels import summary
from rlcontrol.learning.exploration import best_known
from rlcontrol.learning.rates import AbstractRate, Rescaled, as_rate
from rlcontrol.objectives import (
    AbstractObjective,
    AverageReward,
    FiniteHorizon,
    check_objective,
    horizon_of,
)


class Knowledge(eqx.Module):
    """An online learner's state. Tables are [T, S, A] over a finite horizon, otherwise [1, S, A].

    Attributes:
        time: The steps into the current episode.
        episodes: The episodes finished, which is the round that schedules get.
    """

    table: Array
    visits: Array
    # The eligibility traces, and the entries of the flat table that they belong to.
    traces: Array
    entries: Array
    time: Array
    episodes: Array


class Stream(eqx.Module):
    """What `record` gets: the agent's `knowledge`, the next state and, within an episode, action."""

    knowledge: Knowledge
    state: Array
    action: Array


class Transition(eqx.Module):
    state: Array
    action: Array
    reward: Array
    next_state: Array
    terminated: Array
    truncated: Array
    next_action: Array
    # What the rest of the episode is worth, if it has terminated.
    closing: Any


class AbstractAgent(eqx.Module):
    """The backward view: after each step, every entry moves by η δ times its eligibility trace."""

    objective: AbstractObjective
    allowed: Array
    trace_decay: Scalar | None
    rate: AbstractRate | None

    def _setup(
        self,
        shape: tuple[int, int],
        objective: AbstractObjective,
        allowed: Any,
        trace_decay: Any,
        learning_rate: Any,
    ) -> None:
        shape = (as_count("num_states", shape[0]), as_count("num_actions", shape[1]))
        dtype = jnp.result_type(float)
        check_objective(objective, shape[0])
        if isinstance(objective, AverageReward) or horizon_of(objective) == 0:
            raise ValueError(
                "Online learners take Discounted, TotalReward or a horizon of at least 1."
            )
        allowed = (
            jnp.ones(shape, bool)
            if allowed is None
            else jnp.asarray(as_array("allowed", allowed), bool)
        )
        expect_shape("allowed", allowed, "[S, A]", shape)
        decay = fraction("trace_decay", trace_decay, dtype)
        self.objective = objective.astype(dtype)
        self.allowed = allowed | ~allowed.any(1, keepdims=True)
        self.trace_decay = decay if is_traced(decay) or decay else None
        self.rate = as_rate(learning_rate, dtype)

    def __repr__(self) -> str:
        decay = 0 if self.trace_decay is None else self.trace_decay
        return summary(
            self, f"{self.allowed.shape[-2]:,} states", repr(self.objective), trace_decay=decay
        )

    @abc.abstractmethod
    def ahead(self, knowledge: Knowledge, q: Array, step: Transition) -> Scalar:
        """The value to bootstrap from, given the next state's row `q`."""

    def keeps_traces(self, q: Array, step: Transition) -> Any:
        """Whether earlier steps still learn from this one, given its state's row `q`."""
        return True

    def init(self) -> Knowledge:
        """The state before any step."""
        horizon, dtype = horizon_of(self.objective), self.objective.complement.dtype
        shape = (horizon or 1, *self.allowed.shape)
        # With a time axis no entry repeats, so an episode's traces are one per step.
        slots = 1 if self.trace_decay is None else horizon or self.allowed.size
        zero = jnp.zeros((), jnp.int32)
        entries = jnp.arange(slots, dtype=jnp.int32) * (self.allowed.size if horizon else 1)
        return Knowledge(
            jnp.zeros(shape, dtype),
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(slots, dtype),
            entries,
            zero,
            zero,
        )

    def row(self, knowledge: Knowledge, state: Array, later: int = 0) -> Array:
        return take(
            knowledge.table, jnp.minimum(knowledge.time + later, len(knowledge.table) - 1), state
        )

    def learn(self, knowledge: Knowledge, step: Transition) -> Knowledge:
        objective, horizon, t = self.objective, horizon_of(self.objective), knowledge.time
        q = self.row(knowledge, step.state)
        ahead = self.ahead(knowledge, self.row(knowledge, step.next_state, 1), step)
        over = step.truncated
        if isinstance(objective, FiniteHorizon):
            over |= t + 1 == horizon
            ahead = jnp.where(
                t + 1 == horizon,
                take(objective.final_values(len(self.allowed)), step.next_state),
                ahead,
            )
        error = (
            step.reward
            + objective.discount * jnp.where(step.terminated, step.closing, ahead)
            - take(q, step.action)
        )
        entry = ((t if horizon else 0) * len(self.allowed) + step.state) * len(q) + step.action
        slot = 0 if self.trace_decay is None else t if horizon else entry
        decay = (
            0
            if self.trace_decay is None
            else objective.discount * self.trace_decay * self.keeps_traces(q, step)
        )
        traces = (decay * knowledge.traces).at[slot].add(1)
        entries = knowledge.entries.at[slot].set(entry)
        visits = knowledge.visits.ravel()
        visits = visits.at[entry].add(take(visits, entry) < 2**31 - 1)
        steps_ahead = jnp.minimum(horizon or 1000, 1 / objective.complement)
        share = 1 - (0 if self.trace_decay is None else self.trace_decay)
        rate = self.rate or Rescaled(steps_ahead * (share / 4 if horizon else share))
        rates = rate.rate(knowledge.episodes, take(visits, entries)).astype(traces.dtype)
        # A trace that has built up must not carry an entry past its target.
        moves = (
            jnp.minimum(jnp.where((rates >= 0) & (rates <= 1 + 1e-6), rates, jnp.nan) * traces, 1)
            * error
        )
        table = (
            knowledge.table.ravel()
            .at[entries]
            .add(moves, unique_indices=True, mode="promise_in_bounds")
        )
        over |= step.terminated
        shape = knowledge.table.shape
        return Knowledge(
            table.reshape(shape),
            visits.reshape(shape),
            jnp.where(over, 0, traces),
            entries,
            jnp.where(over, 0, t + 1),
            knowledge.episodes + over,
        )

    def checked_update(self, knowledge: Knowledge, *given: Any) -> Knowledge:
        state, action, reward, next_state, terminated, truncated, next_action = given
        names = ("state", "action", "next_state", "next_action")
        indices = [
            as_indices(name, x)
            for name, x in zip(names, (state, action, next_state, next_action), strict=True)
        ]
        flags = [
            as_array(name, x) != 0
            for name, x in (("terminated", terminated), ("truncated", truncated))
        ]
        for name, x in zip((*names, "terminated", "truncated"), indices + flags, strict=True):
            expect_shape(name, x, "one value", ())
        reward = as_scalar("reward", reward, knowledge.table.dtype)
        return _checked_learn(
            self,
            knowledge,
            Transition(
                indices[0],
                indices[1],
                reward,
                indices[2],
                flags[0],
                flags[1],
                indices[3],
                np.zeros((), reward.dtype),
            ),
        )

    def shaped(self, table: Array) -> Array:
        return table if horizon_of(self.objective) else table[0]

    def values(self, knowledge: Knowledge) -> Array:
        """The estimated values, [T + 1, S] or [S]."""
        values = self.shaped(best_known(knowledge.table, self.allowed, knowledge.visits)[0])
        if isinstance(self.objective, FiniteHorizon):
            return jnp.vstack([values, self.objective.final_values(len(self.allowed))])
        return values


def outside(name: str, index: Array, count: int) -> Fault:
    return Fault(
        (index < 0) | (index >= count), f"{name} is {{value}}, outside 0..{count - 1}.", value=index
    )


@checked
def _checked_learn(
    agent: AbstractAgent, knowledge: Knowledge, step: Transition
) -> tuple[Knowledge, list[Fault]]:
    states, actions = agent.allowed.shape
    faults = [
        outside(name, getattr(step, name), states if "state" in name else actions)
        for name in ("state", "action", "next_state", "next_action")
    ]
    faults += [
        Fault(
            ~agent.allowed[step.state, step.action],
            "action {action} is not allowed in state {state}.",
            state=step.state,
            action=step.action,
        ),
        Fault(~jnp.isfinite(step.reward), "reward must be finite, got {value}.", value=step.reward),
    ]
    later = agent.learn(knowledge, step)
    return later, [
        *faults,
        Fault(
            ~jnp.isfinite(agent.row(later, step.state)).all(),
            "learning_rate must stay between 0 and 1.",
        ),
    ]
