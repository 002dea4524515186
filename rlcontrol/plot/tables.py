"""Pictures of values and policies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlcontrol.core.labels import Labels
from rlcontrol.learning.fit import Fit
from rlcontrol.planning.solution import Solution
from rlcontrol.plot.canvas import Axes, canvas, entry, finished, numbers
from rlcontrol.policies import has_time_axis
from rlcontrol.problems.grids import MOVES, read_map


def _field(result: Any, name: str) -> np.ndarray:
    """The values or the policy of one result, or the array that was given in its place."""
    if isinstance(result, Solution | Fit):
        batch = np.shape(result.error_bound if isinstance(result, Solution) else result.run.rounds)
        if batch:
            raise ValueError(
                f"This is a batch of shape {batch}. Pick one: jax.tree.map(lambda x: x[0], result)."
            )
        result = getattr(result, name)
    advice = "For a risk policy, see plot.distribution; for continuous time, plot.feedback."
    return numbers(result, f"a Solution, a Fit or its {name}", advice)


def _table(result: Any) -> np.ndarray:
    """A policy's actions or probabilities."""
    table = _field(result, "policy")
    chances = table.dtype.kind == "f"
    if table.ndim - chances not in (1, 2) or (chances and not np.allclose(table.sum(-1), 1, 1e-3)):
        raise ValueError(
            "A policy is integer actions [S] or [T, S], or probabilities [S, A] or [T, S, A]; got "
            f"{table.dtype} of shape {table.shape}."
        )
    return table


