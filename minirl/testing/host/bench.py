"""What the checks of one process share: the host, and the agents trained most recently."""

import tempfile
from collections.abc import Callable, Hashable
from numbers import Real
from pathlib import Path
from typing import Any

from minirl.testing.host.pythons import host_command
from minirl.testing.host.remote import Remote, Trained
from minirl.testing.host.worker import Worker
from minirl.testing.protocol import AUDIT_EXTRAS, EXTRAS, FIXABLE, MORE_EXTRAS, Case, Unsupported
from minirl.testing.verdicts import Crash

KEPT_AGENTS = 8


class BrokenAdapter(Crash):
    """The adapter cannot even be loaded, so no check can run."""


class Bench:
    def __init__(
        self,
        adapter_name: str,
        folder: Path,
        device: str,
        timeout: float,
        model: str | None = None,
        python: str | None = None,
    ) -> None:
        self.adapter_name, self.folder = adapter_name, folder
        self.device, self.timeout, self.model = device, timeout, model
        self.host = host_command(python, self.new_folder())
        self.only_box: dict[Case, bool] = {}  # of the cases for which that has been tried
        self.learns: dict[Case, bool] = {}  # likewise
        self._adapter: Remote | None = None
        # A crash is kept too: the checks that share a hung training should not each wait for it.
        self._agents: dict[Hashable, Trained | Crash] = {}

    @property
    def adapter(self) -> Remote:
        """The adapter, in a new host if the last one has died."""
        if self._adapter is None or not self._adapter.worker.alive:
            self.close()
            self._agents = {k: kept for k, kept in self._agents.items() if isinstance(kept, Crash)}
            self._adapter = self._start()
        return self._adapter

    def extras(self) -> set[str]:
        try:
            extras = set(self.adapter.read("extras") or ())
        except Unsupported:
            return set()
        if unknown := extras - set(offered := EXTRAS + MORE_EXTRAS + AUDIT_EXTRAS):
            raise Crash(f"The adapter is at fault: `extras` has {unknown}, not among {offered}.")
        return extras

    def fixed(self) -> dict[str, Any]:
        """The settings that the trainer cannot take, with the values that it uses instead."""
        try:
            fixed = self.adapter.read("fixed")
        except Unsupported:
            return {}
        if not isinstance(fixed, dict) or not all(isinstance(x, Real) for x in fixed.values()):
            raise Crash('The adapter is at fault: `fixed` must be a dict such as {"lr": 3e-4}.')
        if unknown := fixed.keys() - set(FIXABLE):
            raise Crash(f"The adapter is at fault: `fixed` has {unknown}, not among {FIXABLE}.")
        return {"final_lr": fixed["lr"]} | fixed if "lr" in fixed else fixed

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def shared(self, key: Hashable, train: Callable[[], Trained]) -> Trained:
        """The agent kept under `key`, trained now if there is none."""
        kept = self._agents.pop(key, None)
        if kept is None or (isinstance(kept, Trained) and not kept.worker.alive):
            try:
                kept = train()
            except Crash as crash:
                kept = crash
        self._agents[key] = kept
        if len(self._agents) > KEPT_AGENTS:
            oldest = self._agents.pop(next(iter(self._agents)))
            if isinstance(oldest, Trained):
                oldest.close()
        if isinstance(kept, Crash):
            raise kept
        return kept

    def close(self) -> None:
        if self._adapter is not None:
            self._adapter.worker.close()
            self._adapter = None

    def _start(self) -> Remote:
        log = self.new_folder() / "log.txt"
        adapter = Remote(Worker(self.adapter_name, log, self.timeout, self.host))
        try:
            adapter.read("train")
            adapter.read("unsupported")
            if self.model:
                adapter.call("check_model", self.model)
        except Unsupported:
            adapter.worker.close()
            raise BrokenAdapter(
                f"{self.adapter_name} takes no --model: only the reference and its copies do."
            ) from None
        except Crash as crash:
            adapter.worker.close()
            cause = str(crash).replace("train() raised", "importing it raised")
            raise BrokenAdapter(f"Cannot use {self.adapter_name}. {cause}", crash.details) from None
        return adapter
