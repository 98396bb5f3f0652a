"""A line of the user's script, as a report shows it."""

import linecache
from contextlib import suppress
from pathlib import Path

from minirl.audit.notebook import CELL, read_cells
from minirl.audit.recorder.records import Site

WIDTH = 200


def where(site: Site) -> str:
    file, here = Path(site.file), Path.cwd()
    shown = file.relative_to(here) if file.is_relative_to(here) else file
    return f"{shown}, line {site.line}" if f".ipynb{CELL}" in site.file else f"{shown}:{site.line}"


def text_of(site: Site) -> str:
    """Nothing, if its file is gone."""
    linecache.checkcache(site.file)
    text, (path, _, cell) = linecache.getline(site.file, site.line), site.file.rpartition(CELL)
    if path.endswith(".ipynb"):
        with suppress(OSError):
            text = read_cells(path)[int(cell) - 1].split("\n")[site.line - 1]
    return "".join(filter(str.isprintable, text.strip()))[:WIDTH]
