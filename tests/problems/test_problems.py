import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rlcontrol as rl
from tests import oracles


@pytest.mark.parametrize("demand", [[0.5, 0.5], [0.1, 0.2, 0.3, 0.1, 0.1, 0.1, 0.1]])
@pytest.mark.parametrize("price", [7.0, np.array([0.0, 9, 15, 18])])
def test_bike_stock_is_its_definition(demand, price):
    p, r = np.zeros((4, 4, 4)), np.zeros((4, 4))
    revenue = price if np.ndim(price) else price * np.arange(4)
    for stock, order, buyers in np.ndindex(4, 4, len(demand)):
        shelf = min(stock + order, 3)
        left = max(shelf - buyers, 0)
        p[stock, order, left] += demand[buyers]
        r[stock, order] += demand[buyers] * (
            revenue[shelf - left] - 0.5 * stock - (1 + 2 * order) * (order > 0)
        )
    shop = rl.problems.bike_stock(
        3, demand=demand, price=price, unit_cost=2, fixed_cost=1, holding_cost=0.5
    )
    np.testing.assert_allclose(shop.to_dense().transitions, p, atol=1e-6)
    np.testing.assert_allclose(rl.q_values(shop, rl.Discounted(0), np.zeros(4)), r, atol=1e-5)
    assert shop.initial[0] == 1


def test_one_step_on_the_cliff():
    cliff = rl.problems.windy_cliff("\n  c s e \n\n  . # .\n", wind=0.2, step_cost=0.1, fall_cost=5)
    q = rl.q_values(cliff, rl.Discounted(0), np.zeros(7))[1]
    blown = 0.05 * (1 - 5) - 0.1
    np.testing.assert_allclose(q, [blown, blown, 0.8 + blown, -4 + blown], atol=1e-6)
    assert cliff.initial[1] == 1 and cliff.terminal[-1]


@pytest.mark.parametrize(
    ("layout", "message"),
    [("S.E\n..", "Line 2.*2 cells"), ("S?E", "'\\?'"), ("..E", "one entry"), ("", "one entry")],
)
def test_a_bad_map_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        rl.problems.windy_cliff(layout)


def test_the_wind_can_be_swept_and_differentiated(x64):
    def chance(wind):
        cliff = rl.problems.windy_cliff(wind=wind)
        return cliff.initial @ rl.solve(cliff, rl.FiniteHorizon(20)).values[0]

    slopes = jax.jit(jax.vmap(jax.grad(chance)))(jnp.array([0.1, 0.3]))
    np.testing.assert_allclose(slopes[1], oracles.central_difference(chance, 0.3, 1), rtol=1e-6)


def test_garnet_has_the_branching_asked_for():
    model = rl.problems.garnet(9, 2, 3, key=jax.random.key(0)).to_dense()
    assert ((model.transitions > 0).sum(-1) == 3).all()


def test_the_tour_runs_outside_the_checkout(tmp_path):
    path = f"import runpy, sys; sys.path.insert(0, {rl.__path__[0] + '/..'!r}); "
    command = [sys.executable, "-c", path + "runpy.run_module('rlcontrol', run_name='__main__')"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert "order up to" in output and abs(float(output.split()[-1])) < 0.005


def test_forest():
    values = rl.solve(rl.problems.forest(), rl.Discounted(0.9)).values
    np.testing.assert_allclose(values, [26.244, 29.484, 33.484], rtol=1e-5)


@pytest.mark.parametrize(
    ("lead", "oldest_first", "expected"),
    [(1, True, -1510.470), (1, False, -1603.597), (2, True, -1528.489)],
)
def test_perishable_stock(lead, oldest_first, expected):
    model = rl.problems.perishable_stock(2, lead, oldest_first=oldest_first)
    np.testing.assert_allclose(rl.solve(model, rl.Discounted(0.99)).values[0], expected, atol=5e-3)


def test_a_day_of_car_rental_is_its_definition():
    model, rng = rl.problems.car_rental(4, 2).to_dense(), np.random.default_rng(0)
    morning = np.array([3 - 2, 4])
    rented = np.minimum(rng.poisson([3, 4], (10**6, 2)), morning)
    evening = np.minimum(morning - rented + rng.poisson([3, 2], (10**6, 2)), 4)
    np.testing.assert_allclose(
        model.transitions[18, 4], np.bincount(evening @ [5, 1]) / 1e6, atol=4 * 0.5e-3
    )
    assert abs(model.rewards[18, 4] - (10 * rented.sum(1).mean() - 4)) < 4e-2 * rented.sum(1).std()


def test_swimming_up_the_river_has_a_geometric_long_run():
    weights = 7.0 ** np.arange(6)
    np.testing.assert_allclose(
        rl.solve(rl.problems.river_swim(), rl.AverageReward()).gain,
        weights[-1] / weights.sum(),
        rtol=1e-6,
    )


def test_a_price_fitted_through_solve_recovers_the_true_one():
    def choices(price):
        return rl.solve(
            rl.problems.bike_stock(8, price=price), rl.Discounted(0.9), temperature=2.0
        ).policy

    observed, optimiser = choices(11.0), optax.adam(optax.cosine_decay_schedule(0.5, 300))

    def update(carry, _):
        slope = jax.grad(lambda price: -(observed * jnp.log(choices(price))).sum())(carry[0])
        change, state = optimiser.update(slope, carry[1])
        return (carry[0] + change, state), None

    (price, _), _ = jax.lax.scan(
        update, (jnp.float32(6), optimiser.init(jnp.float32(6))), length=300
    )
    assert abs(price - 11) < 1e-3
