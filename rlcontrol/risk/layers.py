"""A finite-horizon problem as layers of nodes, from the start down to one last node.

The start distribution, each step (in two layers, for a post-decision model) and the terminal
reward all have the same form, so each computation on returns is one rule applied layer by layer.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from rlcontrol.core.arrays import is_integer, take
from rlcontrol.core.checks import without_derivative
from rlcontrol.core.memory import require_memory
from rlcontrol.models.base import AbstractModel, Outcomes
from rlcontrol.models.conversions import compact, known_width
from rlcontrol.objectives import FiniteHorizon
from rlcontrol.policies import at_time


class Layer(NamedTuple):
    """From each of N nodes, A choices with K outcomes. Rewards are discounted to time 0."""

    to: Int[Array, "N A K"]
    chances: Float[Array, "N A K"]
    rewards: Float[Array, "N A K"]
    open: Bool[Array, "N A"]

    @classmethod
    def of(cls, outcomes: Outcomes, open: Any = True) -> "Layer":
        """With the possible outcomes first, so that a sum can stop early."""
        to, chances, rewards = outcomes.possible_first(outcomes.next_states.shape[-1])
        rewards = jnp.broadcast_to(rewards if rewards.ndim == 3 else rewards[..., None], to.shape)
        return cls(to, chances, rewards, jnp.broadcast_to(open, to.shape[:2]))

    def possible(self, reached: Array) -> Bool[Array, "N A K"]:
        return (self.chances > 0) & (self.open & reached[:, None])[..., None]


def _resting(outcomes: Outcomes, terminal: Array, places: Array) -> Outcomes:
    to, chances, rewards = outcomes
    ends, certain = terminal[:, None, None], jnp.arange(to.shape[-1]) == 0
    rewards = jnp.where(ends, 0, rewards if rewards.ndim == 3 else rewards[..., None])
    return Outcomes(
        jnp.where(ends, places[:, None, None], to), jnp.where(ends, certain, chances), rewards
    )


def step_layers(model: Any, split: bool, width: int | None) -> list[Layer]:
    """One undiscounted step of a stationary model; with `split`, through any middle nodes."""
    first, *rest = model.stages() if split else [model.outcomes()]
    states = jnp.arange(model.num_states, dtype=jnp.int32)
    if not rest:
        return [Layer.of(_resting(first, model.terminal, states), model.allowed)]
    # A terminal state passes through a node of its own.
    second = rest[0] if width is None else rest[0].possible_first(width)
    count = len(second.next_states)
    padded = Outcomes(*(jnp.pad(x, ((0, len(states)), (0, 0), (0, 0))) for x in second))
    nodes = jnp.arange(count + len(states), dtype=jnp.int32) - count
    return [
        Layer.of(_resting(first, model.terminal, count + states), model.allowed),
        Layer.of(_resting(padded, nodes >= 0, nodes)),
    ]


def _under(layer: Layer, policy: Array) -> Layer:
    nodes = len(policy)
    if is_integer(policy):
        parts = (take(x, jnp.arange(nodes), policy)[:, None] for x in layer[:3])
        return Layer(*parts, open=jnp.ones((nodes, 1), bool))
    mixed = (layer.to, layer.chances * policy[..., None], layer.rewards)
    return Layer.of(Outcomes(*(x.reshape(nodes, 1, -1) for x in mixed)))


class Parts(NamedTuple):
    """Something for each layer. `steps` has an entry per layer of a step, with time first."""

    start: Any
    steps: Any
    end: Any


class Unrolled(eqx.Module):
    """A model over a horizon, under a policy or with its choices open."""

    model: AbstractModel
    objective: FiniteHorizon
    policy: Array | None = None
    split: bool = eqx.field(static=True, default=True)
    # The most outcomes that a middle node can have, if that is known to be few.
    width: int | None = eqx.field(static=True, default=None)

    @classmethod
    def checked(
        cls,
        model: AbstractModel,
        objective: FiniteHorizon,
        policy: Array | None = None,
        split: bool = True,
    ) -> "Unrolled":
        # With no step to take, a policy by time has no row to read.
        policy = policy if objective.horizon else None
        problem = cls(model, objective.astype(model.dtype), policy, split)
        count = sum(math.prod(shape) for shape in problem.shapes())
        require_memory(
            16 * model.dtype.itemsize * count,
            f"The table of this model's {count:,} outcomes",
            "Use the returns of simulate instead.",
        )
        message = "Returns are counted on a grid, which has no derivative. Differentiate evaluate."
        problem = without_derivative(problem, message)
        # Every step goes through each listed outcome, even if most are impossible.
        if model.horizon is not None or count <= 2**16:
            return problem
        if len(problem.shapes()) == 1:
            return dataclasses.replace(problem, model=compact(model.at(0)))
        width = known_width(model.at(0))
        return dataclasses.replace(problem, width=width if 2 * width <= model.num_states else None)

    def start(self) -> Layer:
        states = jnp.arange(self.model.num_states, dtype=jnp.int32)[None, None]
        return Layer.of(
            Outcomes(states, self.model.initial[None, None], jnp.zeros((1, 1), self.model.dtype))
        )

    def end(self) -> Layer:
        count, objective = self.model.num_states, self.objective
        paid = objective.weights(objective.horizon) * objective.final_values(count)
        return Layer.of(
            Outcomes(
                jnp.zeros((count, 1, 1), jnp.int32),
                jnp.ones((count, 1, 1), paid.dtype),
                paid[:, None],
            )
        )

    def steps(self, discounted: bool = True) -> Callable[[Array], list[Layer]]:
        """The layers at time t. Call this outside a loop, so that fixed work is done once."""
        fixed = (
            step_layers(self.model, self.split, self.width) if self.model.horizon is None else None
        )

        def at(t: Array) -> list[Layer]:
            first, *rest = fixed or step_layers(self.model.at(t), self.split, self.width)
            first = first if self.policy is None else _under(first, at_time(self.policy, t))
            weight = self.objective.weights(t) if discounted else 1
            return [layer._replace(rewards=weight * layer.rewards) for layer in (first, *rest)]

        return at

    def shapes(self) -> list[tuple[int, ...]]:
        return [layer.to.shape for layer in jax.eval_shape(_first_step, self)]

    def _scan(
        self, step: Callable, carry: PyTree, inputs: PyTree, reverse: bool
    ) -> tuple[PyTree, PyTree]:
        times = jnp.arange(self.objective.horizon, dtype=jnp.int32)
        return jax.lax.scan(step, carry, (times, inputs), reverse=reverse)

    def reached(self) -> Parts:
        """Which nodes can be reached from the start."""
        count, at = self.model.num_states, self.steps()

        def spread(layer: Layer, reached: Array, size: int) -> Array:
            return jnp.zeros(size, bool).at[layer.to].max(layer.possible(reached))

        def step(reached: Array, inputs: tuple) -> tuple[Array, list[Array]]:
            layers, masks = at(inputs[0]), [reached]
            for layer, size in zip(layers, [*(len(x.to) for x in layers[1:]), count], strict=True):
                masks.append(spread(layer, masks[-1], size))
            return masks[-1], masks[:-1]

        last, steps = self._scan(step, self.model.initial > 0, None, reverse=False)
        return Parts(jnp.ones(1, bool), steps, last)

    def backward(
        self, rule: Callable[[Layer, Array, Any], tuple[Any, Any]], last: PyTree
    ) -> tuple[PyTree, Parts]:
        """Apply `rule(layer, reached, later) -> (now, note)` from the last node up to the start."""
        reached, at = self.reached(), self.steps()

        def step(later: PyTree, inputs: tuple) -> tuple[PyTree, list]:
            notes = []
            for layer, mask in reversed(list(zip(at(inputs[0]), inputs[1], strict=True))):
                later, note = rule(layer, mask, later)
                notes.insert(0, note)
            return later, notes

        later, end = rule(self.end(), reached.end, last)
        later, steps = self._scan(step, later, reached.steps, reverse=True)
        first, start = rule(self.start(), reached.start, later)
        return first, Parts(start, steps, end)


@jax.jit
def _first_step(problem: Unrolled) -> list[Layer]:
    return problem.steps()(jnp.int32(0))


def gathered(notes: Parts, field: str) -> Array:
    """One number from the note of every layer."""
    return jnp.concatenate(
        [getattr(note, field).ravel() for note in (notes.start, *notes.steps, notes.end)]
    )


def span(layer: Layer, rewards: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The return that each node can make sure of, and the most that it can reach."""
    worst = jnp.iinfo(rewards.dtype).min if is_integer(rewards) else -jnp.inf
    best = jnp.iinfo(rewards.dtype).max if is_integer(rewards) else jnp.inf
    possible = layer.chances > 0
    least = jnp.where(possible, rewards + take(low, layer.to), best).min(-1)
    most = jnp.where(possible, rewards + take(high, layer.to), worst).max(-1)
    return jnp.where(layer.open, least, worst).max(1), jnp.where(layer.open, most, worst).max(1)
