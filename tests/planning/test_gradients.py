import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles

RNG = np.random.default_rng(0)
ALLOWED, TERMINAL = np.arange(15).reshape(5, 3) != 4, np.arange(5) == 3
WEIGHTS = RNG.dirichlet(np.ones(3), 5) * ALLOWED
POINT = {
    "p": oracles.random_arrays(0)[0],
    "r": RNG.normal(size=(5, 3, 5)),
    "discount": np.array(0.9),
    "final": RNG.normal(size=5),
    "policy": WEIGHTS / WEIGHTS.sum(1, keepdims=True),
    "temperature": np.array(0.7),
}
# Rows move off the simplex too, so the derivative must pass through their normalisation.
DIRECTION = {name: x * RNG.normal(size=x.shape) for name, x in POINT.items()}


def outcome(verb, criterion, step):
    x = jax.tree.map(lambda point, direction: point + step * direction, POINT, DIRECTION)
    model = rl.MDP(x["p"], x["r"], allowed=ALLOWED, terminal=TERMINAL)
    objective = rl.Discounted(x["discount"])
    if criterion == "finite":
        objective = rl.FiniteHorizon(4, terminal_reward=x["final"], discount=x["discount"])
    if verb == "evaluate":
        result = rl.evaluate(model, x["policy"], objective, tol=1e-12)
    else:
        temperature = x["temperature"] if verb == "soft" else None
        result = rl.solve(model, objective, temperature=temperature, tol=1e-12)
    return jnp.sin(result.values).sum() + (result.policy**2).sum() * (verb == "soft")


@pytest.mark.parametrize("verb", ["solve", "evaluate", "soft"])
@pytest.mark.parametrize("criterion", ["finite", "discounted"])
def test_first_and_second_derivatives_match_finite_differences(x64, verb, criterion):
    both = jax.value_and_grad(lambda step: outcome(verb, criterion, step))
    program = jax.jit(lambda step: jax.jvp(both, (step,), (1.0,)))
    ((_, reverse), (forward, second)), (above, _), (below, _) = (
        program(s) for s in (0.0, 1e-5, -1e-5)
    )
    slope, curvature = (np.array(above) - np.array(below)) / 2e-5
    np.testing.assert_allclose([forward, reverse, second], [slope, slope, curvature], rtol=1e-5)


def test_the_reward_gradient_is_the_occupancy_in_float32_near_discount_one():
    cliff = rl.problems.windy_cliff(step_cost=0.01)
    policy = np.asarray(rl.solve(cliff, rl.Discounted(0.9999)).policy)
    start = int(cliff.initial.argmax())

    def value(rewards):
        return rl.evaluate(
            rl.MDP(cliff.transitions, rewards, terminal=cliff.terminal),
            policy,
            rl.Discounted(0.9999),
        ).values[start]

    p = oracles.exact_parts(cliff.transitions, cliff.rewards)[0][np.arange(33), policy].astype(
        float
    )
    occupancy = np.linalg.inv(np.eye(33) - 0.9999 * p)[start] * ~cliff.terminal
    np.testing.assert_allclose(jax.grad(value)(jnp.ones((33, 4))).sum(1), occupancy, atol=1e-5)


@pytest.mark.parametrize("objective", [rl.FiniteHorizon(5), rl.Discounted(0.9)])
def test_grad_and_vmap_commute(objective):
    def profit(price):
        return rl.solve(
            rl.problems.bike_stock(4, price=price, fixed_cost=1.0), objective
        ).values.ravel()[0]

    prices = jnp.array([12.0, 20.0])
    inner = jax.jit(jax.vmap(jax.grad(profit)))(prices)
    np.testing.assert_allclose(
        jax.jit(jax.grad(lambda x: jax.vmap(profit)(x).sum()))(prices), inner, rtol=1e-5
    )
    np.testing.assert_allclose(
        inner[0], oracles.central_difference(profit, 12.0, 1, 0.01), rtol=1e-2
    )


def test_nan_in_an_ignored_slot_stays_out_of_gradients():
    p, r = POINT["p"].copy(), POINT["r"].copy()
    p[~ALLOWED], r[~ALLOWED], p[TERMINAL], r[TERMINAL] = np.nan, np.nan, np.nan, np.inf

    def total(p, r):
        return rl.solve(
            rl.MDP(p, r, allowed=ALLOWED, terminal=TERMINAL), rl.Discounted(0.9)
        ).values.sum()

    gradient = jax.jit(jax.grad(total, (0, 1)))
    for found, clean in zip(gradient(p, r), gradient(POINT["p"], POINT["r"]), strict=True):
        np.testing.assert_allclose(found, clean, atol=1e-6, equal_nan=False)
