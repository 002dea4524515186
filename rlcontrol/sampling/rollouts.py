"""Running many episodes side by side."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rlcontrol.core.arithmetic import on_cpu
from rlcontrol.core.arrays import as_count, as_key, is_traced, take, with_row
from rlcontrol.core.batching import anywhere
from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.labels import summary
from rlcontrol.core.memory import require_memory, size_of
from rlcontrol.objectives import (
    AbstractObjective,
    AbstractUndiscounted,
    AverageReward,
    FiniteHorizon,
    horizon_of,
)
from rlcontrol.sampling.actors import AbstractActor, Remembering, actor_for, as_behaviour
from rlcontrol.sampling.environments import AbstractSampler, allowed_at, sampler_for
from rlcontrol.sampling.simulators import Simulator, Source, check_source, state_example


class Paths(NamedTuple):
    """Episodes with time first. Only the first `steps` steps were run."""

    states: Int[Array, "T+1 N"]
    ended: Bool[Array, "T+1 N"]
    actions: Int[Array, "T N"]
    rewards: Float[Array, "T N"]
    steps: Any


def roll_out(
    sampler: AbstractSampler,
    actor: AbstractActor,
    key: Array,
    episodes: int,
    length: int,
    *,
    stop_early: bool,
) -> Paths:
    """Run `length` steps or, with `stop_early`, until every episode has ended."""
    start_key, act_key, step_key = jax.random.split(key, 3)
    states, ended = sampler.reset(start_key, episodes)

    def advance(carry: tuple) -> tuple:
        paths, states, ended, memory = carry
        t = paths.steps
        actions = actor.act(memory, t, states, jax.random.fold_in(act_key, t))
        safe = jnp.clip(actions, 0, sampler.source.num_actions - 1)
        moved, rewards, ended = sampler.step(
            t, states, safe, ended, jax.random.fold_in(step_key, t)
        )
        if isinstance(actor, Remembering):
            # A user's function may pick any action; as NaN, a wrong one is reported.
            open = jax.vmap(lambda state, action: allowed_at(sampler.source, t, state)[action])(
                states, safe
            )
            rewards = jnp.where(carry[2] | (open & (safe == actions)), rewards, jnp.nan)
        paths = Paths(
            with_row(paths.states, t + 1, moved),
            with_row(paths.ended, t + 1, ended),
            with_row(paths.actions, t, actions),
            with_row(paths.rewards, t, rewards),
            t + 1,
        )
        return paths, moved, ended, actor.update(memory, t, states, actions, rewards, moved)

    empty = Paths(
        jnp.broadcast_to(states, (length + 1, *states.shape)),
        jnp.broadcast_to(ended, (length + 1, episodes)),
        jnp.zeros((length, episodes), jnp.int32),
        jnp.zeros((length, episodes), sampler.source.dtype),
        jnp.int32(0),
    )
    begin = (empty, states, ended, actor.init(states))
    if not length:
        return empty
    if stop_early:
        return jax.lax.while_loop(
            lambda c: (c[0].steps < length) & anywhere(~c[2]), advance, begin
        )[0]
    return jax.lax.fori_loop(
        0, length, lambda _, c: advance(c), begin, unroll=1 if on_cpu() else 10
    )[0]


def episode_length(objective: AbstractObjective, length: Any, neglected: float) -> int:
    """The horizon, the given length, or the steps after which discounting leaves `neglected`."""
    horizon = horizon_of(objective)
    if horizon is not None:
        if length not in (None, horizon):
            raise ValueError(
                f"length is {length}, but the objective's horizon is {horizon}. Leave length out."
            )
        return horizon
    if length is not None:
        return as_count("length", length)
    if isinstance(objective, AbstractUndiscounted):
        raise ValueError(f"{type(objective).__name__} sets no end to an episode. Pass length=.")
    if is_traced(objective):
        raise ValueError(
            "The discount is traced, so no episode length follows from it. Pass length=."
        )
    complement = float(objective.complement)
    return 1 if complement >= 1 else math.ceil(math.log(neglected) / math.log1p(-complement))


def require_room(source: Source, episodes: int, length: int) -> None:
    require_memory(
        2 * episodes * (length + 1) * (5 + size_of(state_example(source)) + source.dtype.itemsize),
        f"{episodes:,} episodes of {length:,} steps",
        "Use fewer episodes at a time, or a shorter length.",
    )


class Episodes(eqx.Module):
    """N sampled episodes of T steps.

    Attributes:
        states: [N, T + 1]. An episode that has ended stays in its terminal state.
        actions: [N, T].
        rewards: [N, T]; zero once the episode has ended.
        terminated: [N, T]; whether the state after the step is terminal.
        returns: [N]; the discounted sum of the rewards, and of the terminal reward if any.
            For average reward, their mean.

    Example:
        >>> one, key = rl.MDP([[[1.0]]], [[2.0]]), jax.random.key(0)
        >>> rl.simulate(one, [0], rl.FiniteHorizon(3), episodes=1, key=key).returns.tolist()
        [6.0]
    """

    states: Int[Array, "N T+1"]
    actions: Int[Array, "N T"]
    rewards: Float[Array, "N T"]
    terminated: Bool[Array, "N T"]
    returns: Float[Array, " N"]

    def __repr__(self) -> str:
        *_, episodes, steps = self.rewards.shape
        return summary(self, f"{episodes:,} of {steps:,} steps", mean_return=self.returns.mean(-1))


def simulate(
    model: Source,
    policy: Any,
    objective: AbstractObjective,
    *,
    episodes: int,
    key: Array,
    length: int | None = None,
) -> Episodes:
    """Sample episodes from the model's `initial`, in parallel.

    Args:
        model: A model or a `Simulator`.
        policy: A table as for `evaluate`, a function `policy(t, state, key)`, or a
            `MemoryPolicy`.
        length: Where to cut episodes that have no horizon. Under a discount, the default is the
            step at which γ^t falls to 1e-4.

    Example:
        >>> shop, year = rl.problems.bike_stock(), rl.FiniteHorizon(52)
        >>> policy = rl.solve(shop, year).policy
        >>> rl.simulate(shop, policy, year, episodes=100, key=jax.random.key(0)).states.shape
        (100, 53)
    """
    check_source(model, objective)
    episodes, length = as_count("episodes", episodes), episode_length(objective, length, 1e-4)
    require_room(model, episodes, length)
    behaviour = as_behaviour(policy, model, horizon_of(objective))
    return _simulate(model, behaviour, objective, as_key(key), episodes=episodes, length=length)


@checked
def _simulate(
    model: Source,
    behaviour: Any,
    objective: AbstractObjective,
    key: Array,
    *,
    episodes: int,
    length: int,
) -> tuple[Episodes, list[Fault]]:
    objective = objective.astype(model.dtype)
    actor, faults = actor_for(behaviour, model, episodes * length)
    paths = roll_out(
        sampler_for(model, episodes * length, actor), actor, key, episodes, length, stop_early=False
    )
    if isinstance(actor, Remembering) or isinstance(model, Simulator):
        faults += _step_faults(model, paths)
    weights = objective.weights(jnp.arange(length + 1))
    returns = (weights[:-1, None] * paths.rewards).sum(0)
    if isinstance(objective, AverageReward):
        returns /= length
    if isinstance(objective, FiniteHorizon) and objective.terminal_reward is not None:
        paid = ~(paths.ended[-1] & isinstance(model, Simulator))
        returns += weights[-1] * paid * take(objective.terminal_reward, paths.states[-1])
    return Episodes(
        paths.states.swapaxes(0, 1), paths.actions.T, paths.rewards.T, paths.ended[1:].T, returns
    ), faults


def _step_faults(source: Source, paths: Paths) -> list[Fault]:
    """Why a reward came out as NaN."""

    def wrong(t: Array, state: Array, action: Array) -> Array:
        safe = jnp.clip(action, 0, source.num_actions - 1)
        return (safe != action) | ~allowed_at(source, t, state)[safe]

    states, actions, axes = paths.states[:-1], paths.actions, ["time", "episode"]
    if not len(actions):
        return []
    forbidden = jax.lax.map(
        lambda x: jax.vmap(wrong, (None, 0, 0))(*x),
        (jnp.arange(len(actions), dtype=jnp.int32), states, actions),
    )
    place = "at time {time}"
    details: dict[str, Any] = {"action": actions}
    if states.ndim == 2:
        place, details = place + " in state {state}", details | {"state": states}
    return [
        Fault(
            forbidden & ~paths.ended[:-1],
            f"policy takes action {{action}} {place}, where it is not allowed or does not exist.",
            axes,
            **details,
        ),
        Fault(
            ~jnp.isfinite(paths.rewards),
            f"The simulator's step {place}, with action {{action}}, gave a reward that is not "
            "finite or a state out of range.",
            axes,
            **details,
        ),
    ]
