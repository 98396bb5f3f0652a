"""Starting several learners on this machine, and ending them all as soon as one fails."""

import io
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from minirl.core.learners import Learners
from minirl.errors import LearnerLostError
from minirl.runner.devices import join_local
from minirl.runner.job import Job
from minirl.system.processes import Child, Parent, close_all, wait_for
from minirl.system.watchdog import WATCHDOG

Work = Callable[[Job, Learners, Any], Any]

SECONDS_TO_FIND_THE_CAUSE = 4


@dataclass
class Printed:
    stream: str
    text: str


class _Forwarder(io.TextIOBase):
    """A notebook shows only what its kernel's own process prints."""

    def __init__(self, parent: Parent, stream: str) -> None:
        self.parent, self.stream = parent, stream

    def write(self, text: str) -> int:
        self.parent.send(Printed(self.stream, text))
        return len(text)


def supervise(work: Work, job: Job, shared: Any) -> Any:
    """Run `work(job, learners, shared)` in a process for each learner. -> the first's result."""
    children: list[Child] = []
    with tempfile.TemporaryDirectory(prefix="minirl-") as folder:
        try:
            for rank in range(job.options.learners):
                main = partial(_join_and_work, work, job, os.path.join(folder, "store"), rank)
                children.append(Child(f"learner {rank}", main, shared))
            return _await_results(children)[children[0]]
        finally:
            close_all(children)


def _join_and_work(
    work: Work, job: Job, store: str, rank: int, parent: Parent, shared: Any
) -> None:
    options, timeout = job.options, job.config.timeout_seconds
    if job.in_notebook:
        sys.stdout, sys.stderr = _Forwarder(parent, "stdout"), _Forwarder(parent, "stderr")
    group = join_local(store, rank, options.learners, options.device, timeout)
    with group as learners, WATCHDOG.watching(timeout):
        result = work(job, learners, shared)
    parent.send(result if rank == 0 else None)


def _await_results(children: list[Child]) -> dict[Child, Any]:
    results: dict[Child, Any] = {}
    lost, deadline = None, None
    while waiting := [child for child in children if child not in results]:
        handles = [h for child in waiting for h in (child.connection, child.process.sentinel)]
        ready = wait_for(handles, None if deadline is None else deadline - time.monotonic())
        if not ready:
            silent = ", ".join(child.name for child in waiting)
            raise LearnerLostError(f"{silent} stalled for longer than timeout_seconds")
        for child in waiting:
            if child.connection in ready or child.process.sentinel in ready:
                try:
                    if isinstance(message := child.receive(), Printed):
                        print(message.text, end="", file=getattr(sys, message.stream))
                    else:
                        results[child] = message
                except LearnerLostError as error:  # a consequence of what happened to another
                    results[child], lost = None, lost or error
                    deadline = deadline or time.monotonic() + SECONDS_TO_FIND_THE_CAUSE
    if lost:
        raise lost
    return results
