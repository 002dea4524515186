import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import rlcontrol as rl
from tests import oracles

AVERAGE, TOTAL = rl.AverageReward(), rl.TotalReward()


def best_gain(p, r):
    """The linear program for multichain models: the least g with P g ≤ g and r + P h ≤ g + h."""
    own = np.repeat(np.eye(len(p)), r.shape[1], 0)
    change = p.reshape(own.shape) - own
    rows, limits = np.block([[change, 0 * own], [-own, change]]), np.append(0 * r, -r)
    return linprog(np.repeat([1, 0], len(p)), rows, limits, bounds=(None, None)).x[: len(p)]


@pytest.mark.parametrize("start", [None, np.zeros(8)])
def test_the_gain_solves_the_linear_program_and_the_policy_earns_it(dtype, start):
    rng, multichain = np.random.default_rng(0), 0
    for _ in range(60):
        p, r = oracles.reducible_model(rng, 8, 2)
        best, truth = rl.solve(rl.MDP(p, r), AVERAGE, start=start), best_gain(p, r)
        gain, _, bias = oracles.gain_and_total(p, r, np.asarray(best.policy))
        np.testing.assert_allclose([best.gain, gain, best.values], [truth, truth, bias], atol=1e-5)
        assert np.abs(np.asarray(best.gain) - gain).max() <= best.error_bound + 1e-14
        multichain += np.ptp(truth) > 0.01
    assert multichain > 10


@pytest.mark.parametrize("start", [None, np.zeros(5)])
def test_the_total_is_the_best_of_all_policies_and_the_policy_earns_it(dtype, start):
    rng, seen = np.random.default_rng(1), set()
    for _ in range(80):
        p, r = oracles.reducible_model(rng, 5, 2)
        policies = itertools.product(range(2), repeat=5)
        truth = np.max([oracles.gain_and_total(p, r, list(x))[1] for x in policies], 0)
        seen |= set(np.where(np.isinf(truth), truth, 0))
        if np.isposinf(truth).any():
            with pytest.raises(ValueError, match="unbounded at state"):
                rl.solve(rl.MDP(p, r), TOTAL, start=start, throw=False)
            continue
        best = rl.solve(rl.MDP(p, r), TOTAL, start=start)
        earned = oracles.gain_and_total(p, r, np.asarray(best.policy))[1]
        np.testing.assert_allclose([best.values, earned], [truth, truth], atol=1e-5)
        finite = np.isfinite(truth)
        assert (np.abs(best.values[finite] - truth[finite]) <= best.error_bound + 1e-13).all()
    assert seen == {0, np.inf, -np.inf}


