"""Models in which many pairs share one row of probabilities."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rlcontrol.core.arithmetic import contract, sum_and_size
from rlcontrol.core.arrays import as_floats, as_indices, expect_shape, float_dtype, take
from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.labels import Labels
from rlcontrol.models.base import AbstractStationaryModel, Outcomes
from rlcontrol.models.kernels import AbstractKernel, ByAction, DenseKernel, Table, Values
from rlcontrol.models.validation import (
    AT_PAIR,
    MASK_ADVICE,
    PAIR,
    Masks,
    cleaned_rewards,
    normalised,
    ruled_out,
)


class PostDecisionKernel(AbstractKernel):
    after: Int[Array, "A S"]
    transitions: Float[Array, "Y S"]
    multiplies: ClassVar[bool] = False

    @property
    def most_terms(self) -> int:
        return self.transitions.shape[1]

    def expect(self, values: Values) -> ByAction:
        return take(contract("yn,n->y", self.transitions, values), self.after)

    def change(self, values: Values) -> tuple[ByAction, ByAction]:
        # Each row's likeliest next state is the point that its differences are taken from.
        centres = take(values, self.transitions.argmax(1))
        change, distance = sum_and_size(self.transitions * (values - centres[:, None]))
        jump = take(centres, self.after) - values
        return take(change, self.after) + jump, take(distance, self.after) + jnp.abs(jump)

    def outcomes(self) -> tuple[Array, Array]:
        return DenseKernel(self.terms, self.matrix()).outcomes()

    def select(self, actions: Array) -> AbstractKernel:
        after = take(self.after, actions, jnp.arange(len(actions)))
        kernel = PostDecisionKernel(self.terms, after[None], self.transitions)
        return (
            kernel
            if len(self.transitions) <= len(actions)
            else DenseKernel(self.terms, kernel.matrix())
        )

    def matrix(self) -> Float[Array, "S A S"]:
        return take(self.transitions, self.after.T)

    def mix(self, weights: Array) -> AbstractKernel:
        (states, actions), count = weights.shape, len(self.transitions)
        if states > max(count, actions):
            return super().mix(weights)

        def add(action: Array, total: Array) -> Array:
            return total.at[jnp.arange(states), self.after[action]].add(weights[:, action])

        shares = jax.lax.fori_loop(0, actions, add, jnp.zeros((states, count), weights.dtype))
        rows = contract("sy,yn->sn", shares, self.transitions)
        return DenseKernel(jnp.minimum(self.terms * actions, states) + actions + 3, rows[:, None])


class PostDecisionMDP(AbstractStationaryModel):
    """A model in which an action first leads, without chance, to a post-decision state.

    A backup computes each post-decision state's expectation once, however many pairs share it.
    The masks and labels are those of `MDP`.

    Args:
        after: [S, A] integers, each a row of `transitions`.
        transitions: [Y, S]; the law of the next state, from each post-decision state.
        rewards: [S, A]; -inf forbids the action.
        outcome_rewards: [Y, S]; paid as well, by post-decision state and next state.

    Example:
        >>> machine = rl.PostDecisionMDP([[0, 0], [1, 0]], [[0.9, 0.1], [0, 1]], [[5, 0], [0, -4]])
        >>> rl.solve(machine, rl.Discounted(0.9)).policy.tolist()
        [0, 1]
    """

    stored: PostDecisionKernel
    rewards: Float[Array, "S A"]
    outcome_rewards: Float[Array, "Y S"] | None
    allowed: Bool[Array, "S A"]
    terminal: Bool[Array, " S"]
    initial: Float[Array, " S"]
    labels: Labels
    lists_states: ClassVar[bool] = True

    def __init__(
        self,
        after: Any,
        transitions: Any,
        rewards: Any,
        *,
        outcome_rewards: Any = None,
        allowed: Any = None,
        terminal: Any = None,
        initial: Any = None,
        state_labels: Any = None,
        action_labels: Any = None,
    ) -> None:
        dtype = float_dtype(transitions, rewards, outcome_rewards)
        after = as_indices("after", after)
        transitions = as_floats("transitions", transitions, dtype)
        if (
            after.ndim != 2
            or transitions.shape[1:] != after.shape[:1]
            or 0 in after.shape + transitions.shape
        ):
            raise ValueError(
                f"after must be [S, A] and transitions [Y, S] (post-decision state, next state), "
                f"got shapes {after.shape} and {transitions.shape}."
            )
        rewards = as_floats("rewards", rewards, dtype)
        expect_shape("rewards", rewards, "[S, A]", after.shape)
        if outcome_rewards is not None:
            outcome_rewards = as_floats("outcome_rewards", outcome_rewards, dtype)
            expect_shape("outcome_rewards", outcome_rewards, "[Y, S]", transitions.shape)
        masks = Masks.given(
            after.shape, dtype, allowed, terminal, initial, state_labels, action_labels
        )
        self.stored, self.rewards, self.outcome_rewards, masks = _build(
            after, transitions, rewards, outcome_rewards, masks
        )
        self.allowed, self.terminal, self.initial, self.labels = masks

    @property
    def after(self) -> Int[Array, "S A"]:
        return self.stored.after.mT

    @property
    def transitions(self) -> Float[Array, "Y S"]:
        return self.stored.transitions

    @property
    def kernel(self) -> PostDecisionKernel:
        return self.stored

    @property
    def num_outcomes(self) -> int:
        return self.num_states

    def mean_rewards(self) -> tuple[Table, Table | None]:
        if self.outcome_rewards is None:
            return self.rewards, None
        mean, size = sum_and_size(self.transitions * self.outcome_rewards)
        return self.rewards + take(mean, self.after), jnp.abs(self.rewards) + take(size, self.after)

    def outcome_rows(self) -> Float[Array, "Y S"]:
        return self.transitions

    def row_of(self, state: Array, action: Array) -> tuple[Array]:
        return (take(self.stored.after, action, state),)

    def outcome(self, state: Array, action: Array, index: Array) -> tuple[Array, Array]:
        reward = take(self.rewards, state, action)
        if self.outcome_rewards is not None:
            reward += take(self.outcome_rewards, *self.row_of(state, action), index)
        return index, reward

    def stages(self) -> list[Outcomes]:
        rows = self.transitions[:, None]
        paid = (
            jnp.zeros_like(rows) if self.outcome_rewards is None else self.outcome_rewards[:, None]
        )
        states = jnp.broadcast_to(jnp.arange(self.num_states, dtype=jnp.int32), rows.shape)
        return [
            Outcomes(self.after[..., None], jnp.ones_like(self.rewards)[..., None], self.rewards),
            Outcomes(states, rows, paid),
        ]

    def outcomes(self) -> Outcomes:
        next_states, probabilities = self.kernel.outcomes()
        rewards = self.rewards
        if self.outcome_rewards is not None:
            rewards = rewards[..., None] + take(self.outcome_rewards, self.after)
        return Outcomes(next_states.T, probabilities.T, rewards)


@checked
def _build(
    after: Array, given: Array, rewards: Array, extra: Array | None, masks: Masks
) -> tuple[tuple, list[Fault]]:
    count, states = given.shape
    transitions, rows = normalised(given, jnp.arange(states) == 0)
    outside = (after < 0) | (after >= count)
    safe = jnp.where(outside, 0, after)
    closed = jnp.isneginf(rewards)
    if extra is not None:
        closed |= take(ruled_out(extra, transitions, rows), safe) & ~outside
    masks, faults = masks.completed(~closed, given.dtype)
    message = f"after holds {{value}} {AT_PAIR}, and transitions has rows 0..{count - 1}."
    faults.append(Fault(masks.used & outside, message, PAIR, value=after))
    used = jnp.zeros(count, bool).at[safe].max(masks.used)
    faults += rows.faults("transitions at row {row}", ["row"], used, MASK_ADVICE)
    rewards, reward_faults = cleaned_rewards("rewards", rewards, masks.used)
    if extra is not None:
        extra, more = cleaned_rewards("outcome_rewards", extra, used, ["row"])
        reward_faults += more
    kernel = PostDecisionKernel(rows.terms, safe.T, transitions)
    return (kernel, rewards, extra, masks), faults + reward_faults
