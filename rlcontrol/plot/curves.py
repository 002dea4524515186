"""Pictures of training runs, and of the law of the return."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlcontrol.plot.canvas import Axes, banded, canvas, finished, numbers
from rlcontrol.risk.laws import ReturnDistribution


def _runs(fit: Any) -> np.ndarray:
    runs = numbers(getattr(fit, "history", fit), "a result of training, or its history")
    if runs.ndim not in (1, 2):
        raise ValueError(
            "This draws a history of one number per update, [updates] or [seeds, updates]; got "
            f"{runs.dtype} of shape {runs.shape}."
        )
    return np.atleast_2d(runs).astype(float)


def learning_curve(
    fit: Any, *, exact: Any = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a history. Over seeds, that is their mean, in a band from the 10% to the 90% point.

    Args:
        fit: A result of training or a `jax.vmap` of one over keys; or a history alone.
        exact: The true value, drawn as a dashed line.

    Example:
        >>> rl.plot.learning_curve([[0, 0.8, 1.0], [0, 0.6, 0.9]], exact=1.0, label="TD")
        <Axes: xlabel='update', ylabel='estimate'>
    """
    runs, ax = _runs(fit), canvas(ax)
    banded(ax, np.arange(1, runs.shape[1] + 1), runs, label)
    if exact is not None:
        if np.size(exact) != 1 or np.asarray(exact).dtype.kind not in "iuf":
            raise ValueError("exact must be one number, such as model.initial @ best.values[0].")
        ax.axhline(
            np.asarray(exact).item(), color="black", linestyle="--", linewidth=1, label="exact"
        )
    return finished(ax, "update", "estimate")


def regret_curve(
    fit: Any, *, episodes: int = 1, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the total regret so far, of runs with `record=rlcontrol.regret(...)`, as `learning_curve` does.

    Args:
        episodes: The episodes in each update.

    Example:
        >>> rl.plot.regret_curve([3.0, 1.0, 0.0]).lines[0].get_ydata().tolist()
        [3.0, 4.0, 4.0]
    """
    runs, ax = _runs(fit), canvas(ax)
    banded(ax, episodes * np.arange(1, runs.shape[1] + 1), episodes * runs.cumsum(1), label)
    return finished(ax, "episodes", "total regret")


def distribution(
    law: ReturnDistribution,
    *,
    levels: Sequence[float] = (0.05, 0.5, 0.95),
    cvar: float | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the law of the return, with its quantiles at `levels` and its CVaR at the level `cvar`.

    Up to 60 possible returns are bars of their probability. More are gathered into a density.

    Example:
        >>> shop, month = rl.problems.bike_stock(), rl.FiniteHorizon(4)
        >>> rl.plot.distribution(rl.return_distribution(shop, rl.solve(shop, month).policy, month))
        <Axes: xlabel='return', ylabel='density'>
    """
    if not isinstance(law, ReturnDistribution):
        raise ValueError(f"This draws what return_distribution returns, got {type(law).__name__}.")
    if law.support.ndim != 1:
        raise ValueError("This is a batch of laws. Pick one: jax.tree.map(lambda x: x[0], law).")
    ax, marks = canvas(ax), np.atleast_1d(np.asarray(levels, float))
    support, chances = np.asarray(law.support, float), np.asarray(law.probabilities, float)
    # Tails too thin to see would squeeze the rest.
    first, last = np.searchsorted(chances.cumsum(), [1e-3, 1 - 1e-3])
    support, chances = support[first : last + 1], chances[first : last + 1]
    few = np.count_nonzero(chances) <= 60
    if few:
        points = support[chances > 0]
        width = 0.8 * max(
            np.diff(points).min(initial=np.ptp(points) / 20 or 1), np.ptp(points) / 200
        )
        bars = ax.bar(points, chances[chances > 0], width, alpha=0.6, label=label)
        colour = bars[0].get_facecolor()[:3]
    else:
        # Whole numbers of lattice points in each bin, or the bins would beat against the lattice.
        lattice = np.gcd.reduce(np.diff(np.flatnonzero(chances)))
        size, step = lattice * -(-len(chances) // (60 * lattice)), support[1] - support[0]
        masses = np.add.reduceat(chances, np.arange(0, len(chances), size))
        edges = support[0] + step * (size * np.arange(len(masses) + 1) - lattice / 2)
        colour = ax.stairs(
            masses / (size * step), edges, fill=True, alpha=0.5, label=label
        ).get_facecolor()[:3]
    places = np.asarray(law.quantile(marks))
    lines = [
        (place, "--", ", ".join(f"{100 * level:g}%" for level in marks[places == place]))
        for place in np.unique(places)
    ]
    lines += [] if cvar is None else [(float(law.cvar(cvar)), ":", f"CVaR {100 * cvar:g}%")]
    # Each further law on these axes writes its labels lower down, and upright ones seldom collide.
    height = 0.98 - 0.22 * len({text.get_color() for text in ax.texts})
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5}
    style = {"rotation": 90, "ha": "center", "va": "top", "fontsize": "small", "bbox": backing}
    for place, dashes, text in lines:
        ax.axvline(place, color=colour, linestyle=dashes, linewidth=1)
        ax.text(place, height, text, color=colour, transform=ax.get_xaxis_transform(), **style)
    ax.margins(y=0.25)
    return finished(ax, "return", "probability" if few else "density")
