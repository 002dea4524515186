"""Sparse models from SciPy matrices, and from QuantEcon's and pymdptoolbox's arrays."""

from typing import Any

import numpy as np
import scipy.sparse

from rlcontrol.core.arrays import as_array, expect_shape, float_dtype
from rlcontrol.core.memory import require_memory
from rlcontrol.models.sparse import SparseMDP


def from_entries(
    pairs: np.ndarray, shape: tuple[int, int], *columns: np.ndarray
) -> list[np.ndarray]:
    """Each column of a list of outcomes as [S, A, K], padded with zeros. `pairs` is s · A + a."""
    counts = np.bincount(pairs, minlength=shape[0] * shape[1])
    width, widest = max(int(counts.max()), 1), divmod(int(counts.argmax()), shape[1])
    require_memory(
        40 * counts.size * width,
        f"Padding every pair to the {width:,} outcomes of state {widest[0]}, action {widest[1]}",
        "Route such a wide move through extra states, or use a PostDecisionMDP.",
    )
    order = np.argsort(pairs, kind="stable")
    slots = np.arange(len(pairs)) - np.repeat(np.cumsum(counts) - counts, counts)
    tables = [np.zeros((counts.size, width), column.dtype) for column in columns]
    for table, column in zip(tables, columns, strict=True):
        table[pairs[order], slots] = column[order]
    return [table.reshape(*shape, width) for table in tables]


def _matrix(name: str, matrix: Any) -> Any:
    matrix = matrix if scipy.sparse.issparse(matrix) else np.asarray(as_array(name, matrix))
    if matrix.ndim != 2:
        raise ValueError(
            f"{name} must be a matrix, or one for each action; got shape {matrix.shape}."
        )
    return scipy.sparse.coo_array(matrix)


