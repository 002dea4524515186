"""Average and total reward, by policy iteration for multichain models.

Near γ = 1 a policy's value is g / (1 − γ) + h + (1 − γ) w + ..., and a better action is one that
improves the first of these terms that it changes. The gain needs g and h. The total needs w too:
it is what tells leaving a cycle of zero reward from staying in it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from rlcontrol.core.arithmetic import ROUNDING_LIMIT, largest, rounding
from rlcontrol.core.closures import spec
from rlcontrol.core.host import on_host
from rlcontrol.core.memory import require_memory
from rlcontrol.models.kernels import ByAction, Values
from rlcontrol.objectives import TotalReward
from rlcontrol.planning import chains, discounted
from rlcontrol.planning.backup import Lookahead, Problem, Soft, taken
from rlcontrol.planning.chains import Chain, Evaluation
from rlcontrol.planning.methods import PolicyIteration
from rlcontrol.planning.solution import Settings, Solution

# How far the host's gain, bias and second bias may be off, as a share of their size.
_PRECISIONS = (3e-14, 3e-14, 1e-11)
_MOST_WIDENINGS = 3


def with_chain(function: Callable[..., Any], like: Any, chain: Lookahead, *args: Array) -> Any:
    """`function(Chain, *args)` on the host, for a lookahead with one action."""
    count, _, states = jax.eval_shape(lambda kernel: kernel.outcomes(), chain.kernel)[0].shape
    require_memory(
        80 * count * states,
        f"The graph of a policy, with {states:,} × {count:,} outcomes,",
        "Average and total reward need it; Discounted and FiniteHorizon do not.",
    )
    outcomes = (x[:, 0] for x in chain.kernel.outcomes())
    arguments = jax.lax.stop_gradient((*outcomes, chain.terminal, *args))
    return on_host(lambda *x: function(Chain(*x[:3]), *x[3:]), like, *arguments)


def _evaluate(problem: Problem, lookahead: Lookahead, policy: Array) -> Any:
    chain, total = lookahead.under(policy), isinstance(problem.objective, TotalReward)
    rewards = problem.choice.worth(lookahead.rewards, lookahead.terminal, policy)
    errors = chain.reward_errors()[0] + rounding(2, jnp.abs(rewards))
    like = Evaluation(spec(rewards.dtype, 3, 2, len(rewards)), rewards, chain.terminal, rewards)  # type: ignore
    return with_chain(lambda *x: chains.evaluate(*x, total=total), like, chain, rewards, errors)


class _Test(NamedTuple):
    """How much each action would add to one term of the value, give or take `errors`."""

    gains: ByAction
    errors: ByAction


def _tests(lookahead: Lookahead, levels: Array, moving: ByAction, count: int) -> list[_Test]:
    """P g − g, then r + P h − h − g, then P w − w − h. Only `moving` meets errors in them."""
    changes, distances = jax.lax.map(lookahead.change, levels[:count].reshape(2 * count, -1))
    forbidden, tests = jnp.isneginf(lookahead.rewards), []
    for order in range(count):
        gains, distance = changes[2 * order] + changes[2 * order + 1], distances[2 * order]
        sizes = distance + distances[2 * order + 1]
        if order:
            gains, sizes = gains - levels[order - 1, 0], sizes + jnp.abs(levels[order - 1, 0])
        if order == 1:
            gains, sizes = gains + lookahead.rewards, sizes + lookahead.own_sizes()
        errors = rounding(lookahead.terms, sizes) + _PRECISIONS[order] * (
            moving * jnp.abs(levels[order, 0]) + sizes
        )
        tests.append(_Test(jnp.where(forbidden, -jnp.inf, gains), errors))
    return tests


def _improved(policy: Array, tests: list[_Test], width: Scalar, finite: Array) -> Array:
    """Switch where an action is surely better; staying on a tie prevents cycles."""
    tied, new = jnp.ones_like(tests[0].gains, bool), policy
    for order, (gains, errors) in enumerate(tests):
        better = tied & (gains > 2 * width * errors)
        best = jnp.where(better, gains, -jnp.inf)
        choice = (best + errors >= best.max(0)).argmax(0).astype(jnp.int32)
        free = new == policy if order < 2 else (new == policy).all() & finite
        new = jnp.where(better.any(0) & free, choice, new)
        tied &= gains >= -errors
    return new


def _hastened(lookahead: Lookahead, policy: Array, gain: Values) -> Array:
    """Pass news of a better gain on from state to state, without an evaluation in between."""

    def sweep(carry: tuple) -> tuple:
        policy, gain, _, first = carry
        drift, distance = lookahead.change(gain)
        doubt = 2 * rounding(lookahead.terms, distance + jnp.abs(gain))
        sure = jnp.where(jnp.isneginf(lookahead.rewards), -jnp.inf, drift - doubt)
        better = sure.max(0) > jnp.maximum(taken(drift, policy), 0)
        policy = jnp.where(better, sure.argmax(0).astype(jnp.int32), policy)
        return (
            policy,
            gain + jnp.maximum(taken(sure, policy), 0),
            better.any() | first,
            jnp.array(False),
        )

    return jax.lax.while_loop(
        lambda carry: carry[2], sweep, (policy, gain, jnp.ptp(gain) > 0, jnp.array(True))
    )[0]


def _softened(
    problem: Problem, lookahead: Lookahead, tests: list[_Test], width: Scalar
) -> tuple[Array, Array]:
    """The next soft policy, and whether the last one was already the fixed point."""
    drift, advantage = tests
    floor = (drift.gains - drift.errors).max(0)
    q = jnp.where(drift.gains + drift.errors >= floor, advantage.gains, -jnp.inf)
    residual, policy = problem.choice.choose(q, lookahead.terminal)
    noise = (policy.T * advantage.errors).sum(0) + problem.choice.rounding(lookahead)
    return policy, ((jnp.abs(residual) <= 2 * width * noise) & (floor <= 0)).all()


class _Search(NamedTuple):
    policy: Array
    proposal: Array
    found: Any
    advantage: _Test
    done: Array
    steps: Array
    # A policy from earlier on. If rounding leads back to it, ties are taken more widely.
    landmark: Array
    width: Scalar
    # For each state, the steps in which its soft value has grown by about the temperature.
    creeping: Array


def solve(problem: Problem, settings: Settings, member: bool) -> Solution:
    lookahead, choice = problem.lookahead(), problem.choice
    total, soft = isinstance(problem.objective, TotalReward), isinstance(choice, Soft)
    most_steps = (settings.method or PolicyIteration()).max_steps
    only_one = len(lookahead.rewards) == 1
    zeros = jnp.zeros_like(lookahead.rewards)
    # At least the chance of leaving the state, without the cancellation of 1 − P(s | s).
    moving = jnp.minimum(lookahead.change(jnp.arange(zeros.shape[1], dtype=zeros.dtype))[1], 1)

    def step(now: _Search) -> _Search:
        policy, creeping = now.proposal, now.creeping
        found = _evaluate(problem, lookahead, policy)
        tests = _tests(
            lookahead, found.levels, moving, 3 if total and not soft and not only_one else 2
        )
        if isinstance(choice, Soft):
            proposal, done = _softened(problem, lookahead, tests, now.width)
            if total:
                # A cycle of zero reward with a way out earns entropy without bound: each step adds
                # about τ, until the way out is so unlikely that rounding hides it.
                growth = (found.levels[1, 0] - now.found.levels[1, 0]) / choice.temperature
                creeping += (growth > 1 / 3) & (growth < 3)
                hidden = found.steps * choice.rounding(lookahead) > choice.temperature / 10
                found = found._replace(signs=jnp.where((creeping > 3) & hidden, 1, found.signs))
                done &= (growth < 1 / 3).all()
        else:
            proposal = _improved(policy, tests, now.width, found.signs == 0)
            done = (proposal == policy).all()
            proposal = (
                proposal if only_one else _hastened(lookahead, proposal, found.levels[0, 0] * ~done)
            )
        steps = now.steps + 1
        circling = (proposal == now.landmark).all() | (soft & (steps % 200 == 0))
        landmark = jnp.where(steps & (steps - 1) == 0, policy, now.landmark)
        width = jnp.where(circling, 16 * now.width, now.width)
        return _Search(policy, proposal, found, tests[1], done, steps, landmark, width, creeping)

    def sound(now: _Search) -> Array:
        return jnp.isfinite(now.found.levels[:2]).all()

    def unfinished(now: _Search) -> Array:
        going = ~now.done & sound(now) & ~(now.found.signs > 0).any()
        return going & (now.steps < most_steps) & (now.width <= 16**_MOST_WIDENINGS)

    def beginning(policy: Array, steps: Array) -> _Search:
        levels = jnp.zeros((3, 2, zeros.shape[1]), zeros.dtype)
        blank: Any = Evaluation(levels, zeros[0], lookahead.terminal, zeros[0])  # type: ignore
        return _Search(
            policy,
            policy,
            blank,
            _Test(zeros, zeros),
            jnp.array(False),
            steps,
            policy,
            zeros[0, 0] + 1,
            zeros[0],
        )

    def attempt(carry: tuple[Array, _Search]) -> tuple[Array, _Search]:
        # A short-sighted start can have basins too far apart to evaluate; then look further ahead.
        first = discounted.farsighted_policy(
            lookahead, choice, (1e-3 / 30.0 ** carry[0]).astype(zeros.dtype)
        )
        return carry[0] + 1, jax.lax.while_loop(unfinished, step, beginning(first, carry[1].steps))

    q = lookahead.rewards if settings.start is None else lookahead(settings.start)
    end = beginning(choice.choose(q, lookahead.terminal)[1], jnp.int32(0))
    if only_one or settings.start is not None:
        end = jax.lax.while_loop(unfinished, step, end)
    else:
        end = jax.lax.while_loop(
            lambda c: (c[0] == 0) | (~sound(c[1]) & (c[0] < 3)), attempt, (jnp.int32(0), end)
        )[1]
    return _solution(problem, settings, lookahead, end)


def _solution(problem: Problem, settings: Settings, lookahead: Lookahead, end: _Search) -> Solution:
    (gain, bias, _), signs = end.found.levels[:, 0], end.found.signs
    total = isinstance(problem.objective, TotalReward)
    values = jnp.where(signs == 0, bias, signs * jnp.inf)
    paid = largest(lookahead.under(end.policy).own_sizes())
    scale = jnp.maximum(largest(jnp.where(signs == 0, bias, 0) if total else gain), paid)
    bound = _total_bound(problem, lookahead, end) if total else _gain_bound(problem, lookahead, end)
    bound += rounding(2, scale)
    bound = jnp.where(bound <= ROUNDING_LIMIT * scale, bound, jnp.inf)
    converged = end.done & jnp.isfinite(end.found.levels[:2]).all()
    if settings.tol is not None:
        converged &= bound <= settings.tol
    return Solution(values, end.policy, bound, converged, end.steps, None if total else gain)


def _gain_bound(problem: Problem, lookahead: Lookahead, end: _Search) -> Scalar:
    """For any h, every state's best gain lies in the range of T h − h."""
    gains, errors = end.advantage
    up, down = (
        problem.choice.choose(gains + sign * errors, lookahead.terminal)[0] for sign in (1, -1)
    )
    gain = end.found.levels[0, 0]
    bound = jnp.maximum(largest(up), largest(down)) + problem.choice.rounding(lookahead)
    # Between states whose gains differ, that range proves nothing worth reporting.
    return jnp.where(jnp.ptp(gain) <= bound, bound + jnp.ptp(gain), jnp.inf)


