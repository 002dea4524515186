"""Small models on which solvers go wrong, with answers from rational arithmetic."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import rlcontrol as rl

LINES = (Path(__file__).parents[1] / "data" / "small_mdps.jsonl").read_text().splitlines()
CASES = {case["name"]: case for case in map(json.loads, LINES)}
MESSAGES = {
    "discount_one_no_exit": "below 1.*FiniteHorizon, TotalReward or AverageReward",
    "discount_above_one": "discount.*1.01",
    "no_allowed_action": "state 1 has no allowed action",
    "zero_row_unmasked": "state 1, action 1.*sum to 0.*allowed=.*terminal=",
    "nan_reward": "rewards.*NaN.*state 1, action 1",
    "pos_inf_reward": r"rewards.*\+inf.*state 1, action 1",
    "row_sum_too_big": "state 0, action 1.*sum to 1.1",
    "wrong_axis_order": r"\[S, A, S\].*\(2, 3, 3\).*\[A, S, S\]",
    "total_unbounded": "unbounded at state 0",
    "column_stochastic": "not 1, but columns along the first axis do",
}


def solve(case, dtype):
    stored = int if case.get("dtype") == "int64" else dtype
    arrays = (np.array(case[name], float).astype(stored) for name in ("transitions", "rewards"))
    model = rl.MDP(*arrays, allowed=case.get("allowed"), terminal=case.get("terminal"))
    if case["objective"] in ("total", "average"):
        return rl.solve(
            model, rl.TotalReward() if case["objective"] == "total" else rl.AverageReward()
        )
    if case["objective"] == "discounted":
        return rl.solve(model, rl.Discounted(case["discount"]))
    return rl.solve(
        model, rl.FiniteHorizon(case["horizon"], terminal_reward=case.get("terminal_reward"))
    )


@pytest.mark.parametrize("name", [name for name in CASES if "error" not in CASES[name]["expect"]])
def test_known_answer(name, dtype):
    case, expect = CASES[name], CASES[name]["expect"]
    best = jax.tree.map(np.asarray, solve(case, dtype))
    found = best.gain if "gain" in expect else best.values
    if case["objective"] == "finite" and "values_by_time" not in expect:
        found = found[0]
    truth = np.array(expect.get("values_by_time", expect.get("values", expect.get("gain"))), float)
    share = 1e-5 if dtype == np.float32 else 1e-7 if "rounds_to_one" in name else 1e-9
    assert best.values.dtype == dtype and best.converged
    np.testing.assert_allclose(
        found, truth, rtol=0, atol=share * np.abs(truth[np.isfinite(truth)]).max()
    )
    if name == "reward_offset_1e9" and dtype == np.float32:
        return  # Its rewards are all one float32 number.
    optimal = expect.get("optimal_actions_by_time", [expect.get("optimal_actions")])
    for actions, choices in zip(np.atleast_2d(best.policy), optimal, strict=False):
        assert actions.tolist() == [min(tied) for tied in choices]


@pytest.mark.parametrize("name", [name for name in CASES if "error" in CASES[name]["expect"]])
def test_known_error(name, dtype):
    with pytest.raises(ValueError, match=MESSAGES[name]):
        solve(CASES[name], dtype)
