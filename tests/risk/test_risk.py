"""Against enumeration of all paths, and of all policies that depend on the history."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlcontrol as rl

KEY, LEVELS = jax.random.key(0), np.array([0.05, 0.125, 0.25, 0.3, 0.5, 0.75, 0.9, 1.0])


class Case:
    """Chances in quarters, so that levels often fall exactly on a jump of the CDF."""

    def __init__(self, seed, unit=1.0, discount=1.0):
        rng = np.random.default_rng(seed)
        self.to, first = rng.integers(3, size=(3, 2, 2)), rng.choice([0.25, 0.5, 1], (3, 2))
        self.chances, self.discount = np.stack([first, 1 - first], -1), discount
        draw = (
            (lambda *shape: rng.integers(-5, 9, shape) * unit)
            if unit
            else (lambda *shape: rng.normal(size=shape))
        )
        self.rewards, self.final = draw(3, 2, 2), draw(3)
        self.terminal = (np.arange(3) == 2) & (seed % 2 == 1)
        self.model = rl.SparseMDP(
            self.to, self.chances, self.rewards, terminal=self.terminal, initial=0
        )
        self.objective = rl.FiniteHorizon(3, terminal_reward=self.final, discount=discount)

    def laws(self, policy=None, t=0, state=0):
        """Every law that some policy gives, or the one that these probabilities give."""
        if t == 3 or self.terminal[state]:
            return [[(self.discount**3 * self.final[state], 1.0)]]
        by_action = []
        for action in range(2):
            branches = [
                [
                    [(self.discount**t * r + w, p * q) for w, q in law]
                    for law in self.laws(policy, t + 1, to)
                ]
                for to, p, r in zip(
                    *(x[state, action] for x in (self.to, self.chances, self.rewards)), strict=True
                )
            ]
            by_action.append([a + b for a, b in itertools.product(*branches)])
        if policy is None:
            return by_action[0] + by_action[1]
        return [[(w, policy[t, state, a] * q) for a in range(2) for w, q in by_action[a][0]]]


def quantiles(law):
    returns, chances = np.array(sorted(x for x in law if x[1] > 0)).T
    return returns[np.searchsorted(np.cumsum(chances), LEVELS - 1e-12)]


def cvars(law):
    returns, chances = np.array(sorted(law)).T
    return np.diff(np.minimum(np.cumsum(chances), LEVELS[:, None]), prepend=0) @ returns / LEVELS


def assert_between(low, middle, high):
    assert (np.asarray(low) - 1e-5 <= middle).all() and (middle <= np.asarray(high) + 1e-5).all()


@pytest.mark.parametrize("unit", [1, 0.5, 0.01, 1 / 3, 1e4, np.pi * 1e-7])
def test_the_law_on_a_lattice_is_exact(unit, dtype):
    for seed in range(6):
        case, weights = Case(seed, unit), np.random.default_rng(seed).choice([0, 0.5, 1], (3, 3))
        policy = np.stack([weights, 1 - weights], -1)
        law = rl.return_distribution(case.model, policy, case.objective)
        (paths,) = case.laws(policy)
        expected = collections.Counter()
        for total, chance in paths:
            expected[round(total / unit)] += chance
        found = dict(
            zip(
                np.round(np.asarray(law.support) / unit).tolist(),
                law.probabilities.tolist(),
                strict=True,
            )
        )
        assert law.exact and +collections.Counter(found) == +expected
        np.testing.assert_allclose(
            law.quantile_bounds(LEVELS), [quantiles(paths)] * 2, atol=1e-5 * unit
        )
        np.testing.assert_allclose(law.cvar(LEVELS), cvars(paths), atol=1e-5 * unit)
        np.testing.assert_allclose(law.cdf(2 * unit), sum(q for w, q in expected.items() if w <= 2))
        np.testing.assert_allclose(
            law.variance(), sum(q * (w - law.mean()) ** 2 for w, q in paths), rtol=1e-4
        )


@pytest.mark.parametrize(("unit", "discount"), [(None, 1), (1, 0.9)])
def test_off_a_lattice_the_bounds_hold_and_narrow(unit, discount):
    for seed in range(6):
        case, policy = Case(seed, unit, discount), np.full((3, 3, 2), 0.5)
        (paths,), widths = case.laws(policy), []
        for grid in (4, 64, 4096):
            law = rl.return_distribution(case.model, policy, case.objective, grid=grid)
            low, high = law.quantile_bounds(LEVELS)
            assert_between(low, quantiles(paths), high)
            least, most = law.cvar_bounds(LEVELS)
            assert_between(least, cvars(paths), most)
            np.testing.assert_allclose(law.mean(), sum(w * q for w, q in paths), atol=1e-4)
            widths.append(float(high[0] - low[0]))
        assert not law.exact and widths[2] < min(widths[1] / 8, 0.05)


@pytest.mark.parametrize(
    ("solver", "measure", "name"),
    [(rl.solve_quantile, quantiles, "quantile"), (rl.solve_cvar, cvars, "cvar")],
)
@pytest.mark.parametrize(("unit", "discount", "grid"), [(1, 1, None), (None, 0.9, 200)])
def test_the_best_of_all_history_dependent_policies_is_attained(
    solver, measure, name, unit, discount, grid
):
    for seed in range(8):
        case = Case(seed, unit, discount)
        truth = np.max([measure(law) for law in case.laws()], 0)
        best = solver(case.model, case.objective, level=LEVELS, grid=grid)
        assert (
            best.exact == (grid is None)
            and (best.upper_bound - best.value <= (0.5 if grid else 0)).all()
        )
        assert_between(best.value, truth, best.upper_bound)
        for i in (2, 3, 7):
            law = rl.return_distribution(case.model, best.policy[i], case.objective)
            low, high = getattr(law, name + "_bounds")(LEVELS[i])
            assert_between(best.value[i], np.minimum(high, truth[i]), truth[i])
            assert low <= truth[i] + 1e-5
        value = rl.evaluate(case.model, best.policy[7], case.objective).values[0, 0]
        np.testing.assert_allclose(law.mean(), value, atol=1e-4)


def test_the_best_chance_of_a_target():
    targets = np.arange(-20, 35, 0.5)
    for seed in range(8):
        case = Case(seed)
        truth = np.max(
            [[sum(q for w, q in law if w >= x) for x in targets] for law in case.laws()], 0
        )
        best = rl.solve_target(case.model, case.objective, target=targets)
        np.testing.assert_array_equal([best.value, best.upper_bound], [truth, truth])
        assert (
            1 - rl.return_distribution(case.model, best.policy[51], case.objective).cdf(5)
            == truth[51]
        )


def test_a_memory_beats_every_markov_policy():
    # A coin pays 0 or 2; then take 0 for sure, or bet -2 against +2.
    model = rl.SparseMDP(
        [[[1, 1]] * 2] * 2, np.full((2, 2, 2), 0.5), [[[0, 2]] * 2, [[0, 0], [-2, 2]]], initial=0
    )
    objective = rl.FiniteHorizon(2)
    markov = [rl.return_distribution(model, [0, a], objective).quantile(0.4) for a in (0, 1)]
    best = rl.solve_quantile(model, objective, level=0.4)
    returns = rl.simulate(model, best.policy, objective, episodes=10000, key=KEY).returns
    assert max(markov) == 0 and best.value == 2 and abs((returns >= 2).mean() - 0.75) < 4 * 0.0044


def test_equal_means_have_different_quantiles():
    laws = [
        rl.return_distribution(
            rl.MDP(np.full((2, 1, 2), 0.5), [[paid]] * 2), [0, 0], rl.FiniteHorizon(1)
        )
        for paid in ([1, 1], [0, 2])
    ]
    assert [(law.mean(), law.quantile(0.5)) for law in laws] == [(1, 1), (1, 0)]


def test_every_form_gives_the_same_answer():
    from tests.models.test_forms import WEIGHTS, shop

    objective = rl.FiniteHorizon(5)
    models = [shop(form) for form in ("sparse", "post_decision", "dynamics")]
    models.append(rl.TimeVarying(lambda t, _: shop("post_decision", 3.0 + 0 * t), 5))
    laws = [rl.return_distribution(model, WEIGHTS, objective) for model in models]
    values = [rl.solve_cvar(model, objective, level=LEVELS).value for model in models]
    np.testing.assert_allclose(
        [law.probabilities for law in laws], [laws[0].probabilities] * 4, atol=1e-6
    )
    np.testing.assert_allclose(values, [values[0]] * 4, atol=1e-4)
    np.testing.assert_allclose(
        laws[0].mean(),
        models[0].initial @ rl.evaluate(models[0], WEIGHTS, objective).values[0],
        rtol=1e-5,
    )


def test_a_year_in_the_bike_shop():
    shop, year = rl.problems.bike_stock(price=9.99), rl.FiniteHorizon(12)
    best = rl.solve_cvar(shop, year, level=[0.1, 1.0])
    np.testing.assert_allclose(best.value[1], rl.solve(shop, year).values[0, 0], rtol=1e-5)
    returns = np.sort(rl.simulate(shop, best.policy[0], year, episodes=100_000, key=KEY).returns)
    error = np.maximum(returns[10_000] - returns, 0).std() / 0.1 / 100_000**0.5
    assert best.exact and abs(returns[:10_000].mean() - best.value[0]) < 4 * error


def test_fair_bits_discounted_by_a_half_are_uniform():
    coin = rl.SparseMDP([[[0, 0]]], [[[0.5, 0.5]]], [[[0, 1]]])
    low, high = rl.return_distribution(coin, [0], rl.Discounted(0.5), grid=2000).quantile_bounds(
        LEVELS
    )
    assert_between(low, 2 * LEVELS, high)
    assert (high - low < 0.02).all()


def test_jit_and_vmap_with_a_grid():
    cases = [Case(0), Case(2)]

    def run(model, objective):
        best = rl.solve_quantile(model, objective, level=0.3, grid=jnp.arange(-30, 40))
        plain = rl.return_distribution(
            model, jnp.zeros(3, int), objective, grid=jnp.arange(-30, 40)
        )
        return best, rl.return_distribution(model, best.policy, objective), plain

    best, law, plain = jax.jit(jax.vmap(run))(
        *(rl.stack([getattr(case, x) for case in cases]) for x in ("model", "objective"))
    )
    truth = [max(quantiles(law)[3] for law in case.laws()) for case in cases]
    np.testing.assert_array_equal([best.value, law.quantile(0.3)], [truth, truth])
    assert plain.exact.all() and (plain.support == np.arange(-30, 40)).all()


def test_edges(tmp_path):
    case = Case(0)
    now = rl.FiniteHorizon(0, terminal_reward=[2, 0, 0])
    best = rl.solve_cvar(case.model, now, level=0.5)
    assert best.value == 2 == rl.return_distribution(case.model, best.policy, now).mean()
    penalised = rl.SparseMDP(
        case.to, case.chances, case.rewards - 1e12 * np.array([0, 1])[:, None], initial=0
    )
    best = rl.solve_cvar(penalised, case.objective, level=0.5)
    rl.save(tmp_path / "best.npz", best)
    law = rl.return_distribution(penalised, rl.load(tmp_path / "best.npz").policy, case.objective)
    np.testing.assert_allclose(
        [best.value, law.cvar(0.5)], cvars(case.laws(np.tile([1, 0], (3, 3, 1)))[0])[4], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, o: rl.solve_cvar(m, o, level=0), "level must be above 0 and at most 1, got 0"),
        (lambda m, o: rl.solve_quantile(m, o, level=[0.5, 5]), "got 5"),
        (
            lambda m, o: rl.solve_cvar(m, o, level=0.5, grid=10**12),
            "grid of 1,000,000,000,000 points would take",
        ),
        (
            lambda m, o: rl.solve_cvar(m, o, level=0.5, grid=np.arange(3)),
            "runs from 0 to 2, but the return",
        ),
        (lambda m, o: rl.solve_cvar(m, o, level=0.5, grid=[-99, 0, 500]), "evenly spaced"),
        (lambda m, o: jax.jit(lambda m: rl.solve_cvar(m, o, level=0.5))(m), "pass grid="),
        (lambda m, o: rl.solve_cvar(m, rl.Discounted(0.9), level=0.5), "FiniteHorizon"),
        (
            lambda m, o: rl.simulate(
                m, rl.solve_cvar(m, o, level=LEVELS).policy, o, episodes=1, key=KEY
            ),
            r"policy\[i\]",
        ),
        (
            lambda m, o: rl.simulate(
                m,
                rl.solve_cvar(m, o, level=LEVELS).policy[0],
                rl.FiniteHorizon(9),
                episodes=1,
                key=KEY,
            ),
            "solved for",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(Case(0).model, Case(0).objective)


def test_a_dense_model_of_mostly_zeros_has_the_law_of_its_sparse_form():
    grid, walk = rl.problems.slippery_grid(12), rl.FiniteHorizon(30)
    model = rl.SparseMDP(grid.next_states, grid.probabilities, grid.next_states % 3, initial=0)
    sparse, dense = (rl.solve_cvar(x, walk, level=0.2).value for x in (model, model.to_dense()))
    np.testing.assert_allclose(dense, sparse, rtol=1e-5)


def test_middle_nodes_with_few_outcomes_keep_the_law():
    """One order of 200, then three weeks' sales with no lost demand: a convolution."""
    demand = [0.2, 0.5, 0, 0.3]
    shop = rl.problems.bike_stock(200, demand=demand, price=1.0, holding_cost=0.0)
    policy = np.where(np.arange(201) == 0, 200, 0)
    law = rl.return_distribution(shop, policy, rl.FiniteHorizon(3))
    np.testing.assert_allclose(law.support, np.arange(10) - 808)
    np.testing.assert_allclose(
        law.probabilities, np.convolve(np.convolve(demand, demand), demand), atol=1e-6
    )
