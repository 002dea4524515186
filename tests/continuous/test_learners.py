"""The continuous-time learners, against closed forms and the rules written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate, stats

import rlcontrol as rl
from rlcontrol import continuous
from rlcontrol.continuous import Form, Gaussian, examples

KEY = jax.random.key(0)
HEAT = 0.1
ACTOR = Form(lambda w, t, x: Gaussian(w[0] * x + w[1], jnp.exp(w[2])), np.array([-0.2, 0.1, -1]))
CRITIC = Form(lambda w, t, x: w[0] * x**2 / 2 + w[1] * x, np.array([-0.5, 0.3]))


def steering(horizon=1.0, discount_rate=0.0, noise=0.5):
    return continuous.ControlProblem(
        drift=lambda t, x, a: a,
        diffusion=lambda t, x, a: noise,
        reward=lambda t, x, a: -(x @ x + a @ a),
        terminal_reward=None if horizon is None else lambda x: -x @ x,
        horizon=horizon,
        discount_rate=discount_rate,
        initial=[1.0],
        action_size=1,
    )


@pytest.mark.parametrize(
    ("problem", "time_step", "value", "feedback", "variance"),
    [
        (examples.lq, None, -1.950051, [-0.343889, -0.768687, 0], 0.041265),
        (examples.ergodic_lq, None, 0.633374, [-0.354249, -0.708497], 0.035425),
        (examples.ergodic_lq, 0.1, 0.621123, [-0.348530, -0.697060], 0.034853),
        (lambda: examples.ergodic_lq(1.0), None, 0.719149, [-0.394449, -0.788897], 0.039445),
        (examples.mean_variance, None, -0.815081, [-2, 7.410662], np.exp(0.16) / 0.8),
    ],
)
def test_exploratory_optima_match_their_closed_forms(problem, time_step, value, feedback, variance):
    best = continuous.solve_riccati(problem().problem, temperature=HEAT, time_step=time_step)
    found = [best.value, *best.feedbacks[0, 0], best.covariances[0, 0, 0]]
    np.testing.assert_allclose(found, [value, *feedback, variance], rtol=3e-5, atol=1e-6)


def test_the_optimum_for_a_time_step_earns_its_value():
    problem = steering(discount_rate=0.0)
    best = continuous.solve_riccati(problem, temperature=HEAT, time_step=0.25)
    seen = continuous.simulate(
        problem, best.distribution, temperature=HEAT, steps=4, paths=200_000, key=KEY
    )
    assert abs(seen.value - best.value) < 4 * seen.standard_error
    with pytest.raises(ValueError, match="terminal_reward is not quadratic"):
        continuous.solve_riccati(
            continuous.ControlProblem(
                drift=lambda t, x, a: a,
                diffusion=lambda t, x, a: 1,
                terminal_reward=lambda x: -abs(x),
                horizon=1.0,
                initial=[1.0],
                action_size=1,
            )
        )


def test_laws_have_the_right_densities():
    covariance = np.array([[2.0, 0.6], [0.6, 0.5]])
    law = Gaussian([1.0, -1.0], covariance)
    truth = stats.multivariate_normal([1, -1], covariance).logpdf([0.3, 0.2])
    np.testing.assert_allclose(law.log_density([0.3, 0.2]), truth, rtol=1e-5)
    np.testing.assert_allclose(law.covariance, covariance, rtol=1e-5)
    density = jax.jit(jax.vmap(lambda law, a: jnp.exp(law.log_density(a)), (None, 0)))
    for low, high in [(-1, 2), (1, np.inf), (-np.inf, 1)]:
        grid = np.linspace(max(low, -9), min(high, 9), 4001)
        total = integrate.trapezoid(density(Gaussian(0.3, 0.4, bounds=(low, high)), grid), grid)
        np.testing.assert_allclose(total, 1, atol=1e-3)


def clockwork(**options):
    """Noise-free steps, so that the paths can be read back from the states alone."""
    return continuous.Simulator(
        lambda t, x, a, dt, key: (x + a * dt, -(x @ x + a @ a)),
        initial=[1.0],
        action_size=1,
        **options,
    )


def one_round(verb, problem, *arguments, **options):
    """The sum of a learner's updates to its parameters, at a rate of one."""
    fit = verb(
        problem,
        *arguments,
        critic=CRITIC,
        optimizer=optax.sgd(1.0),
        updates=1,
        key=KEY,
        paths=2,
        **options,
    )
    return fit.parameters["critic"] - CRITIC.parameters, fit


