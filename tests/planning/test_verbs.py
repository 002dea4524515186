import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import rlcontrol as rl
from tests import oracles

P, R = oracles.random_arrays(0)
OBJECTIVES = [rl.FiniteHorizon(4), rl.Discounted(0.9)]


def test_discounted_values_solve_the_linear_program(x64):
    rows = (0.9 * P - np.eye(5)[:, None]).reshape(15, 5)
    truth = linprog(np.ones(5), rows, -R.ravel(), bounds=(None, None)).x
    np.testing.assert_allclose(rl.solve(rl.MDP(P, R), rl.Discounted(0.9)).values, truth, atol=1e-8)


def test_the_finite_optimum_is_the_best_of_all_policies():
    p, r = oracles.random_arrays(1, 3, 2)
    model, objective = rl.MDP(p, r), rl.FiniteHorizon(3, terminal_reward=[1, -2, 3], discount=0.8)
    policies = np.array(list(itertools.product(range(2), repeat=9))).reshape(-1, 3, 3)
    truth = [
        oracles.backward_induction(p, r, 3, 0.8, [1, -2, 3], np.eye(2)[x])[0] for x in policies
    ]
    found = jax.vmap(lambda policy: rl.evaluate(model, policy, objective))(policies)
    np.testing.assert_allclose(found.values[:, 0], np.array(truth, float), atol=1e-5)
    np.testing.assert_allclose(
        rl.solve(model, objective).values[0], np.max(truth, 0).astype(float), atol=1e-5
    )


@pytest.mark.parametrize("shape", [(5,), (200, 5)])
def test_randomised_policies_over_a_long_horizon(shape):
    weights = np.random.default_rng(0).dirichlet(np.ones(3), shape)
    truth = oracles.backward_induction(P, R, 200, policy=np.broadcast_to(weights, (200, 5, 3)))
    found = rl.evaluate(rl.MDP(P, R), weights, rl.FiniteHorizon(200))
    assert np.abs(np.asarray(found.values) - truth).max() <= 1e-5 * np.abs(truth).max()
    assert found.policy.shape == weights.shape


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_q_values_give_back_the_values_and_the_soft_policy(objective):
    allowed = np.arange(15).reshape(5, 3) % 4 > 0
    model = rl.MDP(P, R, allowed=allowed)
    best, soft = rl.solve(model, objective), rl.solve(model, objective, temperature=0.5)
    q = rl.q_values(model, objective, best.values)
    assert (np.isneginf(q) == ~allowed).all()
    np.testing.assert_allclose(q.max(-1), best.values[: len(q)], atol=1e-4)
    np.testing.assert_array_equal(q.argmax(-1), best.policy)
    gibbs = jax.nn.softmax(rl.q_values(model, objective, soft.values) / 0.5)
    np.testing.assert_allclose(soft.policy, gibbs, atol=1e-4)


def test_a_terminal_state_earns_only_its_terminal_reward():
    model = rl.MDP(P, R, terminal=np.arange(5) == 2)
    objective = rl.FiniteHorizon(3, terminal_reward=np.full(5, 8), discount=0.5)
    assert rl.solve(model, objective, temperature=1.0).values[:, 2].tolist() == [1, 2, 4, 8]
    assert rl.solve(model, rl.Discounted(0.9), temperature=1.0).values[2] == 0


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_lowest_of_many_tied_actions_wins(objective):
    rewards = np.tile(np.arange(40) >= 7, (5, 1))
    assert (rl.solve(rl.MDP(P[:, [0] * 40], rewards), objective).policy == 7).all()


def test_results_keep_a_float32_model_in_float32_when_x64_is_on(x64):
    model = rl.MDP(P.astype(np.float32), R.astype(np.float32))
    for objective in OBJECTIVES:
        assert rl.solve(model, objective, temperature=0.1).values.dtype == np.float32


