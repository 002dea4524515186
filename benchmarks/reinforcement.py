"""The continuous-time learners: `python -m benchmarks.reinforcement [seeds steps ordinary speed]`.

Each is judged against the exact optimum for its own time step, at temperature 0.1.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from benchmarks.cli import isolated
from benchmarks.harness import timed
from rlcontrol import continuous
from rlcontrol.continuous import examples

TEMPERATURE = 0.1
LIMITS = {
    "lq": {"value": 0.02, "mean": 0.1, "variance": 0.1},
    "ergodic_lq": {"slope": 0.03, "intercept": 0.03, "value": 0.03},
    "mean_variance": {"wealth": 0.01},
}


def features(found: Any, start: Array) -> dict[str, Any]:
    return {
        "value": found.value,
        "mean": found.policy(0.0, start)[0],
        "intercept": found.policy(0.0, 0 * start)[0],
        "slope": (found.policy(0.0, start + 0.5) - found.policy(0.0, start - 0.5))[0],
        "variance": found.distribution(0.0, start).covariance[0, 0],
    }


def misses(name: str, seed: int, verb: str, time_step: float, online: bool) -> list[float]:
    problem = getattr(examples, name)().problem
    options = {"temperature": TEMPERATURE, "time_step": time_step}
    training = {"key": jax.random.key(seed), "online": online, "progress": False, **options}
    if name == "mean_variance":
        fit = continuous.select_portfolio(problem, target=1.4, paths=2**17, **training)
        return [abs(fit.terminal_mean[0] / 1.4 - 1)]
    ours = features(getattr(continuous, verb)(problem, **training), problem.initial)
    best = features(continuous.solve_riccati(problem, **options), problem.initial)
    return [abs(ours[part] / best[part] - 1) for part in LIMITS[name]]


def report(name: str, seeds: int, verb: str, time_step: float, online: bool = False) -> None:
    found = np.array([misses(name, seed, verb, time_step, online) for seed in range(seeds)])
    passed = (found <= list(LIMITS[name].values())).all(1).sum()
    worst = ", ".join(f"{part} {x:.1%}" for part, x in zip(LIMITS[name], found.max(0), strict=True))
    print(
        f"{verb}{', online' * online}, {name}, dt={time_step}: {passed}/{seeds}; worst {worst}",
        flush=True,
    )


def seeds() -> None:
    for name in LIMITS:
        report(name, 10, "q_learning", 0.02)
        if name != "mean_variance":
            report(name, 10, "actor_critic", 0.02, online=True)


def steps() -> None:
    for time_step, count in [(0.1, 10), (0.01, 3), (0.001, 2)]:
        for name in LIMITS:
            report(name, count, "q_learning", time_step)


def one_trajectory(key: Array, time_step: float, duration: float) -> Array:
    """Online q-learning on `ergodic_lq` with six parameters: slope, intercept and variance."""
    rates = optax.chain(
        optax.sgd(lambda step: 0.005 / (1 + step * time_step / 2000)),
        optax.stateless(lambda x, _: x | {"actor": x["actor"] * jnp.array([5, 5, 50])}),
    )
    fit = continuous.q_learning(
        examples.ergodic_lq().problem,
        temperature=TEMPERATURE,
        actor=continuous.Form(
            lambda w, t, x: continuous.Gaussian(w[0] * x + w[1], jnp.exp(w[2])), jnp.zeros(3)
        ),
        critic=continuous.Form(lambda w, t, x: w[0] * x**2 / 2 + w[1] * x, jnp.zeros(2)),
        optimizer=rates,
        online=True,
        episodes=1,
        time_step=time_step,
        steps=1000,
        updates=round(duration / time_step / 1000),
        key=key,
    )
    return fit.parameters["actor"].at[2].apply(jnp.exp)


def numpy_trajectory(count: int, dt: float = 0.1) -> np.ndarray:
    """The same learner as a loop, with its noise drawn beforehand."""
    actor, critic, gain, x = np.zeros(3), np.zeros(2), 0.0, 0.0
    paces = TEMPERATURE * np.array([5, 5, 50])
    for step, (own, shared) in enumerate(np.random.default_rng(0).normal(size=(count, 2))):
        spread = np.exp(actor[2] / 2)
        a = actor[0] * x + actor[1] + spread * own
        moved = x - x * dt + a * dt**0.5 * shared
        q = -TEMPERATURE * (own**2 + actor[2] + np.log(2 * np.pi)) / 2
        here = np.array([x**2 / 2, x])
        error = critic @ (np.array([moved**2 / 2, moved]) - here)
        error += (-(x**2 + x * a + a**2 + x + 2 * a) - q - gain) * dt
        error *= 0.005 / (1 + step * dt / 2000)
        actor += error * paces * np.array([own / spread * x, own / spread, (own**2 - 1) / 2])
        critic += error * here
        gain, x = gain + error, moved
    return np.array([actor[0], actor[1], np.exp(actor[2])])


def ordinary_trajectory(key: Array, rate: Array, dt: float, duration: float) -> Array:
    """Soft Q-learning of Q = w · (x², x, a², xa, a) itself, averaged as the other learner is."""
    heat = TEMPERATURE * dt

    def policy(w: Array) -> Array:
        return jnp.array([w[3], w[4], heat]) / (-2 * w[2])

    def step(carry: tuple, noise: Array) -> tuple[tuple, None]:
        w, gain, x, time = carry
        slope, intercept, variance = policy(w)
        a = slope * x + intercept + jnp.sqrt(variance) * noise[0]
        y = x - x * dt + a * dt**0.5 * noise[1]
        soft = w[0] * y**2 + w[1] * y - w[2] * (slope * y + intercept) ** 2
        soft += heat / 2 * jnp.log(2 * jnp.pi * variance)
        here = jnp.array([x**2, x, a**2, x * a, a])
        error = soft - (w * here).sum() - (x**2 + x * a + a**2 + x + 2 * a + gain) * dt
        error *= rate / (1 + time / 2000)
        # The policy's variance is held at or under the first one's.
        return ((w + error * here).at[2].min(-heat / 2), gain + error, y, time), None

    def block(state: tuple, index: Array) -> tuple[tuple, None]:
        noise = jax.random.normal(jax.random.fold_in(key, index), (1000, 2))
        carry = jax.lax.scan(step, (*state[0][:3], 1000 * dt * index), noise)[0]
        return (carry, state[1] + 5 / (index + 5) * (carry[0] - state[1])), None

    w, zero = jnp.zeros(5).at[2].set(-heat / 2), jnp.zeros(())
    blocks = jnp.arange(round(duration / dt / 1000))
    return policy(jax.lax.scan(block, ((w, zero, zero, zero), w), blocks)[0][1])


def ordinary(duration: float = 20_000) -> None:
    """The median over five seeds of the worst of the three errors; Q-learning at its best rate."""
    keys, rates = jax.random.split(jax.random.key(0), 5), jnp.logspace(-4.5, -1.5, 7)
    for dt in (0.1, 0.01, 0.001):
        best = continuous.solve_riccati(
            examples.ergodic_lq().problem, temperature=TEMPERATURE, time_step=dt
        )
        truth = np.append(best.feedbacks[0], best.covariances[0])

        def median_miss(found: Array, truth: np.ndarray = truth) -> float:
            return np.median(np.nan_to_num(abs(found / truth - 1).max(-1), nan=np.inf), -1).min()

        ours = jax.vmap(functools.partial(one_trajectory, time_step=dt, duration=duration))(keys)
        run = functools.partial(ordinary_trajectory, dt=dt, duration=duration)
        theirs = jax.jit(jax.vmap(jax.vmap(run, (0, None)), (None, 0)))(keys, rates)
        print(
            f"dt={dt}: q-learning {median_miss(ours):.1%}, Q-learning {median_miss(theirs):.1%}",
            flush=True,
        )


def _default_run() -> str:
    problem, key = examples.lq().problem, jax.random.key(0)
    run = functools.partial(continuous.q_learning, problem, temperature=TEMPERATURE, key=key)
    return f"lq with defaults: {timed(run)[0]:.1f} s, then {timed(run)[0]:.1f} s"


def _long_runs() -> str:
    run = jax.jit(jax.vmap(lambda key: one_trajectory(key, 0.1, 1e5)))
    keys = jax.random.split(jax.random.key(0), 10)
    (first, _), (warm, ours) = timed(lambda: run(keys)), timed(lambda: run(keys))
    loop, theirs = timed(lambda: numpy_trajectory(10**6))
    np.testing.assert_allclose(theirs, ours.mean(0), atol=0.1)
    return (
        f"ten seeds of a million steps: {first:.1f} s, then {warm:.2f} s; NumPy {loop:.1f} s a "
        f"seed: {10 * loop / warm:.0f}x ({10 * loop / first:.0f}x with compilation)"
    )


def speed() -> None:
    from benchmarks import reinforcement

    print(isolated(reinforcement._default_run), isolated(reinforcement._long_runs), sep="\n")


if __name__ == "__main__":
    for group in sys.argv[1:] or ["speed", "seeds", "steps", "ordinary"]:
        globals()[group]()
