"""Ctrl-C and SIGTERM. The first asks the run to save and stop, and a second ends it at once.

They are always handled and never ignored, since a simulator that an env starts would inherit that.
"""

import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

from minirl.errors import Aborted
from minirl.system.watchdog import exit_at_once

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
DEBOUNCE_SECONDS = 0.1  # `timeout` and some launchers deliver one signal twice
UNWINDING_SECONDS = 3

_replaced: list[dict[signal.Signals, Any]] = []  # the handlers from before ours, oldest first
_requests: list[Any] = []  # of the runs in this process


@contextmanager
def handling_stop_signals(handler: Any) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM in this block, except off the main thread, where Python cannot."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    _replaced.append(previous)
    try:
        yield
    finally:
        _replaced.pop()
        _install(previous)


@contextmanager
def noting_signals() -> Iterator[Any]:
    """Yields a shared number, which a signal to any process of the run sets."""
    request, first = multiprocessing.RawValue(ctypes.c_int, 0), None

    def note(number: int, frame: object) -> None:
        nonlocal first
        first, request.value = first or time.monotonic(), number
        if time.monotonic() > first + DEBOUNCE_SECONDS:
            raise Aborted(number)

    _requests.append(request)
    try:
        with handling_stop_signals(note):
            yield request
    finally:
        _requests.remove(request)


def current_request() -> Any:
    return _requests[-1] if _requests else None


def pass_signals_to(request: Any) -> None:
    """In a child, for the rest of its life. The run saves first, and then ends its children."""

    def note(number: int, frame: object) -> None:
        if request is not None:
            request.value = number

    _requests.append(request)
    _replaced.append({number: signal.signal(number, note) for number in STOP_SIGNALS})
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def postponing_signals() -> Iterator[None]:
    """While a child is spawned. It inherits the delay, until it calls `pass_signals_to`."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # starting it would end the delay
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _abort(number: int, frame: object) -> None:
    raise Aborted(number)


def exit_on_a_second_signal() -> None:
    """For a process that minirl owns. Python's handlers wait for C code, and this does not."""
    # Before the run begins, one is enough. An exception lets the envs be closed.
    _replaced.append({number: signal.signal(number, _abort) for number in STOP_SIGNALS})
    heard, told = socket.socketpair()
    told.setblocking(False)
    signal.set_wakeup_fd(told.detach())

    def next_signal() -> int:
        while (number := heard.recv(1)[0]) not in STOP_SIGNALS:
            pass
        return number

    def listen() -> None:
        number, first = next_signal(), time.monotonic()
        while time.monotonic() < first + DEBOUNCE_SECONDS:
            number = next_signal()
        time.sleep(UNWINDING_SECONDS)
        exit_at_once(128 + number)

    threading.Thread(target=listen, daemon=True).start()


def _install(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def _leave_forks_alone() -> None:
    """A simulator that is forked would keep our handlers, and `terminate()` would not end it."""
    if _replaced:
        _install(_replaced[0])
        signal.set_wakeup_fd(-1)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_forks_alone)
