"""Walks on a grid."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from rlcontrol.core.arrays import as_count, float_dtype
from rlcontrol.core.checks import finite, fraction
from rlcontrol.core.memory import require_memory
from rlcontrol.models.dense import MDP
from rlcontrol.models.sparse import SparseMDP

_DIRECTIONS = ("north", "south", "east", "west")
# As steps in (row, column).
MOVES = np.array([(-1, 0), (1, 0), (0, 1), (0, -1)])

CLIFF_MAP = """
    ........
    ........
    ........
    SCCCCCCE
"""


def read_map(layout: str | Sequence[str]) -> np.ndarray:
    """The cells of a text map, in upper case. Blank lines and spaces do not count."""
    lines = layout.splitlines() if isinstance(layout, str) else list(layout)
    rows = [
        (number, "".join(line.split()).upper())
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    for number, text in rows:
        if unknown := set(text) - set("SEGC#."):
            raise ValueError(
                f"Line {number} of the map has {min(unknown)!r}. Use S for the entry, E (or G) for "
                f"an exit, C for the cliff, # for a wall and . for ground."
            )
        if len(text) != len(rows[0][1]):
            raise ValueError(
                f"Line {number} of the map has {len(text)} cells, the first {len(rows[0][1])}."
            )
    cells = np.array([list(text.replace("G", "E")) for _, text in rows], "U1")
    if (cells == "S").sum() != 1 or not (cells == "E").any():
        raise ValueError(
            f"The map needs one entry S and at least one exit E, got {(cells == 'S').sum()} and "
            f"{(cells == 'E').sum()}."
        )
    return cells


def neighbours(walls: np.ndarray) -> np.ndarray:
    """The cell [S, 4] that each move leads to; at an edge or a wall, the walker stays."""
    here = np.arange(walls.size)
    places = np.stack(np.divmod(here, walls.shape[1]), -1)[:, None] + MOVES
    there = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), walls.shape, mode="clip")
    return np.where(walls.ravel()[there], here[:, None], there)


def windy_cliff(
    layout: str | Sequence[str] = CLIFF_MAP,
    *,
    wind: Any = 0.1,
    step_cost: Any = 0.0,
    fall_cost: Any = 0.0,
) -> MDP:
    """A walk along a cliff in the wind. Reaching an exit pays 1 and ends the episode.

    States are the cells row by row, then a sink. Actions 0 to 3 move north, south, east and west.
    A step onto the cliff leads to the sink, which also ends the episode.

    Args:
        layout: A text map: S is the entry, E an exit, C the cliff, # a wall and . ground.
        wind: The chance that a move goes in a direction drawn from all four instead.
        step_cost: Paid for every move.
        fall_cost: Paid for going over the cliff.

    Example:
        >>> calm = rl.problems.windy_cliff("S.E", wind=0.0)
        >>> rl.solve(calm, rl.Discounted(0.5)).values.tolist()
        [0.5, 1.0, 0.0, 0.0]
    """
    grid = read_map(layout)
    dtype = float_dtype(wind, step_cost, fall_cost)
    wind = fraction("wind", wind, dtype)
    step_cost = finite("step_cost", step_cost, dtype)
    fall_cost = finite("fall_cost", fall_cost, dtype)
    cells, sink = np.append(grid.ravel(), "_"), grid.size
    require_memory(
        16 * dtype.itemsize * len(cells) ** 2, "This map's dense model", "Use a SparseMDP."
    )
    there = np.vstack([neighbours(grid == "#"), np.full((1, 4), sink)])
    there = np.where((cells[there] == "C") | (cells == "C")[:, None], sink, there)
    moves = there[..., None] == np.arange(len(cells))
    transitions = (1 - wind) * moves.astype(dtype) + wind * moves.mean(1, dtype, keepdims=True)
    paid = (cells == "E").astype(dtype) - fall_cost * (cells == "_") - step_cost
    rewards = jnp.broadcast_to(paid, moves.shape)
    terminal = np.isin(cells, ["E", "_", "#"])
    entry = int(np.argmax(cells == "S"))
    return MDP(transitions, rewards, terminal=terminal, initial=entry, action_labels=_DIRECTIONS)


def slippery_grid(
    height: int = 20, width: int | None = None, *, slip: Any = 0.2, step_cost: Any = 1.0
) -> SparseMDP:
    """A walk from the top left corner to the bottom right one, which ends it. It mixes slowly.

    States are the cells row by row. Actions 0 to 3 move north, south, east and west.

    Args:
        width: By default, the height.
        slip: The chance that a move goes sideways instead, to the left or the right alike.
        step_cost: Paid for every move.

    Example:
        >>> float(rl.solve(rl.problems.slippery_grid(3, slip=0.0), rl.TotalReward()).values[0])
        -4.0
    """
    shape = as_count("height", height), as_count("width", height if width is None else width)
    states, dtype = shape[0] * shape[1], float_dtype(slip, step_cost)
    require_memory(1000 * states, "This grid", "Use a smaller one.")
    slip = fraction("slip", slip, dtype)
    there = neighbours(np.zeros(shape, bool))[:, [[0, 2, 3], [1, 2, 3], [2, 0, 1], [3, 0, 1]]]
    return SparseMDP(
        there,
        jnp.broadcast_to(jnp.array([1 - slip, slip / 2, slip / 2]), there.shape),
        jnp.full((states, 4), -finite("step_cost", step_cost, dtype)),
        terminal=np.arange(states) == states - 1,
        initial=0,
        action_labels=_DIRECTIONS,
    )