def test_new_numbers_do_not_recompile(caplog):
    def run(seed, discount, price):
        model = rl.MDP(*oracles.random_arrays(seed))
        best = rl.solve(model, rl.Discounted(discount), tol=discount)
        rl.evaluate(model, best.policy, rl.FiniteHorizon(4, discount=discount))
        season = rl.TimeVarying(
            lambda t, p: rl.problems.bike_stock(3, price=p + t), 4, params=price
        )
        rl.solve(season, rl.FiniteHorizon(4))

    run(0, 0.9, 9.0)
    with jax.log_compiles():
        run(1, 0.5, 7.0)
    assert not [line for line in caplog.messages if "Compiling" in line]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 0, 3, 0, 0], "action 3 in state 2, outside 0..2"),
        ([0, 0, 2**32, 0, 0], "state 2, outside"),
        ([0, -1, 0, 0, 0], "action -1 in state 1"),
        ([0, 0, 0, 0, 1], "action 1 in state 4, where it is not allowed"),
        ([[0] * 5] * 3 + [[0, 0, 0, 0, 1]], "at time 3 in state 4"),
        (np.full((5, 3), 1 / 3), "action 1 in state 4, where it is not allowed"),
        (np.full((5, 3), 0.5), "state 0.*sum to 1.5"),
        (np.full((4, 5, 3), np.nan), "time 0 in state 0.*NaN"),
        (np.zeros(5), "float64 of shape.*dtype decides"),
        (np.zeros((5, 3), int), "dtype decides"),
        (np.zeros((5, 3), bool), "got bool"),
    ],
)
def test_bad_policies_are_refused(policy, message):
    model = rl.MDP(P, R, allowed=np.arange(15).reshape(5, 3) != 13)
    with pytest.raises(ValueError, match=message):
        rl.evaluate(model, policy, rl.FiniteHorizon(4))


def test_what_a_policy_holds_for_a_terminal_state_is_ignored():
    model, weights = rl.MDP(P, R, terminal=np.arange(5) == 0), np.full((5, 3), 1 / 3)
    expected = rl.evaluate(model, weights, rl.Discounted(0.9)).values
    weights[0] = np.nan
    np.testing.assert_array_equal(rl.evaluate(model, weights, rl.Discounted(0.9)).values, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: rl.solve(m, 0.9), "objective must be"),
        (lambda m: rl.solve(rl.stack([m, m]), rl.Discounted(0.9)), "batch of models.*vmap"),
        (lambda m: rl.solve(m, rl.Discounted([0.5, 0.9])), "batch of discounts"),
        (lambda m: rl.solve(m, rl.Discounted(0.9), temperature=0), "temperature must be positive"),
        (lambda m: rl.solve(m, rl.Discounted(0.9), tol=-1), "tol must be positive"),
        (lambda m: rl.solve(m, rl.Discounted(0.9), method="vi"), "ValueIteration"),
        (lambda m: rl.solve(m, rl.Discounted(0.9), start=[np.nan] * 5), "start must be finite"),
        (lambda m: rl.solve(m, rl.FiniteHorizon(3), method=rl.ValueIteration()), "no meaning"),
        (
            lambda m: rl.solve(m, rl.FiniteHorizon(3, terminal_reward=[1, 2])),
            r"terminal_reward.*\(5,\)",
        ),
        (lambda m: rl.solve(m, rl.FiniteHorizon(10**12)), "would take.*GB"),
        (lambda m: rl.FiniteHorizon(2.5), "horizon must be an integer"),
        (lambda m: rl.FiniteHorizon(2, terminal_reward=[0, -np.inf]), "-inf at state 1"),
        (lambda m: rl.Discounted(np.nan), "got nan"),
        (lambda m: rl.q_values(m, rl.FiniteHorizon(3), jnp.zeros(5)), r"\[T \+ 1, S\]"),
        (lambda m: rl.evaluate(m, rl.solve(m, OBJECTIVES[1]), OBJECTIVES[1]), r"pass its \.policy"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(rl.MDP(P, R))
