"""How well each learner does with its defaults: `python -m benchmarks.learners [names]`."""

import sys
from functools import partial
from typing import Any

import gymnasium
import jax
import numpy as np

import rlcontrol as rl

KEYS = jax.random.split(jax.random.key(0), 10)


def streamed(agent: type, model: Any, objective: Any, key: jax.Array) -> rl.Fit:
    return rl.online.run(agent(model.num_states, model.num_actions, objective), model, key=key)


LEARNERS = {
    "q_learning": rl.q_learning,
    "sarsa": rl.sarsa,
    "expected_sarsa": partial(rl.sarsa, expected=True),
    "policy_gradient": rl.policy_gradient,
    "actor_critic": rl.actor_critic,
    "synchronous_q_learning": rl.synchronous_q_learning,
    "estimate_model": lambda model, objective, key: rl.solve(
        rl.estimate_model(model, key=key), objective
    ),
    "ucbvi": rl.ucbvi,
    "posterior_sampling": rl.posterior_sampling,
    "online.QLearning": partial(streamed, rl.online.QLearning),
    "online.Sarsa": partial(streamed, rl.online.Sarsa),
}


def gaps(name: str) -> None:
    problems = {
        "cliff": (rl.problems.windy_cliff(), rl.FiniteHorizon(30)),
        "shop": (rl.problems.bike_stock(), rl.FiniteHorizon(52)),
        "lake": (rl.from_gymnasium(gymnasium.make("FrozenLake-v1")), rl.Discounted(0.99)),
    }
    parts = []
    for title, (model, objective) in problems.items():
        policies = (LEARNERS[name](model, objective, key=key).policy for key in KEYS)
        found = np.array([rl.optimality_gap(model, policy, objective) for policy in policies])
        parts.append(f"{title} {(found <= 0.02).sum()}/10, worst {abs(found.max()):.1%}")
    print(f"{name}: {'; '.join(parts)}", flush=True)


def regrets() -> None:
    river, swim = rl.problems.river_swim(), rl.FiniteHorizon(20)
    greedy = partial(rl.q_learning, exploration=rl.EpsilonGreedy(0.1))
    for name, learner in {
        "ucbvi": rl.ucbvi,
        "posterior_sampling": rl.posterior_sampling,
        "ε-greedy": greedy,
    }.items():
        learn = partial(
            learner, river, swim, episodes=1, updates=10_000, record=rl.regret(river, swim)
        )
        curve = np.mean([learn(key=key).history.cumsum() for key in KEYS], 0)
        print(
            f"{name}: regret {curve[99]:.0f}, {curve[999]:.0f}, {curve[-1]:.0f} after 100, 1,000 "
            "and 10,000 episodes",
            flush=True,
        )


def coverage(logs: int = 200) -> None:
    model, objective = rl.problems.garnet(5, 3, key=KEYS[0]), rl.Discounted(0.9)
    fixed, covered = np.zeros(5, int), []
    for seed in range(logs):
        key = jax.random.key(seed)
        seen = rl.simulate(
            model, np.full((5, 3), 1 / 3), objective, episodes=50, length=20, key=key
        )
        states, noise = np.asarray(seen.states), np.random.default_rng(seed).normal(size=1000)
        steps = {
            "state": states[:, :-1],
            "action": seen.actions,
            "reward": seen.rewards,
            "next_state": states[:, 1:],
        }
        steps = {name: np.ravel(column) for name, column in steps.items()}
        logged = rl.from_log(steps | {"reward": steps["reward"] + np.sign(noise)})
        plans = [(fixed, fixed), (None, rl.solve(logged, objective).policy)]
        for given, policy in plans:
            low, _, high = rl.value_interval(logged, given, objective, key=key, draws=400)
            covered.append(
                low <= model.initial @ rl.evaluate(model, policy, objective).values <= high
            )
    print(
        f"90% intervals over {logs} logs cover {np.mean(covered[::2]):.1%} for a fixed policy, "
        f"{np.mean(covered[1::2]):.1%} for the log's own plan"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or [*LEARNERS, "regrets", "coverage"]:
        {"regrets": regrets, "coverage": coverage}.get(name, partial(gaps, name))()
