"""Perishable stock from a cold start: `python benchmarks/perishable.py rlcontrol 5`.

It runs alone, since mdpax needs an environment of its own.
"""

import argparse
import json
import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def with_rlcontrol(life: int) -> Callable[[float], Any]:
    import rlcontrol as rl

    def solve(cost: float) -> Any:
        model = rl.problems.perishable_stock(life, 2, order_cost=cost)
        return rl.solve(model, rl.Discounted(0.99), tol=1e-4).values

    return solve


def with_mdpax(life: int) -> Callable[[float], Any]:
    from mdpax.problems.perishable_inventory.de_moor_single_product import (
        DeMoorSingleProductPerishable,
    )
    from mdpax.solvers.value_iteration import ValueIteration

    def solve(cost: float) -> Any:
        problem = DeMoorSingleProductPerishable(
            max_useful_life=life, lead_time=2, issue_policy="fifo", variable_order_cost=cost
        )
        return ValueIteration(problem=problem, gamma=0.99, epsilon=1e-4, verbose=0).solve().values

    return solve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["rlcontrol", "mdpax"])
    parser.add_argument("life", type=int)
    parser.add_argument("--again", action="store_true", help="also time a further order cost")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    solve = {"rlcontrol": with_rlcontrol, "mdpax": with_mdpax}[options.library](options.life)
    report: dict[str, Any] = {}
    for name, cost in [("first", 3.0), ("further", 3.5)][: 1 + options.again]:
        began = time.perf_counter()
        values = np.asarray(solve(cost)).ravel()
        report[name] = round(time.perf_counter() - began, 3)
    report |= {
        "states": len(values),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    if options.json:
        # mdpax stops on the span, which leaves its values off by a constant.
        report["differences"] = (values - values[0])[:: 1 + len(values) // 1000].tolist()
    print(json.dumps(report))
