import jax
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles

P, R = oracles.random_arrays(0)
YEAR = rl.FiniteHorizon(3)


def policy_only(p, r):
    return rl.solve(rl.MDP(p, r), YEAR).policy


def evaluated(p, r):
    return rl.evaluate(rl.MDP(p, r), np.zeros(40, int), YEAR).values[0, 0]


CALLS = {
    "plain": policy_only,
    "jit": jax.jit(policy_only),
    "vmap": lambda p, r: jax.vmap(policy_only)(np.stack([p * 0 + 1 / 40, p]), np.stack([r, r])),
    "jit(grad)": jax.jit(jax.grad(evaluated, 1)),
    "one field": jax.jit(lambda p, r: rl.MDP(p, r).terminal),
}


@pytest.mark.parametrize("call", CALLS)
def test_nan_anywhere_in_a_large_model_is_refused(call):
    for name in ("transitions", "rewards"):
        for place in [(0, 0, 0), (17, 2, 5), (39, 2, 39)]:
            arrays = {"transitions": np.full((40, 3, 40), 1 / 40), "rewards": np.ones((40, 3, 40))}
            arrays[name][place] = np.nan
            where = f"state {place[0]}, action {place[1]}"
            with pytest.raises(
                ValueError if call == "plain" else Exception,
                match=f"{name}.*({where}.*NaN|NaN.*{where})",
            ):
                jax.block_until_ready(CALLS[call](*arrays.values()))


def test_an_error_names_the_batch_member():
    rewards = np.tile(R, (2, 4, 1, 1))
    rewards[1, 2, 3, 0] = np.inf
    with pytest.raises(Exception, match=r"state 3, action 0.*Batch member 1, 2"):
        jax.block_until_ready(jax.vmap(jax.vmap(lambda r: rl.MDP(P, r)))(rewards))


def test_rows_are_normalised_and_the_input_is_left_alone():
    given = (P * (1 + 9e-5)).astype(np.float32)
    copy, model = given.copy(), rl.MDP(given, R)
    np.testing.assert_array_equal(given, copy)
    given[:] = 0
    np.testing.assert_allclose(model.transitions, P, rtol=1e-6)


def test_minus_infinity_forbids_only_where_the_outcome_can_happen():
    model = rl.MDP([[[1, 0], [0.5, 0.5]]] * 2, [[[1, -np.inf], [9, -np.inf]]] * 2)
    assert model.allowed.tolist() == [[True, False]] * 2
    assert rl.solve(model, YEAR).values[0].tolist() == [3, 3]


def test_initial():
    assert rl.MDP(P, R, initial=2).initial.tolist() == [0, 0, 1, 0, 0]
    assert rl.MDP(P, R, terminal=np.arange(5) == 0).initial.tolist() == [0, 0.25, 0.25, 0.25, 0.25]
    assert rl.MDP(P, R, initial=[0.5, 0.5, 0, 0, 0]).initial.tolist() == [0.5, 0.5, 0, 0, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial": 5}, "initial is state 5, outside 0..4"),
        ({"initial": [1, 0, 0, 0, 0]}, "one integer state or 5 float"),
        ({"initial": np.full(5, 0.3)}, "initial.*sum to 1.5"),
        ({"terminal": [4]}, "boolean mask.*indices"),
        ({"allowed": np.ones((3, 5), bool)}, r"allowed.*\(5, 3\)"),
        ({"rewards": R.T}, "swapped"),
        ({"rewards": R.astype(complex)}, "real numbers"),
        ({"rewards": [[1, 2, 3], [1]]}, "differ in length"),
        ({"rewards": abs(R) * 1e300}, "too large for float32"),
        ({"transitions": P[None]}, "vmap"),
        ({"transitions": P + np.array([1, -1, 0, 0, 0])}, "state 0, action 0.*negative"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        rl.MDP(**({"transitions": P, "rewards": R} | changes))


def test_stack_refuses_different_sizes():
    with pytest.raises(ValueError, match="Item 1 has transitions of shape"):
        rl.stack([rl.MDP(P, R), rl.MDP(*oracles.random_arrays(0, 4))])
