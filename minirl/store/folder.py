"""A run's folder: its settings, checkpoint, replay shards and metrics."""

import itertools
import json
import platform
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from minirl.errors import CheckpointError, say
from minirl.store.checkpoint import CHECKPOINT, read, write, write_text
from minirl.store.events import EVENTS, EventFile, cut_after
from minirl.store.manifest import Manifest
from minirl.store.runfiles import HISTORY, METRICS, SETTINGS, read_lines, read_metrics
from minirl.version import VERSION

SHARDS = "replay-*-*.pt*"
VERSIONS = {
    "minirl-conformance": VERSION,
    **{name: version(name) for name in ("torch", "gymnasium", "numpy")},
    "python": platform.python_version(),
}


class RunFolder:
    """Only the first learner writes here, apart from each learner's own replay shard."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint, self.kept = path, path / CHECKPOINT, path / "kept"
        self.best, self.event_file = self.kept / "best.pt", EventFile(path)

    def kept_at(self, steps: int) -> Path:
        return self.kept / f"step-{steps}.pt"

    def numbered(self) -> dict[int, Path]:
        """The kept checkpoints by their steps, oldest first."""
        names = (re.fullmatch(r"step-([1-9]\d*|0)\.pt", p.name) for p in self.kept.glob("*"))
        return {steps: self.kept_at(steps) for steps in sorted(int(n[1]) for n in names if n)}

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
                f"{self.path} already holds a run ({taken[0]}). Continue it with --resume or "
                "--auto-resume, replace it with --overwrite, or choose another folder"
            )

    def has_work(self) -> bool:
        return self.checkpoint.exists() and not self._never_started()

    def _never_started(self) -> bool:
        """Whether the run here ended before its first iteration did, as after a bug in the env."""
        with suppress(OSError, CheckpointError, LookupError):
            logged = (self.path / METRICS).stat().st_size
            return not logged and read(self.checkpoint)["training"]["steps"] == 0
        return False

    @contextmanager
    def locked(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keep a second trainer out. The system lets go of the lock however this one ends."""
        self.check(resume, overwrite)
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

    @cached_property
    def manifest(self) -> Manifest:
        """The first release kept none. Its checkpoint names its shards."""
        manifest = Manifest(self.path)
        if manifest.path.exists() or not self.checkpoint.exists():
            return manifest
        manifest.add(
            p for p in self.path.glob(EVENTS) if re.search(r"events\.\d+\.\d{6}\.", p.name)
        )
        with suppress(CheckpointError, LookupError, TypeError):
            saved = read(self.checkpoint)["training"]
            manifest.add(
                [self.shard(saved["steps"], rank) for rank in range(saved["replay_shards"])]
            )
        return manifest

    def claim(self, paths: Iterable[Path]) -> None:
        with self._writing():
            self.manifest.add(paths)

    @contextmanager
    def marked(self) -> Iterator[str]:
        """Yields the name of a new file, by which other machines can tell if they share it."""
        mark = self.path / f".shared-{secrets.token_hex(8)}"
        with self._writing():
            mark.touch()
        try:
            yield mark.name
        finally:
            mark.unlink()

    def begin(self, settings: Mapping[str, Any]) -> None:
        """Record a new run in place of any that was here."""
        with self._writing():
            self.manifest.delete([*self.path.glob(EVENTS), *self.kept.glob("*.pt*")])
        self._record(settings, 0, metrics=[], history=[])

    def resume(self, settings: Mapping[str, Any], steps: int) -> None:
        """Record a new stretch, and drop what the checkpoint does not account for."""
        if (self.path / HISTORY).exists():
            history = read_lines(self.path / HISTORY, "from_step")
        else:  # the first release kept only the latest settings
            history = [{"from_step": 0, "settings": read(self.checkpoint)["training"]["settings"]}]
        with self._writing():
            for path in self.manifest.own(self.path.glob(EVENTS)):
                cut_after(path, steps)
        history = [stretch for stretch in history if stretch["from_step"] < steps]
        self._record(settings, steps, self._metrics_until(steps), history)

    def _metrics_until(self, steps: int) -> list[dict[str, float]]:
        lines = read_metrics(self.path) if (self.path / METRICS).exists() else []
        return [line for line in lines if line["steps"] <= steps]

    def _record(
        self, settings: Mapping[str, Any], steps: int, metrics: list[Any], history: list[Any]
    ) -> None:
        stretch = {"from_step": steps, "date": datetime.now(UTC).isoformat(timespec="seconds")}
        history = [*history, stretch | {"settings": settings, "versions": VERSIONS}]
        write_text(self.path / HISTORY, "".join(json.dumps(line) + "\n" for line in history))
        write_text(self.path / SETTINGS, tomli_w.dumps({**settings, "versions": VERSIONS}))
        write_text(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in metrics))
        self.claim([self.event_file.path])
        with self._writing():
            self.event_file.start(steps + 1)

    def seconds_logged(self, steps: int) -> float:
        """At that step. A line comes after the checkpoint, and includes the time of evaluating."""
        return max((line.get("seconds", 0) for line in self._metrics_until(steps)), default=0)

    def log(self, metrics: Mapping[str, float]) -> None:
        with self._writing():
            with open(self.path / METRICS, "a", encoding="utf-8") as file:
                file.write(json.dumps(metrics) + "\n")
            self.event_file.log(metrics)

    def keep(self, content: Mapping[str, Any], path: Path, limit: int | str | None = None) -> None:
        """Write a kept checkpoint, and drop the oldest numbered ones if `limit` is a number."""
        if not self.manifest.own([path]):
            if path.exists():
                say(f"{path} was not this run's, and is now in {self.set_aside([], [path])}")
            self.claim([path])
        write(path, content)
        if isinstance(limit, int):
            with self._writing():
                self.manifest.delete(self.manifest.own(self.numbered().values())[:-limit])

    def set_aside_after(self, steps: int) -> Path:
        """Before a run goes back to an earlier checkpoint. -> where its later work now is."""
        later = [path for at, path in self.numbered().items() if at > steps]
        copied = [self.path / name for name in (CHECKPOINT, METRICS, HISTORY)]
        return self.set_aside(copied, [*later, *self.manifest.own(self.path.glob(SHARDS))])

    def set_aside(self, copied: list[Path], moved: list[Path]) -> Path:
        """Put files that a run is about to replace into a new folder, which is returned."""
        folders = (self.kept / f"set-aside-{number}" for number in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        with self._writing():
            aside.mkdir(parents=True)
            for path in filter(Path.exists, copied):
                shutil.copy2(path, aside)
            for path in moved:
                path.rename(aside / path.name)
            self.manifest.forget(moved)
        return aside

    def drop_shards(self, keep: list[Path]) -> None:
        with self._writing():
            self.manifest.delete(set(self.path.glob(SHARDS)) - set(keep))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot write in {self.path}: {error}") from None
