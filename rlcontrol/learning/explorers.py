"""Exploring on purpose: plan in an optimistic model, or in one drawn from the posterior."""

import abc
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core import draws
from rlcontrol.core.checks import Fault, checked, collecting, positive
from rlcontrol.core.training import Loop
from rlcontrol.learning.arena import Arena, live, require_table, sizes
from rlcontrol.learning.fit import AbstractFitter, Fit, fitted
from rlcontrol.learning.totals import totals
from rlcontrol.models.dense import MDP
from rlcontrol.models.time_varying import TimeVarying
from rlcontrol.objectives import AbstractObjective, Discounted, FiniteHorizon
from rlcontrol.planning.solution import Solution
from rlcontrol.planning.verbs import solve
from rlcontrol.sampling.actors import Deterministic
from rlcontrol.sampling.gamma import log_gamma
from rlcontrol.sampling.simulators import Simulator, Source


class Experience(eqx.Module):
    """What `record` gets from an explorer. The first axis is time if the model varies, or else 1.

    Attributes:
        counts: [·, S, A, S + 1] moves seen; the last column counts a simulator's terminations.
        rewards: [·, S, A] mean rewards seen.
        extremes: The least and the greatest reward seen.
        behaviour: The policy played in the round.
        value: The value at the start that the round's plan hoped for.
    """

    counts: Array
    rewards: Array
    extremes: Array
    behaviour: Array
    value: Scalar


class AbstractExplorer(AbstractFitter):
    arena: Arena
    scale: Scalar

    @abc.abstractmethod
    def imagine(
        self, seen: Experience, spread: Scalar, round: Array, key: Array
    ) -> tuple[Array, Array]:
        """Unnormalised transitions, and rewards, to plan with. Rewards seen range over `spread`."""

    def init(self, key: Array) -> Experience:
        source = self.arena.source
        pairs = (source.horizon or 1, source.num_states, source.num_actions)
        zero = jnp.zeros((), source.dtype)
        policy = jnp.zeros(self.arena.allowed().shape[:-1], jnp.int32)
        return Experience(
            jnp.zeros((*pairs, pairs[1] + 1), jnp.int32),
            jnp.zeros(pairs, zero.dtype),
            jnp.stack([zero] * 2),
            policy,
            zero,
        )

    def _plan(self, weights: Array, rewards: Array, allowed: Array) -> Solution:
        source, objective = self.arena.source, self.arena.objective
        # A pair that was never tried stays where it is.
        stay = jnp.eye(source.num_states, source.num_states + 1, dtype=rewards.dtype)[:, None]
        weights = jnp.where(weights.any(-1, keepdims=True), weights, stay)
        arrays = (
            weights / weights.sum(-1, keepdims=True),
            rewards,
            jnp.broadcast_to(allowed, rewards.shape),
        )
        arrays = [jnp.concatenate([x, jnp.zeros_like(x[:, :1])], 1) for x in arrays]

        def model_at(t: Any, arrays: list[Array]) -> MDP:
            transitions, rewards, allowed = (x[t] for x in arrays)
            return MDP(
                transitions, rewards, allowed=allowed, terminal=jnp.append(source.terminal, True)
            )

        if isinstance(objective, FiniteHorizon):
            final = jnp.append(objective.final_values(source.num_states), 0)
            objective = eqx.tree_at(
                lambda x: x.terminal_reward, objective, final, is_leaf=lambda x: x is None
            )
        # These models are valid by construction, and a bad reward shows when the run ends.
        with collecting():
            model = (
                model_at(0, arrays)
                if source.horizon is None
                else TimeVarying(model_at, source.horizon, params=arrays)
            )
            best = solve(model, objective, throw=False)
        return eqx.tree_at(
            lambda x: (x.values, x.policy), best, (best.values[..., :-1], best.policy[..., :-1])
        )

    def step(self, state: Experience, round: Array, key: Array) -> Experience:
        arena, (plan_key, run_key) = self.arena, jax.random.split(key)
        source, spread = arena.source, jnp.ptp(state.extremes)
        imagined = self.imagine(
            state, self.scale * jnp.where(spread > 0, spread, 1), round, plan_key
        )
        best = self._plan(*imagined, source.allowed_over_time())
        paths = arena.run(Deterministic(best.policy), run_key)
        taken, times = live(paths), jnp.arange(arena.length)[:, None] * (source.horizon is not None)
        pairs = (times * source.num_states + paths.states[:-1]) * source.num_actions + paths.actions
        there = jnp.where(
            paths.ended[1:] & isinstance(source, Simulator), source.num_states, paths.states[1:]
        )
        counts = (
            state.counts.reshape(state.rewards.size, -1)
            .at[pairs, there]
            .add(taken)
            .reshape(state.counts.shape)
        )
        sums, new = (
            x.reshape(state.rewards.shape)
            for x in totals(pairs.ravel(), paths.rewards.ravel(), taken.ravel(), state.rewards.size)
        )
        visits = jnp.maximum(counts.sum(-1), 1).astype(sums.dtype)
        rewards = state.rewards + (sums - new * state.rewards) / visits
        least, greatest = jnp.where(round == 0, paths.rewards[0, 0], state.extremes)
        least = jnp.minimum(least, jnp.where(taken, paths.rewards, least).min())
        greatest = jnp.maximum(greatest, jnp.where(taken, paths.rewards, greatest).max())
        extremes = jnp.stack([least, greatest])
        return Experience(counts, rewards, extremes, best.policy, arena.at_start(best.values))

    def subject(self) -> PyTree:
        return self.arena.source, self.arena.objective

    def summary(self, state: Experience) -> Scalar:
        return state.value

    def fields(self, state: Experience) -> dict[str, Any]:
        visits, allowed = state.counts.sum(-1), self.arena.source.allowed_over_time()
        tried = visits > 0
        rewards = jnp.where(tried, state.rewards, state.extremes[0])
        best = self._plan(
            state.counts.astype(rewards.dtype),
            rewards,
            allowed & (tried | ~tried.any(-1, keepdims=True)),
        )
        return {
            "values": best.values,
            "policy": best.policy,
            "visits": visits[0] if self.arena.source.horizon is None else visits,
        }


