"""What a resumed run takes over from its checkpoint, before its env and network are built."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minirl.core.config import Config
from minirl.core.learners import Learners
from minirl.core.schedules import Linear, Piecewise
from minirl.core.spaces import Spec
from minirl.runner.changes import differences
from minirl.runner.job import Options
from minirl.store import checkpoint
from minirl.store.kept import pick

RECORDABLE = bool, int, float, str, tuple, Linear, Piecewise, type(None)


@dataclass(frozen=True)
class Stored:
    spec: Spec
    settings: Mapping[str, Any]
    steps: int

    def unnamed_settings(self, config: Config) -> dict[str, Any]:
        """The saved values that a default would replace. A default may have moved since."""
        changed = differences(self.settings, {**self.settings, **config.to_dict()})
        names = {field.name for field in dataclasses.fields(config)} - config.named
        return {
            name: self.settings[name]
            for name in changed
            if name in names & self.settings.keys() and isinstance(vars(config)[name], RECORDABLE)
        }


def read_stored(config: Config, options: Options, group: Learners | None) -> Stored | None:
    """Only the first learner's machine needs to have the checkpoint.

    None without a run of this algorithm to resume. `Storage` refuses any other.
    """
    if not options.resume:
        return None
    stored = None
    if (group is None or group.rank == 0) and checkpoint.locate(str(options.out)).is_file():
        path = pick(str(options.out), options.checkpoint)
        content = checkpoint.read(path)
        with checkpoint.interpreting(path):
            saved = content.get("training")
            if saved and saved["config_class"] == type(config).__name__:
                spec = Spec.from_dict(content["policy"]["spec"])
                stored = Stored(spec, dict(saved["settings"]), int(saved["steps"]))
    return stored if group is None else group.broadcast(stored)
