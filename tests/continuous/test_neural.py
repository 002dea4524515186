"""Short trainings, on problems where a wrong sign or a dropped term would show."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rlcontrol as rl
from rlcontrol import continuous
from rlcontrol.continuous import examples

KEY = jax.random.key(0)


def every_term():
    """With u = e^{τ/2} (x₀ + 2 x₁ + c τ): drift, correlated noise, and a driver in y and z."""
    sigma, weights = np.array([[1, 0], [0.5, 0.5]]), np.array([1, 2])
    pde = continuous.SemilinearPDE(
        drift=lambda t, x: np.array([0.3, 0]),
        diffusion=lambda t, x: sigma,
        driver=lambda t, x, y, z: y / 2 + 0.4 * z[0],
        terminal=lambda x: x @ weights,
        horizon=1.0,
        initial=[1.0, 0.0],
    )
    return pde, np.exp(0.5) * (1 + 0.3 + 0.4 * (weights @ sigma)[0])


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        (continuous.deep_bsde, {"updates": 300}),
        (continuous.dbdp, {"steps": 40, "iterations": 50}),
        (
            continuous.dbdp,
            {"steps": 40, "iterations": 50, "multistep": True, "differentiate": True},
        ),
        (continuous.deep_galerkin, {"updates": 1000}),
    ],
)
def test_an_equation_with_every_term(solver, options):
    pde, truth = every_term()
    assert abs(solver(pde, key=KEY, **options).value / truth - 1) < 0.02


def test_deep_policy_with_controlled_noise():
    lq = examples.lq()
    found = continuous.deep_policy(lq.problem, updates=300, steps=48, paths=2**15, key=KEY)
    assert abs(found.value - lq.value) < 4 * found.standard_error + 0.003
    np.testing.assert_allclose(
        found.policy(0.5, [0.8, -0.4]), lq.policy(0.5, [0.8, -0.4]), atol=0.05
    )


def test_bounds_a_discount_and_the_user_s_own_network(x64):
    capped = continuous.ControlProblem(
        drift=lambda t, x, a: a,
        diffusion=lambda t, x, a: 0.1,
        reward=lambda t, x, a: x,
        horizon=None,
        discount_rate=0.5,
        action_bounds=(-1, 2),
        initial=[0.0],
        action_size=1,
    )
    options = {
        "network": eqx.nn.Linear(2, 1, key=KEY),
        "optimizer": optax.adam(0.1),
        "updates": 200,
        "paths": 1024,
    }
    found = continuous.deep_policy(capped, key=KEY, **options)
    assert 1.99 < found.policy(0, [0]) <= 2 and abs(found.value - 8) < 0.05


def test_a_control_problem_through_its_backward_equation():
    lq = examples.lq(additive=True)
    found = continuous.deep_bsde(
        lq.problem, maximiser=lambda t, x, p: p[1:] / 2, updates=500, key=KEY
    )
    assert abs(found.value / lq.value - 1) < 0.02
    np.testing.assert_allclose(found.policy(0.5, [1, 0.3]), lq.policy(0.5, [1, 0.3]), atol=0.1)
    for problem, sign, message in [
        (lq.problem, -1, "does not maximise"),
        (examples.lq().problem, 1, "changes the noise"),
        (examples.execution().problem, 1, "has no noise"),
    ]:
        with pytest.raises(ValueError, match=message):
            continuous.deep_bsde(
                problem, maximiser=lambda t, x, p, sign=sign: sign * p[1:] / 2, key=KEY
            )


@pytest.mark.parametrize("multistep", [False, True])
def test_an_american_put_against_a_binomial_tree(multistep):
    up = np.exp(0.2 / 500**0.5)
    chance, values = (np.exp(0.06 / 500) - 1 / up) / (up - 1 / up), np.zeros(502)
    for step in range(500, -1, -1):
        held = np.exp(-0.06 / 500) * (chance * values[1:] + (1 - chance) * values[:-1])
        values = np.maximum(held, 40 - 36 * up ** np.arange(-step, step + 1, 2))
    put = continuous.SemilinearPDE(
        drift=lambda t, x: 0.06 * x,
        diffusion=lambda t, x: 0.2 * x,
        driver=lambda t, x, y, z: -0.06 * y,
        terminal=lambda x: jnp.maximum(40 - x, 0),
        horizon=1.0,
        initial=[36.0],
    )
    found = continuous.dbdp(
        put, obstacle=lambda t, x: 40 - x, multistep=multistep, steps=25, key=KEY
    )
    # Without early exercise it is worth 3.84.
    assert abs(found.value - values[0]) < 0.08 and found.value_function(0.5, [30]) >= 10


def test_galerkin_with_control_and_with_a_boundary():
    lq = examples.lq()
    assert (
        abs(continuous.deep_galerkin(lq.problem, updates=1500, key=KEY).value / lq.value - 1) < 0.02
    )
    heat = continuous.SemilinearPDE(
        drift=lambda t, x: 0,
        diffusion=lambda t, x: 1,
        driver=lambda t, x, y, z: 0,
        terminal=lambda x: jnp.cos(jnp.pi * x / 2),
        horizon=1.0,
        initial=[0.0],
    )
    found = continuous.deep_galerkin(
        heat, domain=(-1, 1), boundary=lambda t, x: 0, updates=1500, key=KEY
    )
    assert abs(found.value - np.exp(-(np.pi**2) / 8)) < 0.01


def test_training_that_diverges_raises():
    with pytest.raises(rl.ConvergenceError, match="diverged"):
        continuous.deep_bsde(
            examples.hjb(2).problem, optimizer=optax.adam(30.0), updates=50, paths=256, key=KEY
        )