class _Optimist(AbstractExplorer):
    def imagine(
        self, seen: Experience, spread: Scalar, round: Array, key: Array
    ) -> tuple[Array, Array]:
        counts = seen.counts.astype(spread.dtype)
        visits, doubt = jnp.maximum(counts.sum(-1), 1), jnp.log(round + 2).astype(spread.dtype)
        bonus = spread * (jnp.sqrt(doubt / visits) / 2 + self.arena.steps_ahead() / visits)
        return counts, jnp.where(counts.any(-1), seen.rewards, seen.extremes[1]) + bonus


class _Sampler(AbstractExplorer):
    def imagine(
        self, seen: Experience, spread: Scalar, round: Array, key: Array
    ) -> tuple[Array, Array]:
        move_key, reward_key = jax.random.split(key)
        counts = seen.counts.astype(spread.dtype)
        logs = log_gamma(move_key, counts + 1 / counts.shape[-1])
        weight = counts.sum(-1) + 1
        mean = seen.rewards + (seen.extremes[1] + spread - seen.rewards) / weight
        noise = draws.normal(reward_key, mean.shape, mean.dtype)
        return jax.nn.softmax(logs), mean + spread * noise / jnp.sqrt(weight)


def ucbvi(
    model: Source,
    objective: AbstractObjective,
    *,
    key: Array,
    episodes: int = 1,
    updates: int = 3000,
    bonus: Any = 1.0,
    length: int | None = None,
    **loop: Unpack[Loop],
) -> Fit:
    """Explore by optimism: each round, `solve` the model seen so far with a bonus for doubt.

    A pair tried n times by round k earns R (√(log k / n) / 2 + H / n) extra, where R is the range
    of the rewards seen and H the horizon. `policy` is the plan without the bonus.

    Args:
        bonus: A factor on that bonus.

    Example:
        >>> river, swim = rl.problems.river_swim(), rl.FiniteHorizon(20)
        >>> fit = rl.ucbvi(river, swim, key=jax.random.key(0), record=rl.regret(river, swim))
        >>> bool(fit.history[-500:].sum() < fit.history[:500].sum() / 4)
        True
    """
    counts = sizes(model, objective, episodes, length)
    scale = positive("bonus", bonus, model.dtype)
    return _explore(_Optimist, model, objective, counts, scale, updates, key, loop)


def posterior_sampling(
    model: Source,
    objective: AbstractObjective,
    *,
    key: Array,
    episodes: int = 1,
    updates: int = 3000,
    spread: Any = 1.0,
    length: int | None = None,
    **loop: Unpack[Loop],
) -> Fit:
    """Explore by chance: each round, `solve` a model drawn from the posterior.

    Rows have a Dirichlet prior worth one move in all. Mean rewards have a hopeful normal prior
    worth one sample, as wide as the range of the rewards seen. `policy` is the plan for the model
    of plain frequencies.

    Args:
        spread: A factor on that width.

    Example:
        >>> river, swim = rl.problems.river_swim(), rl.FiniteHorizon(20)
        >>> fit = rl.posterior_sampling(river, swim, key=jax.random.key(0))
        >>> bool(rl.optimality_gap(river, fit.policy, swim) < 0.02)
        True
    """
    counts = sizes(model, objective, episodes, length)
    scale = positive("spread", spread, model.dtype)
    return _explore(_Sampler, model, objective, counts, scale, updates, key, loop)


def _explore(
    kind: type,
    model: Source,
    objective: AbstractObjective,
    counts: dict[str, int],
    scale: Scalar,
    updates: int,
    key: Array,
    loop: Loop,
) -> Fit:
    if not isinstance(objective, FiniteHorizon | Discounted):
        raise ValueError(
            "With a bonus on every step, a total has no bound. Use FiniteHorizon or Discounted."
        )
    require_table(
        model, objective if model.horizon else Discounted(0), model.num_actions * model.num_states
    )
    return fitted(_learner(model, objective, scale, kind=kind, **counts), updates, key, loop)


@checked
def _learner(
    model: Source, objective: AbstractObjective, scale: Scalar, *, kind: type, **counts: Any
) -> tuple[AbstractExplorer, list[Fault]]:
    return kind(Arena.of(model, objective, **counts), scale), []
