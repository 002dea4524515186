"""Backward induction, with a bound on its rounding error.

The plain recursion is the fast one, but its error grows with each step. So it runs in blocks,
each relative to the values that the one before reached. Where the bound from that is too coarse,
a slower pass brackets the truth state by state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arithmetic import (
    ROUNDING_LIMIT,
    default_tolerance,
    largest,
    rounding,
    unit_roundoff,
)
from rlcontrol.core.arrays import row, with_row
from rlcontrol.core.batching import anywhere
from rlcontrol.models.kernels import Values
from rlcontrol.objectives import FiniteHorizon
from rlcontrol.planning import gpu_kernel
from rlcontrol.planning.backup import Greedy, Lookahead, Problem, taken
from rlcontrol.planning.solution import Settings, Solution

Timeline = Float[Array, "T+1 S"]


class _Tables(NamedTuple):
    values: Timeline
    policy: Array

    def filled(self, t: Array, values: Values, policy: Array) -> "_Tables":
        return _Tables(with_row(self.values, t, values), with_row(self.policy, t, policy))


def _objective(problem: Problem) -> FiniteHorizon:
    assert isinstance(problem.objective, FiniteHorizon)
    return problem.objective


def solve(problem: Problem, settings: Settings, member: bool) -> Solution:
    """The values and the policy at every time. A `member` of a batch may copy its model."""
    horizon, model = _objective(problem).horizon, problem.model
    final = _objective(problem).final_values(model.num_states)
    first = problem.lookahead()
    policy = jax.eval_shape(problem.choice.choose, first.rewards, model.terminal)[1]
    tables = _Tables(
        jnp.broadcast_to(final, (horizon + 1, len(final))),
        jnp.zeros((horizon, *policy.shape), policy.dtype),
    )
    bound, scale = rounding(1, largest(final)), largest(final)
    if horizon:
        block = _block_length(problem)
        lookahead_at = problem.lookahead if problem.varies else lambda _: first
        tables, bound, scale = _induct(problem, lookahead_at, tables, block, member)
        # A short run on exact rewards is known beforehand to be good enough.
        if block < horizon or first.sizes is not None or settings.tol is not None:
            coarse = anywhere(~settings.accepts(bound, scale) & jnp.isfinite(scale))
            bracketed = _bracket(problem, lookahead_at, tables, jnp.where(coarse, horizon, 0))
            tables = bracketed[0]
            bound, scale = (
                jnp.where(coarse, *pair) for pair in zip(bracketed[1:], (bound, scale), strict=True)
            )
    return Solution(*tables, bound, settings.accepts(bound, scale), jnp.int32(horizon))


def _block_length(problem: Problem) -> int:
    """The steps over which drift stays within the tolerance, and the proof within its limit."""
    model = problem.model
    unit = unit_roundoff(model.dtype)
    terms = problem.lookahead().kernel.most_terms + 16
    length = int(min(0.77 * default_tolerance(model.dtype), 0.3 * ROUNDING_LIMIT / terms) / unit)
    horizon = _objective(problem).horizon
    # A block's rewards are formed once, which takes a model that stays the same.
    return horizon if horizon <= length else 1 if problem.varies else max(length, 1)


class _Block(NamedTuple):
    values: Values
    tables: _Tables
    peak: Values
    # The worst, over the steps, of the lookahead's terms and of the error that is fixed.
    terms: Array
    noise: Scalar


def _induct(
    problem: Problem,
    lookahead_at: Callable[[Any], Lookahead],
    tables: _Tables,
    block: int,
    member: bool,
) -> tuple[_Tables, Scalar, Scalar]:
    """Fill the tables, and return them with the error bound and max |values|."""
    horizon, choice, complement = len(tables.policy), problem.choice, problem.objective.complement
    final = tables.values[-1]
    first = lookahead_at(0)
    expect = first.kernel.repeated() if member and not problem.varies else None

    def run(values: Values, tables: _Tables, top: Any, count: Any, anchor: Values | None) -> tuple:
        fixed = None
        if anchor is not None or not problem.varies:
            fixed = first if anchor is None else lookahead_at(top - 1).relative_to(anchor)

        def step(done: Array, now: _Block) -> _Block:
            t = top - 1 - done
            lookahead = lookahead_at(t) if fixed is None else fixed
            values, policy = choice.choose(lookahead(now.values, expect), lookahead.terminal)
            tables = now.tables.filled(t, values if anchor is None else anchor + values, policy)
            terms, noise = now.terms, now.noise
            if fixed is None:
                terms = jnp.maximum(terms, lookahead.terms)
                noise = jnp.maximum(noise, _fixed_noise(problem, lookahead))
            return _Block(values, tables, jnp.maximum(now.peak, jnp.abs(values)), terms, noise)

        known = first if fixed is None else fixed
        begin = _Block(values, tables, jnp.abs(values), known.terms, _fixed_noise(problem, known))
        if fixed is not None and anchor is None and gpu_kernel.serves(problem):
            end = _on_chip(fixed, begin)
        else:
            end = jax.lax.fori_loop(0, count, step, begin)
        peak = largest(end.peak)
        # The reward of an action that matters is at most twice the peak, and may be rounded.
        per_step = rounding(end.terms, peak) * (1 if known.sizes is None else 3) + end.noise
        return end.values, end.tables, per_step * jnp.minimum(count, 1 / complement), peak

    if block == horizon:
        _, tables, error, scale = run(final, tables, horizon, horizon, None)
        return tables, error + rounding(1, scale), scale

    def next_block(index: Array, carry: tuple) -> tuple:
        anchor, rest, tables, error, bound = carry
        top = horizon - index * block
        count = jnp.minimum(block, top) if block > 1 else 1
        rest, tables, added, _ = run(rest, tables, top, count, anchor)
        moved = anchor + rest
        later = error * jnp.exp(count * jnp.log1p(-complement)) + added
        return moved, rest - (moved - anchor), tables, later, jnp.maximum(bound, error + added)

    zero = jnp.zeros((), final.dtype)
    carry = (final, jnp.zeros_like(final), tables, zero, zero)
    _, _, tables, _, bound = jax.lax.fori_loop(0, -(-horizon // block), next_block, carry)
    scale = largest(tables.values)
    return tables, bound + rounding(2, scale), scale


def _on_chip(lookahead: Lookahead, begin: _Block) -> _Block:
    """A whole greedy induction, which under `vmap` is the GPU kernel."""
    horizon = len(begin.tables.policy)

    def plain(lookahead: Lookahead, final: Values) -> tuple[Array, Array]:
        def step(values: Values, _: None) -> tuple:
            found = Greedy().choose(lookahead(values), lookahead.terminal)
            return found[0], found

        return jax.lax.scan(step, final, length=horizon, reverse=True)[1]

    values, policy = gpu_kernel.when_batched(plain, horizon)(lookahead, begin.values)
    tables = _Tables(jnp.vstack([values, begin.values]), policy)
    return begin._replace(values=values[0], tables=tables, peak=tables.values)


def _fixed_noise(problem: Problem, lookahead: Lookahead) -> Scalar:
    """The error of a backup that does not scale with the values: from rewards that cancel."""
    noise = jnp.asarray(problem.choice.rounding(lookahead), lookahead.rewards.dtype)
    if lookahead.sizes is None:
        return noise
    cancelled = jnp.max(lookahead.sizes - jnp.abs(lookahead.rewards), initial=0)
    return noise * lookahead.terms + rounding(lookahead.terms, cancelled)


def _bracket(
    problem: Problem, lookahead_at: Callable[[Any], Lookahead], tables: _Tables, count: Array
) -> tuple[_Tables, Scalar, Scalar]:
    """Redo `count` steps beside twins whose rewards are moved up and down by their errors.

    The truth lies between the twins, and their gap counts an error only as often as a policy
    can meet it.
    """
    horizon, choice, final = len(tables.policy), problem.choice, tables.values[-1]
    signs = jnp.array([0, 1, -1], final.dtype)[:, None, None]

    def step(done: Array, carry: tuple) -> tuple:
        anchor, rests, tables, error, bound, scale = carry
        t = horizon - 1 - done
        plain = lookahead_at(t)
        lookahead = plain.relative_to(anchor)
        q = jax.vmap(lookahead)(rests) + signs * lookahead.reward_errors()
        new, policies = jax.vmap(choice.choose, (0, None))(q, lookahead.terminal)
        error = (1 - lookahead.complement) * error + choice.rounding(lookahead)
        error += rounding(lookahead.terms, largest(rests)) + rounding(4, largest(new))
        moved = anchor + new[0]
        bound = jnp.maximum(bound, largest(new - new[0]) + error)
        scale = jnp.maximum(scale, largest(moved))
        if plain.sizes is not None:
            scale = jnp.maximum(scale, largest(taken(plain.sizes, q[1].argmax(0))))
        tables = tables.filled(t, moved, policies[0])
        return moved, new - (moved - anchor), tables, error, bound, scale

    zero = jnp.zeros((), final.dtype)
    carry = (final, jnp.zeros((3, len(final)), final.dtype), tables, zero, zero, largest(final))
    _, _, tables, _, bound, scale = jax.lax.fori_loop(0, count, step, carry)
    return tables, bound + rounding(2, scale), scale


def accumulate(
    problem: Problem, policy_at: Callable[[Any], Array], source: Timeline, transpose: bool
) -> Timeline:
    """Solve x_t = source_t + γ P_t x_{t+1} along a policy, or the transposed system."""
    horizon = len(source) - 1

    def step(done: Array, x: Timeline) -> Timeline:
        t = done if transpose else horizon - 1 - done
        lookahead = problem.every_action(t).under(policy_at(t))
        future = lambda values: lookahead.future(values)[0]  # noqa: E731
        if transpose:
            (moved,) = jax.vjp(future, source[0])[1](row(x, t))
            return with_row(x, t + 1, row(x, t + 1) + moved)
        return with_row(x, t, row(x, t) + future(row(x, t + 1)))

    return jax.lax.fori_loop(0, horizon, step, source) if horizon else source
