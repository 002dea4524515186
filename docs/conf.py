"""Sphinx settings: `sphinx-build -W docs docs/_build`."""

import re
from typing import Any

project = "rlcontrol"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
exclude_patterns = ["_build"]
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
napoleon_use_ivar = True


def _plain_bars(app: Any, kind: str, name: str, item: Any, options: Any, lines: list[str]) -> None:
    """Docstrings write |x| for a size, which reST would take for a substitution."""
    lines[:] = [re.sub(r"`[^`]*`|\|", lambda m: r"\|" if m[0] == "|" else m[0], x) for x in lines]


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", _plain_bars)
