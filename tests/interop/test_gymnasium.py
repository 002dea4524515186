import types

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rlcontrol as rl
from tests.planning.test_cases import CASES


@pytest.mark.parametrize(
    ("name", "objective", "expected"),
    [
        ("FrozenLake-v1", rl.Discounted(0.99), 0.5420),
        ("FrozenLake-v1", rl.FiniteHorizon(100), 0.7442),
        ("FrozenLake-v1", rl.TotalReward(), 0.8235),
        ("CliffWalking-v1", rl.Discounted(0.99), -12.2479),
        ("Taxi-v4", rl.Discounted(0.99), 6.3275),
    ],
)
def test_known_values(name, objective, expected):
    model = rl.from_gymnasium(gymnasium.make(name))
    value = model.initial @ np.atleast_2d(rl.solve(model, objective).values)[0]
    np.testing.assert_allclose(value, expected, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if "gym_table" in CASES[name]])
def test_repeated_outcomes_add_and_the_flag_ends_the_episode(name):
    table, truth = CASES[name]["gym_table"], CASES[name]["expect"]["values"]
    values = rl.solve(rl.from_gymnasium(types.SimpleNamespace(P=table)), rl.Discounted(0.9)).values
    np.testing.assert_allclose(values, [*truth[: len(table)], 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gymnasium.make("CartPole-v1"), "table P"),
        (
            lambda: gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), abs),
            "TransformReward",
        ),
    ],
)
def test_what_the_table_does_not_describe_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        rl.from_gymnasium(make())


@pytest.mark.parametrize(
    "build",
    [
        rl.problems.windy_cliff,
        rl.problems.gambler,
        rl.problems.energy_storage,
        lambda: rl.TimeVarying(lambda t, _: rl.problems.bike_stock(3, price=9.0 + t), 4),
    ],
)
def test_models_pass_check_env(build):
    env = rl.to_gymnasium(build())
    check_env(env, skip_render_check=True)
    assert env.reset(seed=0)[1]["action_mask"].any()


def test_the_environment_earns_the_model_s_value():
    shop = rl.problems.bike_stock(4, fixed_cost=0.0)
    best = rl.solve(shop, rl.FiniteHorizon(3))
    env = rl.to_gymnasium(shop, horizon=3)
    returns = np.zeros(1000)
    for episode in range(1000):
        state, _ = env.reset(seed=episode)
        for t, actions in enumerate(np.asarray(best.policy)):
            state, reward, _, truncated, _ = env.step(actions[state])
            returns[episode] += reward
            assert truncated == (t == 2)
    assert abs(returns.mean() - best.values[0, 0]) < 4 * returns.std() / 1000**0.5
