import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rlcontrol as rl
from rlcontrol.sampling.gamma import log_gamma
from tests import oracles

KEY = jax.random.key(0)
P, R = oracles.random_arrays(3)
MASKS = {"allowed": R.max(1, keepdims=True) > R, "terminal": np.arange(5) == 4}
YEAR, FOREVER = rl.FiniteHorizon(4, terminal_reward=R[:, 0], discount=0.9), rl.Discounted(0.7)
FEW = {"episodes": 256, "updates": 300}
LEARNERS = {
    "q_learning": partial(rl.q_learning, **FEW),
    "sarsa": partial(rl.sarsa, **FEW),
    "actor_critic": partial(rl.actor_critic, **FEW),
    "synchronous": rl.synchronous_q_learning,
    "ucbvi": partial(rl.ucbvi, updates=2000),
    "posterior_sampling": partial(rl.posterior_sampling, updates=2000),
    "online": lambda model, objective, key: rl.online.run(
        rl.online.QLearning(5, 3, objective), model, updates=30, key=key
    ),
}


def simulator():
    def step(state, action, key):
        moved = jax.random.categorical(key, jnp.log(P)[state, action])
        return moved, jnp.asarray(R)[state, action], moved == 4

    reset = partial(jax.random.randint, shape=(), minval=0, maxval=4)
    return rl.Simulator(
        reset, step, num_actions=3, num_states=5, allowed=lambda s: jnp.asarray(MASKS["allowed"])[s]
    )


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("simulated", [False, True])
def test_learners_find_the_optimum_within_the_mask(name, simulated):
    model, objective = rl.MDP(P, R, **MASKS), FOREVER if simulated else YEAR
    fit = LEARNERS[name](simulator() if simulated else model, objective, key=KEY)
    assert rl.optimality_gap(model, fit.policy, objective) < 0.02
    if name not in ("sarsa", "actor_critic"):
        found, truth = (np.atleast_2d(x.values)[0, :4] for x in (fit, rl.solve(model, objective)))
        assert abs(found.mean() - truth.mean()) < 0.1


def test_a_model_estimated_from_samples():
    truth = rl.solve(rl.MDP(P, R, **MASKS), FOREVER).values
    found = rl.solve(rl.estimate_model(simulator(), samples=10_000, key=KEY), FOREVER).values
    np.testing.assert_allclose(found[:4], truth[:4], atol=4 * float(np.ptp(truth)) / 100)
    season = rl.TimeVarying(lambda t, _: rl.MDP([[[1.0]]], [[1.0 * t]]), 3)
    assert (
        rl.solve(rl.estimate_model(season, samples=2, key=KEY), rl.FiniteHorizon(3)).values[0] == 3
    )


