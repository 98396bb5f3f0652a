"""Sends this process's records to the audit."""

from __future__ import annotations

import json
import os
import pickle
import sys
import threading
import time
from functools import cache
from multiprocessing.connection import Client
from types import FrameType
from typing import Any, NoReturn

from .guard.shadows import Shadows
from .records import VARIABLE, Orders, Remark, Site

ORDERS = Orders(**json.loads(os.environ[VARIABLE]))
SHADOWS = Shadows(ORDERS.scratch, ORDERS.read_only)
_original = cache(SHADOWS.original)
_handed_out, _numbering = [0], threading.Lock()


@cache
def _line_to_audit(pid: int) -> tuple[Any, threading.Lock]:
    """A forked process has another pid, and so opens a line of its own."""
    return Client(ORDERS.address), threading.Lock()


def numbers(count: int = 1) -> int:
    """The first of `count` new numbers."""
    with _numbering:
        first, _handed_out[0] = _handed_out[0], _handed_out[0] + count
    return (os.getpid() << 32) + first


def now() -> int:
    """Nanoseconds, alike in all processes. Before Python 3.10, `perf_counter` is not on macOS."""
    if sys.platform == "win32":
        return time.perf_counter_ns()
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)


def write(record: tuple[Any, ...]) -> None:
    """Blocks while the audit is behind, so that the script does no work that nobody will read."""
    message = pickle.dumps((threading.get_native_id(), now(), record), protocol=4)
    try:
        connection, lock = _line_to_audit(os.getpid())
        with lock:
            connection.send_bytes(message)
    except OSError:  # the audit is gone, and nobody else would end this process
        os._exit(1)


@cache
def remark(topic: str, text: str, site: Site | None = None, fix: str = "") -> None:
    """Each is sent once."""
    write(Remark(topic, text, site, fix))


def obstacle(text: str, fix: str) -> None:
    remark("obstacle", text, fix=fix)


def refuse(text: str, fix: str) -> NoReturn:
    """For an obstacle that the script cannot go on from."""
    obstacle(text, fix)
    raise RuntimeError(f"minirl audit cannot read this script: {text}")


def caller() -> tuple[Site, str | None]:
    """The script's line that is running, and the function of torch's that it called, if any."""
    frame, called = sys._getframe(1), None
    while frame.f_back:
        package = _package_of(frame.f_globals.get("__name__", ""))
        if package == "torch":
            called = frame.f_code.co_name
        elif package not in (__package__, "numpy", "gym", "gymnasium"):
            break
        frame = frame.f_back
    return site_of(frame), called


@cache
def _package_of(module: str) -> str:
    return module.partition(".")[0]


def site_of(frame: FrameType) -> Site:
    return Site(_original(frame.f_code.co_filename), frame.f_lineno)


def is_told(file: str) -> bool:
    """The audit tells all processes something by making a file."""
    return os.access(os.path.join(ORDERS.scratch, file), os.F_OK)
