import jax
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles

P, R = oracles.random_arrays(0, 9, batch=(3,))
DISCOUNTS, FINALS = np.array([0.5, 0.9, 0.99]), R[..., 0]


def finite(p, r, discount, final):
    return rl.solve(
        rl.MDP(p, r), rl.FiniteHorizon(6, terminal_reward=final, discount=discount)
    ).values


def discounted(p, r, discount, _):
    return rl.solve(rl.MDP(p, r), rl.Discounted(discount)).values


def truth(solver, p, r, discount, final):
    if solver is finite:
        return oracles.backward_induction(p, r, 6, discount, final).astype(float)
    return oracles.optimal_values(p, r, discount).astype(float)


@pytest.mark.parametrize(
    ("solver", "axes"),
    [(finite, axes) for axes in ("p", "r", "dg", "prdg")] + [(discounted, "p"), (discounted, "rd")],
)
def test_any_input_can_be_batched(solver, axes):
    inputs = dict(zip("prdg", (P, R, DISCOUNTS, FINALS), strict=True))
    mapped = jax.vmap(solver, [0 if name in axes else None for name in inputs])
    found = mapped(*(x if name in axes else x[0] for name, x in inputs.items()))
    for i in range(3):
        member = [x[i if name in axes else 0] for name, x in inputs.items()]
        np.testing.assert_allclose(found[i], truth(solver, *member), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("solver", [finite, discounted])
@pytest.mark.parametrize("order", [(0, None), (None, 0)])
def test_nested_batches(solver, order):
    found = jax.vmap(jax.vmap(lambda p, r: solver(p, r, 0.9, FINALS[0]), order[::-1]), order)(P, R)
    i, j = (1, 2) if order[0] == 0 else (2, 1)
    np.testing.assert_allclose(
        found[1, 2], truth(solver, P[i], R[j], 0.9, FINALS[0]), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("shape", [(3, 2), (32, 8), (33, 8)])
def test_small_models_in_a_batch_that_chunks_do_not_divide(shape):
    p, r = oracles.random_arrays(0, *shape, batch=(71,))
    found = jax.vmap(lambda model: rl.solve(model, rl.FiniteHorizon(6)).values)(
        jax.vmap(rl.MDP)(p, r)
    )
    expected = [oracles.backward_induction(*member, 6) for member in zip(p, r, strict=True)]
    np.testing.assert_allclose(found, np.array(expected, float), atol=1e-5)


def test_a_shared_matrix_is_not_copied_for_each_member():
    program = jax.make_jaxpr(jax.vmap(lambda r: finite(P[0], r, 0.9, FINALS[0])))(
        np.tile(R[0], (17, 1, 1))
    )
    assert "17,9,3]" in str(program) and "17,9,3,9]" not in str(program)


def test_a_batch_whose_results_cannot_fit_is_refused():
    model = rl.MDP(P[0], R[0])
    with pytest.raises(rl.TooLargeError, match="batch of 100,000"):
        jax.vmap(lambda d: rl.solve(model, rl.FiniteHorizon(10**6, discount=d)))(np.ones(100_000))
