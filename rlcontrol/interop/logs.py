"""Recorded transitions, checked and numbered."""

import dataclasses
import re
import unicodedata
from typing import Any

import numpy as np

from rlcontrol.core.labels import Labels
from rlcontrol.interop.log_files import (
    ALIASES,
    Columns,
    as_flags,
    as_rewards,
    distinct,
    read_columns,
)
from rlcontrol.sampling.rollouts import Episodes

_MISSING = {"", "nan", "None", "<NA>", "NaT", "NA", "N/A", "#N/A", "NULL", "NaN"}


@dataclasses.dataclass(frozen=True, repr=False)
class Log:
    """Recorded steps with numbered states and actions, as NumPy arrays with one entry per step.

    Attributes:
        next_states: `num_states` where the step terminated.
        times: The steps since the episode began; None if the log does not show its episodes.

    Example:
        >>> rl.read_log({"state": ["a"], "action": ["go"], "reward": [1], "next_state": ["a"]})
        Log(1 steps, 1 states, 1 actions)
    """

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    times: np.ndarray | None
    num_states: int
    num_actions: int
    labels: Labels
    has_episodes: bool = False

    def __repr__(self) -> str:
        return f"Log({len(self.states):,} steps, {self.num_states:,} states, {self.num_actions:,} actions)"

    @property
    def terminates(self) -> bool:
        return bool((self.next_states == self.num_states).any())

    @property
    def labels_with_end(self) -> Labels:
        """With a name for the state that is added if any step terminates."""
        names = self.labels.states
        if names is None or not self.terminates:
            return self.labels
        end = "(end)"
        while end in names:
            end = f"({end})"
        return Labels((*names, end), self.labels.actions)


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())


def _numbered(
    columns: Columns, roles: list[str], ignored: np.ndarray, ignore_case: bool | None
) -> tuple[np.ndarray, int, tuple | None]:
    """Numbers [roles, rows], how many there are, and their labels. `ignored` cells get -1."""
    found = [distinct(columns.cells[role]) for role in roles]
    used: dict[str, None] = {}
    for role, (texts, codes), skip in zip(roles, found, ignored, strict=True):
        columns.refuse(
            role,
            np.array([text in _MISSING for text in texts])[codes] & ~skip,
            "That stands for a missing value; drop the row, or use another label.",
        )
        used |= dict.fromkeys(texts[code] for code in np.unique(codes[~skip]))
    names: dict[str, Any] = {text: text for text in used}
    whole = {text: re.fullmatch(r"\+?(0|-?[1-9]\d*)([.,]0{1,2})?", text) for text in used}
    if all(whole.values()):
        names = {text: int(match[1]) for text, match in whole.items() if match}
    elif ignore_case is not False:
        first: dict[str, str] = {}
        names = {text: first.setdefault(_folded(text), text) for text in used}
        if ignore_case is None and (
            twin := next((text for text in used if names[text] != text), None)
        ):
            raise ValueError(
                f"The {roles[0]}s {names[twin]!r} and {twin!r} differ only in letter case or "
                "form. "
                f"Pass ignore_case=True if they are the same, or False if not."
            )
    labels = sorted(set(names.values()))
    # Numbers are kept, so that they match a model's, unless they are mostly gaps.
    if all(whole.values()) and labels[0] >= 0 and labels[-1] < 1000 + 10 * len(labels):
        order, count, labels = {label: label for label in labels}, labels[-1] + 1, None
    else:
        order = {label: i for i, label in enumerate(labels)}
        count = len(labels)
        labels = tuple(labels)
    numbers = [
        np.array([order.get(names.get(text), -1) for text in texts])[codes]
        for texts, codes in found
    ]
    return np.where(ignored, -1, numbers), count, labels


