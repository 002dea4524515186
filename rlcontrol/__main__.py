"""A short tour: plan for a bike shop at many prices, then learn a value by TD(λ)."""

import jax
import jax.numpy as jnp
import numpy as np

import rlcontrol as rl


def ordering_rule(orders: np.ndarray) -> str:
    """One week's policy, in words."""
    stocks = np.flatnonzero(orders)
    if not stocks.size:
        return "never order"
    targets = np.unique(stocks + orders[stocks])
    if len(targets) == 1 and stocks[-1] == len(stocks) - 1:
        return f"with {stocks[-1]} or fewer in stock, order up to {targets[0]}"
    return f"orders by stock: {orders.tolist()}"


def plan() -> None:
    year, prices = rl.FiniteHorizon(52), jnp.linspace(5, 15, 1001)
    best = jax.vmap(lambda price: rl.solve(rl.problems.bike_stock(price=price), year))(prices)
    print(f"The bike shop over 52 weeks, solved for {len(prices)} prices in one call")
    print("  price  yearly profit  rule in the first week")
    shown = (np.asarray(x[::100]) for x in (prices, best.values[:, 0, 0], best.policy[:, 0]))
    for price, profit, orders in zip(*shown, strict=True):
        print(f"  {price:5.2f}  {profit:13.2f}  {ordering_rule(orders)}")


def learn() -> None:
    cliff, walk = rl.problems.windy_cliff(), rl.FiniteHorizon(30)
    best = rl.solve(cliff, walk)
    exact = float(cliff.initial @ best.values[0])
    fit = rl.td_lambda(
        cliff, best.policy, walk, trace_decay=0.8, episodes=4096, updates=200, key=jax.random.key(0)
    )
    print(f"\nThe windy cliff: the best chance of reaching the exit in 30 steps is {exact:.4f}")
    print("  update  TD(0.8) estimate    error")
    for update in (1, 2, 5, 10, 20, 50, 100, 200):
        estimate = float(fit.history[update - 1])
        print(f"  {update:6d}  {estimate:16.4f}  {estimate - exact:+.4f}")


if __name__ == "__main__":
    plan()
    learn()
