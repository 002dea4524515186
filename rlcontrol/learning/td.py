"""TD(λ): the values of a policy, from many episodes at a time."""

from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.core.checks import Fault, checked, fraction
from rlcontrol.core.optimisers import Optimiser, chosen
from rlcontrol.core.training import Loop
from rlcontrol.learning.arena import Arena, require_table, sizes
from rlcontrol.learning.critics import AbstractCritic, FunctionCritic, TableCritic
from rlcontrol.learning.fit import AbstractFitter, Fit, fitted
from rlcontrol.learning.functions import Function
from rlcontrol.learning.rates import as_rate
from rlcontrol.objectives import AbstractObjective, as_values, horizon_of
from rlcontrol.policies import MemoryPolicy
from rlcontrol.sampling.actors import AbstractActor, actor_for, as_behaviour
from rlcontrol.sampling.simulators import Source


class _TD(AbstractFitter):
    arena: Arena
    actor: AbstractActor
    behaviour: Any
    critic: AbstractCritic
    trace_decay: Scalar

    def init(self, key: Array) -> PyTree:
        return self.critic.init(self.arena, self.actor, key)

    def step(self, state: Any, round: Array, key: Array) -> PyTree:
        paths = self.arena.run(self.actor, key)
        return self.critic.update(state, self.arena, paths, self.trace_decay, round)[0]

    def subject(self) -> PyTree:
        return self.arena.source, self.behaviour, self.arena.objective

    def summary(self, state: Any) -> Scalar:
        return self.critic.at_start(state, self.arena)

    def fields(self, state: Any) -> dict[str, Any]:
        return self.critic.fields(state, self.arena)


def function_critic(
    source: Source, network: Any, features: Any, optimizer: Any = None, learning_rate: Any = None
) -> FunctionCritic:
    function = Function.of("The value network", network, features, source, ())
    first = 0.1 if network is None else 0.01
    optimizer = chosen(
        optimizer, learning_rate, lambda round: first / jnp.sqrt(1 + round / 50), b2=0.99
    )
    return FunctionCritic(function, Optimiser(optimizer, function.parameters))


def td_lambda(
    model: Source,
    policy: Any,
    objective: AbstractObjective,
    *,
    key: Array,
    trace_decay: Any = 0.8,
    episodes: int = 4096,
    updates: int = 500,
    learning_rate: Any = None,
    length: int | None = None,
    start: Any = None,
    features: Callable[[Array, Array], Any] | None = None,
    network: Any = None,
    optimizer: Any = None,
    **loop: Unpack[Loop],
) -> Fit:
    """Estimate a policy's values from samples: V(s_t) += η Σ_{u ≥ t} (γλ)^{u−t} δ_u.

    Args:
        model: A model or a `Simulator`.
        policy: A table, as for `evaluate`, or a function `policy(t, state, key)`.
        trace_decay: λ, from 0 for one-step TD to 1 for Monte Carlo.
        episodes: How many run in parallel in each round.
        updates: The number of rounds.
        learning_rate: A number, a function of the round (0, 1, ...), or `ByVisits(f)`. The
            default needs no tuning.
        length: Where to cut episodes that have no horizon. Under a discount, the default is the
            step at which γ^t falls to 1e-3.
        start: Values to begin from, shaped like the result.
        features: `features(t, state)` returns a vector, and values are linear in it.
        network: An equinox module from the features to one value, in place of the linear map.
        optimizer: From optax, for features or a network; by default Adam.
        loop: `record`, `resume`, `progress` and `checkpoint`; see `Fit`.

    Example:
        >>> cliff, objective = rl.problems.windy_cliff(), rl.FiniteHorizon(30)
        >>> best = rl.solve(cliff, objective)
        >>> fit = rl.td_lambda(cliff, best.policy, objective, updates=50, key=jax.random.key(0))
        >>> bool(abs(fit.history[-1] - cliff.initial @ best.values[0]) < 0.02)
        True
    """
    counts = sizes(model, objective, episodes, length)
    if isinstance(policy, MemoryPolicy):
        raise ValueError("A policy with a memory has no values by state. Use simulate for it.")
    if features is None and network is None:
        if optimizer is not None:
            raise ValueError("optimizer is for features or a network. A table takes learning_rate.")
        require_table(model, objective, 1)
        start = None if start is None else as_values("start", start, model, objective)
        critic = TableCritic(as_rate(learning_rate, model.dtype), start)
    elif start is not None:
        raise ValueError(
            "start is for a table. To begin from other weights, pass a network that has them."
        )
    else:
        critic = function_critic(model, network, features, optimizer, learning_rate)
    behaviour = as_behaviour(policy, model, horizon_of(objective))
    decay = fraction("trace_decay", trace_decay, model.dtype)
    return fitted(
        _learner(model, behaviour, objective, critic, decay, **counts), updates, key, loop
    )


@checked
def _learner(
    model: Source,
    behaviour: Any,
    objective: AbstractObjective,
    critic: AbstractCritic,
    trace_decay: Scalar,
    *,
    episodes: int,
    length: int,
) -> tuple[_TD, list[Fault]]:
    actor, faults = actor_for(behaviour, model, Arena.draws(episodes, length))
    return _TD(
        Arena.of(model, objective, episodes, length, actor), actor, behaviour, critic, trace_decay
    ), faults
