"""Child processes that report their own failures and never outlive their parent."""

import faulthandler
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from minirl.errors import MinirlError, SettingsError, TrainingError, warn
from minirl.system import signals
from minirl.system.usercode import pickled
from minirl.system.watchdog import STALLED, TICK, WATCHDOG, exit_at_once

CONTEXT = multiprocessing.get_context("spawn")  # the one method that works everywhere, CUDA too
STARTUP_SECONDS = 300  # starting a process may take longer than the user allows for a stall
CLOSING_SECONDS = 10  # for a child to close its envs
OWNER = "MINIRL_OWNER"  # in the environment of whatever a child starts, to find it by


def wait_for(handles: Sequence[Any], timeout: float | None = None) -> list[Any]:
    """The connections and sentinels that are ready, or none once `timeout` is over.

    On Windows, Ctrl-C makes `wait` raise, and a notebook's Stop button does not wake it at all.
    """
    ready, waited = list[Any](), 0.0
    with WATCHDOG.waiting():
        while not ready and (timeout is None or waited < timeout):
            with suppress(InterruptedError):
                ready = wait(handles, TICK)
            waited += TICK
    return ready


class Parent:
    """The child's end of the line."""

    def __init__(self, connection: Any, stack_file: Any) -> None:
        self.connection = connection
        WATCHDOG.own_this_process(stack_file)

    def send(self, message: Any = None) -> None:
        with WATCHDOG.waiting():
            self.connection.send_bytes(pickled(message))

    def requests(self) -> Iterator[Any]:
        """The parent's messages, until it hangs up."""
        with suppress(EOFError, ConnectionError):
            while wait_for([self.connection]):
                yield self.connection.recv()


class Child:
    """Runs `function(parent, *shared)` in a new process.

    The function travels by cloudpickle, so it may hold lambdas and classes from a notebook.
    `shared` are multiprocessing's own objects, which only it can hand over.
    """

    def __init__(self, name: str, function: Callable[..., None], *shared: Any) -> None:
        try:
            work = pickled(function)
        except (TypeError, pickle.PicklingError) as error:
            raise SettingsError(
                f"the env, model, encoder or callback cannot be sent to {name} ({error}). "
                "Open files, locks and connections inside the factory, not outside it"
            ) from None
        self.name = name
        descriptor, self.stack_path = tempfile.mkstemp(prefix="minirl-stack-")
        os.close(descriptor)
        self.connection, other_end = CONTEXT.Pipe()
        arguments = (work, other_end, self.stack_path, signals.current_request(), *shared)
        self.process = _starter().Process(target=_main, args=arguments, name=name)
        delay = signals.postponing_signals() if _starter() is CONTEXT else nullcontext()
        with _without_main_module(), delay, WATCHDOG.waiting():
            self.process.start()
        other_end.close()

    def send(self, message: Any) -> None:
        with suppress(OSError):  # if the child is gone, the next `receive` says why
            self.connection.send(message)

    def receive(self, timeout: float | None = None) -> Any:
        """The child's next message. Raises its error, or says how it ended."""
        if not wait_for([self.connection, self.process.sentinel], timeout):
            raise TrainingError(f"{self.name} stalled: no answer within timeout_seconds")
        try:
            if not self.connection.poll():  # it is dead, but a child of its own holds the pipe
                raise EOFError
            message = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise TrainingError(self._describe_exit()) from None
        if isinstance(message, BaseException):
            raise message
        return message

    def _describe_exit(self) -> str:
        self.process.join(5)
        stack = Path(self.stack_path).read_text(errors="replace").strip()
        if stack.startswith((STALLED, "Timeout")):  # the second is faulthandler's word
            return f"{self.name} {STALLED}\n" + stack.partition("\n")[2]
        return f"{self.name} died with exit code {self.process.exitcode}\n{stack}".strip()


def _starter() -> Any:
    """A fork server if the program has chosen one, which can save each child its imports."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(chosen) if chosen == "forkserver" else CONTEXT


def close_all(children: Sequence[Child]) -> None:
    """Hang up, which lets each child close its envs, and kill those that take too long."""
    is_failing = sys.exception() is not None
    deadline = time.monotonic() + (1 if is_failing else CLOSING_SECONDS)
    try:
        for child in children:
            child.connection.close()
        for child in children:
            wait_for([child.process.sentinel], deadline - time.monotonic())
            child.process.join(max(0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.process.kill()
            child.process.join()
            Path(child.stack_path).unlink(missing_ok=True)
        if unfinished := [child for child in children if child.process.exitcode]:
            _kill_what_was_started_by({child.stack_path for child in unfinished})
    if unfinished and not is_failing:
        warn(
            f"{unfinished[0].name} stalled or failed while closing its envs: look at their close()"
        )


def _kill_what_was_started_by(owners: set[str]) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(OWNER) in owners:
                process.kill()


@contextmanager
def _without_main_module() -> Iterator[None]:
    """Keep the child from running the user's script again, so that it needs no `__main__` guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _main(work: bytes, connection: Any, stack_path: str, stop_request: Any, *shared: Any) -> None:
    signals.pass_signals_to(stop_request)
    os.environ[OWNER] = stack_path
    threading.Thread(target=_exit_with_parent, args=(stack_path,), daemon=True).start()
    with open(stack_path, "w") as stack_file:
        faulthandler.enable(stack_file)
        parent = Parent(connection, stack_file)
        try:
            pickle.loads(work)(parent, *shared)
        except BaseException as error:
            name = multiprocessing.current_process().name
            failure = TrainingError(f"{name} failed:\n{traceback.format_exc().strip()}")
            try:
                parent.send(error if isinstance(error, MinirlError) else failure)
            except OSError:  # the parent has hung up, and sees only the exit code
                sys.exit(not isinstance(error, ConnectionError))


def _exit_with_parent(stack_path: str) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    with suppress(OSError):
        os.unlink(stack_path)
    exit_at_once(1)
