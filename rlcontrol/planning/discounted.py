"""Discounted problems: iterate to the fixed point, refine, and prove how close that came.

If a backup changes v by at most ε, then v is within ε / (1 − γ) of the truth. Near γ = 1 that
magnifies rounding, so the answer is refined in rounds: each solves for what the one before left,
with rewards taken relative to it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.core.arithmetic import (
    ROUNDING_LIMIT,
    default_tolerance,
    extremes,
    largest,
    rounding,
    unit_roundoff,
    without_level,
)
from rlcontrol.models.kernels import ByAction, Values
from rlcontrol.planning.backup import AbstractChoice, Lookahead, Problem, taken
from rlcontrol.planning.linear import Split
from rlcontrol.planning.methods import AbstractMethod, Adaptive
from rlcontrol.planning.solution import Settings, Solution

_MOST_ROUNDS = 16
# After refining, two rounds may solve with rewards moved up, then down, by their errors.
_REFINE, _ABOVE, _BELOW, _DONE = range(4)


class _Iterate(NamedTuple):
    """Values, and what one backup of them showed."""

    split: Split
    q: ByAction
    policy: Array
    residual: Values
    # max |residual|, and the most that rounding adds to it.
    size: Scalar
    noise: Scalar


def _examine(lookahead: Lookahead, choice: AbstractChoice, split: Split, q: ByAction) -> _Iterate:
    best, policy = choice.explore(q, lookahead.terminal)
    residual = best - split.offsets - split.level
    shift, size = without_level(residual)
    split, residual = Split(split.level + shift, split.offsets), residual - shift
    noise = rounding(lookahead.terms, largest(split.offsets)) + choice.rounding(lookahead)
    noise += rounding(6, jnp.abs(split.level) + jnp.abs(shift) + size)
    return _Iterate(split, q, policy, residual, size, noise)


def _recentred(split: Split, complement: Scalar) -> Split:
    """The same values with the smallest offsets, and no level if the values reach zero."""
    base = split.level / complement
    shift = jnp.clip(-base, *extremes(split.offsets))
    level = jnp.where(shift == -base, 0, split.level + complement * shift)
    return Split(level, split.offsets - shift)


def _iterate(
    lookahead: Lookahead,
    choice: AbstractChoice,
    method: AbstractMethod,
    settings: Settings,
    anchor: Values,
    steps: Array,
    slow: Array,
) -> tuple[_Iterate, Array, Array]:
    """Improve from zero until the goal is met, rounding takes over, or progress stops."""
    complement, states = lookahead.complement, len(anchor)
    # Value iteration would have halved the residual within this many sweeps.
    patience = (4 - jnp.log(complement)) / complement

    def enough(now: _Iterate) -> Scalar:
        goal = settings.goal(largest(anchor + now.split.values(complement))) * complement
        return jnp.maximum(goal / 2, jnp.minimum(now.noise, goal))

    def unfinished(carry: tuple) -> Array:
        now, goal, _, steps, _, _, idle = carry
        reducible = now.size > jnp.maximum(goal, now.noise / 4)
        return reducible & jnp.isfinite(now.size) & (idle < 1) & (steps < method.max_steps)

    def improve(carry: tuple) -> tuple:
        now, goal, settled, steps, slow, record, idle = carry
        # Evaluating a policy that is about to change is worth only so much.
        goal = jnp.maximum(
            jnp.maximum(goal, now.noise / 4) / 2, jnp.where(settled, 0, now.size / 10)
        )
        step = method.step(lookahead, now.policy, now.residual, goal, slow)
        split = _recentred(now.split.plus(step.change), complement)
        new = _examine(lookahead, choice, split, lookahead(split.offsets))
        settled = (new.policy == now.policy).all() | (new.size < now.size / 1000)
        wasted = jnp.minimum(step.sweeps / patience, jnp.where(settled, 1 / 3, 1 / (states + 20)))
        wasted = jnp.where(new.size <= 2 * new.noise, 1 / 2, wasted)
        halved = new.size < record / 2
        record, idle = jnp.where(halved, new.size, record), jnp.where(halved, 0, idle + wasted)
        return new, enough(new), settled, steps + 1, step.slow, record, idle

    zero = jnp.zeros_like(complement)
    first = _examine(lookahead, choice, Split(zero, jnp.zeros_like(anchor)), lookahead.rewards)
    settled = jnp.array(len(lookahead.rewards) == 1)
    begin = (first, enough(first), settled, steps + 1, slow, zero + jnp.inf, zero)
    end, _, _, steps, slow, _, _ = jax.lax.while_loop(unfinished, improve, begin)
    return end, steps, slow


def farsighted_policy(lookahead: Lookahead, choice: AbstractChoice, complement: Scalar) -> Array:
    """A policy that is about optimal at a discount near 1: a cheap start for undiscounted problems."""
    zero, none = jnp.zeros_like(lookahead.complement), jnp.zeros_like(lookahead.rewards[0])
    lookahead = dataclasses.replace(lookahead, complement=complement)
    end = _iterate(lookahead, choice, Adaptive(2000), Settings(), none, jnp.int32(0), zero)[0]
    return choice.choose(end.q, lookahead.terminal)[1]


class _Round(NamedTuple):
    phase: Array
    count: Array
    values: Values
    policy: Array
    bound: Scalar
    scale: Scalar
    # The part of the bound that refining can remove, and whether that is spent.
    error: Scalar
    at_floor: Array
    # How far the truth can lie above the values, once the round above has run.
    above: Scalar
    steps: Array
    slow: Array


def solve(problem: Problem, settings: Settings, member: bool) -> Solution:
    original, choice = problem.lookahead(), problem.choice
    method = settings.method or Adaptive()
    complement, terminal = original.complement, original.terminal
    zero = jnp.zeros_like(complement)

    def relative_to(values: Values) -> tuple[ByAction, ByAction]:
        shaped = original.relative_to(values)
        return shaped.rewards, shaped.reward_errors()

    def next_round(last: _Round) -> _Round:
        fresh = (last.count == 0) & (settings.start is None)
        rewards, errors = jax.lax.cond(
            fresh, lambda _: (original.rewards, original.reward_errors()), relative_to, last.values
        )
        push = jnp.select([last.phase == _ABOVE, last.phase == _BELOW], [zero + 1, zero - 1], zero)
        lookahead = original.paying(rewards + push * errors)
        end, steps, slow = _iterate(
            lookahead, choice, method, settings, last.values, last.steps, last.slow
        )
        change = end.split.values(complement) + end.residual
        error = ((1 - complement) * end.size + end.noise) / complement + rounding(
            4, largest(change)
        )
        scale = last.scale
        if original.sizes is not None:
            scale = jnp.maximum(scale, largest(taken(original.sizes, end.q.argmax(0))))
        last = last._replace(count=last.count + 1, scale=scale, steps=steps, slow=slow)
        refined = _refined(last, end, change, errors, error)
        bracketed = _bracketed(last, jnp.max(push * change) + error)
        return jax.tree.map(lambda a, b: jnp.where(last.phase == _REFINE, a, b), refined, bracketed)

    def _refined(
        last: _Round, end: _Iterate, change: Values, errors: ByAction, error: Scalar
    ) -> _Round:
        values = jnp.where(terminal, 0, last.values + change)
        scale = jnp.maximum(last.scale, largest(values))
        goal = settings.goal(scale)
        # Only the errors of actions near the best can reach the values.
        felt = largest(
            choice.choose(end.q + errors, terminal)[0] - choice.choose(end.q, terminal)[0]
        )
        bound = error + felt / complement + rounding(2, largest(values))
        # A tie may cost the policy no more than the tolerance or the bound.
        slack = complement * jnp.minimum(bound, default_tolerance(values.dtype) * jnp.abs(values))
        policy = choice.choose(end.q, terminal, slack / 2)[1]
        small = largest(change) <= ROUNDING_LIMIT * scale
        stuck = small & (error >= last.error / 2)
        at_floor = small & ((error <= goal) | (stuck & (end.size <= 2 * end.noise)))
        coarse = ~settings.accepts(bound, scale / 10)
        phase = jnp.select(
            [(bound <= goal) | ~jnp.isfinite(bound), at_floor & coarse, at_floor | stuck],
            [_DONE, _ABOVE, _DONE],
            _REFINE,
        ).astype(jnp.int32)
        return last._replace(
            phase=phase, values=values, policy=policy, bound=bound, error=error, at_floor=at_floor
        )

    def unproved(now: _Round) -> Array:
        return (now.phase != _DONE) & (now.count < _MOST_ROUNDS) & (now.steps < method.max_steps)

    values = jnp.zeros(len(terminal), zero.dtype) if settings.start is None else settings.start
    policy = choice.choose(original.rewards, terminal)[1]
    none, no = jnp.int32(0), jnp.array(False)
    begin = _Round(
        none, none, values, policy, zero + jnp.inf, zero, zero + jnp.inf, no, zero, none, zero
    )
    # If the truth is zero, what is left of a warm start only ever shrinks towards it.
    begin = begin._replace(scale=largest(values) * unit_roundoff(zero.dtype) ** 2)
    end = jax.lax.while_loop(unproved, next_round, begin)
    scale = jnp.maximum(end.scale, largest(end.values))
    converged = settings.accepts(end.bound, scale, end.at_floor)
    return Solution(end.values, end.policy, end.bound, converged, end.steps)


def _bracketed(last: _Round, distance: Scalar) -> _Round:
    """Take in how far the truth can lie on one side.

    An error counts here only as often as a policy can meet it, not 1 / (1 − γ) times.
    """
    both = jnp.maximum(last.above, distance) + rounding(2, largest(last.values))
    bound = jnp.where((last.phase == _BELOW) & (both < last.bound), both, last.bound)
    return last._replace(phase=last.phase + 1, above=distance, bound=bound)
