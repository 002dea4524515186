import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles

P, R = oracles.random_arrays(0, batch=(4,))
YEAR = rl.FiniteHorizon(4)


def truth(p, r, terminal=None):
    values = [np.zeros(5)]
    for step in reversed(list(zip(p, r, strict=True))):
        rows, paid = oracles.exact_parts(*step, terminal)
        values.append((paid + rows @ values[-1]).max(1))
    return np.array(values[::-1], float)


def test_a_list_and_a_function_give_the_recursion():
    listed = rl.TimeVarying([rl.MDP(p, r) for p, r in zip(P, R, strict=True)])
    built = rl.TimeVarying(lambda t, x: rl.MDP(x[0][t], x[1][t]), 4, params=(P, R))
    for model in (listed, built, built.to_dense()):
        best = rl.solve(model, YEAR)
        np.testing.assert_allclose(best.values, truth(P, R), atol=1e-5)
    np.testing.assert_allclose(rl.evaluate(built, best.policy, YEAR).values, best.values, atol=1e-5)
    np.testing.assert_allclose(
        rl.q_values(built, YEAR, best.values).max(-1), best.values[:-1], atol=1e-5
    )
    returns = rl.simulate(built, best.policy, YEAR, episodes=20000, key=jax.random.key(0)).returns
    assert abs(returns.mean() - best.values[0].mean()) < 4 * returns.std() / 20000**0.5


def test_a_long_horizon_keeps_its_digits():
    model = rl.TimeVarying(lambda t, _: rl.MDP([[[1.0]]], [[0.1 + 0.1 * (t % 2)]]), 20000)
    np.testing.assert_allclose(rl.solve(model, rl.FiniteHorizon(20000)).values[0], 3000, rtol=1e-6)


def test_a_captured_value_can_be_swept_and_differentiated():
    def value(scale):
        model = rl.TimeVarying(lambda t, r: rl.MDP(P[0], scale * r[t]), 4, params=R)
        return rl.solve(model, YEAR).values[0, 0]

    values, slopes = jax.vmap(jax.value_and_grad(value))(jnp.array([1.0, 2.0]))
    unit = truth(P[[0] * 4], R)[0, 0]
    np.testing.assert_allclose([values, slopes], [[unit, 2 * unit], [unit, unit]], rtol=1e-5)


def test_a_changed_constant_is_not_mistaken_for_the_old_one():
    def value(rewards):
        inner = jax.jit(lambda t: jnp.asarray(rewards)[t])
        return rl.solve(rl.TimeVarying(lambda t, _: rl.MDP(P[0], inner(t)), 4), YEAR).values

    np.testing.assert_allclose(value(2 * R), 2 * value(R), rtol=1e-5)


def test_step_zero_sets_the_terminal_states():
    terminal = np.arange(5) == 1
    models = [rl.MDP(P[t], R[t], terminal=terminal & (t == 0)) for t in range(4)]
    np.testing.assert_allclose(
        rl.solve(rl.TimeVarying(models), YEAR).values, truth(P, R, terminal), atol=1e-5
    )


def test_a_mask_that_varies_binds_policies():
    model = rl.TimeVarying(
        lambda t, _: rl.MDP(P[0], R[0], allowed=jnp.tile(jnp.arange(3) != t, (5, 1))), 4
    )
    assert (rl.solve(model, YEAR).policy != np.arange(4)[:, None]).all()
    with pytest.raises(ValueError, match="action 2 at time 2 in state 0"):
        rl.evaluate(model, np.full(5, 2), YEAR)


@pytest.mark.parametrize(
    "pick", [lambda t, r: r[t], lambda t, r: r[t, 0, 0] * R[0], lambda t, r: r.T[:, :, t].T]
)
def test_params_shorter_than_the_horizon_are_refused(pick):
    with pytest.raises(ValueError, match=r"step 4.*entry 4 of an array that has 4"):
        rl.TimeVarying(lambda t, r: rl.MDP(P[0], pick(t, r)), 5, params=R)


def test_a_bad_step_is_named():
    rewards = R.copy()
    rewards[2, 1, 0] = np.nan
    with pytest.raises(ValueError, match="step 2: rewards holds NaN at state 1, action 0"):
        rl.TimeVarying(lambda t, r: rl.MDP(P[0], r[t]), 4, params=rewards)
    with pytest.raises(ValueError, match="traced arguments"):
        rl.TimeVarying(lambda t, _: rl.MDP(P[0], R[t]), 4)


@pytest.mark.parametrize("objective", [rl.FiniteHorizon(3), rl.Discounted(0.9)])
def test_another_horizon_is_refused(objective):
    with pytest.raises(ValueError, match=r"FiniteHorizon\(4\)"):
        rl.solve(rl.TimeVarying([rl.MDP(P[0], R[0])] * 4), objective)


def test_only_what_depends_on_time_is_rebuilt():
    model = rl.TimeVarying(lambda t, x: rl.MDP(x[0], R[0] + t), 4, params=(P[0],))
    varies = model.build.varies_with(0)[0]
    assert varies.rewards and not varies.transitions
