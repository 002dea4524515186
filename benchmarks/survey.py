"""Every verb on every form of model, called in every way: `python -m benchmarks.survey [verbs]`.

All forms hold the same problem, so a gap is a cell that is slow beside the same verb's plain call,
or beside the other forms. Under `vmap`, times are per member.
"""

import argparse
import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import rlcontrol as rl
from benchmarks.cli import isolated
from benchmarks.harness import timed, with_peak_memory
from rlcontrol import continuous

# States, actions, outcomes, and the members of a batch.
SIZES = {"small": (13, 7, 5, 32), "large": (601, 19, 11, 3)}
FORMS = ["dense", "sparse", "post_decision", "dynamics", "time_varying"]
WAYS = ["plain", "jit", "vmap", "grad"]
HORIZON = 23


def stock(form: str, size: str, price: Any) -> Any:
    """A shop that closes, for good, when its shelf is left full."""
    states, actions, outcomes, _ = SIZES[size]
    chances = np.arange(outcomes, 0, -1) / (outcomes * (outcomes + 1) / 2)
    masks = {"terminal": np.arange(states) == states - 1, "initial": states // 2}

    def step(level: Any, order: Any, wanted: Any, price: Any) -> tuple:
        shelf = jnp.minimum(level + order, states - 1)
        sold = jnp.minimum(shelf, wanted)
        return shelf - sold, price * (sold - outcomes) - order

    if form == "time_varying":
        return rl.TimeVarying(lambda t, p: stock("sparse", size, p + t % 2), HORIZON, params=price)
    if form == "dynamics":
        spaces = {"states": states, "actions": np.arange(actions), "noise": np.arange(outcomes)}
        return rl.from_dynamics(step, probabilities=chances, params=price, **spaces, **masks)
    level, order, wanted = np.ogrid[:states, :actions, :outcomes]
    moved, rewards = step(level, order, wanted, price)
    sparse = rl.SparseMDP(moved, np.broadcast_to(chances, moved.shape), rewards, **masks)
    if form != "post_decision":
        return sparse if form == "sparse" else sparse.to_dense()
    rows, shelves = np.zeros((states, states)), np.arange(states)[:, None]
    np.add.at(rows, (shelves, np.maximum(shelves - wanted[0], 0)), chances)
    return rl.PostDecisionMDP(
        np.minimum(level + order, states - 1)[..., 0],
        rows,
        -np.broadcast_to(order[..., 0], (states, actions)),
        outcome_rewards=price * (shelves - shelves.T - outcomes),
        **masks,
    )


def discrete_verbs(states: int) -> dict[str, Callable[[Any], Any]]:
    year, forever, key = rl.FiniteHorizon(HORIZON), rl.Discounted(0.97), jax.random.key(0)
    policy, few = np.arange(states) % 5 + 2, {"key": key, "updates": 8}
    many, grid = few | {"episodes": 512}, 4096

    def agent(m: Any) -> Any:
        return rl.online.QLearning(m.num_states, m.num_actions, year)

    def swept(m: Any) -> Any:
        discounts = jnp.linspace(0.9, 1, 16)
        return rl.sweep(
            lambda x: rl.solve(m, rl.FiniteHorizon(HORIZON, discount=x)).values, discounts
        )

    return {
        "to_dense": lambda m: m.to_dense(),
        "to_sparse": lambda m: m.at(0).to_sparse(),
        "sweep": swept,
        "solve": lambda m: rl.solve(m, year).values,
        "solve soft": lambda m: rl.solve(m, year, temperature=0.5).values,
        "solve discounted": lambda m: rl.solve(m, forever).values,
        "solve average": lambda m: rl.solve(m, rl.AverageReward()).values,
        "solve total": lambda m: rl.solve(m, rl.TotalReward()).values,
        "evaluate": lambda m: rl.evaluate(m, policy, year).values,
        "evaluate discounted": lambda m: rl.evaluate(m, policy, forever).values,
        "q_values": lambda m: rl.q_values(m, year, np.ones((HORIZON + 1, states))),
        "state_distributions": lambda m: rl.state_distributions(m, policy, year),
        "occupancy": lambda m: rl.occupancy(m, policy, forever),
        "stationary_distribution": lambda m: rl.stationary_distribution(m, policy),
        "optimality_gap": lambda m: rl.optimality_gap(m, policy, year),
        "simulate": lambda m: rl.simulate(m, policy, year, episodes=2048, key=key).returns,
        "return_distribution": lambda m: rl.return_distribution(m, policy, year, grid=grid).mean(),
        "solve_quantile": lambda m: rl.solve_quantile(m, year, level=0.2, grid=grid).value,
        "solve_cvar": lambda m: rl.solve_cvar(m, year, level=0.2, grid=grid).value,
        "solve_target": lambda m: rl.solve_target(m, year, target=-500, grid=grid).value,
        "td_lambda": lambda m: rl.td_lambda(m, policy, year, **many).values,
        "q_learning": lambda m: rl.q_learning(m, year, **many).values,
        "sarsa": lambda m: rl.sarsa(m, year, **many).values,
        "policy_gradient": lambda m: rl.policy_gradient(m, year, **many).values,
        "actor_critic": lambda m: rl.actor_critic(m, year, **many).values,
        "synchronous_q_learning": lambda m: rl.synchronous_q_learning(m, year, samples=2, **few).q,
        "estimate_model": lambda m: rl.estimate_model(m, samples=16, key=key),
        "ucbvi": lambda m: rl.ucbvi(m, year, key=key, updates=2).policy,
        "posterior_sampling": lambda m: rl.posterior_sampling(m, year, key=key, updates=2).policy,
        "online.run": lambda m: rl.online.run(agent(m), m, steps=1000, **few).values,
    }


def steered(form: str, size: str, cost: Any) -> Any:
    count = {"small": 1, "large": 12}[size]
    shared = {"horizon": 1.0, "initial": np.ones(count, np.float32)}
    if form == "SemilinearPDE":
        return continuous.SemilinearPDE(
            drift=lambda t, x: 0,
            diffusion=lambda t, x: 0.5,
            driver=lambda t, x, y, z: -z @ z / cost,
            terminal=lambda x: x @ x,
            **shared,
        )
    problem = continuous.ControlProblem(
        drift=lambda t, x, a: a,
        diffusion=lambda t, x, a: 0.5,
        reward=lambda t, x, a: -x @ x - cost * a @ a,
        action_size=count,
        **shared,
    )
    if form == "ControlProblem":
        return problem
    return continuous.Simulator(
        lambda t, x, a, dt, key: problem.move(t, x, a, dt, problem.draw(key, ())),
        action_size=count,
        **shared,
    )


def continuous_verbs() -> dict[str, Callable[[Any], Any]]:
    key, axis = jax.random.key(0), np.linspace(-3, 3, 61)
    few = {"key": key, "updates": 10, "steps": 20, "paths": 1024}
    return {
        "continuous.simulate": lambda p: (
            continuous.simulate(p, lambda t, x: -x, steps=50, key=key).value
        ),
        "solve_riccati": lambda p: continuous.solve_riccati(p).value,
        "solve_grid": lambda p: (
            continuous.solve_grid(p, states=[axis], actions=axis, steps=200).value
        ),
        "deep_policy": lambda p: continuous.deep_policy(p, **few).value,
        "deep_bsde": lambda p: continuous.deep_bsde(p, **few).value,
        "dbdp": lambda p: continuous.dbdp(p, key=key, steps=5, iterations=50, paths=1024).value,
        "deep_galerkin": lambda p: continuous.deep_galerkin(p, key=key, updates=50).value,
        "policy_evaluation": lambda p: (
            continuous.policy_evaluation(p, lambda t, x: -x, **few).value
        ),
        "continuous.actor_critic": lambda p: (
            continuous.actor_critic(p, temperature=0.1, **few).value
        ),
        "continuous.q_learning": lambda p: continuous.q_learning(p, temperature=0.1, **few).value,
        # A plainly missed target is refused. Ten updates are judged on few paths, so they pass.
        "select_portfolio": lambda p: (
            continuous.select_portfolio(p, target=0.9, temperature=0.1, **few | {"paths": 64}).value
        ),
    }


def data_cells(size: str, chosen: list[str]) -> list[dict[str, Any]]:
    """The verbs that read or write data, which run on the host and so only as plain calls."""
    year, key, model = rl.FiniteHorizon(HORIZON), jax.random.key(0), stock("sparse", size, 3.0)
    states, actions, *_ = SIZES[size]
    anywhere = rl.SparseMDP(*model.outcomes())
    uniform = np.full((states, actions), 1 / actions)
    seen = jax.device_get(rl.simulate(anywhere, uniform, year, episodes=20 * states, key=key))
    columns = {
        "episode": np.indices(seen.actions.shape)[0],
        "state": seen.states[:, :-1],
        "action": seen.actions,
        "reward": seen.rewards,
        "next_state": seen.states[:, 1:],
    }
    columns = {name: x.ravel() for name, x in columns.items()}
    rows = np.asarray(anywhere.to_dense().transitions)
    paid, logged = np.zeros((states, actions)), rl.from_log(columns)
    matrix, plan = scipy.sparse.csr_array(rows.reshape(-1, states)), rl.solve(logged, year).policy

    def play() -> None:
        env = rl.to_gymnasium(anywhere)
        env.reset(seed=0)
        for _ in range(1000):
            env.step(0)

    with tempfile.TemporaryDirectory() as folder:
        log, saved = Path(folder, "log.csv"), Path(folder, "model.npz")
        table = np.stack(list(columns.values()), 1)
        np.savetxt(log, table, "%g", ",", header=",".join(columns), comments="")
        rl.save(saved, model)
        taxi = gymnasium.make("FrozenLake-v1" if size == "small" else "Taxi-v4")
        calls = {
            "read_log, file": lambda: rl.read_log(log).states,
            "read_log, arrays": lambda: rl.read_log(columns).states,
            "from_log": lambda: rl.from_log(columns),
            "td_lambda_from_log": lambda: rl.td_lambda_from_log(columns, rl.Discounted(0.9)),
            "bootstrap": lambda: rl.bootstrap(logged, draws=20, key=key),
            "value_interval": lambda: rl.value_interval(logged, plan, year, draws=100, key=key),
            "from_scipy": lambda: rl.from_scipy(matrix, paid),
            "from_quantecon": lambda: rl.from_quantecon(paid, rows),
            "from_mdptoolbox": lambda: rl.from_mdptoolbox(rows.transpose(1, 0, 2), paid),
            "from_gymnasium": lambda: rl.from_gymnasium(taxi),
            "to_gymnasium, 1000 steps": play,
            "save": lambda: rl.save(saved, model),
            "load": lambda: rl.load(saved),
        }
        return [
            {"verb": name, "form": "data", "size": size, "way": "plain"} | measured(call, 1)
            for name, call in calls.items()
            if not chosen or name.split(",")[0] in chosen
        ]


def measured(call: Callable[[], Any], members: int) -> dict[str, Any]:
    try:
        first, _, peak = with_peak_memory(lambda: timed(call))
    except (ValueError, rl.ConvergenceError) as error:
        return {"refused": str(error)[:120]}
    times = [timed(call)[0]]
    times += [timed(call)[0] for _ in range(min(int(0.2 / times[0]), 8))]
    return {"first": first, "warm": float(np.median(times)) / members, "peak_bytes": peak}


def cells(form: str, size: str, chosen: list[str]) -> list[dict[str, Any]]:
    if form == "data":
        return data_cells(size, chosen)
    states, _, _, members = SIZES[size]
    build = functools.partial(stock if form in FORMS else steered, form, size)
    verbs = discrete_verbs(states) if form in FORMS else continuous_verbs()
    members = members if form in FORMS else 2
    prices = 3.0 + jnp.arange(members) % 3
    one, batch, found = build(prices[0]), jax.vmap(build)(prices), []
    for name, verb in verbs.items():
        # These two would keep T·S·A·S counts, and take minutes.
        heavy = (form, size) == ("time_varying", "large") and name in (
            "ucbvi",
            "posterior_sampling",
        )
        if heavy or (chosen and name not in chosen):
            continue

        def total(model: Any, verb: Callable = verb) -> Any:
            return sum(x.sum() for x in jax.tree.leaves(verb(model)) if eqx.is_inexact_array(x))

        def slope(price: Any, total: Callable = total) -> Any:
            return jax.grad(lambda x: total(build(x)))(price)

        calls = {
            "plain": functools.partial(verb, one),
            "jit": functools.partial(jax.jit(verb), one),
            "vmap": functools.partial(jax.vmap(verb), batch),
            "grad": functools.partial(jax.jit(slope), prices[0]),
        }
        for way, call in calls.items():
            cell = measured(call, members if way == "vmap" else 1)
            found.append({"verb": name, "form": form, "size": size, "way": way} | cell)
            if way == "plain" and "refused" in cell:
                break
        # A process can hold only so many compiled programs.
        if len(found) % 32 < 4:
            jax.clear_caches()
    return found


def show(found: list[dict[str, Any]]) -> None:
    rows: dict[tuple, dict[str, dict]] = {}
    for cell in found:
        if "warm" in cell:
            rows.setdefault((cell["verb"], cell["size"], cell["form"]), {})[cell["way"]] = cell
    print(f"{'warm, ms':46}" + "".join(f"{way:>9}" for way in WAYS) + "  first, s  peak, MB")
    for label, ways in sorted(rows.items()):
        warm = [f"{1e3 * ways[way]['warm']:9.2f}" if way in ways else f"{'-':>9}" for way in WAYS]
        first, peak = (
            max(cell[part] for cell in ways.values()) for part in ("first", "peak_bytes")
        )
        print(f"{', '.join(label):46}{''.join(warm)}{first:10.1f}{peak / 1e6:10.0f}")


if __name__ == "__main__":
    from benchmarks import survey

    forms = [*FORMS, "data", "ControlProblem", "Simulator", "SemilinearPDE"]
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument("verbs", nargs="*")
    parser.add_argument("--forms", nargs="+", default=forms, choices=forms)
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=list(SIZES))
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/survey.json"))
    options, results = parser.parse_args(), []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for form in options.forms:
        for size in options.sizes:
            results += isolated(survey.cells, form, size, options.verbs)
            options.output.write_text(json.dumps(results, indent=1))
    show(results)
