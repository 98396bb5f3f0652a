"""Child processes that report their own failures and never outlive their parent."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from minirl.errors import MinirlError, SettingsError, TrainingError
from minirl.system.usercode import pickled

CONTEXT = multiprocessing.get_context("spawn")  # the one method that works everywhere, CUDA too
STARTUP_SECONDS = 300  # starting a process may take longer than the user allows for a stall
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Parent:
    """The child's end of the line."""

    def __init__(self, connection: Any, stack_file: Any) -> None:
        self.connection, self.stack_file = connection, stack_file

    def send(self, message: Any = None) -> None:
        self.connection.send_bytes(pickled(message))

    def requests(self) -> Iterator[Any]:
        """The parent's messages, until it hangs up."""
        with suppress(EOFError, ConnectionError):
            while True:
                yield self.connection.recv()

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """If the block stalls, even in C code, write down where, and exit."""
        faulthandler.dump_traceback_later(seconds, exit=True, file=self.stack_file)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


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
        arguments = (work, other_end, self.stack_path, *shared)
        self.process = _starter().Process(target=_main, args=arguments, name=name)
        with _without_main_module(), handling_stop_signals(signal.SIG_IGN):
            self.process.start()
        other_end.close()

    def send(self, message: Any) -> None:
        with suppress(OSError):  # if the child is gone, the next `receive` says why
            self.connection.send(message)

    def receive(self, timeout: float | None = None) -> Any:
        """The child's next message. Raises its error, or says how it ended."""
        if not wait([self.connection, self.process.sentinel], timeout):
            raise TrainingError(f"{self.name} stalled: no answer within timeout_seconds")
        try:
            if not self.connection.poll():  # it is dead, but a child of its own holds the pipe
                raise EOFError
            message = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise TrainingError(self._last_words()) from None
        if isinstance(message, BaseException):
            raise message
        return message

    def _last_words(self) -> str:
        self.process.join(5)
        stack = Path(self.stack_path).read_text(errors="replace").strip()
        if stack.startswith("Timeout"):
            return f"{self.name} stalled for longer than timeout_seconds, here:\n{stack}"
        return f"{self.name} died with exit code {self.process.exitcode}\n{stack}".strip()


def _starter() -> Any:
    """A fork server if the program has chosen one, which can save each child its imports."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context(chosen) if chosen == "forkserver" else CONTEXT


def close_all(children: Sequence[Child], patience: float = 1.0) -> None:
    """Hang up, which lets each child close its envs, and kill those that take too long."""
    for child in children:
        child.connection.close()
    for child in children:
        child.process.join(patience / len(children))
    for child in children:
        child.process.kill()
        child.process.join()
        Path(child.stack_path).unlink(missing_ok=True)


@contextmanager
def handling_stop_signals(handler: Any) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM in this block, except off the main thread, where Python cannot."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS if on_main_thread}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler or signal.SIG_DFL)


@contextmanager
def _without_main_module() -> Iterator[None]:
    """Keep the child from running the user's script again, so that it needs no `__main__` guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _main(work: bytes, connection: Any, stack_path: str, *shared: Any) -> None:
    # Stop signals reach the whole process group. The parent saves, and then ends its children.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(stack_path,), daemon=True).start()
    with open(stack_path, "w") as stack_file:
        faulthandler.enable(stack_file)
        parent = Parent(connection, stack_file)
        try:
            pickle.loads(work)(parent, *shared)
        except MinirlError as error:
            with suppress(OSError):
                parent.send(error)
        except BaseException:
            with suppress(OSError):
                name = multiprocessing.current_process().name
                parent.send(TrainingError(f"{name} failed:\n{traceback.format_exc().strip()}"))


def _exit_with_parent(stack_path: str) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    with suppress(OSError):
        os.unlink(stack_path)
    os._exit(1)
