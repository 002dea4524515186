"""What the pictures share."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    # Matplotlib is optional, and slow to import.
    Axes = Any


def canvas(ax: Axes | None) -> Axes:
    if ax is not None:
        if not hasattr(ax, "plot"):
            raise ValueError(f"ax must be one matplotlib Axes, got {type(ax).__name__}.")
        return ax
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("rlcontrol.plot needs matplotlib: pip install matplotlib") from None
    return pyplot.subplots(figsize=(6, 3.6), layout="constrained")[1]


def banded(ax: Axes, x: Any, rows: np.ndarray, label: str | None) -> Any:
    """Draw the mean of the rows, in a band from their 10% to their 90% point; return its colour."""
    (line,) = ax.plot(x, rows.mean(0), label=label)
    if len(rows) > 1:
        low, high = np.quantile(rows, [0.1, 0.9], 0)
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line.get_color()


def finished(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    lines, labels = ax.get_legend_handles_labels()
    if labels:
        # Several calls may each draw "exact", which comes once, and last.
        once = dict(sorted(zip(labels, lines, strict=True), key=lambda pair: pair[0] == "exact"))
        ax.legend(once.values(), once, frameon=False)
    return ax


def numbers(given: Any, wanted: str, advice: str = "") -> np.ndarray:
    array = (
        np.asarray(given) if hasattr(given, "shape") or isinstance(given, list | tuple) else None
    )
    if array is None or array.dtype.kind not in "iuf":
        raise ValueError(f"This draws {wanted}, got {type(given).__name__}. {advice}".strip())
    return array


def entry(name: str, index: int, count: int) -> int:
    if not -count <= index < count:
        raise ValueError(f"{name} must lie in 0..{count - 1}, got {index}.")
    return index % count
