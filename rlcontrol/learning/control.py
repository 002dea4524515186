"""Q-learning and SARSA(λ), from many episodes at a time."""

import dataclasses
from typing import Any, Unpack

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core.arrays import row, take
from rlcontrol.core.checks import Fault, checked, fraction
from rlcontrol.core.training import Loop
from rlcontrol.learning.arena import Arena, require_table, sizes
from rlcontrol.learning.critics import PacedEstimates
from rlcontrol.learning.exploration import AbstractExploration, as_exploration, best_known
from rlcontrol.learning.fit import AbstractFitter, Fit, fitted
from rlcontrol.learning.rates import AbstractRate, Rescaled, as_rate
from rlcontrol.learning.returns import lambda_errors
from rlcontrol.objectives import AbstractObjective
from rlcontrol.sampling.actors import drawing_from
from rlcontrol.sampling.simulators import Source


class ActionValues(eqx.Module):
    """What `record` gets from a value-based learner, with the policy that it played in the round."""

    table: PacedEstimates
    # Under the default rate, a mean of the recent tables: it tells close actions apart.
    q: Array
    behaviour: Array

    @property
    def visits(self) -> Array:
        return self.table.visits


class AbstractActionLearner(AbstractFitter):
    arena: eqx.AbstractVar[Arena]

    def init(self, key: Array) -> ActionValues:
        zeros = jnp.zeros(self.arena.allowed().shape, self.arena.source.dtype)
        return ActionValues(PacedEstimates.at(zeros), zeros, zeros)

    def subject(self) -> PyTree:
        return self.arena.source, self.arena.objective

    def summary(self, state: ActionValues) -> Scalar:
        return self.arena.at_start(self.fields(state)["values"])

    def fields(self, state: ActionValues) -> dict[str, Any]:
        return action_fields(self.arena, state.q, state.visits)


def action_fields(arena: Arena, q: Array, visits: Array) -> dict[str, Any]:
    allowed = arena.allowed()
    values, policy = best_known(q, allowed, visits)
    values = arena.completed(values)
    q = jnp.where(arena.source.terminal[:, None], values[: len(q), ..., None], q)
    return {
        "values": values,
        "policy": policy,
        "q": jnp.where(allowed, q, -jnp.inf),
        "visits": visits,
    }


class _Control(AbstractActionLearner):
    arena: Arena
    exploration: AbstractExploration
    trace_decay: Scalar
    rate: AbstractRate | None
    # What a step looks ahead to: the "best" action, the "expected" one or the one "taken".
    target: str = eqx.field(static=True)

    def step(self, state: ActionValues, round: Array, key: Array) -> ActionValues:
        arena, table, rate = self.arena, state.table, self.rate
        allowed, q = arena.allowed(), table.values
        behaviour = self.exploration.probabilities(q, allowed, round)
        paths = arena.run(drawing_from(behaviour), key)
        if rate is None:
            table, rate, _ = table.default_rate(arena, paths, self.trace_decay, round)
            if arena.timed:
                # Noise feeds the bias of a maximum, so the rate falls sooner than TD's.
                rate = Rescaled((1 - self.trace_decay) * arena.steps_ahead() * 0.5)
        ahead = (
            jnp.where(allowed, q, -jnp.inf).max(-1)
            if self.target == "best"
            else (behaviour * q).sum(-1)
        )
        state_value = arena.along(arena.completed(ahead), paths)

        def own(t: Array) -> Array:
            return take(
                row(q, t) if arena.timed else q, row(paths.states, t), row(paths.actions, t)
            )

        def following(t: Array) -> Array:
            # At a cut or an end, no next action was taken.
            taken = (t < paths.steps) & ~row(paths.ended, t)
            return jnp.where(taken, own(jnp.minimum(t, arena.length - 1)), state_value(t))

        value_at = following if self.target == "taken" else state_value
        errors = lambda_errors(
            paths.rewards,
            paths.ended,
            value_at,
            arena.objective.discount,
            self.trace_decay,
            paths.steps,
            own,
        )
        table = table.moved(*arena.by_pair(paths, errors), rate, round, revisits=not arena.timed)
        table = dataclasses.replace(
            table, values=jnp.where(jnp.isfinite(behaviour).all(), table.values, jnp.nan)
        )
        if self.rate is not None:
            return ActionValues(table, table.values, behaviour)
        weight = (table.turns > state.table.turns) * 4 / (table.turns + 3).astype(q.dtype)
        return ActionValues(table, state.q + weight * (table.values - state.q), behaviour)


def q_learning(
    model: Source,
    objective: AbstractObjective,
    *,
    key: Array,
    episodes: int = 4096,
    updates: int = 500,
    exploration: AbstractExploration | None = None,
    learning_rate: Any = None,
    length: int | None = None,
    **loop: Unpack[Loop],
) -> Fit:
    """Learn the best policy from samples: Q(s, a) moves towards r + γ max Q(s', ·).

    Args:
        exploration: `EpsilonGreedy` or `Softmax`. By default ε falls from 1 to 0.2.

    The other arguments are those of `td_lambda`.

    Example:
        >>> cliff, walk = rl.problems.windy_cliff(), rl.Discounted(0.9)
        >>> fit = rl.q_learning(cliff, walk, updates=100, key=jax.random.key(0))
        >>> bool(rl.optimality_gap(cliff, fit.policy, walk) < 0.02)
        True
    """
    exploration = as_exploration(exploration, 20, 0.2)
    return _learn(
        model,
        objective,
        exploration,
        0.0,
        learning_rate,
        "best",
        sizes(model, objective, episodes, length),
        updates,
        key,
        loop,
    )


def sarsa(
    model: Source,
    objective: AbstractObjective,
    *,
    key: Array,
    trace_decay: Any = 0.5,
    expected: bool = False,
    episodes: int = 4096,
    updates: int = 500,
    exploration: AbstractExploration | None = None,
    learning_rate: Any = None,
    length: int | None = None,
    **loop: Unpack[Loop],
) -> Fit:
    """SARSA(λ): learn the action values of the policy that explores, and so improve it.

    Args:
        expected: Look ahead to the mean over the next action instead of the one that was taken.
        exploration: `EpsilonGreedy` or `Softmax`. By default ε falls from 1 towards 0.

    The other arguments are those of `td_lambda`.

    Example:
        >>> cliff, walk = rl.problems.windy_cliff(), rl.Discounted(0.9)
        >>> rl.sarsa(cliff, walk, expected=True, updates=10, key=jax.random.key(0)).q.shape
        (33, 4)
    """
    exploration, target = as_exploration(exploration, 20, 0), "expected" if expected else "taken"
    return _learn(
        model,
        objective,
        exploration,
        trace_decay,
        learning_rate,
        target,
        sizes(model, objective, episodes, length),
        updates,
        key,
        loop,
    )


def _learn(
    model: Source,
    objective: AbstractObjective,
    exploration: AbstractExploration,
    trace_decay: Any,
    learning_rate: Any,
    target: str,
    counts: dict[str, int],
    updates: int,
    key: Array,
    loop: Loop,
) -> Fit:
    require_table(model, objective, model.num_actions)
    settings = (
        exploration,
        fraction("trace_decay", trace_decay, model.dtype),
        as_rate(learning_rate, model.dtype),
    )
    return fitted(_learner(model, objective, settings, target=target, **counts), updates, key, loop)


@checked
def _learner(
    model: Source, objective: AbstractObjective, settings: tuple, *, target: str, **counts: Any
) -> tuple[_Control, list[Fault]]:
    return _Control(Arena.of(model, objective, **counts), *settings, target=target), []
