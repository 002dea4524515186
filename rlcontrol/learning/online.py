"""Online learners: one stream, an update after every step, and eligibility traces.

Feed `TD`, `QLearning` or `Sarsa` yourself through `init` and `update`, or have `run` do it.
"""

from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core.arrays import as_count, as_key, take
from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.training import Loop
from rlcontrol.learning.agents import TD, AbstractController, QLearning, Sarsa, check_sizes
from rlcontrol.learning.arena import Arena, sizes
from rlcontrol.learning.control import action_fields
from rlcontrol.learning.fit import AbstractFitter, Fit, fitted
from rlcontrol.learning.gym_loop import run_gymnasium
from rlcontrol.learning.traces import AbstractAgent, Knowledge, Stream, Transition
from rlcontrol.objectives import FiniteHorizon, horizon_of
from rlcontrol.sampling.actors import AbstractActor, actor_for, as_behaviour
from rlcontrol.sampling.categorical import random_bits
from rlcontrol.sampling.environments import sampler_for
from rlcontrol.sampling.simulators import Simulator, Source

__all__ = ["TD", "QLearning", "Sarsa", "run"]


class _Online(AbstractFitter):
    arena: Arena
    agent: AbstractAgent
    actor: AbstractActor | None
    steps: int = eqx.field(static=True)

    def _noise(self, key: Array) -> Array:
        """What `_choose` takes in each step of a round."""
        controls = isinstance(self.agent, AbstractController)
        return random_bits(key, self.steps) if controls else jax.random.split(key, self.steps)

    def _choose(self, knowledge: Knowledge, state: Array, noise: Array, later: int) -> Array:
        if isinstance(self.agent, AbstractController):
            return self.agent.draw(knowledge, state, noise, later)
        assert self.actor is not None
        t = jnp.minimum(knowledge.time + later, self.arena.length - 1)
        return self.actor.act(None, t, state[None], noise)[0]

    def init(self, key: Array) -> Stream:
        return Stream(self.agent.init(), self.arena.sampler.reset(key, 1)[0][0], jnp.int32(0))

    def step(self, state: Stream, round: Array, key: Array) -> Stream:
        arena, objective, source = self.arena, self.arena.objective, self.arena.source
        keys = jax.random.split(key, 4)
        firsts, terminal = arena.sampler.reset(keys[0], self.steps)[0], source.terminal

        def one(now: Stream, inputs: tuple[Array, ...]) -> tuple[Stream, None]:
            (first, move_key, next_noise, first_noise), knowledge = inputs, now.knowledge
            t, here = knowledge.time, now.state
            # Chosen only now, since XLA would copy a table that is read after its update.
            action = jnp.where(t == 0, self._choose(knowledge, here, first_noise, 0), now.action)
            drawn = arena.sampler.step(
                t, here[None], action[None], take(terminal, here)[None], move_key
            )
            there, reward, ended = (x[0] for x in drawn)
            closing = jnp.zeros_like(reward)
            if isinstance(objective, FiniteHorizon) and not isinstance(source, Simulator):
                closing = objective.weights(arena.length - t - 1) * take(
                    objective.final_values(len(terminal)), there
                )
            following = self._choose(knowledge, there, next_noise, 1)
            own = [x * isinstance(self.agent, AbstractController) for x in (action, following)]
            knowledge = self.agent.learn(
                knowledge,
                Transition(
                    here, own[0], reward, there, ended, t + 1 == arena.length, own[1], closing
                ),
            )
            return Stream(knowledge, jnp.where(knowledge.time == 0, first, there), following), None

        inputs = firsts, jax.random.split(keys[1], self.steps), *map(self._noise, keys[2:])
        return jax.lax.scan(one, state, inputs)[0]

    def subject(self) -> PyTree:
        return self.arena.source, self.arena.objective, self.actor

    def summary(self, state: Stream) -> Scalar:
        return self.arena.at_start(self.fields(state)["values"])

    def fields(self, state: Stream) -> dict[str, Any]:
        table, visits = (
            x if self.arena.timed else x[0] for x in (state.knowledge.table, state.knowledge.visits)
        )
        if isinstance(self.agent, AbstractController):
            return action_fields(self.arena, table, visits)
        visits = jnp.pad(visits[..., 0], ((0, 1), (0, 0))) if self.arena.timed else visits[..., 0]
        return {"values": self.arena.completed(table[..., 0]), "visits": visits}


def run(
    agent: AbstractAgent,
    model: Any,
    *,
    key: Array,
    updates: int = 1000,
    steps: int = 10_000,
    policy: Any = None,
    length: int | None = None,
    **loop: Unpack[Loop],
) -> Fit:
    """Let an agent learn from one stream of `updates · steps` steps, restarting episodes that end.

    Args:
        model: A model, a `Simulator`, or a Gymnasium environment with discrete spaces.
        steps: The steps between entries of the history.
        policy: The table that a `TD` agent follows.
        length: Where to cut episodes that have no horizon, as for `td_lambda`.

    Example:
        >>> cliff, walk = rl.problems.windy_cliff(), rl.Discounted(0.9)
        >>> fit = rl.online.run(rl.online.QLearning(33, 4, walk), cliff, updates=50, key=jax.random.key(0))
        >>> bool(rl.optimality_gap(cliff, fit.policy, walk) < 0.02)
        True
    """
    if not isinstance(agent, AbstractAgent):
        raise ValueError(
            f"agent must be an online TD, QLearning or Sarsa, got {type(agent).__name__}."
        )
    controls, steps = isinstance(agent, AbstractController), as_count("steps", steps)
    if controls == (policy is not None):
        raise ValueError("A TD agent needs policy=, and the others choose their own actions.")
    if hasattr(model, "observation_space"):
        return run_gymnasium(
            agent, model, as_key(key), as_count("updates", updates, 0), steps, policy, length, loop
        )
    length = sizes(model, agent.objective, 1, length)["length"]
    check_sizes(agent, model.num_states, model.num_actions)
    behaviour = None if controls else as_behaviour(policy, model, horizon_of(agent.objective))
    return fitted(_learner(agent, model, behaviour, steps=steps, length=length), updates, key, loop)


@checked
def _learner(
    agent: AbstractAgent, source: Source, behaviour: Any, *, steps: int, length: int
) -> tuple[_Online, list[Fault]]:
    actor, faults = (None, []) if behaviour is None else actor_for(behaviour, source, 2**20)
    if behaviour is None:
        allowed = source.allowed_over_time()
        if allowed.ndim == 3:
            faults = [
                Fault(
                    (allowed != allowed[0]).any(),
                    "An online agent needs a mask that is the same at every step.",
                )
            ]
        agent = eqx.tree_at(
            lambda x: x.allowed, agent, agent.allowed & allowed.reshape(-1, *agent.allowed.shape)[0]
        )
        faults.append(
            Fault(
                ~agent.allowed.any(1),
                "The agent's mask leaves state {state} no allowed action.",
                ["state"],
            )
        )
    arena = Arena(
        sampler_for(source, 2**20, actor), agent.objective.astype(source.dtype), 1, length
    )
    return _Online(
        arena, eqx.tree_at(lambda x: x.objective, agent, arena.objective), actor, steps
    ), faults
