"""A run's folder: its settings, checkpoint, replay shards and metrics."""

import json
import platform
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import tomli_w
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from minirl.errors import CheckpointError
from minirl.store.checkpoint import CHECKPOINT, read, write, write_atomically
from minirl.store.kept import Kept
from minirl.store.runfiles import METRICS, SETTINGS, read_metrics

EVENTS, SHARDS = "events.out.tfevents.*.minirl", "replay-*-*.pt*"
VERSIONS = {name: version(name) for name in ("minirl-conformance", "torch", "gymnasium", "numpy")}
VERSIONS["python"] = platform.python_version()


class RunFolder:
    """Only the first learner writes here, apart from each learner's own replay shard."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint, self.kept = path, path / CHECKPOINT, Kept(path)
        name = f"{time.time():.6f}.{socket.gethostname()}"
        self.events = path / EVENTS.replace("*", name)

    def shard(self, steps: int, rank: int) -> Path:
        return self.path / f"replay-{steps}-{rank}.pt"

    def check(self, resume: bool, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"{self.path} is a file: out must be a folder")
        if resume and not self.checkpoint.is_file():
            raise CheckpointError(f"{self.path} holds no checkpoint to resume: leave out resume")
        taken = [name for name in (CHECKPOINT, METRICS, SETTINGS) if (self.path / name).exists()]
        if taken and not (resume or overwrite or self._never_started()):
            raise CheckpointError(
                f"{self.path} already holds a run ({taken[0]}). Continue it with --resume, "
                "replace it with --overwrite, or choose another folder"
            )

    def _never_started(self) -> bool:
        """Whether the run here ended before its first iteration did, as after a bug in the env."""
        with suppress(OSError, CheckpointError, LookupError):
            logged = (self.path / METRICS).stat().st_size
            return not logged and read(self.checkpoint)["training"]["steps"] == 0
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second trainer out. The system lets go of the lock however this one ends."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise CheckpointError(f"another process is training in {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, settings: Mapping[str, Any], resumed_at: int | None) -> None:
        """Write the settings, and drop the metrics that the checkpoint does not account for."""
        text = tomli_w.dumps({**settings, "versions": VERSIONS})
        write_atomically(self.path / SETTINGS, lambda file: file.write(text.encode()))

        kept = []
        if resumed_at is not None and (self.path / METRICS).exists():
            kept = [line for line in read_metrics(self.path) if line["steps"] <= resumed_at]
        lines = "".join(json.dumps(line) + "\n" for line in kept)
        write_atomically(self.path / METRICS, lambda file: file.write(lines.encode()))
        with self._writing():
            for stale in self.path.glob(EVENTS) if resumed_at is None else ():
                stale.unlink()
            self._event(file_version="brain.Event:2")
            if resumed_at is not None:  # tells TensorBoard to forget the later steps too
                self._event(step=resumed_at + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=metrics[name]) for name in metrics]
        with self._writing():
            with open(self.path / METRICS, "a", encoding="utf-8") as file:
                file.write(json.dumps(metrics) + "\n")
            self._event(step=int(metrics["steps"]), summary=Summary(value=values))

    def keep(self, content: Mapping[str, Any], steps: int, limit: int | str | None) -> None:
        """Add a numbered checkpoint, and drop the oldest if `limit` is a number."""
        write(self.kept.at(steps), content)
        if isinstance(limit, int):
            with self._writing():
                self.kept.prune(limit)

    def set_aside_after(self, steps: int) -> Path:
        """Before a run goes back to an earlier checkpoint. -> where its later work now is."""
        later = [path for at, path in self.kept.by_steps().items() if at > steps]
        with self._writing():
            copied = [self.checkpoint, self.path / METRICS]
            return self.kept.set_aside(copied, [*later, *self.path.glob(SHARDS)])

    def drop_shards(self, keep: list[Path]) -> None:
        for shard in set(self.path.glob(SHARDS)) - set(keep):
            shard.unlink(missing_ok=True)

    def _event(self, **fields: Any) -> None:
        with open(self.events, "ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot write in {self.path}: {error}") from None
