"""`error_bound` covers the true error, and float32 is accurate, on awkward models."""

import jax
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles


def assert_covers(solution, truth, accuracy=1.0):
    error, scale = np.abs(np.asarray(solution.values) - truth).max(), np.abs(truth).max()
    assert solution.converged
    assert error <= float(solution.error_bound) <= 1e-2 * scale
    assert error <= accuracy * scale * (1e-5 if solution.values.dtype == np.float32 else 1e-10)


def examples(dtype, repeats=1):
    rng = np.random.default_rng(0)
    for kind in oracles.KINDS * repeats:
        p, r, terminal = oracles.awkward_model(kind, rng, dtype=dtype)
        yield rl.MDP(p, r, terminal=terminal), *oracles.exact_parts(p, r, terminal), terminal, rng


@pytest.mark.parametrize("method", [None, rl.PolicyIteration(), rl.ValueIteration()])
def test_discounted_optimum_and_its_policy(dtype, method):
    for model, p, r, _, _ in examples(dtype, 3):
        for discount in (0.5, 0.99, 0.999 if isinstance(method, rl.ValueIteration) else 0.9999):
            best = rl.solve(model, rl.Discounted(discount), method=method)
            truth = oracles.optimal_values(p, r, discount)
            assert_covers(best, truth)
            earned = oracles.policy_values(p, r, discount, np.eye(3)[best.policy])
            assert np.abs(earned - truth).max() <= 2 * float(best.error_bound)


def test_discounted_randomised_policy(dtype):
    for model, p, r, _, rng in examples(dtype, 2):
        weights = rng.dirichlet(np.ones(3), 12).astype(dtype)
        for discount in (0.9, 0.9999):
            found = rl.evaluate(model, weights, rl.Discounted(discount))
            assert_covers(found, oracles.policy_values(p, r, discount, weights))


def test_soft_optimum(dtype):
    for model, p, r, terminal, _ in examples(dtype):
        soft = {"temperature": float(np.float32(np.median(np.abs(r)) / 10)), "terminal": terminal}
        found = rl.solve(model, rl.Discounted(0.9999), temperature=soft["temperature"])
        assert_covers(found, oracles.optimal_values(p, r, 0.9999, **soft))
        found = rl.solve(model, rl.FiniteHorizon(300), temperature=soft["temperature"])
        assert_covers(found, oracles.backward_induction(p, r, 300, **soft))


@pytest.mark.parametrize("horizon", [100, 5000])
def test_finite_horizon(dtype, horizon):
    for model, p, r, _, rng in examples(dtype):
        final = (rng.normal(size=12) * float(np.median(np.abs(r)))).astype(dtype)
        discount = rng.choice([1, 0.9999, 0.9])
        found = rl.solve(model, rl.FiniteHorizon(horizon, terminal_reward=final, discount=discount))
        assert_covers(found, oracles.backward_induction(p, r, horizon, discount, final))


def test_a_bad_warm_start_costs_no_accuracy_and_a_good_one_saves_steps():
    for model, p, r, _, rng in examples(np.float32):
        objective, truth = rl.Discounted(0.99), oracles.optimal_values(p, r, 0.99)
        far = rl.solve(
            model, objective, start=rng.normal(size=12) * 1e4 * float(np.abs(truth).max())
        )
        assert_covers(far, truth)
        assert rl.solve(model, objective, start=far).steps < far.steps


def test_an_episodic_problem_is_proved_far_beyond_the_uniform_bound():
    cliff = rl.problems.windy_cliff(step_cost=0.01)
    p, r = oracles.exact_parts(cliff.transitions, cliff.rewards, np.asarray(cliff.terminal))
    assert_covers(rl.solve(cliff, rl.Discounted(0.999999)), oracles.optimal_values(p, r, 0.999999))
    assert_covers(
        rl.solve(cliff, rl.FiniteHorizon(30000)),
        oracles.backward_induction(p.astype(float), r, 30000),
    )


@pytest.mark.parametrize("objective", [rl.FiniteHorizon(100), rl.Discounted(0.99)])
def test_a_fair_gamble_is_worth_zero(objective):
    model = rl.MDP(np.full((2, 2, 2), 0.5), [[[0, 0], [1, -1]]] * 2)
    best = rl.solve(model, objective)
    assert np.abs(best.values).max() <= best.error_bound < 1e-3


@pytest.mark.parametrize("objective", [rl.FiniteHorizon(100), rl.Discounted(0.99)])
def test_an_explicit_tolerance_is_met_or_refused(objective):
    model = rl.MDP(*oracles.random_arrays(0, 12))
    assert rl.solve(model, objective, tol=1e-3).error_bound <= 1e-3
    with pytest.raises(rl.ConvergenceError, match=r"tol=1e-09.*float64"):
        rl.solve(model, objective, tol=1e-9)
    sweep = jax.vmap(lambda tol: rl.solve(model, objective, tol=tol, throw=False).converged)
    assert sweep(np.array([1e-3, 1e-9])).tolist() == [True, False]


@pytest.mark.parametrize(
    "transform",
    [jax.jit, lambda f: jax.jit(jax.grad(f)), lambda f: lambda x: jax.vmap(f)(np.array([0.0, x]))],
)
def test_running_out_of_steps_raises_under_transformations(transform):
    model, method = rl.MDP(*oracles.random_arrays(0)), rl.ValueIteration(max_steps=2)
    with pytest.raises(Exception, match=r"did not converge.*max_steps"):
        jax.block_until_ready(
            transform(lambda d: rl.solve(model, rl.Discounted(d), method=method).values[0])(0.9)
        )


@pytest.mark.parametrize("objective", [rl.FiniteHorizon(100), rl.Discounted(0.99)])
def test_overflow_is_reported_even_in_a_large_model(objective):
    model = rl.MDP(np.full((70, 1, 70), 1 / 70), np.full((70, 1), 1e38))
    with pytest.raises(rl.ConvergenceError, match="overflow"):
        rl.solve(model, objective)


def test_a_warm_start_on_a_problem_worth_nothing():
    p, _ = oracles.random_arrays(0)
    model = rl.MDP(p, np.zeros((5, 3)), terminal=np.arange(5) == 0)
    best = rl.solve(model, rl.Discounted(0.9), start=np.arange(5), method=rl.ValueIteration())
    assert np.abs(best.values).max() <= best.error_bound < 1e-12
