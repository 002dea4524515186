"""Ordering stock against uncertain demand."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array

from rlcontrol.core.arrays import as_count, as_floats, float_dtype
from rlcontrol.core.checks import Fault, checked, finite, not_finite
from rlcontrol.core.memory import require_memory
from rlcontrol.models.dynamics import DynamicsMDP, from_dynamics
from rlcontrol.models.post_decision import PostDecisionMDP
from rlcontrol.models.validation import normalised


def bike_stock(
    capacity: int = 20,
    *,
    demand: Any = None,
    price: Any = 9.0,
    unit_cost: Any = 4.0,
    fixed_cost: Any = 8.0,
    holding_cost: Any = 0.5,
) -> PostDecisionMDP:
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
    require_memory(40 * size**2, "This shop", "Use a smaller capacity.")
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
) -> tuple[PostDecisionMDP, list[Fault]]:
    units = jnp.arange(size)
    demand, rows = normalised(demand, 1 / len(demand))
    demand = jnp.pad(demand, (0, max(0, size - len(demand))))
    at_least = jnp.cumsum(demand[::-1])[::-1]
    sold = units[:, None] - units
    left = jnp.where(units == 0, at_least[:size, None], jnp.where(sold >= 0, demand[sold], 0))
    revenue = price if price.ndim else price * units
    costs = holding_cost * units[:, None] + jnp.where(units > 0, fixed_cost + unit_cost * units, 0)
    shelf = jnp.minimum(units[:, None] + units, size - 1)
    model = PostDecisionMDP(
        shelf, left, -costs, outcome_rewards=revenue[jnp.maximum(sold, 0)], initial=0
    )
    return model, [*rows.faults("demand", [], True), not_finite("price", revenue, ["sale"])]


def perishable_stock(
    life: int = 2,
    lead: int = 1,
    *,
    oldest_first: bool = True,
    max_order: int = 10,
    demand: Any = None,
    order_cost: Any = 3.0,
    shortage_cost: Any = 5.0,
    waste_cost: Any = 7.0,
    holding_cost: Any = 1.0,
) -> DynamicsMDP:
    """Ordering goods that expire, after De Moor and others. It starts empty.

    Each day: order; meet demand from stock; what is left of the oldest age expires; the rest
    ages; and the order that is due arrives. The state lists the `lead − 1` orders in transit, then
    the stock by age, both from newest to oldest. The costs are per unit.

    Args:
        life: The days for which a unit can be sold.
        lead: An order is in stock this many days later.
        oldest_first: Which units meet demand first.
        demand: The probabilities of 0, 1, 2, ...; by default Gamma(shape 4, scale 1), rounded,
            with its tail put on 100.

    Example:
        >>> best = rl.solve(rl.problems.perishable_stock(), rl.Discounted(0.99))
        >>> round(float(best.values[0]), 1)
        -1510.5
    """
    life, lead = as_count("life", life), as_count("lead", lead)
    costs = {
        "order_cost": order_cost,
        "shortage_cost": shortage_cost,
        "waste_cost": waste_cost,
        "holding_cost": holding_cost,
    }
    dtype = float_dtype(demand, *costs.values())
    if demand is None:
        demand = -np.diff(scipy.special.gammaincc(4, np.arange(100) + 0.5), prepend=1, append=0)
    demand = as_floats("demand", demand, dtype)

    def step(
        state: Array, order: Array, wanted: Array, costs: dict[str, Array]
    ) -> tuple[Array, Array]:
        goods = [order, *state]
        ages = range(lead, lead + life)
        for age in reversed(ages) if oldest_first else ages:
            goods[age], wanted = (
                jnp.maximum(goods[age] - wanted, 0),
                jnp.maximum(wanted - goods[age], 0),
            )
        amounts = {
            "order_cost": order,
            "shortage_cost": wanted,
            "waste_cost": goods[-1],
            "holding_cost": sum(goods[lead:-1]),
        }
        return jnp.stack(goods[:-1]), -sum(costs[name] * amount for name, amount in amounts.items())  # type: ignore

    size = as_count("max_order", max_order) + 1
    return from_dynamics(
        step,
        states=(size,) * (lead - 1 + life),
        actions=np.arange(size),
        noise=np.arange(demand.size),
        probabilities=demand,
        params={name: finite(name, cost, dtype) for name, cost in costs.items()},
        initial=0,
    )
