"""A progress bar that appears only where someone is watching."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def progress_bar(total: int, unit: str, show: bool | None) -> Iterator[Callable[[int], Any]]:
    """Yield a function that adds to the work done.

    By default the bar shows in a terminal or a notebook, once a second has passed.
    """
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if show is None else show):
        yield lambda _: None
        return
    with warnings.catch_warnings():
        # Without ipywidgets, tqdm warns and draws a text bar, which is all that is needed.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    with tqdm(total=total, unit=unit, delay=0 if show else 1, leave=bool(show)) as bar:
        yield bar.update
