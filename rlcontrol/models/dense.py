"""The dense model."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rlcontrol.core.arithmetic import sum_and_size
from rlcontrol.core.arrays import as_floats, float_dtype, take
from rlcontrol.core.checks import Fault, checked
from rlcontrol.core.labels import Labels
from rlcontrol.models.base import AbstractStationaryModel, Outcomes
from rlcontrol.models.kernels import DenseKernel, Table
from rlcontrol.models.validation import (
    AT_PAIR,
    MASK_ADVICE,
    PAIR,
    ROW_TOLERANCE,
    Masks,
    cleaned_rewards,
    normalised,
    ruled_out,
)


class MDP(AbstractStationaryModel):
    """A Markov decision process with all its probabilities in one array.

    Args:
        transitions: P[state, action, next state]. Rows that miss 1 by up to 1e-4 are normalised.
        rewards: r[state, action] or r[state, action, next state]; -inf forbids the action.
        allowed: A boolean mask [state, action].
        terminal: A boolean mask [state]. Such a state is never left and earns no running reward.
        initial: A state, or a distribution; by default uniform over those that are not terminal.
        state_labels: A name for each state, shown in errors and results.
        action_labels: The same for actions.

    Example:
        >>> machine = rl.MDP([[[0.9, 0.1], [1, 0]], [[0, 1], [1, 0]]], [[5, -1], [0, -4]])
        >>> rl.solve(machine, rl.Discounted(0.9)).policy.tolist()
        [0, 1]
    """

    transitions: Float[Array, "S A S"]
    rewards: Float[Array, "S A"] | Float[Array, "S A S"]
    allowed: Bool[Array, "S A"]
    terminal: Bool[Array, " S"]
    initial: Float[Array, " S"]
    labels: Labels
    terms: Array

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        *,
        allowed: Any = None,
        terminal: Any = None,
        initial: Any = None,
        state_labels: Any = None,
        action_labels: Any = None,
    ) -> None:
        dtype = float_dtype(transitions, rewards)
        transitions = as_floats("transitions", transitions, dtype)
        rewards = as_floats("rewards", rewards, dtype)
        _check_shapes(transitions.shape, rewards.shape)
        masks = Masks.given(
            transitions.shape[:2], dtype, allowed, terminal, initial, state_labels, action_labels
        )
        self.transitions, self.rewards, masks, self.terms = _build(transitions, rewards, masks)
        self.allowed, self.terminal, self.initial, self.labels = masks

    @property
    def kernel(self) -> DenseKernel:
        return DenseKernel(self.terms, self.transitions)

    def mean_rewards(self) -> tuple[Table, Table | None]:
        return mean_over_outcomes(self.transitions, self.rewards)

    def outcome_rows(self) -> Float[Array, "S A S"]:
        return self.transitions

    def outcome(self, state: Array, action: Array, index: Array) -> tuple[Array, Array]:
        return index, take(self.rewards, *(state, action, index)[: self.rewards.ndim])

    def outcomes(self) -> Outcomes:
        shape = self.transitions.shape
        return Outcomes(
            jnp.broadcast_to(jnp.arange(shape[-1], dtype=jnp.int32), shape),
            self.transitions,
            self.rewards,
        )

    @property
    def num_outcomes(self) -> int:
        return self.num_states

    def to_dense(self) -> "MDP":
        return self


def mean_over_outcomes(probabilities: Array, rewards: Array) -> tuple[Array, Array | None]:
    if rewards.ndim < probabilities.ndim:
        return rewards, None
    return sum_and_size(probabilities * rewards)


def _check_shapes(transitions: tuple[int, ...], rewards: tuple[int, ...]) -> None:
    if len(transitions) != 3 or transitions[0] != transitions[2] or 0 in transitions:
        hint = ""
        if len(transitions) > 3:
            hint = " For a batch of models, use jax.vmap(MDP); for one per step, TimeVarying."
        elif len(transitions) == 2:
            hint = " For a chain without actions, pass transitions[:, None, :]."
        elif len(transitions) == 3 and transitions[1] == transitions[2]:
            hint = " This looks like [A, S, S] order: pass transitions.transpose(1, 0, 2)."
        elif len(transitions) == 3 and transitions[0] == transitions[1]:
            hint = " This looks like [S, S, A] order: pass transitions.transpose(0, 2, 1)."
        raise ValueError(
            f"transitions must be [S, A, S] (state, action, next state), got shape "
            f"{transitions}.{hint}"
        )
    if rewards not in (transitions[:2], transitions):
        hint = " Its first two axes look swapped." if rewards[:2] == transitions[1::-1] else ""
        raise ValueError(
            f"rewards must be [S, A] = {transitions[:2]} or [S, A, S] = {transitions}, got shape "
            f"{rewards}.{hint}"
        )


@checked
def _build(given: Array, rewards: Array, masks: Masks) -> tuple[tuple, list[Fault]]:
    states = len(given)
    # The stored rows depend on neither rewards nor `allowed`, so a batch of those shares them.
    stay = jnp.eye(states, dtype=given.dtype)[:, None]
    transitions, rows = normalised(given, stay, masks.ends(states)[:, None])
    masks, mask_faults = masks.completed(~ruled_out(rewards, transitions, rows), given.dtype)
    rewards, reward_faults = cleaned_rewards("rewards", rewards, masks.used)
    by_column = (jnp.abs(given[:, :, jnp.array([0, -1])].sum(0) - 1) <= ROW_TOLERANCE).all()
    transposed = Fault(
        masks.used & (jnp.abs(rows.sums - 1) > ROW_TOLERANCE) & by_column,
        f"transitions {AT_PAIR}: the row's probabilities sum to {{value:.6g}}, not 1, but columns "
        f"along the first axis do. If that is the next state, pass transitions.transpose(2, 1, 0).",
        PAIR,
        value=rows.sums,
    )
    row_faults = rows.faults(f"transitions {AT_PAIR}", PAIR, masks.used, MASK_ADVICE)
    faults = [*mask_faults, transposed, *row_faults, *reward_faults]
    return (transitions, rewards, masks, rows.terms), faults