@pytest.mark.parametrize(
    ("decay", "online"), [(1.0, False), (0.3, False), (0.0, False), (0.3, True)]
)
def test_policy_evaluation_follows_its_rule(decay, online, x64):
    problem = clockwork(horizon=1.0, discount_rate=0.7, terminal_reward=lambda x: -x @ x)
    options = {"trace_decay": decay, "steps": 4, "episodes": 1, "online": online}
    change, _ = one_round(continuous.policy_evaluation, problem, lambda t, x: -x, **options)
    x, dt, discount = 0.75 ** np.arange(5), 0.25, np.exp(-0.7 * 0.25)
    features, weights = np.stack([x**2 / 2, x], 1), CRITIC.parameters.copy()
    total, trace = np.zeros(2), 0
    for k in range(4):
        now = weights + total * online
        later = -(x[4] ** 2) if k == 3 else features[k + 1] @ now
        trace = decay**dt * discount * trace + features[k] * (dt if decay else 1)
        total = total + trace * (discount * later - features[k] @ now - 2 * x[k] ** 2 * dt)
    np.testing.assert_allclose(change, total, rtol=1e-12)
    if decay == 1:
        returns = [
            discount ** (4 - k) * -(x[4] ** 2)
            - 2 * dt * (discount ** np.arange(4 - k) @ x[k:4] ** 2)
            for k in range(4)
        ]
        loss_slope = -features[:4].T @ (returns - features[:4] @ weights) * dt
        np.testing.assert_allclose(change, -loss_slope, rtol=1e-12)


def test_q_learning_is_actor_critic_at_a_rate_scaled_by_the_temperature(x64):
    def learned(verb, actor_rate):
        rates = {"critic": optax.sgd(0.05), "actor": optax.sgd(actor_rate)}
        optimizer = optax.multi_transform(rates, {name: name for name in rates})
        options = {"temperature": HEAT, "updates": 20, "episodes": 8, "steps": 5, "paths": 2}
        fit = verb(steering(), actor=ACTOR, critic=CRITIC, optimizer=optimizer, key=KEY, **options)
        return np.append(fit.parameters["actor"], fit.parameters["critic"])

    by_q, by_gradient = learned(continuous.q_learning, 0.3), learned(continuous.actor_critic, 0.03)
    assert abs(by_q[:3] - ACTOR.parameters).min() > 0.01
    np.testing.assert_allclose(by_q, by_gradient, rtol=1e-11)


def linear_policy_value(w, t, x, steps=4, rate=0.7):
    """J of `ACTOR` on `steering` with Euler steps, by its quadratic recursion."""
    dt, (slope, shift, variance) = 1 / steps, (w[0], w[1], jnp.exp(w[2]))
    rows, grow, push = [jnp.array([-1.0, 0, 0])], 1 + slope * dt, shift * dt
    bonus = HEAT / 2 * jnp.log(2 * np.pi * np.e * variance)
    earned = jnp.array([-1 - slope**2, -2 * slope * shift, bonus - shift**2 - variance]) * dt
    for _ in range(steps):
        p, q, r = rows[0]
        constant = p * (push**2 + variance * dt**2 + 0.25 * dt) + q * push + r
        later = jnp.array([p * grow**2, (2 * p * push + q) * grow, constant])
        rows.insert(0, earned + np.exp(-rate * dt) * later)
    return jnp.polyval(jnp.array(rows)[jnp.round(t * steps).astype(int)], x[0])


@pytest.mark.parametrize("shared_noise", [True, False])
def test_the_policy_gradient_is_unbiased(shared_noise):
    start = jnp.asarray(ACTOR.parameters)
    exact = Form(lambda _, t, x: linear_policy_value(start, t, x), 0.0)

    def gradient(key):
        fit = continuous.actor_critic(
            steering(discount_rate=0.7),
            temperature=HEAT,
            actor=ACTOR,
            critic=exact,
            optimizer=optax.sgd(0.01),
            shared_noise=shared_noise,
            updates=1,
            steps=4,
            paths=64,
            key=key,
        )
        return (fit.parameters["actor"] - start) / 0.01

    samples = jax.jit(jax.vmap(gradient))(jax.random.split(KEY, 200))
    truth = jax.jit(jax.grad(linear_policy_value))(start, 0.0, jnp.ones(1))
    errors = samples.std(0) / 200**0.5
    assert (abs(samples.mean(0) - truth) < 4 * errors).all()
    assert (errors < 0.02 * abs(truth)).all()


