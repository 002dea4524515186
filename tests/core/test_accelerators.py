"""The programs chosen for a GPU: on one if it is there, and otherwise on the CPU."""

import jax
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def accelerator(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_batches_keep_their_accuracy_and_samples_their_bits(accelerator):
    # No other test has this shape, so none of its compiled programs is met again.
    p, r = oracles.random_arrays(0, 37, 5, batch=(3,))
    models, year, key = jax.vmap(rl.MDP)(p, r), rl.FiniteHorizon(50), jax.random.key(0)
    for objective, truth in [
        (year, oracles.backward_induction(p[1], r[1], 50)),
        (rl.Discounted(0.99), oracles.optimal_values(p[1], r[1], 0.99)),
    ]:
        found = jax.vmap(rl.solve, (0, None))(models, objective)
        np.testing.assert_allclose(found.values[1], truth.astype(float), rtol=1e-5, atol=1e-6)
    model, policy = rl.MDP(p[1], r[1]), np.zeros(37, int)
    first, second = (rl.td_lambda(model, policy, year, updates=3, key=key).values for _ in range(2))
    np.testing.assert_array_equal(first, second)
    returns = rl.simulate(model, policy, year, episodes=10_000, key=key).returns
    assert (
        abs(returns.mean() - rl.evaluate(model, policy, year).values[0].mean())
        < 4 * returns.std() / 100
    )
