"""Runs a notebook's code cells in order: `python notebook.py train.ipynb`.

It runs in the notebook's own Python, from 3.9 on, and so imports nothing else of minirl.
"""

from __future__ import annotations

import ast
import json
import linecache
import os
import re
import sys

CELL = ", cell "  # between a notebook's path and a cell's number, in place of a file's name
MAGIC = re.compile(r"^(\s*)(?:[\w, ]+=\s*)?[%!].*|^(\s*)[\w.?]*\?\s*$", re.MULTILINE)
RUN_THEIR_CELL = ("%%time", "%%capture", "%%prun")


def read_cells(path: str) -> list[str]:
    """The code cells as plain Python. Magics and shell commands become `pass`."""
    with open(path, "rb") as file:
        cells = json.load(file)["cells"]
    return [_as_python("".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]


def _as_python(source: str) -> str:
    if source.lstrip().startswith("%%") and not source.lstrip().startswith(RUN_THEIR_CELL):
        return ""
    try:
        ast.parse(source)
    except SyntaxError:
        return MAGIC.sub(lambda line: f"{line[1] or line[2] or ''}pass", source)
    return source


def run(path: str) -> None:
    """As Jupyter does: in the notebook's folder, and with all cells in one module."""
    cells, main = read_cells(path), type(sys)("__main__")
    os.chdir(os.path.dirname(path))
    sys.path[0], sys.argv[:] = os.getcwd(), [path, *sys.argv[2:]]
    sys.modules["__main__"], vars(main)["display"] = main, print
    for number, source in enumerate(cells, 1):
        name = f"{path}{CELL}{number}"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec", dont_inherit=True), vars(main))


if __name__ == "__main__":
    run(os.path.abspath(sys.argv[1]))