def assert_near_best(fit, problem, time_step, tolerance=0.1, slack=0.0):
    best = continuous.solve_riccati(problem, temperature=HEAT, time_step=time_step)
    ours, theirs = (x.distribution(0.0, problem.initial) for x in (fit, best))
    np.testing.assert_allclose(ours.mean, theirs.mean, rtol=tolerance)
    np.testing.assert_allclose(ours.covariance, theirs.covariance, rtol=tolerance)
    np.testing.assert_allclose(fit.value, best.value, rtol=0.02, atol=slack)
    np.testing.assert_allclose(fit.history[-1], best.value, rtol=0.03, atol=slack)


def test_defaults_solve_the_oscillator_and_resume_exactly():
    problem, options = examples.lq().problem, {"temperature": HEAT, "time_step": 0.1, "key": KEY}
    fit = continuous.q_learning(problem, **options)
    assert_near_best(fit, problem, 0.1)
    half = continuous.q_learning(problem, updates=400, **options)
    whole = continuous.q_learning(problem, updates=100, resume=half, **options)
    assert whole.value == fit.value
    actions = np.linspace(-2, 2, 201)
    q = jax.vmap(lambda a: fit.q_function(0.3, [1.0, 0.2], a))(actions)
    np.testing.assert_allclose(integrate.trapezoid(np.exp(q / HEAT), actions), 1, atol=1e-3)


def test_online_learning_without_a_horizon():
    # The discount rate is a leaf, so one program serves both.
    for rate in (0.0, 1.0):
        problem = examples.ergodic_lq(rate).problem
        options = {"online": True, "time_step": 0.1, "steps": 10, "updates": 300, "episodes": 512}
        fit = continuous.actor_critic(problem, temperature=HEAT, key=KEY, **options)
        assert_near_best(fit, problem, 0.1, 0.05)


@pytest.mark.parametrize("horizon", [1.0, None])
def test_q_learning_from_another_policys_paths(horizon):
    problem, endless = steering(horizon), horizon is None
    sizes = (
        {"paths": 20, "steps": 10_000, "duration": 2000.0}
        if endless
        else {"paths": 40_000, "steps": 5}
    )
    seen = continuous.simulate(problem, lambda t, x: Gaussian(-x / 2, 1.0), key=KEY, **sizes)
    recording = continuous.Recording(
        times=1.7e9 + 0.2 * np.arange(sizes["steps"] + 1),
        states=seen.states,
        actions=seen.actions,
        rewards=seen.rewards,
        terminal_rewards=seen.terminal_rewards,
        endless=endless,
    )
    fit = continuous.q_learning(
        recording, temperature=HEAT, episodes=256, key=KEY, steps=10 if endless else None
    )
    # From one recording to the next, the value has a standard deviation of 0.014.
    assert_near_best(fit, problem, 0.2, slack=3 * 0.014)


def test_gibbs_policy_on_a_simulator_matches_soft_dynamic_programming():
    def step(t, x, a, dt, key):
        return x + a * jax.random.bernoulli(key, 0.8), -(x[0] ** 2) - 0.3 * a[0] ** 2

    walk = continuous.Simulator(step, initial=[1.0], action_size=1, horizon=1.0)
    options = {"actions": [-1, 0, 1], "steps": 4, "updates": 300, "martingale_loss": True}
    fit = continuous.q_learning(walk, temperature=0.5, key=KEY, **options)
    chain = rl.from_dynamics(
        lambda s, a, w: (jnp.clip(s + a * w, 0, 12), (-((s - 6) ** 2) - 0.3 * a**2) / 4),
        states=13,
        actions=np.array([-1, 0, 1]),
        noise=np.array([0, 1]),
        probabilities=[0.2, 0.8],
    )
    best = rl.solve(chain, rl.FiniteHorizon(4), temperature=0.5 / 4)
    assert abs(fit.value - best.values[0, 7]) < 4 * fit.standard_error + 0.01
    np.testing.assert_allclose(
        fit.distribution(0.0, [1.0]).probabilities, best.policy[0, 7], atol=0.05
    )


