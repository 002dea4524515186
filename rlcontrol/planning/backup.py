"""The one Bellman backup: a model's lookahead, then a rule that chooses."""

import abc
import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Scalar

from rlcontrol.core.arithmetic import on_cpu, rounding, unit_roundoff
from rlcontrol.core.arrays import is_integer, take
from rlcontrol.models.base import AbstractModel, AbstractStationaryModel
from rlcontrol.models.kernels import AbstractKernel, ByAction, Values
from rlcontrol.objectives import AbstractObjective
from rlcontrol.policies import at_time, has_time_axis, weigh


class Lookahead(eqx.Module):
    """Q = r + γ P v for one step, with the model's masks applied.

    Attributes:
        rewards: Mean rewards; -inf where forbidden, and zero in terminal states.
        sizes: The size of the terms that each reward was summed from; None if it is exact.
        complement: 1 − γ.
        factorable: Whether a policy's S × S matrix is small, outright or beside the model.
    """

    kernel: AbstractKernel
    terminal: Bool[Array, " S"]
    rewards: ByAction
    sizes: ByAction | None
    complement: Scalar
    factorable: bool = eqx.field(static=True)

    @classmethod
    def of(cls, model: AbstractStationaryModel, complement: Scalar) -> "Lookahead":
        rewards, sizes = model.mean_rewards()
        allowed, ends = model.allowed.T, model.terminal
        rewards = jnp.where(allowed, jnp.where(ends, 0, rewards.T), -jnp.inf)
        sizes = None if sizes is None else jnp.where(allowed & ~ends, sizes.T, 0)
        states, kernel = model.num_states, model.kernel
        factorable = (
            states <= 512 or sum(leaf.size for leaf in jax.tree.leaves(kernel)) > 2.5 * states**2
        )
        return cls(kernel, model.terminal, rewards, sizes, complement, factorable)

    @property
    def terms(self) -> Array:
        """The roundings in one expectation, with those of normalising and discounting."""
        return self.kernel.terms + 8

    def future(self, values: Values, expect: Any = None) -> ByAction:
        """γ P v. `expect` stands in for the kernel's own."""
        expected = (expect or self.kernel.expect)(values)
        return (1 - self.complement) * jnp.where(self.terminal, values, expected)

    def __call__(self, values: Values, expect: Any = None) -> ByAction:
        return self.rewards + self.future(values, expect)

    def change(self, values: Values) -> tuple[ByAction, ByAction]:
        """Σ P (v(s') − v(s)), and Σ P |v(s') − v(s)|."""
        return jax.tree.map(
            lambda part: jnp.where(self.terminal, 0, part), self.kernel.change(values)
        )

    def relative_to(self, anchor: Values) -> "Lookahead":
        """The same problem for v − anchor: r + γ P anchor − anchor stands in for the rewards.

        Formed from differences, it keeps its digits however large the anchor is, and what is
        left to solve for is small. This is what makes float32 enough.
        """
        change, distance = ((1 - self.complement) * part for part in self.change(anchor))
        leak = self.complement * anchor
        sizes = jnp.where(
            jnp.isneginf(self.rewards), 0, self.own_sizes() + distance + jnp.abs(leak)
        )
        return self.paying(self.rewards + change - leak, sizes)

    def own_sizes(self) -> ByAction:
        return jnp.abs(_open(self.rewards)) if self.sizes is None else self.sizes

    def paying(self, rewards: ByAction, sizes: ByAction | None = None) -> "Lookahead":
        return dataclasses.replace(self, rewards=rewards, sizes=sizes)

    def reward_errors(self) -> ByAction:
        """How far each reward may be from its exact value."""
        sizes = jnp.zeros_like(self.rewards) if self.sizes is None else self.sizes
        return rounding(self.terms, sizes)

    def under(self, policy: Array) -> "Lookahead":
        """The lookahead with one action per state: the policy's."""
        if is_integer(policy):
            rewards, sizes = jax.tree.map(lambda x: taken(x, policy), (self.rewards, self.sizes))
        else:
            rewards = weigh(policy, _open(self.rewards).T)
            sizes = weigh(policy, self.own_sizes().T)
        rewards, sizes = jax.tree.map(lambda x: x[None], (rewards, sizes))
        return dataclasses.replace(
            self, kernel=self.kernel.under(policy), rewards=rewards, sizes=sizes
        )


def _open(table: ByAction) -> ByAction:
    """Zero where forbidden, since 0 · -inf is NaN."""
    return jnp.where(jnp.isneginf(table), 0, table)


def taken(table: ByAction, actions: Array) -> Values:
    return take(table, actions, jnp.arange(len(actions)))


