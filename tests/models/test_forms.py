"""One problem, written in every form, gives one answer from every verb."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles

STOCK, ORDER, DEMAND = np.ogrid[:5, :3, :5]
ALLOWED, TERMINAL = (STOCK + ORDER <= 4)[..., 0], np.arange(5) == 1
MASKS = {"allowed": ALLOWED, "terminal": TERMINAL}
KEY, FORMS = jax.random.key(0), ["sparse", "post_decision", "dynamics", "dynamics_with_functions"]
WEIGHTS = ALLOWED / ALLOWED.sum(1, keepdims=True)


def chances(rate):
    return jax.nn.softmax(-rate * jnp.arange(5))


def step(stock, order, demand, price):
    sold = jnp.minimum(stock + order, demand)
    return stock + order - sold, price * sold - 2 * order - 0.5 * stock


def shop(form, price=3.0, rate=0.5):
    if form == "dynamics":
        options = {"probabilities": chances(rate), "params": price, **MASKS}
        return rl.from_dynamics(step, states=5, actions=np.arange(3), noise=np.arange(5), **options)
    if form == "dynamics_with_functions":
        return rl.from_dynamics(
            lambda s, a, w: (lambda moved, paid: ([moved], paid))(*step(s[0], a[0], w, price)),
            states=(5,),
            actions=np.arange(3.0)[:, None],
            noise=np.arange(5),
            probabilities=lambda s, a: jnp.where(s[0] + a[0] <= 4, chances(rate), jnp.nan),
            allowed=lambda s, a: s[0] + a[0] <= 4,
            terminal=lambda s: s[0] == 1,
        )
    if form == "post_decision":
        left = np.maximum(STOCK[:, 0] - DEMAND[0], 0)[..., None] == np.arange(5)
        takings, costs = price * (STOCK - DEMAND)[:, 0], (2 * ORDER + 0.5 * STOCK)[..., 0]
        return rl.PostDecisionMDP(
            (STOCK + ORDER)[..., 0], chances(rate) @ left, -costs, outcome_rewards=takings, **MASKS
        )
    moved, paid = step(STOCK, ORDER, DEMAND, price)
    return rl.SparseMDP(moved, jnp.broadcast_to(chances(rate), moved.shape), paid, **MASKS)


def exact(price=3.0, rate=0.5):
    law = np.exp(-rate * np.arange(5)) / np.exp(-rate * np.arange(5)).sum()
    sold = np.minimum(STOCK + ORDER, DEMAND)
    p = law @ ((STOCK + ORDER - sold).clip(0, 4)[..., None] == np.arange(5))
    p, r = oracles.exact_parts(p, (price * sold - 2 * ORDER - 0.5 * STOCK) @ law, TERMINAL)
    return p, np.where(ALLOWED, r, -np.inf)


@pytest.mark.parametrize("form", FORMS)
def test_planning(form):
    model, (p, r) = shop(form), exact()
    for solution, truth in [
        (rl.solve(model, rl.FiniteHorizon(200)), oracles.backward_induction(p, r, 200)),
        (rl.solve(model, rl.Discounted(0.9999)), oracles.optimal_values(p, r, 0.9999)),
        (
            rl.evaluate(model, WEIGHTS, rl.Discounted(0.9)),
            oracles.policy_values(p, r, 0.9, WEIGHTS),
        ),
        (rl.solve(model, rl.TotalReward()), oracles.optimal_values(p, r, 1 - 1e-12)),
    ]:
        np.testing.assert_allclose(solution.values, truth.astype(float), atol=5e-5)
    used = ALLOWED & ~TERMINAL[:, None]
    for dense in (model.to_dense(), model.to_dense().to_sparse().to_dense()):
        np.testing.assert_allclose(dense.transitions[used], p[used].astype(float), atol=1e-6)
        np.testing.assert_allclose(
            rl.q_values(dense, rl.Discounted(0), np.zeros(5)), r.astype(float), atol=1e-5
        )


@pytest.mark.parametrize("form", FORMS)
def test_sampling(form):
    model, objective = shop(form), rl.FiniteHorizon(4)
    truth = oracles.backward_induction(
        *(np.nan_to_num(x, neginf=0) for x in exact()), 4, policy=[WEIGHTS] * 4
    )
    seen = rl.simulate(model, WEIGHTS, objective, episodes=40000, key=KEY)
    assert (
        abs(seen.returns.mean() - model.initial @ truth[0].astype(float))
        < 4 * seen.returns.std() / 200
    )
    assert (seen.rewards * 2 % 1 == 0).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("finite", [True, False])
def test_batched_derivatives(form, finite):
    def value(x):
        objective = rl.FiniteHorizon(4) if finite else rl.Discounted(0.9)
        return rl.solve(shop(form, *x), objective).values.ravel()[0]

    def truth(x):
        return float(
            (
                oracles.backward_induction(*exact(*x), 4)[0]
                if finite
                else oracles.optimal_values(*exact(*x), 0.9)
            )[0]
        )

    points = np.array([[6.0, 0.5], [8.0, 0.2]])
    slopes = [[oracles.central_difference(truth, x, axis) for axis in np.eye(2)] for x in points]
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(value)))(points), slopes, rtol=1e-4)


def equation(step, **options):
    defaults = {
        "states": (3, 2),
        "actions": np.array([0, 5]),
        "noise": np.array([0, -1]),
        "probabilities": [0.5, 0.5],
    }
    return rl.from_dynamics(step, **(defaults | options))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: equation(lambda s, a, w: (s + jnp.array([0, w]) * (a > 0), 0)),
            r"state 0 \(= \[0, 0\]\), action 1 \(= 5\) and noise 1 \(= -1\).*\[0, -1\]",
        ),
        (lambda: equation(lambda s, a, w: (s / 2, 0)), r"next state \[0, 0.5\]"),
        (
            lambda: equation(lambda s, a, w: (s, jnp.log(w * (s[0] == 2) + 0.5))),
            "NaN at state 4, action 0",
        ),
        (lambda: equation(lambda s, a, w: (s[0], 0)), "next state must be shaped like a state"),
        (lambda: equation(lambda s, a, w: (s / 2, 0), actions=2), "whole numbers.*Round it"),
        (lambda: equation(lambda s, a: (s, 0)), r"step\(state, action, w\)"),
        (lambda: equation(lambda s, a, w: (s, max(a, 0))), "traced arguments"),
        (lambda: equation(lambda s, a, w: (s, 0), probabilities=[0.5, 0.6]), "sum to 1.1"),
        (
            lambda: equation(lambda s, a, w: (s, 0), probabilities=lambda s, a: [0.5, 0.5 + a]),
            "state 0, action 1.*sum to 6",
        ),
        (lambda: equation(lambda s, a, w: (s, 0), initial=(1, 2)), "outside the space"),
        (lambda: equation(lambda s, a, w: (s, 0), states=(10**5, 10**5)), "limit"),
        (
            lambda: equation(lambda s, a, w: (s, 0), states=(1000, 1000)).to_dense(),
            r"1,000,000 × 2 × 1,000,000.*8,000.0 GB",
        ),
        (
            lambda: rl.SparseMDP([[[0, 1]]], [[[0.5, 0.5]]], [[0]]),
            "holds 1 at state 0, action 0, outside 0..0",
        ),
        (lambda: rl.SparseMDP([[[0.0]]], [[[1]]], [[0]]), "must hold integers"),
        (lambda: rl.PostDecisionMDP([[1]], [[1]], [[0]]), "after holds 1"),
        (lambda: rl.PostDecisionMDP([[1]], [[np.nan], [2]], [[0]]), "row 1.*sum to 2"),
    ],
)
def test_bad_models_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_an_equation_is_never_turned_into_a_matrix():
    def plan(price):
        model = rl.from_dynamics(
            lambda s, a, w: ((s + a + w) % 1001, price * s),
            states=1001,
            actions=np.arange(3),
            noise=np.arange(2),
            probabilities=[0.5, 0.5],
        )
        return rl.solve(model, rl.Discounted(0.9)).values[0]

    program = str(jax.make_jaxpr(jax.grad(plan))(1.0))
    assert "3,1001]" in program and "1001,1001]" not in program and "1001,1,1001]" not in program


def test_labels_show_in_errors_and_results():
    names = {"state_labels": ["good", "worn"], "action_labels": ["run", "repair"]}
    rows = [[[0.9, 0.1], [1, 0]], [[0, 1], [1, 0]]]
    with pytest.raises(ValueError, match=r"state 1 \('worn'\), action 0 \('run'\)"):
        rl.MDP(rows, [[5, -1], [np.nan, -4]], **names)
    model = rl.MDP(rows, [[5, -1], [-np.inf, -4]], **names).to_sparse()
    with pytest.raises(ValueError, match=r"action 0 \('run'\) in state 1 \('worn'\)"):
        rl.evaluate(model, [0, 0], rl.Discounted(0.9))
    assert repr(rl.solve(model, rl.FiniteHorizon(3))).split()[-3::2] == ["worn", "repair"]
    with pytest.raises(ValueError, match="'a' 2 times"):
        rl.MDP(rows, np.zeros((2, 2)), state_labels="aa")


def test_a_quadratic_cost_over_many_states_and_actions():
    def build(weights):
        def step(state, action, w):
            x = state / 80.0
            return state, -(x * (weights * x).sum(1)).sum() - action

        return rl.from_dynamics(
            step, states=(81, 81), actions=np.arange(41.0), noise=[0], probabilities=[1.0]
        ).rewards

    truth = -((np.indices((81, 81)) / 80) ** 2).sum(0).reshape(-1, 1) - np.arange(41)
    np.testing.assert_allclose(
        [build(jnp.eye(2)), jax.jit(build)(jnp.eye(2))], [truth, truth], atol=1e-5
    )
