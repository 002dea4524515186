import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles

P = oracles.random_arrays(0)[0]
R = np.random.default_rng(0).normal(size=P.shape)
KEY, YEAR = jax.random.key(0), rl.FiniteHorizon(6, terminal_reward=np.arange(5), discount=0.9)
RNG = np.random.default_rng(1)


def model():
    return rl.MDP(P, R, terminal=np.arange(5) == 4)


@pytest.mark.parametrize(
    ("policy", "objective"),
    [
        (RNG.integers(3, size=5), rl.Discounted(0.8)),
        (RNG.integers(3, size=(6, 5)), YEAR),
        (RNG.dirichlet(np.ones(3), 5), rl.Discounted(0.8)),
        (RNG.dirichlet(np.ones(3), (6, 5)), YEAR),
    ],
)
def test_the_mean_return_is_the_value(policy, objective):
    returns = rl.simulate(model(), policy, objective, episodes=40000, key=KEY).returns
    exact = model().initial @ np.atleast_2d(rl.evaluate(model(), policy, objective).values)[0]
    assert abs(returns.mean() - exact) < 4 * returns.std() / 200


def test_the_record_is_consistent_and_repeats_with_the_key(dtype):
    def run(key):
        return jax.tree.map(
            np.asarray, rl.simulate(model(), np.full((5, 3), 1 / 3), YEAR, episodes=50, key=key)
        )

    seen = run(KEY)
    here, there = seen.states[:, :-1], seen.states[:, 1:]
    assert seen.rewards.dtype == dtype and (there[here == 4] == 4).all()
    np.testing.assert_array_equal(seen.terminated, there == 4)
    np.testing.assert_allclose(seen.rewards, R[here, seen.actions, there] * (here != 4), rtol=1e-6)
    np.testing.assert_allclose(
        seen.returns, seen.rewards @ 0.9 ** np.arange(6) + 0.9**6 * there[:, -1], atol=1e-5
    )
    np.testing.assert_array_equal(run(KEY).returns, seen.returns)
    assert (run(jax.random.PRNGKey(1)).states != seen.states).any()


class StopWhenAhead:
    def __init__(self, goal):
        self.goal = goal

    def init(self, state):
        return 0

    def act(self, memory, t, state, key):
        return jnp.where(memory >= self.goal, 0, 1)

    def update(self, memory, t, state, action, reward, next_state):
        return memory + reward


def test_a_policy_with_a_memory_sees_its_own_changes():
    machine, policy = rl.MDP([[[1.0], [1.0]]], [[0.0, 0.5]]), StopWhenAhead(1)
    for policy.goal in (1, 2):
        assert (
            rl.simulate(machine, policy, rl.FiniteHorizon(9), episodes=2, key=KEY).returns.tolist()
            == [policy.goal] * 2
        )
    with pytest.raises(ValueError, match="simulate"):
        rl.evaluate(machine, policy, rl.FiniteHorizon(9))
    masked = rl.MDP([[[1.0], [1.0]]], [[-np.inf, 0.5]])
    with pytest.raises(ValueError, match="action 0 at time 4 in state 0"):
        rl.simulate(masked, policy, rl.FiniteHorizon(9), episodes=2, key=KEY)


def test_samples_have_a_derivative_in_rewards_but_refuse_one_in_probabilities():
    def total(p, r):
        return rl.simulate(
            rl.MDP(p, r), np.zeros(5, int), rl.FiniteHorizon(6), episodes=3, key=KEY
        ).returns.sum()

    assert jax.grad(total, 1)(P, R).sum() == 18
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(total)(P, R)


def test_lengths():
    def run(objective, **options):
        return rl.simulate(model(), np.zeros(5, int), objective, episodes=2, key=KEY, **options)

    assert run(rl.Discounted(0.1), length=3).rewards.shape == (2, 3)
    assert run(rl.FiniteHorizon(0)).returns.tolist() == [0, 0]
    with pytest.raises(ValueError, match="Pass length="):
        jax.jit(run)(rl.Discounted(0.5))
    with pytest.raises(ValueError, match="horizon is 6"):
        run(YEAR, length=3)
    with pytest.raises(rl.TooLargeError, match="shorter length"):
        run(rl.Discounted(1 - 1e-12))
