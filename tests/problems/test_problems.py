import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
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
