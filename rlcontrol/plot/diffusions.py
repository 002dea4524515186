"""Pictures of paths and feedback laws in continuous time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlcontrol.continuous import Gaussian, SamplePaths
from rlcontrol.plot.canvas import Axes, banded, canvas, entry, finished


def paths(
    seen: SamplePaths,
    *,
    state: int = 0,
    action: int | None = None,
    count: int = 10,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw `count` paths, and the mean of all in a band from the 10% to the 90% point.

    Args:
        seen: From `continuous.simulate`, or a `Recording`.
        state: The entry of the state to draw.
        action: The entry of the action to draw instead.

    Example:
        >>> merton = rl.continuous.examples.merton()
        >>> rl.plot.paths(rl.continuous.simulate(merton.problem, merton.policy, key=jax.random.key(0)))
        <Axes: xlabel='time', ylabel='state'>
    """
    if np.ndim(getattr(seen, "states", ())) != 3 or not hasattr(seen, "times"):
        raise ValueError("This draws one result of continuous.simulate, or one Recording.")
    name, index, table = (
        ("state", state, seen.states) if action is None else ("action", action, seen.actions)
    )
    rows = np.asarray(table[..., entry(name, index, table.shape[-1])])
    times, ax = np.asarray(seen.times)[: rows.shape[1]], canvas(ax)
    colour = banded(ax, times, rows, label)
    ax.plot(times, rows[:count].T, color=colour, linewidth=0.5, alpha=0.5)
    return finished(ax, "time", name if table.shape[-1] == 1 else f"{name}[{index}]")


def feedback(
    result: Any,
    states: Any,
    *,
    times: float | Sequence[float] = 0.0,
    action: int = 0,
    exact: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the action against the state. A learned Gaussian gets a band of one standard deviation.

    Args:
        result: A result that has `policy(t, x)`, or such a function.
        states: [n], or [n, d] along a line; the first entry that varies is the horizontal axis.
        times: One curve is drawn for each.
        action: The entry of the action to draw.
        exact: Another result or function, drawn dashed.

    Example:
        >>> rl.plot.feedback(lambda t, x: -x / (1 + t), jnp.linspace(-1, 1, 50), times=[0, 1])
        <Axes: xlabel='state', ylabel='action'>
    """
    points = np.asarray(states, float)
    if points.ndim not in (1, 2) or len(points) < 2:
        raise ValueError(f"states must be [n] or [n, d], with n ≥ 2; got shape {points.shape}.")
    points, ax, moments = points.reshape(len(points), -1), canvas(ax), np.atleast_1d(times)
    along = int(np.argmax(np.ptp(points, axis=0) > 0))

    def curve(source: Any, t: float) -> np.ndarray:
        policy = getattr(source, "policy", source)
        if not callable(policy):
            raise ValueError(
                f"result and exact must each be a function policy(t, x), or have one; got a "
                f"{type(source).__name__}. For a table, see plot.policy."
            )
        found = jax.vmap(lambda x: jnp.ravel(jnp.asarray(policy(t, x))))(points)
        return np.asarray(found[:, entry("action", action, found.shape[1])])

    for t in map(float, moments):
        parts = [label] * bool(label) + [f"t = {t:g}"] * (len(moments) > 1)
        (line,) = ax.plot(
            points[:, along], curve(result, t), label=", ".join(map(str, parts)) or None
        )
        law = result.distribution(t, points[0]) if hasattr(result, "distribution") else None
        if isinstance(law, Gaussian):
            low, high = (curve(lambda t, x, n=n: _off_centre(result, t, x, n), t) for n in (-1, 1))
            ax.fill_between(
                points[:, along], low, high, color=line.get_color(), alpha=0.2, linewidth=0
            )
        if exact is not None:
            ax.plot(points[:, along], curve(exact, t), "k--", linewidth=1, label="exact")
    return finished(ax, "state" if points.shape[1] == 1 else f"state[{along}]", "action")


def _off_centre(result: Any, t: float, x: Any, deviations: int) -> Any:
    law = result.distribution(t, x)
    return law.action(law.mean + deviations * jnp.sqrt(jnp.diagonal(law.covariance)))
