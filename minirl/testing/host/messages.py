"""What passes between pytest and the process that hosts the adapter.

That may have another Python, numpy and Gymnasium, which cannot read each other's pickles. So their
objects travel as plain data, and are built anew on arrival.
"""

from __future__ import annotations

import io
import pickle
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

ADAPTER = 0  # the adapter's own number among the host's objects
ACCIDENT = "accident"  # among the kinds of an exception that no `raise` or `assert` made


class Call(NamedTuple):
    target: int  # the number of an object in the host; calling "close" also forgets it
    name: str
    args: tuple[Any, ...] | None  # None reads the attribute instead of calling it
    keep_as: int | None = None  # leave the result in the host, under this number


class Reply(NamedTuple):
    outcome: Literal["returned", "missing", "unsupported", "raised"]
    value: Any = None  # when raised: (the exception's class names, its message, its traceback)
    changed_args: bool = False


# For each kind of space, the attributes that its constructor takes.
SPACES: dict[type, tuple[str, ...]] = {
    spaces.Box: ("low", "high", "dtype"),
    spaces.Discrete: ("n", "start"),
    spaces.MultiDiscrete: ("nvec", "start", "dtype"),
    spaces.MultiBinary: ("n",),
    spaces.Tuple: ("spaces",),
}


def pack(message: object) -> bytes:
    """For `pickle.loads` at the other end."""
    _Packer(file := io.BytesIO(), protocol=4).dump(message)
    return file.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, (np.ndarray, np.generic)) and thing.dtype.kind in "biuf":
            data = thing.tobytes(), thing.dtype.str, thing.shape
            return _array, (*data, isinstance(thing, np.generic))
        if isinstance(thing, np.dtype):
            return np.dtype, (thing.str,)
        if isinstance(thing, Path):
            return _path, (str(thing),)
        if type(thing) is spaces.Dict:  # as pairs, which keep their order
            return spaces.Dict, (list(thing.spaces.items()),)
        if names := SPACES.get(type(thing)):
            return _space, (type(thing), {name: getattr(thing, name) for name in names})
        return NotImplemented


def _array(data: bytes, dtype: str, shape: tuple[int, ...], is_scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if is_scalar else array


def _path(text: str) -> Path:
    return Path(text)


def _space(kind: type, arguments: dict[str, Any]) -> Any:
    return kind(**arguments)