class AbstractChoice(eqx.Module):
    """How a state's value follows from its actions' values. It is monotone and convex."""

    def restrict(self, lookahead: Lookahead, t: Any) -> Lookahead:
        """The part of the lookahead that the choice needs at time `t`."""
        return lookahead

    @property
    def varies(self) -> bool:
        return False

    @abc.abstractmethod
    def choose(self, q: ByAction, terminal: Array, slack: Any = 0) -> tuple[Values, Array]:
        """The values and the policy. Actions within `slack` of the best count as tied."""

    def explore(self, q: ByAction, terminal: Array) -> tuple[Values, Array]:
        """Like `choose`, for a policy that is only a step on the way."""
        return self.choose(q, terminal)

    def worth(self, q: ByAction, terminal: Array, policy: Array) -> Values:
        """The values if the policy is held fixed, which has the derivative of `choose`."""
        return weigh(policy, _open(q).T)

    def rounding(self, lookahead: Lookahead) -> Any:
        """The rounding error that does not shrink with the values."""
        return 0


class Greedy(AbstractChoice):
    """V = max Q; the lowest action wins a tie."""

    def choose(self, q: ByAction, terminal: Array, slack: Any = 0) -> tuple[Values, Array]:
        return _greedy(q, slack, None)

    def explore(self, q: ByAction, terminal: Array) -> tuple[Values, Array]:
        # Where nothing is known yet, all actions tie. If every state then took the same one, news
        # from the other direction would cross just one state per backup.
        scrambled = jnp.arange(q.shape[1], dtype=jnp.uint32) * jnp.uint32(2654435761)
        scrambled = (scrambled ^ (scrambled >> 15)) * jnp.uint32(2246822519) >> 17
        return _greedy(q, 0, (scrambled * min(len(q), 2**16) >> 15).astype(jnp.int32))


def tie_share(dtype: Any) -> float:
    """Values that differ by less than this share of their size are tied."""
    return 4 * unit_roundoff(dtype)


def _greedy(q: ByAction, slack: Any, first: Array | None) -> tuple[Values, Array]:
    """The maximum, and the lowest action that ties with it, from `first` on if there is one."""
    actions = len(q)
    # Written out, a short maximum fuses with its neighbours into one vector loop.
    unroll = on_cpu() and actions <= 32
    best = functools.reduce(jnp.maximum, q) if unroll else q.max(0)
    enough = best - (tie_share(q.dtype) * jnp.abs(best) + slack)

    def rank(q: Array, action: Any) -> Array:
        place = action if first is None else jnp.where(action < first, action + actions, action)
        return jnp.where(q >= enough, place, np.int32(2 * actions - 1))

    if unroll:
        lowest = functools.reduce(jnp.minimum, map(rank, q, np.arange(actions, dtype=np.int32)))
    else:
        lowest = rank(q, jnp.arange(actions, dtype=jnp.int32)[:, None]).min(0)
    return best, jnp.where(lowest < actions, lowest, lowest - actions)


class Follow(Greedy):
    """V = Σ π Q, as the optimum of the problem that has only the policy's action."""

    policy: Array

    def restrict(self, lookahead: Lookahead, t: Any) -> Lookahead:
        return lookahead.under(at_time(self.policy, t))

    @property
    def varies(self) -> bool:
        return has_time_axis(self.policy)


class Soft(AbstractChoice):
    """V = τ log Σ exp(Q / τ). A terminal state has no choice to make, so it earns no entropy."""

    temperature: Scalar

    def choose(self, q: ByAction, terminal: Array, slack: Any = 0) -> tuple[Values, Array]:
        best = q.max(0)
        weights = jnp.exp((q - best) / self.temperature)
        total = weights.sum(0)
        bonus = jnp.where(terminal, 0, self.temperature * jnp.log(total))
        return best + bonus, (weights / total).T

    def worth(self, q: ByAction, terminal: Array, policy: Array) -> Values:
        entropy = -(policy * safe_log(policy)).sum(1)
        return super().worth(q, terminal, policy) + jnp.where(
            terminal, 0, self.temperature * entropy
        )

    def rounding(self, lookahead: Lookahead) -> Scalar:
        actions = len(lookahead.rewards)
        return rounding(actions + 4 + 4 * math.log(actions), self.temperature * (actions > 1))


def safe_log(probabilities: Array) -> Array:
    """log π, and zero where π is zero, in derivatives too."""
    return jnp.log(jnp.where(probabilities > 0, probabilities, 1))


class Problem(eqx.Module):
    """All that the exact answer depends on, in the model's dtype."""

    model: AbstractModel
    objective: AbstractObjective
    choice: AbstractChoice

    @property
    def varies(self) -> bool:
        return self.model.horizon is not None or self.choice.varies

    def every_action(self, t: Any = 0) -> Lookahead:
        return Lookahead.of(self.model.at(t), self.objective.complement)

    def lookahead(self, t: Any = 0) -> Lookahead:
        return self.choice.restrict(self.every_action(t), t)