def test_the_multiplier_is_learned():
    market = examples.mean_variance().problem
    fit = continuous.select_portfolio(market, target=1.4, temperature=HEAT, steps=10, key=KEY)
    np.testing.assert_allclose(fit.terminal_mean, 1.4, rtol=0.015)
    np.testing.assert_allclose(fit.parameters["multiplier"], 1.4 + 0.4 / (1.016**10 - 1), rtol=0.05)
    with pytest.raises(rl.ConvergenceError, match="misses the target"):
        continuous.select_portfolio(
            market, target=1.4, temperature=HEAT, steps=10, updates=5, key=KEY
        )


def test_wealth_that_spans_orders_of_magnitude():
    def step(t, x, a, dt, key):
        growth = (0.02 + 0.06 * a[0] - a[1] - 0.02 * a[0] ** 2) * dt
        return x * jnp.exp(growth + 0.2 * a[0] * dt**0.5 * jax.random.normal(key)), jnp.log(
            a[1] * x[0]
        )

    options = {"horizon": None, "discount_rate": 0.1, "action_bounds": ([0, 0.001], [2, 1])}
    saver = continuous.Simulator(step, initial=[100.0], action_size=2, **options)
    fit = continuous.q_learning(
        saver, temperature=0.001, time_step=0.2, steps=15, updates=300, episodes=512, key=KEY
    )
    # Under log utility, invest (μ − r) / s² and consume at the discount rate.
    np.testing.assert_allclose(fit.policy(0.0, [100.0]), [1.5, 0.1], rtol=0.1)


def test_a_slow_discount_does_not_coarsen_the_simulation():
    best = continuous.solve_riccati(steering(None, 0.1))
    seen = continuous.simulate(best.problem, best.policy, paths=500, key=KEY)
    assert abs(seen.value - best.value) < 4 * seen.standard_error + 0.02 * abs(best.value)


def test_bad_input_is_refused():
    problem, options = steering(), {"temperature": HEAT, "key": KEY}
    paths = {"times": [0, 1, 2], "states": [[0, 1, 2]], "actions": [[1, 0]], "rewards": [[1, 2]]}
    for change, message in [
        ({"time_step": 0.3}, "must divide the horizon"),
        ({"time_step": 0.1, "steps": 10}, "not both"),
        ({"temperature": 0}, "temperature must be positive"),
        ({"actor": Form(lambda w, t, x: w * x, 1.0)}, "Gaussian or a Gibbs"),
        ({"critic": Form(lambda w, t, x: w * x, 1)}, "no floats"),
        ({"actions": [[1, 2]]}, r"actions must be \[n, 1\]"),
        ({"online": True, "martingale_loss": True}, "whole paths"),
        ({"episodes": 10**10}, "paths of 50 steps"),
    ]:
        with pytest.raises((ValueError, rl.TooLargeError), match=message):
            continuous.q_learning(problem, **options | change)
    for change, message in [
        ({"times": [0, 1, 1]}, "do not after step 1"),
        ({"states": [[0, 1]]}, r"states must be \[N, K \+ 1, d\]"),
        ({"rewards": [[1, np.nan]]}, "rewards must be finite, got nan at path 0, step 1"),
        ({"action_bounds": (0, 0.5)}, "path 0, step 0 is outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            continuous.Recording(**paths | change)
    x = np.random.default_rng(0).normal(size=(500, 3))
    for rule in (-2 * x, np.sign(x)):
        fixed = continuous.Recording(
            times=[0, 1, 2], states=x, actions=rule[:, :2], rewards=x[:, 1:]
        )
        with pytest.raises(ValueError, match="follows from the time and the state"):
            continuous.q_learning(fixed, **options)
    for size in (None, 1):
        with pytest.raises(ValueError, match="noise from its key"):
            continuous.Simulator(
                lambda t, x, a, dt, key, size=size: (x + np.random.normal(size=size), 0.0),
                initial=[0.0],
                action_size=1,
                horizon=1.0,
            )
    with pytest.raises(ValueError, match="got a Recording"):
        continuous.actor_critic(continuous.Recording(**paths), **options)
    with pytest.raises(rl.ConvergenceError, match="diverged"):
        continuous.q_learning(
            problem,
            actor=ACTOR,
            critic=CRITIC,
            optimizer=optax.sgd(50.0),
            updates=20,
            steps=5,
            episodes=8,
            **options,
        )
