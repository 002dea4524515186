"""Models with a few outcomes for each pair."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rlcontrol.core.arithmetic import sum_and_size
from rlcontrol.core.arrays import as_floats, as_indices, expect_shape, float_dtype, take
from rlcontrol.core.batching import fold
from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.labels import Labels
from rlcontrol.models.base import AbstractStationaryModel, Outcomes
from rlcontrol.models.dense import mean_over_outcomes
from rlcontrol.models.kernels import AbstractKernel, ByAction, Table, Values
from rlcontrol.models.validation import (
    AT_PAIR,
    MASK_ADVICE,
    PAIR,
    Masks,
    cleaned_rewards,
    normalised,
    ruled_out,
)


class SparseKernel(AbstractKernel):
    """With outcomes first and states last, each term of a sum is one long vector operation."""

    next_states: Int[Array, "K A S"]
    probabilities: Float[Array, "K A S"]
    multiplies: ClassVar[bool] = False

    @property
    def most_terms(self) -> int:
        return len(self.next_states)

    def expect(self, values: Values) -> ByAction:
        def term(index: Array) -> ByAction:
            return self.probabilities[index] * take(values, self.next_states[index])

        return fold(term, len(self.next_states))

    def change(self, values: Values) -> tuple[ByAction, ByAction]:
        moves = self.probabilities * (take(values, self.next_states) - values)
        return sum_and_size(jnp.moveaxis(moves, 0, -1))

    def outcomes(self) -> tuple[Array, Array]:
        return self.next_states, self.probabilities

    def select(self, actions: Array) -> "SparseKernel":
        if self.next_states.shape[1] == 1:
            return self
        count = self.next_states.shape[1]

        def pick(table: Array) -> Array:
            # Reading every action in order beats a gather, while they are few.
            if count <= 16:
                return jax.lax.select_n(
                    jnp.broadcast_to(actions, table[:, 0].shape), *table.swapaxes(0, 1)
                )
            return take(table, jnp.arange(len(table))[:, None], actions, jnp.arange(len(actions)))

        return SparseKernel(
            self.terms, pick(self.next_states)[:, None], pick(self.probabilities)[:, None]
        )


class SparseMDP(AbstractStationaryModel):
    """A Markov decision process with K outcomes for each state and action.

    The masks and labels are those of `MDP`.

    Args:
        next_states: [S, A, K] integers. One may repeat, with different rewards.
        probabilities: [S, A, K]. Pad with zeros where a pair has fewer outcomes.
        rewards: [S, A] or [S, A, K]; -inf forbids the action.

    Example:
        >>> bet = rl.SparseMDP([[[0, 0]]], [[[0.5, 0.5]]], [[[3.0, -1.0]]])
        >>> rl.solve(bet, rl.Discounted(0.5)).values.tolist()
        [2.0]
    """

    stored: SparseKernel
    rewards: Float[Array, "S A"] | Float[Array, "S A K"]
    allowed: Bool[Array, "S A"]
    terminal: Bool[Array, " S"]
    initial: Float[Array, " S"]
    labels: Labels

    def __init__(
        self,
        next_states: Any,
        probabilities: Any,
        rewards: Any,
        *,
        allowed: Any = None,
        terminal: Any = None,
        initial: Any = None,
        state_labels: Any = None,
        action_labels: Any = None,
    ) -> None:
        dtype = float_dtype(probabilities, rewards)
        next_states = as_indices("next_states", next_states)
        probabilities = as_floats("probabilities", probabilities, dtype)
        rewards, shape = as_floats("rewards", rewards, dtype), next_states.shape
        if len(shape) != 3 or 0 in shape:
            raise ValueError(
                f"next_states must be [S, A, K] (state, action, outcome), got shape {shape}. "
                f"For a batch of models, use jax.vmap(SparseMDP)."
            )
        expect_shape("probabilities", probabilities, "[S, A, K] like next_states", shape)
        if rewards.shape != shape:
            expect_shape("rewards", rewards, "[S, A, K] or [S, A]", shape[:2])
        masks = Masks.given(
            shape[:2], dtype, allowed, terminal, initial, state_labels, action_labels
        )
        self.stored, self.rewards, masks = _build(next_states, probabilities, rewards, masks)
        self.allowed, self.terminal, self.initial, self.labels = masks

    @property
    def next_states(self) -> Int[Array, "S A K"]:
        return self.stored.next_states.swapaxes(-1, -3)

    @property
    def probabilities(self) -> Float[Array, "S A K"]:
        return self.stored.probabilities.swapaxes(-1, -3)

    @property
    def kernel(self) -> SparseKernel:
        return self.stored

    @property
    def num_outcomes(self) -> int:
        return self.stored.next_states.shape[-3]

    def mean_rewards(self) -> tuple[Table, Table | None]:
        return mean_over_outcomes(self.probabilities, self.rewards)

    def outcome_rows(self) -> Float[Array, "S A K"]:
        return self.probabilities

    def outcome(self, state: Array, action: Array, index: Array) -> tuple[Array, Array]:
        reward = take(self.rewards, *(state, action, index)[: self.rewards.ndim])
        return take(self.stored.next_states, index, action, state), reward

    def outcomes(self) -> Outcomes:
        return Outcomes(self.next_states, self.probabilities, self.rewards)


@checked
def _build(
    next_states: Array, given: Array, rewards: Array, masks: Masks
) -> tuple[tuple, list[Fault]]:
    states, _, count = given.shape
    probabilities, rows = normalised(given, jnp.arange(count) == 0)
    masks, faults = masks.completed(~ruled_out(rewards, probabilities, rows), given.dtype)
    rewards, reward_faults = cleaned_rewards("rewards", rewards, masks.used)
    outside = (next_states < 0) | (next_states >= states)
    wrong = outside & (given > 0)
    message = f"next_states holds {{value}} {AT_PAIR}, outside 0..{states - 1}."
    value = jnp.where(wrong, next_states, jnp.iinfo(jnp.int32).min).max(-1)
    faults += rows.faults(f"probabilities {AT_PAIR}", PAIR, masks.used, MASK_ADVICE)
    faults += [Fault(masks.used & wrong.any(-1), message, PAIR, value=value), *reward_faults]
    kernel = SparseKernel(rows.terms, jnp.where(outside, 0, next_states).T, probabilities.T)
    return (kernel, rewards, masks), faults
