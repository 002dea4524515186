"""The jobs on sparse, post-decision and equation models, all in float64."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse

import rlcontrol as rl
from benchmarks.harness import Contender, Race, median_seconds, timed


def _quantecon(model: Any, discount: float, accuracy: float) -> Contender:
    """Its fastest setting, found by trying them."""
    from quantecon.markov import DiscreteDP

    next_states, probabilities, _ = (np.asarray(x) for x in model.outcomes())
    states, actions, count = next_states.shape
    pairs = np.arange(states * actions)
    ends = np.asarray(model.terminal)[:, None, None]
    next_states = np.where(ends, np.arange(states)[:, None, None], next_states)
    entries = (probabilities.ravel(), (pairs.repeat(count), next_states.ravel()))
    matrix = scipy.sparse.csr_matrix(entries, (len(pairs), states))
    matrix.eliminate_zeros()
    rewards = np.asarray(model.mean_rewards()[0]).ravel()
    peers = {"sparse": DiscreteDP(rewards, matrix, discount, *np.divmod(pairs, actions))}
    settings: dict[str, dict[str, Any]] = {
        f"mpi k={k}": {"method": "mpi", "k": k} for k in (5, 20, 60)
    }
    if states <= 1000:
        peers["dense"] = DiscreteDP(
            rewards.reshape(states, actions),
            matrix.toarray().reshape(states, actions, states),
            discount,
        )
        settings["pi"] = {"method": "pi"}
    runs = {
        f"QuantEcon {form} {name}": lambda peer=peer, options=options: (
            peer.solve(epsilon=2 * accuracy, max_iter=10**5, **options).v
        )
        for form, peer in peers.items()
        for name, options in settings.items()
    }
    best = min(runs, key=lambda name: median_seconds(runs[name], 3))
    return Contender(best, "float64", runs[best], np.array)


def _mdpsolver(model: Any, discount: float, accuracy: float) -> Contender:
    import mdpsolver

    next_states, probabilities, rewards = (np.asarray(x) for x in model.outcomes())
    ends = np.asarray(model.terminal)[:, None, None]
    next_states = np.where(ends, np.arange(len(ends))[:, None, None], next_states)
    lists = {
        "rewards": rewards.tolist(),
        "tranMatProbs": probabilities.tolist(),
        "tranMatColumns": next_states.tolist(),
    }

    def run() -> tuple[float, Any]:
        # A solver that is used again starts from its last answer.
        solver = mdpsolver.model()
        solver.mdp(discount=discount, **lists)
        return timed(lambda: solver.solve(tolerance=accuracy))[0], np.array(solver.getValueVector())

    return Contender("mdpsolver", "float64", run, np.array, times_itself=True)


def discounted(build: Callable[[], Any], discount: float, tol: float | None, target: float) -> Race:
    jax.config.update("jax_enable_x64", True)
    built, model = timed(build)
    ours = Contender(
        "rlcontrol",
        "float64",
        lambda: rl.solve(model, rl.Discounted(discount), tol=tol),
        lambda r: r.values,
    )
    # The default tolerance is 1e-10 of values that are about 5e4 here.
    baselines = [_quantecon(model, discount, tol or 5e-6)]
    if isinstance(model, rl.SparseMDP):
        baselines.append(_mdpsolver(model, discount, tol or 5e-6))
    return Race(ours, baselines, 1e-7, target, built)


def random_sparse(states: int = 100_000, actions: int = 8, count: int = 8) -> rl.SparseMDP:
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.ones(count), (states, actions))
    return rl.SparseMDP(
        rng.integers(states, size=chances.shape), chances, rng.random((states, actions))
    )


def _fresh(python: str, library: str, life: int) -> Contender:
    def run() -> tuple[float, Any]:
        script = Path(__file__).with_name("perishable.py")
        command = [python, str(script), library, str(life), "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{library} failed in {python}:\n{done.stderr[-2000:]}")
        report = json.loads(done.stdout.splitlines()[-1])
        return report["first"], report

    return Contender(
        library, "float64", run, lambda report: report["differences"], times_itself=True
    )


def perishable(life: int, target: float) -> Race:
    """Set-up and compilation included, so each run is a new process."""
    peer = _fresh(os.environ["MDPAX_PYTHON"], "mdpax", life)
    return Race(_fresh(sys.executable, "rlcontrol", life), [peer], 1e-5, target)
