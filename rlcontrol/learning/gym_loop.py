"""Driving an online agent with a Gymnasium environment."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.progress import progress_bar
from rlcontrol.core.training import Loop, Run
from rlcontrol.learning.agents import check_sizes
from rlcontrol.learning.fit import Fit
from rlcontrol.learning.traces import Knowledge, Stream
from rlcontrol.models.base import stack
from rlcontrol.objectives import horizon_of
from rlcontrol.sampling.actors import AbstractActor, actor_for, as_behaviour
from rlcontrol.sampling.simulators import Simulator


def run_gymnasium(
    agent: Any, env: Any, key: Array, updates: int, steps: int, policy: Any, length: Any, loop: Loop
) -> Fit:
    """A Python loop, since the environment cannot be compiled."""
    if any(loop.get(name) is not None for name in ("resume", "checkpoint")):
        raise ValueError(
            "A Gymnasium environment's state cannot be restored, so such a run cannot be resumed."
        )
    spaces = env.observation_space, env.action_space
    if not all(type(space).__name__ == "Discrete" and space.start == 0 for space in spaces):
        raise ValueError(
            f"Online agents need Discrete spaces that start at 0, got {spaces[0]} and {spaces[1]}."
        )
    check_sizes(agent, int(spaces[0].n), int(spaces[1].n))
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    if policy is not None:
        blank = Simulator(
            lambda _: 0,
            lambda *_: (0, 0, False),
            num_actions=int(spaces[1].n),
            num_states=int(spaces[0].n),
        )
        policy = _actor(as_behaviour(policy, blank, horizon_of(agent.objective)), blank)

    def choose(knowledge: Knowledge, state: int, later: int) -> int:
        return int(
            _action(
                agent,
                policy,
                knowledge,
                np.int32(state),
                rng.integers(2**32, dtype=np.uint32),
                later,
            )
        )

    knowledge, history, record = agent.init(), [], loop.get("record")
    state, t = env.reset(seed=int(rng.integers(2**31)))[0], 0
    starts, action = np.bincount([state], minlength=spaces[0].n), choose(knowledge, state, 0)
    with progress_bar(updates, "round", loop.get("progress")) as advance:
        for _ in range(updates):
            for _ in range(steps):
                there, reward, terminated, truncated, _ = env.step(action)
                following, t = choose(knowledge, there, 1), t + 1
                truncated = truncated or t == (horizon_of(agent.objective) or length)
                own = (action, following) if policy is None else (0, 0)
                knowledge = agent.checked_update(
                    knowledge, state, own[0], reward, there, terminated, truncated, own[1]
                )
                state, action = there, following
                if terminated or truncated:
                    state, t = env.reset()[0], 0
                    starts[state] += 1
                    action = choose(knowledge, state, 0)
            stream = Stream(knowledge, jnp.int32(state), jnp.int32(action))
            history.append(
                record(stream)
                if record
                else jnp.atleast_2d(agent.values(knowledge))[0] @ (starts / starts.sum())
            )
            advance(1)
    fields = {
        "values": agent.values(knowledge),
        "visits": agent.shaped(knowledge.visits if policy is None else knowledge.visits[..., 0]),
    }
    fields |= {"q": agent.q(knowledge), "policy": agent.policy(knowledge)} if policy is None else {}
    end = Run(
        Stream(knowledge, jnp.int32(state), jnp.int32(action)),
        jnp.int32(updates),
        jnp.zeros((0, 2)),
    )
    return Fit(stack(history) if history else jnp.zeros(0), end, **fields)


@checked
def _actor(behaviour: Any, blank: Simulator) -> tuple[AbstractActor, list[Fault]]:
    return actor_for(behaviour, blank, 0)


@functools.partial(jax.jit, static_argnums=5)
def _action(
    agent: Any, actor: Any, knowledge: Knowledge, state: Array, bits: Array, later: int
) -> Array:
    if actor is None:
        return agent.draw(knowledge, state, bits, later)
    return actor.act(
        None,
        jnp.minimum(knowledge.time + later, len(knowledge.table) - 1),
        state[None],
        jax.random.key(bits),
    )[0]
