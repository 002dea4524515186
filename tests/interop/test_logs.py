from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import rlcontrol as rl
from tests import oracles

PATH, KEY = Path(__file__).parents[1] / "data" / "log.csv", jax.random.key(0)
TEXT = PATH.read_text()


def read(text, folder, **options):
    (folder / "log.csv").write_bytes(text.encode())
    return rl.from_log(folder / "log.csv", **options)


def test_frequencies_masks_and_labels(tmp_path):
    model = rl.from_log(PATH)
    assert model.state_labels == ("new", "worn", "(end)") and model.action_labels == ("fix", "run")
    assert model.visits.tolist() == [[0, 5], [2, 1], [0, 0]] and not model.allowed[0, 0]
    np.testing.assert_allclose(model.to_dense().transitions[0, 1], [0.4, 0.6, 0])
    np.testing.assert_allclose(rl.q_values(model, rl.Discounted(0), np.zeros(3))[:2, 1], [5, 0.75])
    assert model.initial.tolist() == [1, 0, 0] and eqx.tree_equal(
        rl.from_log(pd.read_csv(PATH)), model
    )
    rl.save(tmp_path / "model.npz", model)
    assert eqx.tree_equal(rl.load(tmp_path / "model.npz"), model)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "sep=;\n" + TEXT.replace(",", ";").replace(".", ",").replace("-1200", "-1.200"),
        "Machine log, week 3\n\n" + TEXT.replace("\n", "\n,,,,,\n\n"),
        TEXT.replace("next_state", "Next State")
        .replace("reward", "REWARD")
        .replace("false", "FALSE"),
        TEXT.replace(",", "\t"),
        TEXT.replace(",", ";").replace(".", ",").replace("-1200", "-1\u202f200"),
        TEXT.replace(",", ", ").replace("broken", ""),
    ],
)
def test_a_log_as_people_save_it(text, tmp_path):
    assert eqx.tree_equal(read(text, tmp_path), rl.from_log(PATH))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("5.5", "5,5"), "Line 2.*7 cells"),
        (TEXT.replace("0.75", "n/a"), "Line 6: reward is 'n/a'"),
        (TEXT.replace("2,worn", "2,Worn"), "'worn' and 'Worn' differ only in letter case"),
        (TEXT.replace("reward", "profit"), "no column 'reward'.*reward="),
        (TEXT.replace("true", "maybe"), "Line 6: terminated"),
        (TEXT.replace("true", "false"), r"\['broken'\] but never leaves.*terminal="),
        ("s;a;r;next state\n0;0;1,250;0", "fraction or a number of thousands"),
        (TEXT.splitlines()[0], "no rows"),
        ("", "no column 'state'"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(text, tmp_path)


def test_the_options_that_messages_suggest_work(tmp_path):
    text = TEXT.replace("2,worn", "2,Worn").replace("reward", "profit").replace("true", "false")
    model = read(
        text, tmp_path, ignore_case=True, reward="profit", terminal=["broken"], initial="worn"
    )
    assert model.terminal.tolist() == [True, False, False] and model.initial.tolist() == [0, 0, 1]
    assert read("s;a;r;next state\n0;0;1,250;0", tmp_path, decimal=",").rewards.item() == 1.25


def steps_of(seen):
    states = np.asarray(seen.states)
    steps = {
        "state": states[:, :-1],
        "action": seen.actions,
        "reward": seen.rewards,
        "next_state": states[:, 1:],
    }
    return {
        name: np.ravel(x)
        for name, x in (steps | {"episode": np.indices(seen.actions.shape)[0]}).items()
    }


def test_the_interval_for_a_mean_is_the_normal_one():
    rewards, none = np.random.default_rng(0).normal(size=400), np.zeros(400, int)
    model = rl.from_log({"state": none, "action": none, "reward": rewards, "next_state": none})
    low, estimate, high = rl.value_interval(model, [0], rl.FiniteHorizon(1), draws=4000, key=KEY)
    np.testing.assert_allclose(
        [low, estimate, high],
        rewards.mean() + np.array([-1, 0, 1]) * 1.645 * rewards.std() / 20,
        atol=0.007,
    )


def test_intervals_cover_the_truth_and_a_plan_s_flattery_is_taken_off():
    rng, once, covered, bias = np.random.default_rng(0), rl.FiniteHorizon(1), [], []
    actions = np.arange(400) % 8
    for seed in range(40):
        model = rl.from_log(
            {
                "state": 0 * actions,
                "action": actions,
                "reward": rng.choice([-1, 1], 400),
                "next_state": 0 * actions,
            }
        )
        low, _, high = rl.value_interval(model, [0], once, draws=300, key=jax.random.key(seed))
        covered.append(low <= 0 <= high)
        bias.append(
            [
                rl.solve(model, once).values[0, 0],
                rl.value_interval(model, None, once, draws=300, key=KEY).estimate,
            ]
        )
    assert abs(np.mean(covered) - 0.9) < 3 * 0.3 / 40**0.5
    assert np.mean(bias, 0)[1] < 0.6 * np.mean(bias, 0)[0]


def test_td_on_a_log_gives_the_log_s_model_at_zero_and_its_mean_returns_at_one():
    year = rl.FiniteHorizon(6)
    seen = rl.simulate(
        rl.MDP(*oracles.random_arrays(0), initial=0), np.zeros(5, int), year, episodes=50, key=KEY
    )
    truth = rl.solve(rl.from_log(steps_of(seen)), rl.Discounted(0.9)).values
    np.testing.assert_allclose(
        rl.td_lambda_from_log(steps_of(seen), rl.Discounted(0.9), trace_decay=0).values,
        truth,
        atol=1e-4,
    )
    np.testing.assert_allclose(
        rl.td_lambda_from_log(steps_of(seen), year, trace_decay=1).values[0, 0],
        seen.returns.mean(),
        atol=1e-5,
    )
    with pytest.raises(ValueError, match="cut at time 6"):
        rl.td_lambda_from_log(steps_of(seen), rl.FiniteHorizon(7))


def test_rows_that_pad_an_ended_episode_are_no_new_episodes():
    leaky = rl.MDP([[[1, 0]], [[0.5, 0.5]]], [[0], [1]], terminal=[True, False], initial=1)
    seen = rl.simulate(leaky, [0, 0], rl.FiniteHorizon(20), episodes=50, key=KEY)
    steps = steps_of(seen) | {"done": np.ravel(seen.terminated)}
    unnamed = {name: column for name, column in steps.items() if name != "episode"}
    for source in (seen, steps, unnamed):
        model = rl.from_log(source)
        assert model.initial.tolist() == [0, 1, 0] and model.visits.sum() == seen.returns.sum()
        value = rl.solve(model, rl.TotalReward()).values[1]
        np.testing.assert_allclose(value, seen.returns.mean(), rtol=1e-5)
    pulls = {"state": [0] * 4, "action": [0] * 4, "reward": [1, 0, 0, 1], "next_state": [0] * 4}
    assert rl.from_log(pulls | {"done": [1] * 4}).visits.sum() == 4
    with pytest.raises(ValueError, match=r"Row 3: episode is '7'.*has terminated"):
        rl.from_log(pulls | {"done": [1] * 4, "episode": [7] * 4})


def test_a_plan_with_no_choice_has_no_flattery_and_keeps_its_skew():
    none, once = [0] * 40, rl.FiniteHorizon(1)
    model = rl.from_log(
        {"state": none, "action": none, "reward": [1, *none[1:]], "next_state": none}
    )
    # The posterior of the chance is Beta(1, 39).
    low, high = 1 - np.array([0.75, 0.25]) ** (1 / 39)
    found = rl.value_interval(model, None, once, coverage=0.5, draws=10_000, key=KEY)
    np.testing.assert_allclose(found, [low, 1 / 40, high], rtol=4 * 0.02)