@pytest.mark.parametrize(
    ("learner", "expected"),
    [
        # Q-learning: [0.5, 1], then 0.5 + (1 + 0.9 · 1 − 0.5) / 2 and 1.5.
        (rl.q_learning, [1.2, 1.5]),
        # With γλ = 0.45: [0.95, 1], then errors 1 + 0.9 − 0.95 and 1.
        (partial(rl.sarsa, trace_decay=0.5), [1.65, 1.5]),
        (partial(rl.sarsa, trace_decay=0.5, expected=True), [1.65, 1.5]),
    ],
)
def test_two_rounds_on_a_fixed_path_by_hand(learner, expected):
    path = rl.MDP(
        np.eye(3)[[1, 2, 2]][:, None], [[1], [2], [0]], terminal=[False, False, True], initial=0
    )
    fit = learner(path, rl.Discounted(0.9), episodes=1, updates=2, learning_rate=0.5, key=KEY)
    np.testing.assert_allclose(fit.q[:2, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("expected", [False, True])
def test_sarsa_learns_the_values_of_the_policy_that_explores(expected):
    model = rl.MDP(P, R, **MASKS)
    uniform = MASKS["allowed"] / 2
    truth = rl.q_values(model, YEAR, rl.evaluate(model, uniform, YEAR).values)

    def learn(key):
        return rl.sarsa(
            model, YEAR, expected=expected, exploration=rl.Softmax(1e9), key=key, **FEW
        ).q[0, :4]

    found = jax.vmap(learn)(jax.random.split(KEY, 8))[:, MASKS["allowed"][:4]]
    assert (
        abs(found.mean(0) - truth[0, :4][MASKS["allowed"][:4]]) < 5 * found.std(0, ddof=1) / 8**0.5
    ).all()


@pytest.mark.parametrize("objective", [YEAR, FOREVER])
def test_the_policy_gradient_is_unbiased(objective):
    model = rl.MDP(P, R, **MASKS)

    def estimate(key):
        options = {"optimizer": optax.sgd(1.0), "record": lambda state: state.parameters}
        return rl.policy_gradient(
            model, objective, episodes=2000, updates=1, key=key, **options
        ).history[0]

    def value(logits):
        policy = jax.nn.softmax(logits, where=model.allowed)
        return model.initial @ jnp.atleast_2d(rl.evaluate(model, policy, objective).values)[0]

    found = jax.vmap(estimate)(jax.random.split(KEY, 50))
    assert (
        abs(found.mean(0) - jax.grad(value)(0 * found[0])) <= 4.5 * found.std(0) / 50**0.5 + 1e-7
    ).all()


def test_an_entropy_bonus_leads_to_the_soft_optimum():
    model, rate = rl.MDP(P, R, **MASKS), optax.cosine_decay_schedule(0.1, 300)
    fit = rl.actor_critic(model, FOREVER, temperature=0.5, learning_rate=rate, key=KEY, **FEW)
    np.testing.assert_allclose(
        fit.probabilities[:4], rl.solve(model, FOREVER, temperature=0.5).policy[:4], atol=0.02
    )


def test_linear_features_learn_values_of_any_size():
    model, policy = rl.MDP(P, 1e4 * R, terminal=MASKS["terminal"]), np.zeros(5, int)
    fit = rl.td_lambda(
        model,
        policy,
        YEAR,
        features=lambda t, s: jax.nn.one_hot(5 * t + s, 20),
        episodes=1024,
        key=KEY,
    )
    truth = rl.evaluate(model, policy, YEAR).values
    np.testing.assert_allclose(fit.values, truth, atol=0.05 * abs(truth).max())


def test_networks_learn_where_no_table_exists():
    def step(x, action, key):
        return x + action - 0.5, -jnp.abs(x + action - 0.5).sum(), False

    source = rl.Simulator(
        lambda key: jax.random.uniform(key, (1,), minval=-2, maxval=2), step, num_actions=2
    )
    objective = rl.FiniteHorizon(1)
    actor, critic = eqx.nn.MLP(1, 2, 16, 1, key=KEY), eqx.nn.MLP(1, "scalar", 16, 1, key=KEY)
    fit = rl.actor_critic(source, objective, actor=actor, critic=critic, episodes=256, key=KEY)
    # The best step leaves | |x| − 1/2 |, whose mean is 5/8.
    assert (
        abs(
            rl.simulate(
                source, fit.policy_function, objective, episodes=10_000, key=KEY
            ).returns.mean()
            + 0.625
        )
        < 0.03
    )
    fixed = rl.td_lambda(
        source, lambda t, x, key: 1, objective, network=critic, episodes=256, key=KEY
    )
    assert abs(fixed.value_function(0, [1.0]) + 1.5) < 0.05


def test_regret_on_the_river_flattens_and_is_far_below_epsilon_greedy_s():
    river, swim = rl.problems.river_swim(), rl.FiniteHorizon(20)
    options = {"episodes": 1, "updates": 4000, "record": rl.regret(river, swim), "key": KEY}
    greedy = rl.q_learning(river, swim, exploration=rl.EpsilonGreedy(0.1), **options).history.sum()
    for explorer in (rl.ucbvi, rl.posterior_sampling):
        curve = explorer(river, swim, **options).history.cumsum()
        assert curve[-1] < 1.5 * curve[1999] and curve[-1] < greedy / 5


@pytest.mark.parametrize("shape", [0.01, 1.0, 1e6])
def test_gamma_variates(shape):
    from scipy.stats import kstest, loggamma

    assert (
        kstest(
            np.asarray(jax.jit(log_gamma)(KEY, jnp.full(40_000, shape)), float), loggamma(shape).cdf
        ).pvalue
        > 1e-3
    )


def test_a_simulator_that_leaves_its_states_is_reported():
    source = rl.Simulator(
        lambda key: 0, lambda s, a, key: (s + 1, 0, False), num_actions=1, num_states=2
    )
    with pytest.raises(ValueError, match=r"time 1 in state 1.*out of range"):
        rl.simulate(source, [0, 0], rl.FiniteHorizon(3), episodes=1, key=KEY)
    with pytest.raises(rl.ConvergenceError, match="simulator's states"):
        rl.td_lambda(source, [0, 0], rl.FiniteHorizon(3), episodes=1, updates=1, key=KEY)


def long_run(path=None, key=KEY):
    return rl.q_learning(rl.MDP(P, R), YEAR, episodes=2048, updates=6000, key=key, checkpoint=path)


def test_a_killed_run_ends_bit_for_bit_like_one_that_was_not(tmp_path):
    path = tmp_path / "run.npz"
    code = f"from tests.learning.test_control import long_run; long_run({str(path)!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode != 0
    assert eqx.tree_equal(long_run(path), long_run())
    with pytest.raises(ValueError, match="another problem, key or settings"):
        long_run(path, jax.random.key(1))


def test_a_changed_simulator_is_not_resumed(tmp_path):
    def learn(reward, **options):
        source = rl.Simulator(
            lambda key: 0, lambda s, a, key: (0, reward, True), num_actions=1, num_states=1
        )
        return rl.q_learning(source, FOREVER, episodes=1, updates=1, key=KEY, **options)

    fit = learn(1.0, checkpoint=tmp_path / "run.npz")
    assert learn(1.0, resume=fit).values == 1
    for options in ({"resume": fit}, {"checkpoint": tmp_path / "run.npz"}):
        with pytest.raises(ValueError, match="another"):
            learn(100.0, **options)