def _by_action(name: str, matrices: Any) -> Any:
    """One [S, S] matrix for each action, as one [S · A, S] matrix."""
    matrices = [_matrix(name, matrix) for matrix in matrices]
    shapes = {matrix.shape for matrix in matrices}
    if len(shapes) != 1 or matrices[0].shape[0] != matrices[0].shape[1]:
        raise ValueError(
            f"{name} must hold one [S, S] matrix for each action, got shapes {sorted(shapes)}. "
            f"An [S, A, S] array goes to MDP."
        )
    stacked: Any = scipy.sparse.vstack(matrices, "coo")
    states = matrices[0].shape[0]
    rows = stacked.row.astype(np.int64)
    return scipy.sparse.coo_array(
        (stacked.data, (rows % states * len(matrices) + rows // states, stacked.col)), stacked.shape
    )


def _by_pair(name: str, matrices: Any) -> Any:
    one = scipy.sparse.issparse(matrices) or getattr(matrices, "ndim", None) == 2
    return _matrix(name, matrices) if one else _by_action(name, matrices)


def _per_outcome(rewards: Any) -> bool:
    if scipy.sparse.issparse(rewards) or np.isscalar(rewards):
        return scipy.sparse.issparse(rewards)
    return len(rewards) > 0 and (scipy.sparse.issparse(rewards[0]) or np.ndim(rewards[0]) == 2)


def from_scipy(transitions: Any, rewards: Any, **options: Any) -> SparseMDP:
    """A model from sparse matrices. The options are those of `SparseMDP`.

    Args:
        transitions: One [S, S] matrix for each action, or one [S · A, S] matrix whose row
            s · A + a belongs to state s and action a.
        rewards: An array [S, A], or a reward per outcome laid out like `transitions`.

    Example:
        >>> import scipy.sparse
        >>> stay = scipy.sparse.eye_array(3)
        >>> rl.from_scipy([stay, stay], np.zeros((3, 2)))
        SparseMDP(3 states, 2 actions, float32)
    """
    matrix = _by_pair("transitions", transitions)
    states = matrix.shape[1]
    if not states or not matrix.shape[0] or matrix.shape[0] % states:
        raise ValueError(f"transitions must be [S · A, S], got shape {matrix.shape}.")
    shape, columns = (states, matrix.shape[0] // states), [matrix.col, matrix.data]
    if scipy.sparse.issparse(rewards) and rewards.shape == shape != matrix.shape:
        rewards = rewards.toarray()
    if not _per_outcome(rewards):
        expect_shape("rewards", as_array("rewards", rewards), "[S, A]", shape)
        next_states, probabilities = from_entries(matrix.row, shape, *columns)
        return SparseMDP(next_states, probabilities, rewards, **options)
    rewards = _by_pair("rewards", rewards)
    expect_shape("rewards", rewards, "laid out like transitions", matrix.shape)
    columns.append(rewards.tocsr()[matrix.row, matrix.col])
    return SparseMDP(*from_entries(matrix.row, shape, *columns), **options)


def from_mdptoolbox(transitions: Any, rewards: Any, **options: Any) -> SparseMDP:
    """A model from pymdptoolbox's arrays. The options are those of `SparseMDP`.

    Args:
        transitions: [A, S, S], or a sequence of A matrices, dense or sparse.
        rewards: [S], [S, A] or [A, S, S].

    Example:
        >>> rl.from_mdptoolbox(np.stack([np.eye(3)] * 2), np.ones(3))
        SparseMDP(3 states, 2 actions, float32)
    """
    if not _per_outcome(rewards) and np.ndim(rewards) == 1:
        rewards = np.repeat(np.asarray(rewards)[:, None], len(transitions), 1)
    return from_scipy(_by_action("transitions", transitions), rewards, **options)


def from_quantecon(
    rewards: Any,
    transitions: Any = None,
    s_indices: Any = None,
    a_indices: Any = None,
    **options: Any,
) -> SparseMDP:
    """A model from a `DiscreteDP`, or from its arguments R, Q, s_indices and a_indices.

    Its discount is no part of the model: solve with `Discounted(ddp.beta)`. Pairs that are not
    listed are forbidden. The options are those of `SparseMDP`.

    Example:
        >>> rows = [[0.5, 0.5], [0, 1], [0, 1]]
        >>> model = rl.from_quantecon([5, 10, -1], rows, [0, 0, 1], [0, 1, 0])
        >>> model.allowed.tolist()
        [[True, True], [True, False]]
    """
    if hasattr(rewards, "Q"):
        rewards, transitions, s_indices, a_indices = (
            getattr(rewards, x) for x in ("R", "Q", "s_indices", "a_indices")
        )
    rewards = np.asarray(as_array("rewards", rewards))
    if s_indices is None and a_indices is None:
        transitions = np.asarray(as_array("transitions", transitions))
        expect_shape(
            "transitions",
            transitions,
            "[S, A, S] for rewards [S, A]",
            rewards.shape + rewards.shape[:1],
        )
        return from_scipy(transitions.reshape(-1, len(rewards)), rewards, **options)
    matrix = _matrix("transitions", transitions)
    states = np.asarray(s_indices)
    actions = np.asarray(a_indices)
    for name, array in {"rewards": rewards, "s_indices": states, "a_indices": actions}.items():
        expect_shape(name, array, "one for each row of transitions", matrix.shape[:1])
    shape = matrix.shape[1], int(actions.max()) + 1
    if min(states.min(), actions.min()) < 0 or states.max() >= shape[0]:
        raise ValueError(
            f"s_indices must lie in 0..{shape[0] - 1}, and a_indices must not be negative."
        )
    pairs = np.ravel_multi_index((states, actions), shape)
    if (counts := np.bincount(pairs)).max() > 1:
        raise ValueError(
            "State {}, action {} is listed twice.".format(*divmod(counts.argmax(), shape[1]))
        )
    table = np.full(shape, -np.inf, float_dtype(rewards, matrix.data))
    table[states, actions] = rewards
    next_states, probabilities = from_entries(pairs[matrix.row], shape, matrix.col, matrix.data)
    return SparseMDP(next_states, probabilities, table, **options)
