import gymnasium
import jax
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles

KEY, FOREVER = jax.random.key(0), rl.Discounted(0.9)


def test_traces_by_hand():
    agent = rl.online.TD(2, FOREVER, trace_decay=0.5, learning_rate=0.5)
    knowledge = agent.update(agent.init(), 0, 1.0, 1)
    # The error is 2 + 0.9 · 0.5, and state 0's trace is 0.45.
    knowledge = agent.update(knowledge, 1, 2.0, 0, truncated=True)
    np.testing.assert_allclose(agent.values(knowledge), [0.5 + 0.5 * 0.45 * 2.45, 1.225], rtol=1e-6)
    # A new episode has no traces, and a termination does not bootstrap.
    knowledge = agent.update(knowledge, 1, 0.0, 0, terminated=True)
    np.testing.assert_allclose(agent.values(knowledge), [1.05125, 0.6125], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "options", "ahead"),
    [
        (rl.online.QLearning, {}, 4),
        (rl.online.Sarsa, {}, 0),
        (rl.online.Sarsa, {"expected": True}, 3),
    ],
)
def test_what_each_agent_looks_ahead_to(kind, options, ahead):
    agent = kind(
        2, 2, FOREVER, trace_decay=0, learning_rate=1, exploration=rl.EpsilonGreedy(0.5), **options
    )
    knowledge = agent.update(agent.init(), 1, 1, 4.0, 0, True, next_action=0)
    np.testing.assert_allclose(
        agent.q(agent.update(knowledge, 0, 0, 1.0, 1, next_action=0))[0, 0], 1 + 0.9 * ahead
    )


def test_exploring_cuts_the_traces_of_q_learning():
    agent = rl.online.QLearning(2, 2, FOREVER, trace_decay=1, learning_rate=1)
    knowledge = agent.update(agent.update(agent.init(), 1, 1, 4.0, 0, True), 0, 0, 0.0, 1)
    np.testing.assert_allclose(
        [agent.q(agent.update(knowledge, 1, a, 14.0, 0, True))[0, 0] for a in (0, 1)],
        [3.6, 12.6],
        rtol=1e-6,
    )


def test_bad_steps_are_refused():
    agent = rl.online.QLearning(2, 2, FOREVER, allowed=[[True, False], [True, True]])
    for step, message in [
        ((2, 0, 0, 0), "state is 2"),
        ((0, 1, 0, 0), "not allowed"),
        ((0, 0, np.nan, 0), "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.update(agent.init(), *step)
    assert {int(agent.act(agent.init(), 0, key)) for key in jax.random.split(KEY, 20)} == {0}


def test_one_stream_converges_over_a_horizon():
    p, r = oracles.random_arrays(0)
    model = rl.MDP(p, r, terminal=np.arange(5) == 0)
    objective = rl.FiniteHorizon(3, terminal_reward=r[:, 0], discount=0.9)

    def learn(key):
        return rl.online.run(
            rl.online.TD(5, objective), model, policy=np.ones(5, int), updates=5, key=key
        ).values

    found = jax.vmap(learn)(jax.random.split(KEY, 16))
    assert (
        abs(found.mean(0) - rl.evaluate(model, np.ones(5, int), objective).values)
        < 5 * found.std(0) / 4 + 1e-5
    ).all()


def test_gymnasium_drives_an_agent():
    env = gymnasium.make("FrozenLake-v1", desc=["SF", "HG"], is_slippery=False)
    fit = rl.online.run(rl.online.QLearning(4, 4, FOREVER), env, updates=3, steps=300, key=KEY)
    np.testing.assert_allclose(fit.values[:2], [0.9, 1], atol=1e-3)
    followed = rl.online.run(
        rl.online.TD(4, FOREVER), env, policy=fit.policy, updates=1, steps=100, key=KEY
    )
    np.testing.assert_allclose(followed.history, 0.9, atol=1e-3)
