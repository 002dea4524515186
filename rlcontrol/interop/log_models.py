"""Models, intervals and values from a log."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from rlcontrol.core.arrays import as_count, as_key
from rlcontrol.core.checks import number
from rlcontrol.core.draws import normal
from rlcontrol.core.memory import require_memory
from rlcontrol.core.sweeps import sweep
from rlcontrol.interop.layouts import from_entries
from rlcontrol.interop.logs import Log, read_log
from rlcontrol.learning.scores import start_value
from rlcontrol.models.conversions import masks_of
from rlcontrol.models.sparse import SparseMDP
from rlcontrol.objectives import AbstractObjective, horizon_of
from rlcontrol.planning.verbs import evaluate, solve
from rlcontrol.policies import as_table
from rlcontrol.sampling.gamma import log_gamma

# The most outcomes that a pair keeps apart by reward; beyond, those with one next state merge.
_MOST_OUTCOMES = 128


class LoggedMDP(SparseMDP):
    """What `from_log` returns: a `SparseMDP` that knows how often each outcome was seen.

    Attributes:
        counts: [S, A, K]; the steps behind each outcome.
        deviations: [S, A, K]; the standard deviation of their rewards, if outcomes were merged.
        starts: [S]; the episodes that began in each state, if `initial` was estimated from them.

    Example:
        >>> steps = {"state": [0, 0], "action": [0, 0], "reward": [1, 3], "next_state": [0, 0]}
        >>> rl.from_log(steps).visits.tolist()
        [[2]]
    """

    counts: Int[Array, "S A K"]
    deviations: Array
    starts: Int[Array, " S"]

    def __init__(
        self,
        next_states: Any,
        probabilities: Any,
        rewards: Any,
        *,
        counts: Any,
        deviations: Any,
        starts: Any,
        **options: Any,
    ) -> None:
        super().__init__(next_states, probabilities, rewards, **options)
        self.counts, self.starts = jnp.asarray(counts, jnp.int32), jnp.asarray(starts, jnp.int32)
        self.deviations = jnp.asarray(deviations, self.dtype)

    @property
    def visits(self) -> Int[Array, "S A"]:
        return self.counts.sum(-1)


def dead_ends(log: Log, terminal: Any) -> np.ndarray:
    """The states [S] to treat as terminal. One that is reached and never left must be among them."""
    names = {log.labels.name("state", state): state for state in range(log.num_states)}
    chosen = np.zeros(log.num_states + 1, bool)
    for name in [terminal] if isinstance(terminal, str | int) else terminal:
        if name not in names:
            raise ValueError(f"terminal holds {name!r}, which is no state of the log.")
        chosen[names[name]] = True
    left = np.bincount(log.states, minlength=len(chosen)) > 0
    stuck = np.flatnonzero(
        (~left & ~chosen & (np.bincount(log.next_states, minlength=len(chosen)) > 0))[:-1]
    )
    if stuck.size:
        shown = [log.labels.name("state", int(state)) for state in stuck[:20]]
        raise ValueError(
            f"The log reaches the states {shown}{' and more' * (stuck.size > 20)} but never "
            "leaves them or ends there, so it "
            f"says nothing of their value. If runs end there, pass terminal={shown}; otherwise "
            "log more steps, or drop those rows."
        )
    return (chosen | ~left)[: log.num_states + log.terminates]


def from_log(source: Any, *, terminal: Any = (), initial: Any = None, **options: Any) -> LoggedMDP:
    """The model whose probabilities are the frequencies in a log. Pairs never seen are forbidden.

    Steps that terminate lead to an added end state, which comes last.

    Args:
        source: A `Log`, or what `read_log` takes, with its `options`.
        terminal: The states, by label, in which runs end.
        initial: A state's label, or a distribution. By default it is how the episodes began, or
            uniform if the log does not show episodes.

    Example:
        >>> steps = {"state": ["new", "new", "worn"], "action": ["run", "run", "fix"],
        ...          "reward": [5, 5, -4], "next_state": ["new", "worn", "new"]}
        >>> rl.from_log(steps).allowed.tolist()
        [[False, True], [True, False]]
    """
    log = read_log(source, **options)
    ends = dead_ends(log, terminal)
    shape, pairs = (len(ends), log.num_actions), log.states * log.num_actions + log.actions
    moves = pairs * len(ends) + log.next_states
    rewards = np.unique(log.rewards, return_inverse=True)[1]
    keys = np.unique(moves, return_inverse=True)[1] * (rewards.max() + 1) + rewards
    if np.bincount(pairs[np.unique(keys, return_index=True)[1]]).max() > _MOST_OUTCOMES:
        keys = moves
    _, first, groups, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    excess = log.rewards - log.rewards[first][groups]
    shift = np.bincount(groups, excess) / counts
    deviations = np.sqrt(np.bincount(groups, (excess - shift[groups]) ** 2) / counts)
    moved, paid, counts, deviations = from_entries(
        pairs[first], shape, log.next_states[first], log.rewards[first] + shift, counts, deviations
    )
    starts, visits, labels = np.zeros(len(ends), int), counts.sum(-1), log.labels_with_end
    if initial is None and log.times is None and log.has_episodes:
        raise ValueError(
            "The rows of an episode do not join up, so it is unclear where episodes begin. Sort "
            "them "
            "by time, or pass initial=."
        )
    if initial is None and log.times is not None:
        starts = np.bincount(log.states[log.times == 0], minlength=len(ends))
        initial = starts / starts.sum()
    elif labels.states is not None and isinstance(initial, str | int):
        if initial not in labels.states:
            raise ValueError(f"initial is {initial!r}, which is no state of the log.")
        initial = labels.states.index(initial)
    return LoggedMDP(
        moved,
        counts / np.maximum(visits, 1)[..., None],
        paid,
        counts=counts,
        deviations=deviations,
        starts=starts,
        allowed=visits > 0,
        terminal=ends,
        initial=initial,
        state_labels=labels.states,
        action_labels=labels.actions,
    )


def _redrawn(model: LoggedMDP, key: Array) -> SparseMDP:
    (weight_key, noise_key), counts = jax.random.split(key), model.counts
    # One draw for both, which halves what there is to compile.
    shapes = jnp.maximum(jnp.append(model.starts, counts), 1).astype(model.dtype)
    starts, moves = jnp.split(log_gamma(weight_key, shapes), [len(model.starts)])
    noise = normal(noise_key, counts.shape, model.dtype) / jnp.sqrt(jnp.maximum(counts, 1))
    initial = jax.nn.softmax(starts, where=model.starts > 0)
    initial = jnp.where(model.starts.any(), initial, model.initial)
    return SparseMDP(
        model.next_states,
        jax.nn.softmax(moves.reshape(counts.shape), where=counts > 0),
        model.rewards + model.deviations * noise,
        **masks_of(model) | {"initial": initial},
    )


def _keys(model: Any, key: Array, draws: int) -> Array:
    if not isinstance(model, LoggedMDP):
        raise ValueError(
            f"This takes the model that from_log returns, got a {type(model).__name__}."
        )
    return jax.random.split(as_key(key), as_count("draws", draws))


def bootstrap(model: LoggedMDP, *, key: Array, draws: int = 1000) -> SparseMDP:
    """A batch of models that the log could as well have given, for `jax.vmap`.

    Each gives the logged steps random weights: this is the Bayesian bootstrap.

    Example:
        >>> steps = {"state": [0, 0], "action": [0, 0], "reward": [1, 3], "next_state": [0, 0]}
        >>> rl.bootstrap(rl.from_log(steps), draws=50, key=jax.random.key(0)).probabilities.shape
        (50, 1, 1, 2)
    """
    keys = _keys(model, key, draws)
    require_memory(
        64 * draws * model.counts.size, f"{draws:,} models", "Use fewer draws, or value_interval."
    )
    return _bootstrap(model, keys)


_bootstrap = jax.jit(jax.vmap(_redrawn, (None, 0)))


class Interval(NamedTuple):
    """An estimate, and where the truth is likely to lie.

    Example:
        >>> low, estimate, high = rl.Interval(0.0, 1.0, 2.0)
    """

    low: Any
    estimate: Any
    high: Any


def value_interval(
    model: LoggedMDP,
    policy: Any,
    objective: AbstractObjective,
    *,
    key: Array,
    coverage: float = 0.9,
    draws: int = 1000,
) -> Interval:
    """An interval for a policy's true value at `initial` (or its gain), from the bootstrap.

    Args:
        policy: A table that was not chosen from this log. For the plan that `solve` makes on the
            model, pass None: a model flatters its own plan, and that is then measured and taken off.
        coverage: The chance that the interval should have of holding the truth.

    Example:
        >>> steps = {"state": [0] * 40, "action": [0] * 40, "reward": [1, 3] * 20, "next_state": [0] * 40}
        >>> found = rl.value_interval(rl.from_log(steps), [0], rl.FiniteHorizon(1), key=jax.random.key(0))
        >>> bool(1.6 < found.low < 2 < found.high < 2.4)
        True
    """
    keys = _keys(model, key, draws)
    coverage = number("coverage", coverage, lambda x: (x > 0) & (x < 1), "between 0 and 1")

    def value(model: SparseMDP, policy: Any) -> Array:
        return start_value(model, evaluate(model, policy, objective))

    plan = solve(model, objective).policy if policy is None else policy
    estimate, table = value(model, plan), jnp.asarray(as_table(plan, model, horizon_of(objective)))

    def draw(key: Array) -> tuple[Array, Any]:
        redrawn = _redrawn(model, key)
        found = value(redrawn, table)
        if policy is not None:
            return found, 0.0
        # A redrawn model is to the log's as the log's is to the truth. Taking off the noise in
        # the value of the log's own plan leaves the flattery that comes from choosing.
        best = solve(redrawn, objective)
        return found, (start_value(redrawn, best) - value(model, best.policy)) - (found - estimate)

    values, flattery = sweep(draw, keys)
    low, high = jnp.quantile(values, jnp.array([1 - coverage, 1 + coverage]) / 2)
    return Interval(*(x - flattery.mean() for x in (low, estimate, high)))
