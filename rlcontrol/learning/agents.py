"""The online agents: TD, Q-learning and SARSA."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.core.arrays import as_indices, as_key, take
from rlcontrol.core.checks import Fault, checked
from rlcontrol.learning.exploration import AbstractExploration, as_exploration, best_known
from rlcontrol.learning.traces import AbstractAgent, Knowledge, Transition, outside
from rlcontrol.objectives import AbstractObjective
from rlcontrol.sampling.categorical import search


class TD(AbstractAgent):
    """Online TD(λ): the values of whatever policy produces the stream.

    Example:
        >>> agent = rl.online.TD(2, rl.Discounted(0.9), learning_rate=0.5)
        >>> agent.values(agent.update(agent.init(), 0, 4.0, 1)).tolist()
        [2.0, 0.0]
    """

    def __init__(
        self,
        num_states: int,
        objective: AbstractObjective,
        *,
        trace_decay: Any = 0.5,
        learning_rate: Any = None,
    ) -> None:
        self._setup((num_states, 1), objective, None, trace_decay, learning_rate)

    def ahead(self, knowledge: Knowledge, q: Array, step: Transition) -> Scalar:
        return q[0]

    def update(
        self,
        knowledge: Knowledge,
        state: Any,
        reward: Any,
        next_state: Any,
        terminated: Any = False,
        truncated: Any = False,
    ) -> Knowledge:
        """Learn from one step. Either flag ends the episode; only a truncation bootstraps."""
        return self.checked_update(
            knowledge, state, 0, reward, next_state, terminated, truncated, 0
        )


class AbstractController(AbstractAgent):
    exploration: AbstractExploration

    def chances(self, knowledge: Knowledge, q: Array, state: Array) -> Array:
        return self.exploration.probabilities(q, take(self.allowed, state), knowledge.episodes)

    def draw(self, knowledge: Knowledge, state: Array, bits: Array, later: int = 0) -> Array:
        return search(self.chances(knowledge, self.row(knowledge, state, later), state), bits)

    def act(self, knowledge: Knowledge, state: Any, key: Array, *, ahead: bool = False) -> Array:
        """An action that explores. With `ahead`, for the step after the one not yet learned from."""
        return _checked_act(
            self, knowledge, as_indices("state", state), as_key(key), later=int(ahead)
        )

    def update(
        self,
        knowledge: Knowledge,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        terminated: Any = False,
        truncated: Any = False,
        *,
        next_action: Any = None,
    ) -> Knowledge:
        """Learn from one step. Either flag ends the episode; only a truncation bootstraps."""
        if next_action is None and isinstance(self, Sarsa) and not self.expected:
            raise ValueError(
                "Sarsa needs next_action=, from act(..., ahead=True); or build it with "
                "expected=True."
            )
        return self.checked_update(
            knowledge,
            state,
            action,
            reward,
            next_state,
            terminated,
            truncated,
            0 if next_action is None else next_action,
        )

    def q(self, knowledge: Knowledge) -> Array:
        """The action values, [T, S, A] or [S, A]; -inf where forbidden."""
        return self.shaped(jnp.where(self.allowed, knowledge.table, -jnp.inf))

    def policy(self, knowledge: Knowledge) -> Array:
        """The best actions among those tried, [T, S] or [S]."""
        return self.shaped(best_known(knowledge.table, self.allowed, knowledge.visits)[1])


@checked
def _checked_act(
    agent: AbstractController, knowledge: Knowledge, state: Array, key: Array, *, later: int
) -> tuple[Array, list[Fault]]:
    return agent.draw(knowledge, state, jax.random.bits(key, dtype=jnp.uint32), later), [
        outside("state", state, len(agent.allowed))
    ]


class QLearning(AbstractController):
    """Online Q-learning. With `trace_decay`, it is Watkins's: an action that explores cuts the traces.

    Example:
        >>> agent = rl.online.QLearning(2, 2, rl.Discounted(0.9), learning_rate=0.5)
        >>> agent.q(agent.update(agent.init(), 0, 1, 4.0, 1)).tolist()
        [[0.0, 2.0], [0.0, 0.0]]
    """

    def __init__(
        self,
        num_states: int,
        num_actions: int,
        objective: AbstractObjective,
        *,
        trace_decay: Any = 0.0,
        exploration: Any = None,
        learning_rate: Any = None,
        allowed: Any = None,
    ) -> None:
        self._setup((num_states, num_actions), objective, allowed, trace_decay, learning_rate)
        self.exploration = as_exploration(exploration, 10_000, 0.2)

    def ahead(self, knowledge: Knowledge, q: Array, step: Transition) -> Scalar:
        return jnp.where(take(self.allowed, step.next_state), q, -jnp.inf).max()

    def keeps_traces(self, q: Array, step: Transition) -> Array:
        return take(q, step.action) >= jnp.where(take(self.allowed, step.state), q, -jnp.inf).max()


class Sarsa(AbstractController):
    """Online SARSA(λ), or with `expected` its mean over the next action.

    Example:
        >>> agent = rl.online.Sarsa(2, 2, rl.Discounted(0.9), learning_rate=0.5)
        >>> agent.policy(agent.update(agent.init(), 0, 1, 4.0, 1, next_action=0)).tolist()
        [1, 0]
    """

    expected: bool = eqx.field(static=True)

    def __init__(
        self,
        num_states: int,
        num_actions: int,
        objective: AbstractObjective,
        *,
        trace_decay: Any = 0.5,
        expected: bool = False,
        exploration: Any = None,
        learning_rate: Any = None,
        allowed: Any = None,
    ) -> None:
        self._setup((num_states, num_actions), objective, allowed, trace_decay, learning_rate)
        self.exploration, self.expected = as_exploration(exploration, 500, 0.1), bool(expected)

    def ahead(self, knowledge: Knowledge, q: Array, step: Transition) -> Scalar:
        return (
            (self.chances(knowledge, q, step.next_state) * q).sum()
            if self.expected
            else take(q, step.next_action)
        )


def check_sizes(agent: AbstractAgent, states: int, actions: int) -> None:
    needed = states, actions if isinstance(agent, AbstractController) else 1
    if agent.allowed.shape != needed:
        raise ValueError(
            f"The agent was built for (states, actions) = {agent.allowed.shape}, and this needs "
            f"{needed}."
        )
