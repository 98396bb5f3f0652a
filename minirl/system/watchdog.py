"""Noticing that this process has stalled: no env step and no update for `timeout_seconds`."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import psutil

TICK = 0.25  # seconds between two looks
STALLED = "stalled for longer than timeout_seconds, here:"


class Watchdog:
    """Only a process that minirl owns is ended. Any other may be a notebook, and is only told."""

    def __init__(self) -> None:
        self.heartbeats = self.waits = self.pauses = 0
        self.report_file: IO[str] | None = None  # where an owned process says why it ends
        self.heading = ""
        self.timeouts: list[float] = []  # of the blocks that are being watched, outermost first
        self.lock = threading.RLock()

    def own_this_process(self, report_file: IO[str], heading: str = "") -> None:
        self.report_file, self.heading = report_file, heading
        if sys.platform != "win32":
            signal.signal(signal.SIGTSTP, self._suspend)
            os.register_at_fork(after_in_child=self._disown)

    def heartbeat(self) -> None:
        self.heartbeats += 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For another process, which reports its own stall."""
        self.waits += 1
        try:
            yield
        finally:
            self.waits, self.heartbeats = self.waits - 1, self.heartbeats + 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that may take any time: the user's callback, or writing a checkpoint."""
        self.pauses += 1
        self._set_faulthandler()
        try:
            with self.waiting():
                yield
        finally:
            self.pauses -= 1
            self._set_faulthandler()

    @contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        finished = threading.Event()
        arguments = timeout, threading.get_ident(), finished
        thread = threading.Thread(target=self._watch, args=arguments, daemon=True)
        self.timeouts.append(timeout)
        self._set_faulthandler()
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            self.timeouts.remove(timeout)
            self._set_faulthandler()

    def _watch(self, timeout: float, watched: int, finished: threading.Event) -> None:
        """It counts ticks and not time, so that a suspended process has not stalled."""
        before, idle = None, 0.0
        while not finished.wait(TICK):
            self._set_faulthandler()
            progress = self.heartbeats, len(sys.modules)  # a large import can take many seconds
            idle = idle + TICK if progress == before and not self.waits else 0.0
            before = progress
            if idle - TICK <= timeout < idle:
                self._report("".join(traceback.format_stack(sys._current_frames()[watched])))

    def _report(self, stack: str) -> None:
        if self.report_file is None:
            print(f"minirl: the run has {STALLED}\n{stack}", file=sys.stderr, flush=True)
            return
        print(f"{self.heading}{STALLED}\n{stack}", file=self.report_file, flush=True)
        exit_at_once(1)

    def _set_faulthandler(self) -> None:
        """C code that keeps the interpreter's lock stalls the watching thread too, but not
        faulthandler's. That may happen before the next tick, so every change sets it at once."""
        if self.report_file is None:
            return
        with self.lock:
            if self.timeouts and not self.pauses:
                seconds = self.timeouts[-1] + 1
                faulthandler.dump_traceback_later(seconds, exit=True, file=self.report_file)
            else:
                faulthandler.cancel_dump_traceback_later()

    def _disown(self) -> None:
        self.report_file, self.lock = None, threading.RLock()

    def _suspend(self, *_: Any) -> None:
        """After Ctrl-Z, faulthandler's clock would run on."""
        with self.paused():
            psutil.Process().suspend()


def kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def exit_at_once(code: int) -> None:
    """Nothing can close the envs any more, so their simulators are killed too."""
    kill_descendants()
    os._exit(code)


WATCHDOG = Watchdog()
