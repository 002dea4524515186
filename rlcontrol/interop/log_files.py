"""Reading the columns of a log from a CSV file, a DataFrame or a mapping of arrays."""

import csv
import io
import operator
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ALIASES = {
    "state": ("state", "s", "obs", "observation"),
    "action": ("action", "a"),
    "reward": ("reward", "r"),
    "next_state": ("next_state", "next_obs", "next_observation", "new_state", "s_next", "next_s"),
    "terminated": (
        "terminated",
        "done",
        "terminal",
        "ended",
        "end",
        "finished",
        "is_done",
        "is_terminal",
    ),
    "truncated": ("truncated",),
    "episode": ("episode", "episode_id"),
}
REQUIRED = ("state", "action", "reward")
_TRUE = {"1", "1.0", "1,0", "true", "t", "yes", "y"}
_FALSE = {"0", "0.0", "0,0", "false", "f", "no", "n"}


class Columns(NamedTuple):
    """The columns by role, and what to call a row in a message."""

    cells: dict[str, np.ndarray]
    lines: np.ndarray
    unit: str
    separator: str | None = None

    def refuse(self, role: str, wrong: np.ndarray, rule: str) -> None:
        if wrong.any():
            row = wrong.argmax()
            raise ValueError(
                f"{self.unit} {self.lines[row]}: {role} is {str(self.cells[role][row]).strip()!r}. {rule}"
            )


def _key(name: Any) -> str:
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def _places(header: list[Any], names: dict[str, Any]) -> dict[str, list[int]]:
    keys = [_key(name) for name in header]
    wanted = {role: [names[role]] if role in names else ALIASES[role] for role in ALIASES}
    named = {_key(name) for name in names.values()}
    wanted = {
        role: {_key(x) for x in found} - (set() if role in names else named)
        for role, found in wanted.items()
    }
    return {
        role: [i for i, key in enumerate(keys) if key in found] for role, found in wanted.items()
    }


def _chosen(header: list[Any], names: dict[str, Any]) -> dict[str, int]:
    places = _places(header, names)
    for role, found in places.items():
        if len(found) > 1:
            raise ValueError(
                f"The columns {[header[i] for i in found]} could each be {role}. Choose one with "
                f"{role}=, or rename the others."
            )
        if not found and (role in REQUIRED or role in names):
            raise ValueError(
                f"The log has no column {names.get(role, role)!r} among "
                f"{[str(x) for x in header][:20]}. Name it with {role}=."
            )
    return {role: found[0] for role, found in places.items() if found}


def read_columns(source: Any, names: dict[str, Any], encoding: str) -> Columns:
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), names, encoding)
    header = (
        list(source.keys())
        if hasattr(source, "keys")
        else getattr(getattr(source, "dtype", None), "names", None)
    )
    if header is None:
        raise ValueError(
            "A log is a CSV file's path, a DataFrame, a dict of columns or Episodes; got a "
            f"{type(source).__name__}."
        )
    cells = {
        role: np.asarray(source[header[i]]) for role, i in _chosen(list(header), names).items()
    }
    if len({x.shape for x in cells.values()}) > 1 or cells["state"].ndim != 1:
        raise ValueError(
            "Columns must be flat and equally long, got shapes "
            f"{ {role: x.shape for role, x in cells.items()} }."
        )
    return Columns(cells, np.arange(len(cells["state"])), "Row")


