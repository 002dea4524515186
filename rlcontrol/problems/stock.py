"""Ordering stock against uncertain demand."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rlcontrol.core.arrays import as_count, as_floats, float_dtype
from rlcontrol.core.checks import Fault, checked, finite, not_finite
from rlcontrol.models.dense import MDP
from rlcontrol.models.validation import normalised


def bike_stock(
    capacity: int = 20,
    *,
    demand: Any = None,
    price: Any = 9.0,
    unit_cost: Any = 4.0,
    fixed_cost: Any = 8.0,
    holding_cost: Any = 0.5,
) -> MDP:
    """A shop that orders bikes each week. The state is the stock, and the action the order.

    The shelf holds y = min(stock + order, capacity), and demand that it cannot meet is lost. A
    week pays price · sold − holding_cost · stock − (fixed_cost + unit_cost · order, if it
    orders). The shop starts empty.

    Args:
        capacity: The size of the shelf, and the largest order.
        demand: The probabilities of 0, 1, 2, ... buyers; by default binomial, with `capacity`
            trials and a mean of a quarter of it.
        price: A number, or a table [capacity + 1] of revenue by units sold.

    Example:
        >>> shop = rl.problems.bike_stock(price=12.0)
        >>> shop.num_states, shop.num_actions
        (21, 21)
    """
    size = as_count("capacity", capacity, least=0) + 1
    dtype = float_dtype(demand, price, unit_cost, fixed_cost, holding_cost)
    demand = as_floats("demand", _binomial(capacity, 0.25) if demand is None else demand, dtype)
    if demand.ndim != 1 or not demand.size:
        raise ValueError(
            f"demand must hold the probabilities of 0, 1, 2, ..., got shape {demand.shape}."
        )
    price = as_floats("price", price, dtype)
    if price.shape not in ((), (size,)):
        raise ValueError(
            f"price must be a number or a table of revenue for 0..{capacity} sold, got shape "
            f"{price.shape}. To sweep it, use jax.vmap."
        )
    costs = {"unit_cost": unit_cost, "fixed_cost": fixed_cost, "holding_cost": holding_cost}
    costs = [finite(name, cost, dtype) for name, cost in costs.items()]
    return _bike_stock(demand, price, *costs, size=size)


def _binomial(trials: int, chance: float) -> np.ndarray:
    counts = np.arange(trials + 1)
    factorials = np.array([math.lgamma(k + 1) for k in counts])
    choices = factorials[-1] - factorials - factorials[::-1]
    return np.exp(choices + counts * math.log(chance) + counts[::-1] * math.log1p(-chance))


@checked
def _bike_stock(
    demand: Array,
    price: Array,
    unit_cost: Array,
    fixed_cost: Array,
    holding_cost: Array,
    *,
    size: int,
) -> tuple[MDP, list[Fault]]:
    units = jnp.arange(size)
    demand, rows = normalised(demand, 1 / len(demand))
    demand = jnp.pad(demand, (0, max(0, size - len(demand))))
    at_least = jnp.cumsum(demand[::-1])[::-1]
    sold = units[:, None] - units
    left = jnp.where(units == 0, at_least[:size, None], jnp.where(sold >= 0, demand[sold], 0))
    revenue = price if price.ndim else price * units
    costs = holding_cost * units[:, None] + jnp.where(units > 0, fixed_cost + unit_cost * units, 0)
    shelf = jnp.minimum(units[:, None] + units, size - 1)
    takings = revenue[jnp.maximum(sold, 0)]
    model = MDP(left[shelf], takings[shelf] - costs[..., None], initial=0)
    return model, [*rows.faults("demand", [], True), not_finite("price", revenue, ["sale"])]
