"""REINFORCE and actor-critic: climb the gradient of the value in a policy's parameters."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core.arrays import take
from rlcontrol.core.checks import Fault, checked, fraction, not_negative
from rlcontrol.core.optimisers import Optimiser, chosen
from rlcontrol.core.training import Loop
from rlcontrol.learning.arena import Arena, live, require_table, sizes
from rlcontrol.learning.critics import AbstractCritic, TableCritic
from rlcontrol.learning.fit import AbstractFitter, Fit, fitted
from rlcontrol.learning.functions import Function, summed_gradient, tabulated
from rlcontrol.learning.rates import Constant
from rlcontrol.learning.td import function_critic
from rlcontrol.objectives import AbstractObjective, horizon_of
from rlcontrol.sampling.actors import AbstractActor, drawing_from
from rlcontrol.sampling.environments import allowed_at
from rlcontrol.sampling.rollouts import Paths
from rlcontrol.sampling.simulators import Source, has_table


class AbstractFamily(eqx.Module):
    """Softmax policies, by their parameters."""

    @abc.abstractmethod
    def actor(self, parameters: PyTree, arena: Arena) -> AbstractActor: ...

    @abc.abstractmethod
    def log_chances(self, parameters: PyTree, arena: Arena, paths: Paths) -> Array:
        """log π of each action that was taken."""

    @abc.abstractmethod
    def gradient(self, parameters: PyTree, arena: Arena, paths: Paths, weights: Array) -> PyTree:
        """Σ weight · ∇ log π."""

    @abc.abstractmethod
    def fields(self, parameters: PyTree, arena: Arena) -> dict[str, Any]: ...


def _table_fields(probabilities: Array) -> dict[str, Any]:
    return {"probabilities": probabilities, "policy": probabilities.argmax(-1).astype(jnp.int32)}


class _Logits(AbstractFamily):
    def _table(self, logits: Array, arena: Arena) -> Array:
        return jax.nn.softmax(logits, where=arena.allowed())

    def actor(self, parameters: Array, arena: Arena) -> AbstractActor:
        return drawing_from(self._table(parameters, arena))

    def log_chances(self, parameters: Array, arena: Arena, paths: Paths) -> Array:
        times = (jnp.arange(arena.length)[:, None],) * arena.timed
        return take(
            jnp.log(self._table(parameters, arena)), *times, paths.states[:-1], paths.actions
        )

    def gradient(self, parameters: Array, arena: Arena, paths: Paths, weights: Array) -> Array:
        sums = arena.by_pair(paths, weights)[0]
        return sums - self._table(parameters, arena) * sums.sum(-1, keepdims=True)

    def fields(self, parameters: Array, arena: Arena) -> dict[str, Any]:
        return _table_fields(self._table(parameters, arena))


class PolicyFunction(AbstractActor):
    """A learned policy: `policy(t, state, key)` draws an action."""

    logits: Function
    source: Source

    def log_probabilities(self, t: Any, state: Any) -> Array:
        mask = allowed_at(self.source, t, jnp.asarray(state, self.logits.example.dtype))
        return jax.nn.log_softmax(jnp.where(mask, self.logits(t, state), -jnp.inf))

    def probabilities(self, t: Any, state: Any) -> Array:
        return jnp.exp(self.log_probabilities(t, state))

    def __call__(self, t: Any, state: Any, key: Array) -> Array:
        return jax.random.categorical(key, self.log_probabilities(t, state)).astype(jnp.int32)

    def act(self, memory: PyTree, t: Array, states: Array, key: Array) -> Array:
        logs = jax.vmap(lambda state: self.log_probabilities(t, state))(states)
        return jax.random.categorical(key, logs).astype(jnp.int32)


class _Network(AbstractFamily):
    logits: Function

    def actor(self, parameters: PyTree, arena: Arena) -> PolicyFunction:
        return PolicyFunction(dataclasses.replace(self.logits, parameters=parameters), arena.source)

    def _score(self, arena: Arena) -> Callable[..., Array]:
        def score(parameters: PyTree, t: Array, state: Array, action: Array) -> Array:
            logs = self.actor(parameters, arena).log_probabilities(t, state)
            return jnp.where((jnp.arange(len(logs)) == action) & (logs > -jnp.inf), logs, 0).sum()

        return score

    def log_chances(self, parameters: PyTree, arena: Arena, paths: Paths) -> Array:
        over_episodes = jax.vmap(lambda *x: self._score(arena)(parameters, *x), (None, 0, 0))
        times = jnp.arange(arena.length, dtype=jnp.int32)
        return jax.lax.map(lambda x: over_episodes(*x), (times, paths.states[:-1], paths.actions))

    def gradient(self, parameters: PyTree, arena: Arena, paths: Paths, weights: Array) -> PyTree:
        return summed_gradient(self._score(arena), parameters, arena, paths, weights)

    def fields(self, parameters: PyTree, arena: Arena) -> dict[str, Any]:
        policy = self.actor(parameters, arena)
        tables = (
            _table_fields(tabulated(policy.probabilities, arena)) if has_table(arena.source) else {}
        )
        return tables | {"policy_function": policy}


class Climb(eqx.Module):
    """What `record` gets: the policy's parameters (for a table, its logits) and the critic's state."""

    parameters: PyTree
    optimiser: PyTree
    critic: PyTree


class _PolicyGradient(AbstractFitter):
    arena: Arena
    family: AbstractFamily
    first: PyTree
    optimiser: Optimiser
    critic: AbstractCritic
    trace_decay: Scalar
    temperature: Scalar | None

    def init(self, key: Array) -> Climb:
        critic = self.critic.init(self.arena, self.family.actor(self.first, self.arena), key)
        return Climb(self.first, self.optimiser.first, critic)

    def step(self, state: Climb, round: Array, key: Array) -> Climb:
        arena, parameters = self.arena, state.parameters
        paths = arena.run(self.family.actor(parameters, arena), key)
        if self.temperature is not None:
            bonus = -self.temperature * self.family.log_chances(parameters, arena, paths)
            paths = paths._replace(rewards=paths.rewards + jnp.where(live(paths), bonus, 0))
        critic, advantages = self.critic.update(state.critic, arena, paths, self.trace_decay, round)
        weights = (
            -arena.objective.weights(jnp.arange(arena.length))[:, None]
            * advantages
            / arena.episodes
        )
        gradient = self.family.gradient(parameters, arena, paths, weights)
        return Climb(*self.optimiser.step(gradient, state.optimiser, parameters), critic)

    def subject(self) -> PyTree:
        return self.arena.source, self.arena.objective

    def summary(self, state: Climb) -> Scalar:
        return self.critic.at_start(state.critic, self.arena)

    def fields(self, state: Climb) -> dict[str, Any]:
        return self.critic.fields(state.critic, self.arena) | self.family.fields(
            state.parameters, self.arena
        )


def policy_gradient(
    model: Source,
    objective: AbstractObjective,
    *,
    key: Array,
    trace_decay: Any = 1.0,
    temperature: Any = None,
    episodes: int = 4096,
    updates: int = 500,
    learning_rate: Any = None,
    optimizer: Any = None,
    length: int | None = None,
    features: Callable[[Array, Array], Any] | None = None,
    actor: Any = None,
    critic: Any = None,
    critic_optimizer: Any = None,
    **loop: Unpack[Loop],
) -> Fit:
    """REINFORCE with a learned baseline: climb Σ_t γ^t A_t ∇ log π(a_t | s_t).

    Args:
        trace_decay: λ of the advantages A. At 1 the estimate is unbiased; below, it leans on the
            critic, as in `actor_critic`.
        temperature: Each step also earns this times the policy's entropy, as with that
            of `solve`.
        learning_rate: Adam's, for the policy: a number or a schedule.
        optimizer: From optax, in place of Adam.
        features: `features(t, state)` returns a vector. Logits and values are linear in it.
        actor: An equinox module from the features to the logits, in place of the linear map.
        critic: The same, to one value.
        critic_optimizer: From optax, for a critic that is no table.

    The other arguments are those of `td_lambda`.

    Example:
        >>> arms = rl.MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
        >>> fit = rl.policy_gradient(arms, rl.FiniteHorizon(1), updates=50, key=jax.random.key(0))
        >>> fit.policy.tolist(), bool(fit.probabilities[0, 0, 1] > 0.9)
        ([[1]], True)
    """
    counts = sizes(model, objective, episodes, length)
    decay = fraction("trace_decay", trace_decay, model.dtype)
    if features is None and actor is None:
        require_table(model, objective, model.num_actions)
        horizon = horizon_of(objective)
        shape = (*([horizon] if horizon else []), model.num_states, model.num_actions)
        family, first = _Logits(), jnp.zeros(shape, model.dtype)
        # Monte Carlo advantages are the noisiest, and take the smallest steps.
        rate = jnp.asarray(0.1 - 0.06 * decay**8)
    else:
        logits = Function.of("actor", actor, features, model, (model.num_actions,))
        family, first, rate = _Network(logits), logits.parameters, 0.1 if actor is None else 0.003
    # The tiny eps keeps Adam free of the rewards' unit.
    optimiser = Optimiser(chosen(optimizer, learning_rate, rate, b2=0.99, eps=1e-18), first)
    values = TableCritic(Constant(jnp.asarray(0.5, model.dtype)))
    if features is not None or critic is not None or not has_table(model):
        values = function_critic(model, critic, features, critic_optimizer)
    if temperature is not None:
        temperature = not_negative("temperature", temperature, model.dtype)
    parts = (family, first, optimiser, values, decay, temperature)
    return fitted(_learner(model, objective, parts, **counts), updates, key, loop)


def actor_critic(
    model: Source,
    objective: AbstractObjective,
    *,
    key: Array,
    trace_decay: Any = 0.8,
    **options: Any,
) -> Fit:
    """`policy_gradient` with λ-returns, which trade a little bias for much less noise.

    Example:
        >>> arms = rl.MDP([[[1.0], [1.0]]], [[0.0, 1.0]])
        >>> rl.actor_critic(arms, rl.Discounted(0.5), updates=50, key=jax.random.key(0)).policy.tolist()
        [1]
    """
    return policy_gradient(model, objective, key=key, trace_decay=trace_decay, **options)


@checked
def _learner(
    model: Source, objective: AbstractObjective, parts: tuple, **counts: Any
) -> tuple[_PolicyGradient, list[Fault]]:
    return _PolicyGradient(Arena.of(model, objective, **counts), *parts), []
