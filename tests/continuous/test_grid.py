import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlcontrol import continuous
from rlcontrol.continuous import examples


def problem(**changes):
    defaults = {
        "drift": lambda t, x, a: 0,
        "diffusion": lambda t, x, a: 1,
        "horizon": 1.0,
        "initial": [0.0],
        "action_size": 1,
    }
    return continuous.ControlProblem(**(defaults | changes))


def test_riccati_gives_the_published_figures():
    lq = examples.lq()
    np.testing.assert_allclose(
        -lq.forms[0, :2, :2], [[1.680308, 0.378804], [0.378804, 0.846732]], atol=1e-5
    )
    np.testing.assert_allclose(lq.policy(0.0, [1.0, 1.0]), -0.343889 - 0.768687, atol=1e-5)
    np.testing.assert_allclose(
        [lq.value, examples.lq(additive=True).value], [-1.882743, -2.503507], atol=1e-5
    )
    ones = {"B": [[1]], "Q": [[1]], "N": [[1]], "noise": [[1]]}
    endless = continuous.linear_quadratic(
        A=[[0]], **ones, horizon=None, discount_rate=1.0, initial=[1.0]
    )
    np.testing.assert_allclose(endless.value, -(5**0.5 - 1), rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [examples.lq, examples.execution, examples.mean_variance, lambda: examples.ergodic_lq(1.0)],
)
def test_the_known_policy_earns_the_known_value(make):
    known = make()
    seen = continuous.simulate(
        known.problem, known.policy, paths=4000, steps=1000, key=jax.random.key(0)
    )
    assert abs(seen.value - known.value) < 4 * seen.standard_error + 0.003


@pytest.mark.parametrize(("scheme", "order"), [("stencil", 1.8), ("semi_lagrangian", 1)])
def test_orders_of_convergence(scheme, order):
    known, actions = examples.hjb(1, as_control=True), np.linspace(-1.5, 1.5, 121)
    found = [
        continuous.solve_grid(
            known.problem, states=[np.linspace(-8, 8, n)], actions=actions, scheme=scheme
        )
        for n in (81, 161)
    ]
    assert (
        abs(np.log2((found[0].value - known.value) / (found[1].value - known.value)) - order) < 0.25
    )
    assert found[0].edge_share() < 1e-4


def test_the_stencil_has_the_right_moments():
    sigma = np.array([[0.6, 0], [-0.2, 0.6]])
    drift = np.array([0.5, -1])
    axis = np.expm1(np.linspace(-0.3, 0.3, 11)) * 3
    found = continuous.solve_grid(
        problem(drift=lambda t, x, a: drift, diffusion=lambda t, x, a: sigma, initial=[0, 0]),
        states=[axis] * 2,
        actions=[0],
    )
    moves = axis[np.stack(np.divmod(found.model.next_states[60, 0], 11))]
    chances = found.model.probabilities[60, 0]
    np.testing.assert_allclose(moves @ chances / found.dt, drift, atol=1e-5)
    np.testing.assert_allclose((moves * chances) @ moves.T / found.dt, sigma @ sigma.T, atol=1e-5)


def test_an_oscillator_in_two_dimensions():
    lq = examples.lq(additive=True)
    found = continuous.solve_grid(
        lq.problem, states=[np.linspace(-4, 4, 81)] * 2, actions=np.linspace(-4, 4, 41)
    )
    assert abs(found.value / lq.value - 1) < 0.005
    np.testing.assert_allclose(
        found.value_function(0.4, [0.33, -0.5]), lq.value_function(0.4, [0.33, -0.5]), rtol=0.01
    )
    np.testing.assert_allclose(
        found.policy(0.4, [0.33, -0.5]), lq.policy(0.4, [0.33, -0.5]), atol=0.1
    )


def test_noise_too_correlated_for_the_stencil():
    tilted = problem(
        diffusion=lambda t, x, a: np.array([[1], [0.4]]),
        terminal_reward=lambda x: x[0] * x[1],
        initial=[0, 0],
    )
    options = {"states": [np.linspace(-5, 5, 41)] * 2, "actions": [0]}
    found = continuous.solve_grid(tilted, **options)
    assert found.scheme == "semi_lagrangian" and abs(found.value - 0.4) < 1e-3
    with pytest.raises(ValueError, match="too correlated"):
        continuous.solve_grid(tilted, scheme="stencil", **options)