def test_a_tiny_chance_of_a_trap_is_still_minus_infinity():
    p = [[[0, 1e-20, 1], [0, 0, 1]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2]
    model = rl.MDP(p, [[0, -5], [-1, -1], [0, 0]])
    assert rl.evaluate(model, [0, 0, 0], TOTAL).values[0] == -np.inf
    best = rl.solve(model, TOTAL)
    assert best.values[0] == -5
    assert rl.q_values(model, TOTAL, best.values)[0].tolist() == [-np.inf, -5]


def test_a_cycle_whose_rewards_cancel_only_up_to_rounding(dtype):
    ring = rl.MDP(np.roll(np.eye(3), 1, 1)[:, None], [[0.1], [0.2], [-0.3]])
    np.testing.assert_allclose(
        rl.solve(ring, TOTAL).values, [0.4 / 3, 0.1 / 3, -0.5 / 3], atol=1e-6
    )


def walk(size, up):
    """A walk that pays 1 for ending at the top. Both ends stop it."""
    place = np.arange(size)
    there = (place[:, None, None] + np.array([-1, 1])).clip(0, size - 1)
    chances = np.stack([1 - up, up], -1)[:, None]
    return rl.SparseMDP(there, chances, 1.0 * (there == size - 1), terminal=place % (size - 1) == 0)


def test_a_chain_that_takes_ages_to_end_keeps_its_digits(x64):
    up = np.where(np.arange(121) < 61, 0.8, 0.2)
    ratios = np.cumsum(np.cumprod(np.append(1, (1 - up[1:-1]) / up[1:-1])))
    np.testing.assert_allclose(
        rl.solve(walk(121, up), TOTAL).values[1:-1], ratios[:-1] / ratios[-1], rtol=1e-9
    )


def test_large_chains_that_mix_slowly_or_fast(x64):
    np.testing.assert_allclose(
        rl.solve(walk(3001, np.full(3001, 0.5)), TOTAL).values[:-1],
        np.arange(3000) / 3000,
        atol=1e-10,
    )
    rng = np.random.default_rng(0)
    model = rl.SparseMDP(
        rng.integers(3000, size=(3000, 2, 4)), np.full((3000, 2, 4), 0.25), rng.random((3000, 2))
    )
    best, values = rl.solve(model, AVERAGE), rl.solve(model, rl.FiniteHorizon(100)).values
    np.testing.assert_allclose(best.gain, values[0] - values[1], atol=1e-9)
    assert best.error_bound < 1e-10


def test_a_tolerance_is_met_where_a_bound_can_be_proved_and_refused_elsewhere():
    assert rl.solve(rl.problems.slippery_grid(4), TOTAL, tol=1e-2).error_bound < 1e-2
    two_classes = rl.MDP(np.eye(2)[:, None], [[0], [1]])
    assert rl.solve(two_classes, AVERAGE).error_bound == np.inf
    with pytest.raises(rl.ConvergenceError, match="no error bound can be proved"):
        rl.solve(two_classes, AVERAGE, tol=1e-2)


@pytest.mark.parametrize("objective", [AVERAGE, TOTAL])
def test_the_soft_optimum_is_the_limit_of_the_discounted_one(x64, objective):
    p, r = oracles.random_arrays(0)
    terminal = (np.arange(5) == 0) & (objective is TOTAL)
    best = rl.solve(rl.MDP(p, r, terminal=terminal), objective, temperature=0.3)
    near = oracles.optimal_values(
        *oracles.exact_parts(p, r, terminal), 1 - 1e-9, 0.3, terminal
    ).astype(float)
    found, truth = (best.values, near) if objective is TOTAL else (best.gain, near * 1e-9)
    np.testing.assert_allclose(found, truth, rtol=1e-6)


@pytest.mark.parametrize("temperature", [None, 0.5])
def test_derivatives_of_gain_and_bias_in_a_multichain_model(x64, temperature):
    p, r = oracles.random_arrays(0, 6, 2)
    p[2:4] *= np.isin(np.arange(6), [2, 3])
    p[4:] *= np.arange(6) >= 4
    r[4:] += 3
    direction = np.random.default_rng(1).normal(size=p.shape)

    def outcome(step):
        rows = p * (1 + step * direction)
        model = rl.MDP(rows / rows.sum(-1, keepdims=True), r + step * direction[..., 0])
        best = rl.solve(model, AVERAGE, temperature=temperature)
        return jnp.sin(best.values).sum() + (best.gain**2).sum()

    program = jax.jit(lambda step: jax.jvp(jax.value_and_grad(outcome), (step,), (1.0,)))
    ((_, reverse), (forward, second)), (above, _), (below, _) = (
        program(s) for s in (0.0, 1e-5, -1e-5)
    )
    slope, curvature = (np.array(above) - np.array(below)) / 2e-5
    np.testing.assert_allclose([forward, reverse, second], [slope, slope, curvature], rtol=1e-5)


def test_bold_play_swept_and_differentiated():
    def chance(win):
        return rl.solve(rl.problems.gambler(8, win=win), TOTAL).values[2]

    wins = jnp.array([0.2, 0.4])
    np.testing.assert_allclose(
        jax.vmap(jax.value_and_grad(chance))(wins), [wins**2, 2 * wins], rtol=1e-5
    )


def test_entropy_that_grows_without_bound_is_refused(dtype):
    wait_or_leave = rl.MDP(
        [[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[0, 1], [0, 0]], terminal=[False, True]
    )
    for temperature in (0.1, 1.0):
        with pytest.raises(ValueError, match=r"unbounded at state 0.*entropy"):
            rl.solve(wait_or_leave, TOTAL, temperature=temperature)


def test_a_very_slow_leak_is_worth_waiting_for(dtype):
    model = rl.MDP(
        [[[0, 1], [1 - 1e-20, 1e-20]], [[0, 1]] * 2], [[0.5, 1e-20], [0, 0]], terminal=[False, True]
    )
    np.testing.assert_allclose(rl.solve(model, TOTAL).values[0], 1, rtol=1e-6)
    np.testing.assert_allclose(rl.occupancy(model, [1, 0], TOTAL), [1e20, np.inf], rtol=1e-6)


def test_rewards_far_away_are_found_in_few_steps():
    np.testing.assert_allclose(
        rl.solve(rl.problems.river_swim(1500), AVERAGE).gain, 6 / 7, rtol=1e-5
    )
    place = np.arange(1500)
    there = np.stack([place, np.minimum(place + 1, 1499)], 1)[..., None]
    best = rl.solve(
        rl.SparseMDP(
            there, np.ones(there.shape), np.stack([np.where(place == 1499, 1, 0.9), 0 * place], 1)
        ),
        AVERAGE,
    )
    assert (best.gain == 1).all() and best.steps < 5
