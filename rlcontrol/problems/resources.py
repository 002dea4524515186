"""Moving and storing a resource."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammainc
from jax.scipy.stats import poisson
from jaxtyping import Array

from rlcontrol.core.arithmetic import contract
from rlcontrol.core.arrays import as_count, as_floats, expect_shape, float_dtype
from rlcontrol.core.checks import Fault, checked, finite, fraction
from rlcontrol.core.memory import require_memory
from rlcontrol.models.dynamics import DynamicsMDP, from_dynamics
from rlcontrol.models.post_decision import PostDecisionMDP


def car_rental(
    capacity: int = 20,
    max_move: int = 5,
    *,
    requests: Any = (3.0, 4.0),
    returns: Any = (3.0, 2.0),
    price: Any = 10.0,
    move_cost: Any = 2.0,
) -> PostDecisionMDP:
    """Moving cars overnight between two depots, after Sutton and Barto. It starts half full.

    State i · (capacity + 1) + j has i cars at the first depot and j at the second. Action a moves
    a − max_move cars from the first to the second, if they are there. The next day, cars are
    rented out and others come back; those beyond the capacity are lost. Rewards are daily means.

    Args:
        requests: The mean of each depot's Poisson requests.
        returns: The mean of each depot's Poisson returns.

    Example:
        >>> round(float(rl.solve(rl.problems.car_rental(), rl.Discounted(0.9)).values[0]), 1)
        421.4
    """
    size, max_move = as_count("capacity", capacity) + 1, as_count("max_move", max_move, least=0)
    require_memory(30 * size**4, "These depots", "Use a smaller capacity.")
    dtype = float_dtype(requests, returns, price, move_cost)
    requests, returns = as_floats("requests", requests, dtype), as_floats("returns", returns, dtype)
    expect_shape("requests", requests, "one mean for each depot", (2,))
    expect_shape("returns", returns, "one mean for each depot", (2,))
    costs = finite("price", price, dtype), finite("move_cost", move_cost, dtype)
    return _car_rental(requests, returns, *costs, size=size, max_move=max_move)


def _drawn_down(mean: Array, size: int) -> Array:
    """The law of max(n − Poisson(mean), 0), for each n."""
    units = jnp.arange(size, dtype=mean.dtype)
    at_least = jnp.where(units > 0, gammainc(jnp.maximum(units, 1), mean), 1)
    return jnp.where(
        units == 0, at_least[:, None], jnp.tril(poisson.pmf(jnp.abs(units[:, None] - units), mean))
    )


@checked
def _car_rental(
    requests: Array, returns: Array, price: Array, move_cost: Array, *, size: int, max_move: int
) -> tuple[PostDecisionMDP, list[Fault]]:
    units, days, rented = np.arange(size), [], []
    for asked, back in zip(requests, returns, strict=True):
        left = _drawn_down(asked, size)
        # Returns draw down the free spaces.
        days.append(contract("nm,mk->nk", left, _drawn_down(back, size)[::-1, ::-1]))
        rented.append((left * (units[:, None] - units)).sum(1))
    moved = np.arange(-max_move, max_move + 1)
    first, second = np.divmod(np.arange(size**2)[:, None], size)
    allowed = (moved <= first) & (-moved <= second)
    first, second = (first - moved).clip(0, size - 1), (second + moved).clip(0, size - 1)
    rewards = price * (rented[0][first] + rented[1][second]) - move_cost * np.abs(moved)
    means = jnp.stack([requests, returns])
    fault = Fault(~(means >= 0).all(), "requests and returns must not be negative.")
    return PostDecisionMDP(
        first * size + second,
        jnp.kron(*days),
        rewards,
        allowed=allowed,
        initial=size // 2 * (size + 1),
    ), [fault]


def energy_storage(
    capacity: int = 10,
    power: int = 2,
    *,
    prices: Any = (10.0, 20.0, 30.0, 45.0, 70.0),
    change: Any = 0.4,
    efficiency: Any = 0.9,
) -> DynamicsMDP:
    """A battery that trades at a wandering price. It starts empty, at the middle price.

    The state is (charge, price level). Action a buys a − power units, or sells if that is
    negative; the charge must stay between 0 and `capacity`.

    Args:
        change: The chance that the price moves one level, up or down alike.
        efficiency: The share of a stored unit that can be sold.

    Example:
        >>> battery = rl.problems.energy_storage()
        >>> int(rl.solve(battery, rl.Discounted(0.99)).policy[battery.state_number([0, 0])])
        4
    """
    capacity, power = as_count("capacity", capacity), as_count("power", power)
    dtype = float_dtype(prices, change, efficiency)
    prices, change = as_floats("prices", prices, dtype), fraction("change", change, dtype)
    expect_shape("prices", prices, "one for each level", (max(prices.size, 1),))

    def step(
        state: Array, bought: Array, shift: Array, params: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        (charge, level), (prices, efficiency) = state, params
        moved = jnp.array([charge + bought, jnp.clip(level + shift, 0, len(prices) - 1)])
        return moved, -prices[level] * jnp.where(bought > 0, bought, efficiency * bought)

    return from_dynamics(
        step,
        states=(capacity + 1, len(prices)),
        actions=np.arange(-power, power + 1),
        noise=np.arange(-1, 2),
        probabilities=jnp.array([change / 2, 1 - change, change / 2]),
        params=(prices, fraction("efficiency", efficiency, dtype)),
        allowed=lambda state, bought, _: (state[0] + bought >= 0) & (state[0] + bought <= capacity),
        initial=(0, len(prices) // 2),
    )