def _total_bound(problem: Problem, lookahead: Lookahead, end: _Search) -> Scalar:
    """ε times the steps to go, if adding that to the values puts them above every backup."""
    (gains, errors), found = end.advantage, end.found
    if isinstance(problem.choice, Soft):
        return jnp.full((), jnp.inf, gains.dtype)
    change, distance = lookahead.change(found.steps)
    change += rounding(lookahead.terms, distance)
    own = taken(jnp.abs(gains) + errors, end.policy)
    rate = 4 * largest(own)
    # A pair with no rounding at all pays nothing and stays among states of value zero.
    above = (gains + errors + rate * change < 0) | ((errors == 0) & (gains <= 0) & (distance == 0))
    below = jnp.where(found.recurrent, own == 0, own + rate * taken(change, end.policy) <= 0)
    proved = above.all() & below.all() & (found.signs == 0).all()
    return jnp.where(proved, rate * largest(found.steps), jnp.inf)


def long_run(chain: Lookahead, rewards: Values) -> Float[Array, "2 S"]:
    """The gain and the bias of these rewards along a chain, with derivatives of every order."""
    references = with_chain(lambda found: found.is_reference, chain.terminal, chain)

    def operator(levels: Array) -> Array:
        first, second, third = levels - jax.vmap(chain.future)(levels)[:, 0]
        return jnp.stack(
            [jnp.where(references, levels[2], first), levels[0] + second, levels[1] + third]
        )

    def solver(method: Callable) -> Callable[[Any, Array], Array]:
        def solve(found: Chain, sources: Any) -> Any:
            return method(found, sources) * (1 if found.sound else float("nan"))

        return lambda _, sources: with_chain(solve, sources, chain, sources)

    sources = jnp.pad(rewards[None], ((1, 1), (0, 0)))
    return jax.lax.custom_linear_solve(
        operator, sources, solver(Chain.solve), solver(Chain.solve_transposed)
    )[:2]
