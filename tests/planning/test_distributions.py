import jax
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles


def test_against_matrix_powers_on_reducible_chains():
    rng = np.random.default_rng(0)
    for _ in range(30):
        p, r = oracles.reducible_model(rng, 6, 2)
        start, policy = rng.dirichlet(np.ones(6)), rng.integers(2, size=6)
        model, chain = rl.MDP(p, r, initial=start), p[np.arange(6), policy]
        laws = np.array([start @ np.linalg.matrix_power(chain, t) for t in range(5)])
        for found, truth in [
            (rl.state_distributions(model, policy, 4), laws),
            (
                rl.occupancy(model, policy, rl.FiniteHorizon(4, discount=0.5)),
                0.5 ** np.arange(4) @ laws[:4],
            ),
            (
                rl.occupancy(model, policy, rl.Discounted(0.9)),
                start @ np.linalg.inv(np.eye(6) - 0.9 * chain),
            ),
            (
                rl.stationary_distribution(model, policy),
                start @ oracles.limit_and_bias(chain, r[:, 0])[0],
            ),
        ]:
            np.testing.assert_allclose(found, truth, atol=1e-5)
    with pytest.raises(ValueError, match="stationary_distribution"):
        rl.occupancy(model, policy, rl.AverageReward())


def test_the_stationary_distribution_has_a_derivative():
    def share(rate):
        return rl.stationary_distribution(
            rl.MDP([[[1 - rate, rate]], [[0.5, 0.5]]], [[0], [0]]), [0, 0]
        )[0]

    np.testing.assert_allclose(jax.grad(share)(0.25), -0.5 / 0.75**2, rtol=1e-5)


@pytest.mark.parametrize("shape", ["ring", "grid"])
def test_large_chains_need_no_matrix(dtype, shape):
    model = rl.problems.slippery_grid(30)
    if shape == "ring":
        place = np.arange(900)[:, None, None]
        model = rl.SparseMDP(
            (place + 1) % 900, np.ones((900, 1, 1)), np.sin(place[..., 0] / 50), initial=0
        )
    objective, dense = rl.Discounted(0.999), model.to_dense()
    best = rl.solve(model, objective)
    chain = np.asarray(dense.transitions, float)[np.arange(900), best.policy]
    inverse = np.linalg.inv(np.eye(900) - 0.999 * chain / chain.sum(1, keepdims=True))
    truth = inverse @ np.asarray(dense.rewards, float)[np.arange(900), best.policy]
    assert np.abs(np.asarray(best.values) - truth).max() <= min(
        best.error_bound + 1e-11, 1e-5 * np.abs(truth).max()
    )
    np.testing.assert_allclose(
        rl.occupancy(model, best.policy, objective), inverse[0], rtol=3e-4, atol=1e-5
    )
