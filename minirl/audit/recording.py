"""Writes what the judges are given to a file, from which it can be judged again anywhere."""

import lzma
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from minirl.audit.recorder import records
from minirl.audit.table.world import World

RECORD_TYPES = [
    kind
    for kind in vars(records).values()
    if hasattr(kind, "_fields") and kind is not records.Orders
]
LOADABLE = {kind.__name__: kind for kind in (*RECORD_TYPES, np.ndarray, bool, int, float)}


def save(world: World, path: Path) -> None:
    """Of a source file's path, only the name is kept."""
    with lzma.open(path, "wb") as file:
        _Pickler(file, protocol=5).dump((world.in_order, world.finished))


def load(path: Path) -> World:
    with lzma.open(path) as file:
        return World(*_Unpickler(file).load())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """numpy's own pickles name private modules, which move between its versions."""
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        if isinstance(value, records.Site):
            return records.Site, (Path(value.file).name, value.line)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Only data, so that opening a recording runs no code."""
        if name not in LOADABLE:
            raise pickle.UnpicklingError(f"{module}.{name} is no part of a recording")
        return LOADABLE[name]
