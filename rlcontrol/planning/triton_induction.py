# pyright: reportMissingImports=false, reportArgumentType=false
"""Backward induction in Triton: one program per model, which it keeps in registers throughout.

This repeats `Lookahead` and `Greedy`, and is tested against them.
"""

import triton
import triton.language as tl


@triton.jit
def induction(
    transitions: tl.tensor,
    rewards: tl.tensor,
    terminal: tl.tensor,
    final: tl.tensor,
    discount: tl.tensor,
    values_out: tl.tensor,
    policy_out: tl.tensor,
    states: tl.constexpr,
    actions: tl.constexpr,
    horizon: tl.constexpr,
    padded_states: tl.constexpr,
    padded_actions: tl.constexpr,
    shared_transitions: tl.constexpr,
    tie: tl.constexpr,
) -> None:
    # Offsets into a large batch pass 2³¹.
    member = tl.program_id(0).to(tl.int64)
    state, action = tl.arange(0, padded_states), tl.arange(0, padded_actions)
    is_state, is_action = state < states, action < actions
    is_pair = is_state[:, None] & is_action[None, :]
    if not shared_transitions:
        transitions += member * (states * actions * states)
    rows = (state[:, None] * actions + action[None, :]) * states
    chances = tl.load(
        transitions + rows[:, :, None] + state[None, None, :],
        mask=is_pair[:, :, None] & is_state[None, None, :],
        other=0,
    )
    places = member * (actions * states) + action[None, :] * states + state[:, None]
    paid = tl.load(rewards + places, mask=is_pair, other=0)
    # A padded state keeps finite values, since the zeros that lead to it would not cancel others.
    paid = tl.where(is_action[None, :], paid, float("-inf"))
    ends = tl.load(terminal + member * states + state, mask=is_state, other=0) != 0
    values = tl.load(final + member * states + state, mask=is_state, other=0)
    gamma = tl.load(discount + member)
    for done in range(horizon):
        expected = tl.sum(chances * values[None, None, :], 2)
        q = paid + gamma * tl.where(ends[:, None], values[:, None], expected)
        values = tl.max(q, 1)
        enough = values - tie * tl.abs(values)
        lowest = tl.min(tl.where(q >= enough[:, None], action[None, :], actions - 1), 1)
        row = (member * horizon + (horizon - 1 - done)) * states + state
        tl.store(values_out + row, values, mask=is_state)
        tl.store(policy_out + row, lowest, mask=is_state)
