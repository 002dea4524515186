"""The pictures hold the numbers that they were given."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import rlcontrol as rl
from rlcontrol import continuous, plot


@pytest.fixture
def ax():
    return Figure().subplots()


def test_arrows_point_along_the_best_route(ax):
    layout = "S..\nC#E"
    best = rl.solve(rl.problems.windy_cliff(layout, wind=0.0), rl.Discounted(0.5))
    assert plot.grid(best, layout, ax=ax) is ax
    arrows = ax.collections[-1]
    found = np.stack([arrows.X, arrows.Y, np.sign(arrows.U), np.sign(arrows.V)], 1)
    np.testing.assert_array_equal(found, [[0, 0, 1, 0], [1, 0, 1, 0], [2, 0, 0, 1]])
    np.testing.assert_allclose(ax.images[0].get_array().compressed(), [0.25, 0.5, 1])
    with pytest.raises(ValueError, match="layout has 12 cells"):
        plot.grid(best, (3, 4), ax=ax)


def test_a_policy_shows_time_across_and_labels_as_text(ax):
    machine = rl.MDP(
        [[[0.9, 0.1], [1, 0]], [[0, 1], [1, 0]]], [[5, -1], [0, -7]], state_labels=["$a_$", "b"]
    )
    best = rl.solve(machine, rl.FiniteHorizon(5))
    plot.policy(best, ax=ax).figure.draw_without_rendering()
    np.testing.assert_array_equal(ax.images[0].get_array(), best.policy.T)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a_$", "b"]
    with pytest.raises(ValueError, match=r"a batch of shape \(2,\)"):
        plot.policy(rl.stack([rl.solve(machine, rl.Discounted(0.5))] * 2), ax=ax)
    with pytest.raises(ValueError, match="A policy is integer actions"):
        plot.policy(best.values, ax=ax)


def test_curves_show_the_mean_and_a_band_over_seeds(ax):
    runs = np.arange(11.0)[:, None] * [1, 2]
    plot.learning_curve(runs, exact=3.0, ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [[5, 10], [3, 3]]
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {1, 9, 2, 18}
    plot.regret_curve(runs, episodes=4, ax=ax)
    np.testing.assert_array_equal(ax.lines[-1].get_xydata(), [[4, 20], [8, 60]])


@pytest.mark.parametrize("tosses", [3, 400])
def test_a_law_keeps_its_mass_and_its_quantiles(ax, tosses):
    coin = rl.SparseMDP([[[0, 0]]], [[[0.5, 0.5]]], [[[0, 1]]])
    law = rl.return_distribution(coin, [0], rl.FiniteHorizon(tosses))
    plot.distribution(law, levels=[0.2], cvar=0.2, ax=ax)
    assert [line.get_xdata()[0] for line in ax.lines] == [law.quantile(0.2), law.cvar(0.2)]
    if tosses == 3:
        np.testing.assert_allclose(
            [bar.get_height() for bar in ax.patches], np.array([1, 3, 3, 1]) / 8
        )
    else:
        heights, edges, _ = ax.patches[0].get_data()
        masses, middles = heights * np.diff(edges), (edges[1:] + edges[:-1]) / 2
        np.testing.assert_allclose([masses.sum(), masses @ middles], [1, 200], rtol=2e-3)


def test_paths_and_feedback_laws(ax):
    best = continuous.solve_riccati(continuous.examples.lq().problem, temperature=0.1)
    seen = continuous.simulate(best.problem, best.policy, paths=50, steps=5, key=jax.random.key(0))
    plot.paths(seen, state=1, count=3, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), seen.states[..., 1].mean(0), atol=1e-6)
    assert len(ax.lines) == 4
    plot.feedback(best, [[0, -1], [0, 1]], ax=ax)
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[-1, 0.7687], [1, -0.7687]], atol=1e-4)
    reach = ax.collections[-1].get_paths()[0].vertices[:, 1].max()
    np.testing.assert_allclose(reach, 0.7687 + 0.041265**0.5, atol=1e-4)


@pytest.mark.parametrize("objective", [rl.FiniteHorizon(2), rl.Discounted(0.5)])
@pytest.mark.parametrize("learner", [rl.q_learning, rl.policy_gradient])
def test_what_a_learner_never_visited_is_left_out(ax, learner, objective):
    ahead = rl.SparseMDP(np.full((3, 2, 1), 2), np.ones((3, 2, 1)), np.ones((3, 2)), initial=1)
    fit = learner(ahead, objective, episodes=8, updates=2, key=jax.random.key(0))
    plot.policy(fit, ax=ax)
    if isinstance(objective, rl.FiniteHorizon):
        assert (~ax.images[0].get_array().mask.T).tolist() == [[0, 1, 0], [0, 0, 1]]
        assert "1 of 3 states" in repr(fit) and repr(fit).splitlines()[-1].split()[0] == "1"
    else:
        assert ax.lines[0].get_ydata().mask.tolist() == [1, 0, 0]
