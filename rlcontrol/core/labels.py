"""Names for states and actions."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from rlcontrol.core.arrays import is_traced

Names = tuple[str | int, ...] | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Labels:
    states: Names = None
    actions: Names = None

    @classmethod
    def given(cls, states: Any, actions: Any, shape: tuple[int, ...]) -> "Labels":
        return cls(
            _names("state_labels", states, shape[0]), _names("action_labels", actions, shape[1])
        )

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.states, self.actions))

    def __hash__(self) -> int:
        # Every compiled call hashes its static arguments, and there may be millions of names.
        return self._hash

    def name(self, kind: str, index: int) -> str | int:
        """The label of a "state" or an "action", or its number if it has none."""
        names = {"state": self.states, "action": self.actions}.get(kind)
        return names[index] if names and 0 <= index < len(names) else index

    def describe(self, kind: str, index: Any) -> Any:
        """The number, and the label beside it."""
        name = self.name(kind, index)
        return index if name is index or name == index else f"{index} ({name!r})"


def _names(argument: str, names: Any, count: int) -> Names:
    if names is None:
        return None
    names = tuple(int(name) if isinstance(name, int | np.integer) else str(name) for name in names)
    if len(names) != count:
        raise ValueError(f"{argument} must have {count} entries, got {len(names)}.")
    name, times = collections.Counter(names).most_common(1)[0]
    if times > 1:
        raise ValueError(f"{argument} holds {name!r} {times} times; each must be distinct.")
    return names


def labels_in(tree: PyTree) -> Labels:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Labels))
    return next((node for node in nodes if isinstance(node, Labels) and node != Labels()), Labels())


def brief(value: Any, digits: int = 6) -> str:
    """A number, a few of them, or else their shape."""
    if value is None or is_traced(value) or np.size(value) > 4:
        return "None" if value is None else f"array{list(np.shape(value))}"
    array = np.asarray(value)
    digits = min(digits, 7) if array.dtype == np.float32 else digits
    return np.array2string(
        array, separator=", ", formatter={"all": lambda x: f"{x:.{digits}g}"}
    ).replace("\n", "")


def summary(item: Any, *parts: str, **numbers: Any) -> str:
    """`Name(parts, name=number)`, without what is None."""
    named = [f"{name}={brief(x)}" for name, x in numbers.items() if x is not None]
    return f"{type(item).__name__}({', '.join([*parts, *named])})"


def state_table(labels: Labels, columns: dict[str, Any], shown: Any = None) -> str:
    """Text with a row for each state (that is `shown`), or for the first and last few.

    The column "action" holds a policy; of probabilities, it shows the likeliest action.
    """
    columns = {name: np.asarray(column) for name, column in columns.items() if column is not None}
    states = (
        range(len(next(iter(columns.values()))))
        if shown is None
        else np.flatnonzero(shown).tolist()
    )

    def cell(name: str, entry: np.ndarray) -> str:
        if name != "action":
            return f"{entry:.6g}"
        if entry.ndim:
            return f"{labels.name('action', int(entry.argmax()))} ({entry.max():.0%})"
        return str(labels.name("action", int(entry)))

    rows = [["state", *columns]]
    for state in states if len(states) <= 12 else [*states[:6], None, *states[-3:]]:
        if state is None:
            rows.append(["..."] * len(rows[0]))
        else:
            rows.append(
                [
                    str(labels.name("state", state)),
                    *(cell(name, x[state]) for name, x in columns.items()),
                ]
            )
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.rjust, row, widths)) for row in rows)