def _read_file(path: Path, names: dict[str, Any], encoding: str) -> Columns:
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as CSV in UTF-8, or pass encoding=, such as "
            "'utf-16' or 'cp1252'."
        ) from error

    def matches(cells: list[str]) -> int:
        return sum(map(bool, _places(cells, names).values()))

    # The header is the line that names the most columns, whatever comes above it.
    lines = io.StringIO(text).readlines()
    options = [
        (next(csv.reader([line[:10_000]], delimiter=mark, skipinitialspace=True), []), number, mark)
        for number, line in enumerate(lines[:50])
        for mark in ",;\t|"
    ]
    header, above, mark = max(
        options, key=lambda x: (matches(x[0]), len(x[0]) > 2), default=([], 0, ",")
    )
    places = _chosen([name.strip() for name in header], names)
    reader = csv.reader(lines[above + 1 :], delimiter=mark, skipinitialspace=True, strict=True)
    # One flat list, since millions of small ones keep the garbage collector busy.
    kept, numbers, pick = [], [], operator.itemgetter(*places.values())
    last = max(places.values())
    try:
        for cells in reader:
            if not "".join(cells).strip() or cells == header:
                continue
            if len(cells) <= last or "".join(cells[len(header) :]).strip():
                raise csv.Error(
                    f"it has {len(cells)} cells, and the header {len(header)}. A cell that holds "
                    f"{mark!r} needs quotes"
                )
            kept.extend(pick(cells))
            numbers.append(above + 1 + reader.line_num)
    except csv.Error as error:
        raise ValueError(f"Line {above + 1 + reader.line_num} of {path}: {error}.") from None
    table = np.array(kept, object).reshape(len(numbers), len(places))
    return Columns(dict(zip(places, table.T, strict=True)), np.array(numbers), "Line", mark)


def distinct(cells: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The distinct cells as text, in order of appearance, and which of them each cell is."""
    found: dict[Any, int] = {}
    if cells.dtype == object:
        codes = np.array([found.setdefault(str(x), len(found)) for x in cells], int)
        return [text.strip() for text in found], codes
    values, codes = np.unique(cells, return_inverse=True)
    return [str(x).strip() for x in values], codes


def as_flags(columns: Columns, role: str) -> np.ndarray:
    if role not in columns.cells:
        return np.zeros(len(columns.lines), bool)
    texts, codes = distinct(columns.cells[role])
    true, false = (
        np.array([text.casefold() in words for text in texts])[codes] for words in (_TRUE, _FALSE)
    )
    columns.refuse(role, ~true & ~false, "It must be true or false, yes or no, or 1 or 0.")
    return true


def as_rewards(columns: Columns, decimal: str | None) -> np.ndarray:
    cells = columns.cells["reward"]
    if cells.dtype.kind not in "biuf":
        texts, codes = distinct(cells)
        texts = [text.replace("−", "-") for text in texts]
        decimal = decimal or _decimal_mark(columns, texts, codes)
        cells = np.array([_number(text, decimal) for text in texts])[codes]
    rule = "It must be a finite number" + (
        f", with {decimal!r} as the decimal mark." if decimal else "."
    )
    columns.refuse("reward", ~np.isfinite(cells), rule)
    return cells.astype(np.float64)


def _number(text: str, decimal: str) -> float:
    point, group = re.escape(decimal), r"[.\s]" if decimal == "," else r"[,\s]"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+({point}\d*)?", text):
        text = re.sub(group, "", text)
    if re.fullmatch(rf"[+-]?(\d+({point}\d*)?|{point}\d+)([eE][+-]?\d+)?", text):
        return float(text.replace(decimal, "."))
    return np.nan


def _decimal_mark(columns: Columns, texts: list[str], codes: np.ndarray) -> str:
    """The mark under which more of the rewards are numbers. 1,234 is one under both."""
    point, comma = (np.array([_number(text, mark) for text in texts]) for mark in ".,")
    if np.isnan(point).sum() != np.isnan(comma).sum():
        return "," if np.isnan(point).sum() > np.isnan(comma).sum() else "."
    differs = np.abs(point - comma) > 0
    # Where commas separate cells, a point is a decimal point.
    if columns.separator == ",":
        differs &= np.array(["," in text for text in texts])
    columns.refuse(
        "reward",
        differs[codes],
        'That may be a fraction or a number of thousands. Pass decimal="." or decimal=",".',
    )
    return "."
