import types

import numpy as np
import pytest
from scipy.sparse import csr_array, csr_matrix

import rlcontrol as rl
from tests import oracles

P, _ = oracles.reducible_model(np.random.default_rng(0), 4, 3)
PER_OUTCOME = np.random.default_rng(0).normal(size=P.shape)
R, BY_ACTION = (P * PER_OUTCOME).sum(-1), P.transpose(1, 0, 2)
ORDER = np.random.default_rng(0).permutation(12)


@pytest.mark.parametrize(
    "build",
    [
        lambda: rl.from_scipy([csr_array(x) for x in BY_ACTION], R),
        lambda: rl.from_scipy(csr_matrix(P.reshape(12, 4)), csr_matrix(PER_OUTCOME.reshape(12, 4))),
        lambda: rl.from_mdptoolbox(BY_ACTION, R.tolist()),
        lambda: rl.from_mdptoolbox(BY_ACTION, PER_OUTCOME.transpose(1, 0, 2)),
        lambda: rl.from_quantecon(types.SimpleNamespace(R=R, Q=P, s_indices=None, a_indices=None)),
        lambda: rl.from_quantecon(
            R.ravel()[ORDER], csr_matrix(P.reshape(12, 4)[ORDER]), *np.divmod(ORDER, 3)
        ),
    ],
)
def test_every_layout_gives_the_same_model(build):
    model = build()
    np.testing.assert_allclose(model.to_dense().transitions, P, atol=1e-6)
    np.testing.assert_allclose(rl.q_values(model, rl.Discounted(0), np.zeros(4)), R, atol=1e-6)
    assert model.next_states.shape == (4, 3, 2)


def test_wrong_layouts_are_refused():
    with pytest.raises(ValueError, match=r"one \[S, S\] matrix for each action"):
        rl.from_mdptoolbox(P, R)
    with pytest.raises(ValueError, match="State 0, action 1 is listed twice"):
        rl.from_quantecon([1, 2], [[1], [1]], [0, 0], [1, 1])
