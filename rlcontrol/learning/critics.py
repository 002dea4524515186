"""Estimates of a policy's values that a round of episodes improves: a table, or a function."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core.arrays import row, take
from rlcontrol.core.optimisers import Optimiser
from rlcontrol.learning.arena import Arena, live
from rlcontrol.learning.functions import Function, summed_gradient, tabulated
from rlcontrol.learning.rates import AbstractRate, Rescaled
from rlcontrol.learning.returns import lambda_errors
from rlcontrol.learning.tables import Estimates
from rlcontrol.objectives import FiniteHorizon
from rlcontrol.sampling.actors import AbstractActor
from rlcontrol.sampling.rollouts import Paths
from rlcontrol.sampling.simulators import Simulator, has_table


class AbstractCritic(eqx.Module):
    @abc.abstractmethod
    def init(self, arena: Arena, actor: AbstractActor, key: Array) -> PyTree: ...

    @abc.abstractmethod
    def update(
        self, state: Any, arena: Arena, paths: Paths, trace_decay: Scalar, round: Array
    ) -> tuple[Any, Array]:
        """The next state, and the λ-errors [T, N] of the one before."""

    @abc.abstractmethod
    def at_start(self, state: Any, arena: Arena) -> Scalar: ...

    @abc.abstractmethod
    def fields(self, state: Any, arena: Arena) -> dict[str, Any]:
        """What it adds to a `Fit`."""


class PacedEstimates(Estimates):
    """With the steps, and the episodes that ended, in a mean round."""

    pace: Array

    @classmethod
    def at(cls, values: Array) -> "PacedEstimates":
        return cls.starting_at(values, pace=jnp.zeros(2, values.dtype))

    def default_rate(
        self, arena: Arena, paths: Paths, trace_decay: Any, round: Array
    ) -> tuple["PacedEstimates", AbstractRate, Scalar]:
        """Also the state with its pace updated, and the value of this round's mean reward."""
        if arena.timed:
            return (
                self,
                Rescaled((1 - trace_decay) * arena.steps_ahead()),
                jnp.zeros((), self.pace.dtype),
            )
        taken = live(paths)
        seen = jnp.stack([taken.sum(), (taken & paths.ended[1:]).sum()]).astype(self.pace.dtype)
        # A rate that followed this round's episode lengths would be biased by them.
        pace = self.pace + (seen - self.pace) / (round + 1)
        steps, ends = jnp.maximum(pace[0], 1), pace[1]
        leak = arena.objective.complement + arena.objective.discount * ends / steps
        leak = jnp.where(leak > 0, leak, 1 / arena.length)
        # Bootstraps from a cut are backups too, so even λ = 1 has some to wait for.
        cuts = (arena.episodes - ends) / steps
        rate = Rescaled(2 * (1 - leak) * (1 - trace_decay + cuts) / leak)
        return dataclasses.replace(self, pace=pace), rate, paths.rewards.sum() / steps / leak


class TableCritic(AbstractCritic):
    rate: AbstractRate | None
    start: Array | None = None

    def init(self, arena: Arena, actor: AbstractActor, key: Array) -> PacedEstimates:
        shape = (arena.length,) * arena.timed + (arena.source.num_states,)
        values = (
            jnp.zeros(shape, arena.source.dtype) if self.start is None else self.start[: shape[0]]
        )
        return PacedEstimates.at(arena.completed(values))

    def update(
        self, state: PacedEstimates, arena: Arena, paths: Paths, trace_decay: Scalar, round: Array
    ) -> tuple[PacedEstimates, Array]:
        rate = self.rate
        if rate is None:
            state, rate, level = state.default_rate(arena, paths, trace_decay, round)
            if self.start is None and not arena.timed:
                # The error that all states share dies slowest, so the table starts near its level.
                state = dataclasses.replace(
                    state, values=jnp.where(round == 0, arena.completed(level), state.values)
                )
        errors = lambda_errors(
            paths.rewards,
            paths.ended,
            arena.along(state.values, paths),
            arena.objective.discount,
            trace_decay,
            paths.steps,
        )
        tables = arena.by_entry(paths, paths.states, errors, arena.source.num_states)
        sums, counts = (jnp.pad(x, ((0, 1), (0, 0))) if arena.timed else x for x in tables)
        return state.moved(sums, counts, rate, round, revisits=not arena.timed), errors

    def at_start(self, state: PacedEstimates, arena: Arena) -> Scalar:
        return arena.at_start(state.values)

    def fields(self, state: PacedEstimates, arena: Arena) -> dict[str, Any]:
        return {"values": state.values, "visits": state.visits}


class Weights(eqx.Module):
    """A function critic's state. The function gives values in units of `scale`."""

    parameters: PyTree
    optimiser: PyTree
    scale: Scalar
    starts: Array


class FunctionCritic(AbstractCritic):
    function: Function
    optimiser: Optimiser

    def init(self, arena: Arena, actor: AbstractActor, key: Array) -> Weights:
        # A pilot round sets the unit, so that one learning rate suits rewards of any size.
        paths = arena.run(actor, key)
        none = lambda t: jnp.zeros_like(paths.rewards[0])  # noqa: E731
        returns = lambda_errors(
            paths.rewards,
            paths.ended,
            self._closed(arena, paths, none),
            arena.objective.discount,
            1,
            paths.steps,
        )
        scale = jnp.sqrt((returns**2).sum() / jnp.maximum((returns != 0).sum(), 1)).astype(
            returns.dtype
        )
        parameters = self.function.parameters
        return Weights(
            parameters, self.optimiser.first, jnp.where(scale > 0, scale, 1), paths.states[0]
        )

    def _closed(
        self, arena: Arena, paths: Paths, estimate: Callable[[Array], Array]
    ) -> Callable[[Any], Array]:
        """`estimate`, except where the objective alone decides the value."""
        objective = arena.objective

        def value_at(t: Array) -> Array:
            ended, known = row(paths.ended, t), 0
            if isinstance(objective, FiniteHorizon) and objective.terminal_reward is not None:
                known = objective.weights(arena.length - t) * take(
                    objective.terminal_reward, row(paths.states, t)
                )
                known = jnp.where(ended & isinstance(arena.source, Simulator), 0, known)
            return jnp.where(ended | (arena.timed & (t == arena.length)), known, estimate(t))

        return value_at

    def _values(self, state: Weights) -> Function:
        return dataclasses.replace(self.function, parameters=state.parameters, scale=state.scale)

    def update(
        self, state: Weights, arena: Arena, paths: Paths, trace_decay: Scalar, round: Array
    ) -> tuple[Weights, Array]:
        value_at = self._closed(
            arena, paths, lambda t: self._values(state).of_many(t, row(paths.states, t))
        )
        errors = lambda_errors(
            paths.rewards, paths.ended, value_at, arena.objective.discount, trace_decay, paths.steps
        )
        weights = -errors / state.scale / jnp.maximum(live(paths).sum(), 1).astype(errors.dtype)
        gradient = summed_gradient(
            lambda p, t, s, _: self.function.apply(p, t, s), state.parameters, arena, paths, weights
        )
        parameters, optimiser = self.optimiser.step(gradient, state.optimiser, state.parameters)
        return Weights(parameters, optimiser, state.scale, state.starts), errors

    def at_start(self, state: Weights, arena: Arena) -> Scalar:
        return self._values(state).of_many(jnp.int32(0), state.starts).mean()

    def fields(self, state: Weights, arena: Arena) -> dict[str, Any]:
        function = self._values(state)
        values = arena.completed(tabulated(function, arena)) if has_table(arena.source) else None
        return {"values": values, "value_function": function}
