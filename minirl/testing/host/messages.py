"""What passes between pytest and the process that hosts the adapter."""

from typing import Any, Literal, NamedTuple

ADAPTER = 0  # the adapter's own number among the host's objects


class Call(NamedTuple):
    target: int  # the number of an object in the host; calling "close" also forgets it
    name: str
    args: tuple[Any, ...] | None  # None reads the attribute instead of calling it
    keep_as: int | None = None  # leave the result in the host, under this number


class Reply(NamedTuple):
    outcome: Literal["returned", "missing", "unsupported", "raised"]
    value: Any = None  # when raised: (the exception's class names, its message, its traceback)
    changed_args: bool = False