def _guessed(result: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Where a learner has no samples, which is left blank."""
    seen = getattr(result, "visited", None)
    return np.zeros(shape, bool) if seen is None else ~np.asarray(seen)


def grid(
    result: Any,
    layout: str | Sequence[Any],
    *,
    time: int = 0,
    moves: Any = MOVES,
    ax: Axes | None = None,
) -> Axes:
    """Colour a grid's cells by their values, and draw the policy's moves as arrows.

    Args:
        result: A `Solution` or a `Fit`, or values alone. States are the cells row by row; one
            more, such as a sink, is left out.
        layout: The text map of a `windy_cliff`, or (rows, columns).
        time: The step to show, over a finite horizon.
        moves: Each action's step in (row, column); by default north, south, east and west.

    Example:
        >>> rl.plot.grid(rl.solve(rl.problems.windy_cliff("S.E"), rl.Discounted(0.95)), "S.E")
        <Axes...>
    """
    sized = not isinstance(layout, str) and not isinstance(layout[0], str)
    cells = np.full(tuple(layout), ".") if sized else read_map(layout)
    values = _field(result, "values").astype(float)
    if values.ndim not in (1, 2) or values.shape[-1] - cells.size not in (0, 1):
        raise ValueError(
            f"The layout has {cells.size} cells, and the values have shape {values.shape}. Pass the "
            "model's map or its (rows, columns)."
        )
    blank = _guessed(result, values.shape)
    if values.ndim == 2:
        time = entry("time", time, len(values) - hasattr(result, "policy"))
        values, blank = values[time], blank[time]
    ax, idle = (
        canvas(ax),
        np.isin(cells, ["C", "#", "E"]) | blank[: cells.size].reshape(cells.shape),
    )
    image = ax.imshow(
        np.ma.masked_array(values[: cells.size].reshape(cells.shape), idle), cmap="YlGnBu"
    )
    ax.figure.colorbar(
        image, ax=ax, label="value", shrink=min(1, 1.3 * len(cells) / cells.shape[1])
    )
    for mark, fill, ink in [("C", "0.25", "white"), ("#", "0.6", "0.6"), ("E", "gold", "black")]:
        for row, column in np.argwhere(cells == mark):
            ax.fill_between(
                [column - 0.5, column + 0.5], row - 0.5, row + 0.5, color=fill, linewidth=0
            )
            ax.text(column, row, mark, color=ink, ha="center", va="center")
    for row, column in np.argwhere(cells == "S"):
        ax.text(column - 0.42, row + 0.42, "S", color="crimson", weight="bold")
    if getattr(result, "policy", None) is not None:
        table = _table(result)
        table = table[time] if has_time_axis(table) else table  # type: ignore
        _arrows(ax, table[: cells.size], np.asarray(moves), idle, image)
    ax.set(xticks=[], yticks=[], xlim=(-0.5, cells.shape[1] - 0.5), ylim=(len(cells) - 0.5, -0.5))
    return ax


def _arrows(ax: Axes, table: np.ndarray, moves: np.ndarray, idle: np.ndarray, image: Any) -> None:
    """One arrow for each move, as long as it is likely."""
    if (table.shape[1] if table.ndim == 2 else table.max() + 1) > len(moves):
        raise ValueError(f"The policy has more actions than the {len(moves)} in moves=.")
    chances = table if table.ndim == 2 else np.eye(len(moves))[table]
    states, actions = np.nonzero((chances > 0.05) & ~idle.reshape(-1, 1))
    steps = 0.45 * chances[states, actions, None] * moves[actions]
    rows, columns = np.divmod(states, idle.shape[1])
    dark = np.ma.filled(image.norm(image.get_array()).ravel()[states] > 0.55, False)
    ax.quiver(
        columns,
        rows,
        steps[:, 1],
        steps[:, 0],
        color=np.where(dark, "white", "black"),
        angles="xy",
        scale_units="xy",
        scale=1,
        units="xy",
        width=0.05,
        pivot="tail" if table.ndim == 2 else "middle",
    )


def policy(result: Any, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the action in each state: as colours over time, or as one line if it does not vary.

    Args:
        result: A `Solution` or a `Fit`, or a policy alone. Of probabilities, the likeliest action
            is shown. What a learner never visited is left blank.
        label: Names the line, to compare it with others.

    Example:
        >>> rl.plot.policy(rl.solve(rl.problems.bike_stock(), rl.FiniteHorizon(52)))
        <Axes: xlabel='time', ylabel='state'>
    """
    table, labels = _table(result), getattr(result, "labels", Labels())
    actions, ax = table.argmax(-1) if table.dtype.kind == "f" else table, canvas(ax)
    shown = np.ma.masked_array(actions, _guessed(result, actions.shape))
    if actions.ndim == 1:
        ax.plot(shown, drawstyle="steps-mid", label=label)
        finished(ax, "state", "action")
        state_axis, action_axis = ax.xaxis, ax.yaxis
    else:
        from matplotlib import colormaps

        count = int(actions.max(initial=0)) + 1
        colours = colormaps["viridis"].resampled(min(count, 256))
        image = ax.imshow(shown.T, colours, aspect="auto", origin="lower", interpolation="nearest")
        image.set_clim(-0.5, count - 0.5)
        ax.set(xlabel="time", ylabel="state")
        ax.locator_params(integer=True)
        state_axis = ax.yaxis
        action_axis = ax.figure.colorbar(image, ax=ax, label="action").ax.yaxis
    _name_ticks(state_axis, labels, "state", actions.shape[-1])
    # An earlier line on these axes may reach higher.
    _name_ticks(action_axis, labels, "action", int(max(action_axis.get_data_interval()[1], 0)) + 1)
    return ax


def _name_ticks(axis: Any, labels: Labels, kind: str, count: int) -> None:
    from matplotlib.ticker import MaxNLocator

    ticks = MaxNLocator(10, integer=True, steps=[1, 2, 5, 10]).tick_values(0, max(count - 1, 1))
    ticks = [int(tick) for tick in ticks if 0 <= tick < count]
    # A user's label is text, even if it holds dollar signs.
    axis.set_ticks(ticks, [str(labels.name(kind, tick)) for tick in ticks], parse_math=False)
