import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rlcontrol as rl
from tests import oracles

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("rewards", "values", "terminated", "expected"),
    [
        ([0, 0, 1], [0, 0, 0, 0], [False, False, True], [0.2025, 0.45, 1]),
        ([1], [0, 10], [False], [10]),
        ([1], [0, 10], [True], [1]),
        ([1, 2, np.nan], [0, 0, np.nan, np.nan], [False, True, False], [1.9, 2, 0]),
    ],
)
def test_lambda_returns(rewards, values, terminated, expected):
    found = rl.lambda_returns(rewards, values, terminated, discount=0.9, trace_decay=0.5)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_one_episode_per_round_follows_the_rule(dtype):
    rewards, final = np.array([1.0, -2.0, 0.5]), np.array([3.0, 0.0, 7.0])
    ring = rl.MDP(np.roll(np.eye(3), 1, 1)[:, None], rewards[:, None], initial=0)
    objective = rl.FiniteHorizon(5, terminal_reward=final, discount=0.9)
    fit = rl.td_lambda(
        ring,
        [0, 0, 0],
        objective,
        trace_decay=0.5,
        episodes=1,
        updates=3,
        key=KEY,
        learning_rate=0.3,
    )
    times, along = np.arange(6), np.array([0, 0, 0, 0, 0, final[2]])
    for _ in range(3):
        errors = rewards[times[:-1] % 3] + 0.9 * along[1:] - along[:-1]
        along[:-1] += 0.3 * np.array([errors[t:] @ 0.45 ** times[: 5 - t] for t in range(5)])
    np.testing.assert_allclose(fit.values[times, times % 3], along, rtol=50 * np.finfo(dtype).eps)
    assert fit.values.dtype == dtype and fit.visits.sum() == 15


@pytest.mark.parametrize("episodes", [1, 1_000_000])
def test_episodes_that_meet_move_an_entry_by_their_mean(episodes):
    fit = rl.td_lambda(
        rl.MDP([[[1]]], [[1]]),
        [0],
        rl.FiniteHorizon(1),
        trace_decay=0.5,
        episodes=episodes,
        updates=10,
        key=KEY,
        learning_rate=0.1,
    )
    np.testing.assert_allclose(fit.history, 1 - 0.9 ** np.arange(1, 11), rtol=1e-6)


@pytest.mark.parametrize("episodes", [1, 8])
def test_returning_to_a_state_brings_no_bias(episodes):
    model = rl.MDP([[[0.9, 0.1]], [[0, 1]]], [[1], [0]], terminal=[False, True])

    def estimate(decay, key):
        return rl.td_lambda(
            model,
            [0, 0],
            rl.Discounted(0.99),
            trace_decay=decay,
            episodes=episodes,
            updates=2000,
            key=key,
        ).values[0]

    found = jax.vmap(jax.vmap(estimate, (None, 0)), (0, None))(
        jnp.array([0, 0.5, 1]), jax.random.split(KEY, 16)
    )
    standard_errors = found.std(1, ddof=1) / 4
    assert (standard_errors < 0.2).all() and (
        abs(found.mean(1) - 1 / 0.109) < 4 * standard_errors
    ).all()


@pytest.mark.parametrize("problem", ["bike_stock", "windy_cliff"])
@pytest.mark.parametrize("objective", [rl.FiniteHorizon(52), rl.Discounted(0.9)])
def test_the_default_rate_gets_within_one_percent(problem, objective):
    model = getattr(rl.problems, problem)()
    best = rl.solve(model, objective)
    exact = model.initial @ np.atleast_2d(best.values)[0]
    for decay in (0, 0.8, 1):
        fit = rl.td_lambda(
            model, best.policy, objective, trace_decay=decay, episodes=4096, updates=500, key=KEY
        )
        assert abs(fit.history[-1] / exact - 1) < 0.01


def small_run(objective=None, scale=1, **options):
    p, r = oracles.random_arrays(0)
    options = {"trace_decay": 0.5, "episodes": 16, "updates": 20, "key": KEY} | options
    return rl.td_lambda(
        rl.MDP(p, r * scale), np.full((5, 3), 1 / 3), objective or rl.Discounted(0.5), **options
    )


def test_resuming_and_tracing_change_no_bit():
    whole, resumed = small_run(), small_run(updates=13, resume=small_run(updates=7))
    np.testing.assert_array_equal(resumed.values, whole.values)
    np.testing.assert_array_equal(resumed.history, whole.history[7:])
    np.testing.assert_array_equal(
        jax.jit(lambda key: small_run(key=key).history)(KEY), whole.history
    )
    for change in (
        {"objective": rl.FiniteHorizon(3)},
        {"objective": rl.Discounted(0.6)},
        {"scale": 1.01},
    ):
        with pytest.raises(ValueError, match="another learner, model, policy or objective"):
            small_run(resume=whole, **change)


def test_start_sets_the_first_estimates():
    np.testing.assert_array_equal(
        small_run(start=np.arange(5), learning_rate=0).values, np.arange(5)
    )


def test_the_unit_of_the_rewards_does_not_matter():
    np.testing.assert_allclose(small_run(scale=1e-12).values * 1e12, small_run().values, atol=1e-5)


def test_rates_can_be_numbers_schedules_or_by_visits_and_can_be_swept():
    constant = small_run(learning_rate=0.25).values
    swept = jax.vmap(lambda x: small_run(learning_rate=optax.constant_schedule(x)).values)(
        jnp.array([0.25, 0.5])
    )
    np.testing.assert_allclose(swept[0], constant, atol=1e-6)
    np.testing.assert_allclose(
        small_run(learning_rate=rl.ByVisits(lambda k: 0.25)).values, constant, atol=1e-6
    )
    assert not np.allclose(swept[1], constant)


def test_record_and_progress(capsys):
    fit = small_run(record=lambda state: {"all": state.values}, progress=True)
    np.testing.assert_array_equal(fit.history["all"][-1], fit.values)
    assert "20/20" in capsys.readouterr().err
    small_run()
    assert not capsys.readouterr().err


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match=r"trace_decay must be between 0 and 1, got 1\.5"):
        small_run(trace_decay=1.5)
    with pytest.raises(ValueError, match="key must be a JAX key"):
        small_run(key=0)
    with pytest.raises(rl.ConvergenceError, match="diverged"):
        small_run(learning_rate=lambda round: 2.5)
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda scale: small_run(scale=scale).values[0])(1.0)