def test_edges_that_absorb_or_reflect():
    options = {"states": [np.linspace(-1, 1, 41)], "actions": [0]}
    found = continuous.solve_grid(
        problem(horizon=None, discount_rate=0.5), boundary=lambda t, x: 1, **options
    )
    np.testing.assert_allclose(found.value, 1 / np.cosh(1), rtol=1e-3)
    # x² − t is a martingale, wherever it is stopped.
    found = continuous.solve_grid(
        problem(terminal_reward=lambda x: x**2 - 1), boundary=lambda t, x: x**2 - t, **options
    )
    np.testing.assert_allclose(found.value, 0, atol=1e-4)
    found = continuous.solve_grid(problem(horizon=None, reward=lambda t, x, a: x**2), **options)
    np.testing.assert_allclose(found.value, 1 / 3, atol=0.02)


@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_without_a_horizon(rate):
    known = examples.ergodic_lq(rate)
    found = continuous.solve_grid(
        known.problem, states=[np.linspace(-4, 4, 161)], actions=np.linspace(-2.5, 1, 71)
    )
    np.testing.assert_allclose(found.value, known.value, rtol=0.005)


def test_a_parameter_can_be_swept_and_differentiated():
    def value(growth):
        options = {
            "states": [np.linspace(0.3, 3, 55)],
            "actions": np.linspace(0, 1.5, 31),
            "steps": 400,
        }
        return continuous.solve_grid(examples.merton(growth=growth).problem, **options).value

    growths = jnp.array([0.06, 0.08])
    truth = jax.vmap(jax.value_and_grad(lambda growth: examples.merton(growth=growth).value))(
        growths
    )
    np.testing.assert_allclose(
        jax.jit(jax.vmap(jax.value_and_grad(value)))(growths), truth, rtol=0.01
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: problem(drift=lambda t, x, a: jnp.ones(2)), r"drift must return shape \(1,\)"),
        (lambda: problem(diffusion=lambda t, x, a: jnp.ones((2, 1))), r"\[d, m\] with d = 1"),
        (lambda: problem(reward=lambda x, a: 0), r"reward\(t, x, a\)"),
        (lambda: problem(horizon=None, reward=lambda t, x, a: t), "nothing may depend on t"),
        (
            lambda: continuous.solve_grid(problem(), states=[[1, 2]], actions=[0]),
            "outside the grid",
        ),
        (
            lambda: continuous.solve_grid(
                problem(), states=[np.linspace(-1, 1, 41)], actions=[0], steps=5
            ),
            "at most 0.0025",
        ),
        (
            lambda: continuous.solve_grid(
                problem(action_bounds=(0, 1)), states=[[-1, 1]], actions=[0, 2]
            ),
            "Candidate 1",
        ),
        (
            lambda: continuous.solve_grid(
                problem(reward=lambda t, x, a: jnp.log(x)), states=[[-1, 1]], actions=[0]
            ),
            "NaN at state 0",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_logarithmic_axes_and_numpy_actions():
    merton = examples.merton()
    found = continuous.solve_grid(
        merton.problem, states=[np.geomspace(0.1, 10, 61)], actions=np.linspace(0, 1.5, 31)
    )
    seen = continuous.simulate(
        merton.problem, found.policy, paths=2, steps=2, key=jax.random.key(0)
    )
    np.testing.assert_allclose(
        [found.value, seen.actions[0, 0, 0]], [merton.value, 0.75], rtol=1e-3
    )


@pytest.mark.parametrize(("horizon", "rate"), [(20.0, 0.1), (None, 0.0)])
def test_riccati_s_gradient_against_finite_differences(horizon, rate, x64):
    """A long horizon and a heavy terminal cost make the equation unstable going back."""

    def value(p):
        return continuous.linear_quadratic(
            A=[[0, 1], [p[0], -0.5]],
            B=[[0], [p[1]]],
            Q=np.eye(2),
            N=[[p[2]]],
            G=None if horizon is None else p[3] * np.eye(2),
            noise=p[4] * np.eye(2),
            horizon=horizon and horizon * p[5],
            discount_rate=rate * p[5],
            initial=[1.0, p[5]],
        ).value

    point = jnp.array([-1.0, 1.0, 0.5, 10.0, 0.3, 1.0])
    slopes = [(value(point + step) - value(point - step)) / 2e-4 for step in 1e-4 * np.eye(6)]
    np.testing.assert_allclose(jax.grad(value)(point), slopes, rtol=1e-4, atol=1e-6)


def test_candidates_that_are_too_narrow_show():
    """The best action is 1 in the first half of the time, and 0 after."""
    eager = problem(reward=lambda t, x, a: -((a - (t < 0.499)) ** 2))
    for top, share in [(0.5, 0.5), (2, 0)]:
        found = continuous.solve_grid(
            eager, states=[np.linspace(-5, 5, 11)], actions=[-1, 0, 0.4, top], steps=20
        )
        np.testing.assert_allclose(found.action_share(), share, atol=1e-5)
    assert "action_share=0" in repr(found)
