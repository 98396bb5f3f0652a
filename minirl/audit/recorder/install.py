"""Everything that the recorder changes in a process, in the order in which it does."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from . import sandbox


def install() -> None:
    sandbox.install()  # first, since some modules keep the file functions that they find
    from . import imports, journal, records, takeover, trackers

    trackers.install()
    takeover.install(journal.ORDERS.env)
    imports.after_import("torch", _watch_torch)
    journal.write(records.Started())


def _watch_torch(torch: Any) -> None:
    import_module(f"{__package__}.watcher").install()
