"""Everything that the recorder changes in a process, in the order in which it does."""

from __future__ import annotations

import gc
import sys
from importlib import import_module
from typing import Any

from . import imports, journal, records, takeover, trackers
from .guard import programs, redirects, renames


def install() -> None:
    (renames if journal.ORDERS.guard == "overlay" else redirects).install()
    if journal.ORDERS.guard == "copy":
        programs.install()
    trackers.install()
    takeover.install(journal.ORDERS.env)
    imports.after_import("torch", _watch_torch)
    for name in "jax", "tensorflow":
        imports.after_import(name, lambda module: journal.remark("framework", module.__name__))
    journal.write(records.Started())
    if sys.platform == "win32" and sys.version_info < (3, 10):
        text = "before Python 3.10, processes on Windows share no fine clock"
        journal.obstacle(text, "Run the script on Python 3.10 or newer.")


def _watch_torch(torch: Any) -> None:
    journal.remark("framework", "torch")
    if torch.__version__ < "2.2":  # which has no gradient at an edge of the graph
        journal.refuse(f"torch {torch.__version__} is too old", "Run it on torch 2.2 or newer.")
    gc.freeze()  # torch's own objects stay for good, and need not be searched again and again
    for name in "eager", "precision", "distributions", "watcher":
        import_module(f"{__package__}.{name}").install()
