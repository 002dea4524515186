"""The jobs on dense models."""

from typing import Any

import jax
import numpy as np

import rlcontrol as rl
from benchmarks import textbook
from benchmarks.harness import Contender, Race, timed


def random_arrays(batch: int, states: int, actions: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
    @jax.jit
    def draw(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = jax.random.uniform(first, (batch, states, actions, states), dtype)
        return weights / weights.sum(-1, keepdims=True), jax.random.uniform(
            second, weights.shape[:3], dtype
        )

    return jax.block_until_ready(draw(*jax.random.split(jax.random.key(0))))


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _quantecon_models(transitions: Any, rewards: Any, discount: float, count: int) -> list[Any]:
    from quantecon.markov import DiscreteDP

    rows = np.asarray(transitions[:count], np.float64)
    rows = rows / rows.sum(-1, keepdims=True)
    paid = np.asarray(rewards[:count], np.float64)
    return [DiscreteDP(r, rows[i % len(rows)], discount) for i, r in enumerate(paid)]


def _quantecon_induction(transitions: Any, rewards: Any, horizon: int) -> list[Contender]:
    if not _on_cpu():
        return []
    from quantecon.markov import backward_induction

    models = _quantecon_models(transitions, rewards, 1.0, min(len(rewards), 256))

    def run() -> list[Any]:
        return [backward_induction(model, horizon) for model in models]

    return [
        Contender(
            "QuantEcon", "float64", run, lambda r: [v[0] for v, _ in r], len(rewards) / len(models)
        )
    ]


def finite_batch(batch: int, states: int, actions: int, horizon: int, target: float) -> Race:
    transitions, rewards = random_arrays(batch, states, actions, np.float32)
    built, models = timed(lambda: jax.vmap(rl.MDP)(transitions, rewards))
    ours = jax.jit(jax.vmap(lambda model: rl.solve(model, rl.FiniteHorizon(horizon))))
    plain = jax.jit(jax.vmap(lambda p, r: textbook.backward_induction(p, r, horizon)))
    baselines = [
        Contender("textbook", "float32", lambda: plain(transitions, rewards), lambda r: r[0][:, 0])
    ]
    return Race(
        Contender("rlcontrol", "float32", lambda: ours(models), lambda r: r.values[:, 0]),
        baselines + _quantecon_induction(transitions, rewards, horizon),
        1e-5,
        target,
        built,
        flops=2 * transitions.size * horizon,
    )


def shared_transitions(batch: int, states: int, actions: int, horizon: int, target: float) -> Race:
    transitions = random_arrays(1, states, actions, np.float32)[0]
    rewards = jax.random.uniform(jax.random.key(1), (batch, states, actions))
    shared, objective = transitions[0], rl.FiniteHorizon(horizon)
    ours = jax.jit(jax.vmap(lambda p, r: rl.solve(rl.MDP(p, r), objective), (None, 0)))
    plain = jax.jit(jax.vmap(lambda p, r: textbook.backward_induction(p, r, horizon), (None, 0)))
    baselines = [
        Contender("textbook", "float32", lambda: plain(shared, rewards), lambda r: r[0][:, 0])
    ]
    return Race(
        Contender("rlcontrol", "float32", lambda: ours(shared, rewards), lambda r: r.values[:, 0]),
        baselines + _quantecon_induction(transitions, rewards, horizon),
        1e-5,
        target,
        judged_by="QuantEcon" if _on_cpu() else None,
        flops=2 * batch * transitions.size * horizon,
    )


def one_large(states: int, actions: int, horizon: int, target: float) -> Race:
    transitions, rewards = random_arrays(1, states, actions, np.float32)
    p, r = transitions[0], rewards[0]
    built, model = timed(lambda: rl.MDP(p, r))
    plain = jax.jit(lambda p, r: textbook.backward_induction(p, r, horizon))
    baselines = [Contender("textbook", "float32", lambda: plain(p, r), lambda r: r[0][:1])]
    return Race(
        Contender(
            "rlcontrol",
            "float32",
            lambda: rl.solve(model, rl.FiniteHorizon(horizon)),
            lambda r: r.values[:1],
        ),
        baselines + _quantecon_induction(transitions, rewards, horizon),
        1e-5,
        target,
        built,
        streamed=(p.nbytes, horizon),
    )


def discounted_batch(
    batch: int, states: int, actions: int, tol: float | None, target: float
) -> Race:
    jax.config.update("jax_enable_x64", True)
    transitions, rewards = random_arrays(batch, states, actions, np.float64)
    built, models = timed(lambda: jax.vmap(rl.MDP)(transitions, rewards))
    ours = jax.jit(jax.vmap(lambda model: rl.solve(model, rl.Discounted(0.99), tol=tol)))
    accuracy = tol or 1e-8
    if _on_cpu():
        peers = _quantecon_models(transitions, rewards, 0.99, batch)
        baselines = [
            Contender(
                f"QuantEcon {method}",
                "float64",
                lambda method=method: [
                    peer.solve(method, epsilon=2 * accuracy).v for peer in peers
                ],
                np.array,
            )
            for method in ("pi", "mpi")
        ]
    else:
        plain = jax.jit(jax.vmap(lambda p, r: textbook.value_iteration(p, r, 0.99, accuracy)))
        baselines = [
            Contender("textbook", "float64", lambda: plain(transitions, rewards), np.array)
        ]
    contender = Contender("rlcontrol", "float64", lambda: ours(models), lambda r: r.values)
    return Race(contender, baselines, accuracy / 40, target, built)


def td(episodes: int, updates: int, horizon: int, states: int, actions: int, target: float) -> Race:
    p, r = (array[0] for array in random_arrays(1, states, actions, np.float32))
    built, model = timed(lambda: rl.MDP(p, r))
    objective, key = rl.FiniteHorizon(horizon), jax.random.key(0)
    policy = rl.solve(model, objective).policy
    # On a CPU, two of the textbook's updates show its pace, but settle only the last steps.
    few = 2 if _on_cpu() else updates
    plain = jax.jit(textbook.td_lambda, static_argnums=(4, 5, 6))

    def ours() -> rl.Fit:
        return rl.td_lambda(
            model,
            policy,
            objective,
            trace_decay=0.8,
            episodes=episodes,
            updates=updates,
            key=key,
            progress=False,
        )

    def by_steps_left(values: Any) -> Any:
        return np.asarray(values)[::-1].mean(1)

    baselines = [
        Contender(
            "textbook",
            "float32",
            lambda: plain(p, r, policy, key, 0.8, episodes, few),
            lambda values: by_steps_left(values)[: 3 if few < updates else None],
            updates / few,
        )
    ]
    if _on_cpu():
        from benchmarks import numba_loops

        arrays = [np.asarray(x) for x in (p, r, policy)]
        run = lambda: numba_loops.td_lambda(*arrays, 0.8, episodes, updates)  # noqa: E731
        baselines.append(Contender("Numba", "float32", run, by_steps_left))
    contender = Contender("rlcontrol", "float32", ours, lambda fit: by_steps_left(fit.values))
    return Race(contender, baselines, 1e-2, target, built)


def q_learning(
    episodes: int, updates: int, length: int, states: int, actions: int, target: float
) -> Race:
    """All take the same steps, or a sample of them."""
    p, r = (array[0] for array in random_arrays(1, states, actions, np.float32))
    built, model = timed(lambda: rl.MDP(p, r))
    key = jax.random.key(0)
    steps = episodes * updates * length
    options = {
        "episodes": episodes,
        "updates": updates,
        "length": length,
        "exploration": rl.EpsilonGreedy(0.2),
    }
    ours = Contender(
        "rlcontrol",
        "float32",
        lambda: rl.q_learning(model, rl.Discounted(0.8), key=key, progress=False, **options),
        lambda fit: fit.values,
    )
    if not _on_cpu():
        plain = jax.jit(textbook.q_learning, static_argnums=(4, 5, 6))
        run = lambda: plain(p, r, key, 0.8, episodes, updates, length)  # noqa: E731
        return Race(
            ours, [Contender("textbook", "float32", run, lambda q: q.max(1))], 3e-2, target, built
        )
    from mdptoolbox.mdp import QLearning

    from benchmarks import numba_loops

    rows, paid = np.asarray(p), np.asarray(r)
    exact = rows.astype(np.float64).transpose(1, 0, 2)

    def toolbox() -> tuple[float, None]:
        learner = QLearning(exact / exact.sum(-1, keepdims=True), paid, 0.8, n_iter=20_000)
        return timed(learner.run)[0], None

    baselines = [
        Contender(
            "Numba",
            "float32",
            lambda: numba_loops.q_learning(rows, paid, 0.8, steps, length),
            lambda q: q.max(1),
        ),
        Contender("pymdptoolbox", "float64", toolbox, None, steps / 20_000, times_itself=True),
    ]
    return Race(ours, baselines, 3e-2, target, built)