def read_log(
    source: Any,
    *,
    decimal: str | None = None,
    ignore_case: bool | None = None,
    encoding: str = "utf-8-sig",
    **columns: Any,
) -> Log:
    """Read recorded steps, one per row, from a CSV file, a DataFrame, a dict of arrays or `Episodes`.

    The columns are `state`, `action`, `reward` and `next_state`, and optionally `terminated`,
    `truncated` and `episode`. Whole numbers are kept as they are, and text labels are sorted.

    Args:
        decimal: "." or ",", if the rewards leave that open.
        ignore_case: Whether labels that differ only in letter case are the same.
        columns: Other names for the columns, as in `reward="profit"`.

    Example:
        >>> steps = {"state": [0, 1], "action": [0, 0], "pay": [2, 3], "next_state": [1, 0]}
        >>> rl.read_log(steps, reward="pay").rewards.tolist()
        [2.0, 3.0]
    """
    if isinstance(source, Log):
        if columns or decimal or ignore_case is not None:
            raise ValueError(
                "This log has been read already, so options for reading have no effect."
            )
        return source
    if unknown := set(columns) - set(ALIASES):
        raise ValueError(
            f"There is no option {min(unknown)}=. The columns are {', '.join(ALIASES)}."
        )
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", got {decimal!r}.')
    table = read_columns(
        _steps_of(source) if isinstance(source, Episodes) else source, columns, encoding
    )
    if "next_state" not in table.cells:
        raise ValueError("The log has no column 'next_state'. Name it with next_state=.")
    if not len(table.lines):
        raise ValueError("The log has no rows.")
    rewards, terminated = as_rewards(table, decimal), as_flags(table, "terminated")
    if terminated.any() and not (kept := ~_padding(table, rewards, terminated)).all():
        cells = {role: column[kept] for role, column in table.cells.items()}
        table = table._replace(cells=cells, lines=table.lines[kept])
        rewards, terminated = rewards[kept], terminated[kept]
    none = np.zeros_like(terminated)
    (states, moved), count, state_labels = _numbered(
        table, ["state", "next_state"], np.stack([none, terminated]), ignore_case
    )
    (actions,), choices, action_labels = _numbered(table, ["action"], none[None], ignore_case)
    moved = np.where(terminated, count, moved)
    order, times = _episodes(
        table, states, moved, terminated | as_flags(table, "truncated"), ignore_case
    )
    return Log(
        states[order],
        actions[order],
        rewards[order],
        moved[order],
        times,
        count,
        choices,
        Labels(state_labels, action_labels),
        "episode" in table.cells,
    )


def _steps_of(seen: Episodes) -> dict[str, np.ndarray]:
    if seen.states.ndim != 2:
        raise ValueError("A log needs one set of episodes, with states that are single numbers.")
    steps = {
        "episode": np.indices(seen.actions.shape)[0],
        "state": np.asarray(seen.states)[:, :-1],
        "action": seen.actions,
        "reward": seen.rewards,
        "next_state": np.asarray(seen.states)[:, 1:],
        "terminated": seen.terminated,
    }
    return {role: np.ravel(column) for role, column in steps.items()}


def _padding(table: Columns, rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """The rows that only fill up an episode which has ended. They would count as new episodes."""
    (texts, codes), (others, later) = (distinct(table.cells[x]) for x in ("state", "next_state"))
    numbers = np.unique(texts + others, return_inverse=True)[1]
    here, there = numbers[codes], numbers[len(texts) + later]
    active = (here != there) | (rewards != 0)
    if "episode" not in table.cells:
        busy = np.bincount(here, active | ~terminated) > 0
        return ~busy[here] & np.append(False, terminated[:-1] & (there[:-1] == here[1:]))
    names, codes = distinct(table.cells["episode"])
    rows, ends = np.arange(len(codes)), np.full(len(names), len(codes))
    np.minimum.at(ends, codes[terminated], rows[terminated])
    after = rows > ends[codes]
    table.refuse(
        "episode",
        after & active,
        "That episode has terminated, and this row still moves or pays. Give each episode an id "
        "of its own, and sort its rows by time.",
    )
    return after


def _episodes(
    table: Columns,
    states: np.ndarray,
    moved: np.ndarray,
    ends: np.ndarray,
    ignore_case: bool | None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """An order with each episode's rows together, and their times if the rows join up."""
    order = np.arange(len(states))
    ends = ends.copy()
    if "episode" in table.cells:
        (episodes,), _, _ = _numbered(
            table, ["episode"], np.zeros((1, len(order)), bool), ignore_case
        )
        order = np.argsort(episodes, kind="stable")
        ends = ends[order] | np.append(np.diff(episodes[order]) != 0, True)
    if (~ends[:-1] & (moved[order][:-1] != states[order][1:])).any():
        return order, None
    rows = np.arange(len(order))
    return order, rows - np.maximum.accumulate(np.where(np.append(True, ends[:-1]), rows, 0))
