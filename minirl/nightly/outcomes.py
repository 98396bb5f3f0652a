"""What one seed of a job came to, and when that may be used again."""

import dataclasses
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirl.errors import warn
from minirl.nightly.jobs import NightlyJob
from minirl.nightly.scores import Curve
from minirl.store.checkpoint import write_text

OUTCOME = "outcome.json"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    job: str
    seed: int
    steps: int
    minutes: float  # of training
    score: float  # of the saved policy, or at the end of a command's curve
    curve: Curve
    steps_to_threshold: int | None  # when the curve first reached it
    fingerprint: str | None  # of all that it depends on, if that is known
    hardware: str
    date: str  # on which it ended
    commit: str
    # Of minirl's trainer
    updates: int | None = None
    training_score: float | None = None  # the mean of the last episodes, if there were enough
    episodes: int | None = None  # that the saved policy played
    uncertainty: float | None = None  # of the score: half of its 95% interval
    finished: bool = True  # or else it was paused, and will go on
    reused: bool = dataclasses.field(default=False, compare=False)  # an earlier call trained it

    def __str__(self) -> str:
        if self.updates is None:
            return f"seed {self.seed}: {self.score:g} after {self.steps:,} steps"
        training = "too few episodes" if self.training_score is None else f"{self.training_score:g}"
        text = (
            f"seed {self.seed}: {training} in training after {self.steps:,} steps, "
            f"and {self.score:g} from the saved policy"
        )
        if self.uncertainty is None:
            return text
        low, high = self.score - self.uncertainty, self.score + self.uncertainty
        return f"{text} (95% interval {low:.4g} to {high:.4g}, {self.episodes} episodes)"

    def meets(self, job: NightlyJob) -> bool:
        assert job.threshold is not None
        trained = self.training_score is not None and self.training_score >= job.threshold
        return self.score >= job.threshold and (trained or not job.stop_early)

    def write(self, folder: Path) -> None:
        write_text(folder / OUTCOME, json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path, **changes: Any) -> "Outcome":
        return cls(**json.loads((folder / OUTCOME).read_text(encoding="utf-8")) | changes)


def steps_to(threshold: float | None, curve: Curve) -> int | None:
    reached = (steps for steps, score in curve if threshold is not None and score >= threshold)
    return next(map(int, reached), None)


def void(folder: Path) -> None:
    """So that what is there is never reused."""
    write_text(folder.with_suffix(".fingerprint"), "unknown")


def claim(job: NightlyJob, folder: Path, fingerprint: str | None) -> Outcome | None:
    """-> the outcome that is there, if it has this fingerprint. minirl's trainer may go on from a
    checkpoint that has. Anything else is moved aside."""
    label = folder.with_suffix(".fingerprint")
    if fingerprint and label.exists() and label.read_text(encoding="utf-8") == fingerprint:
        if (folder / OUTCOME).exists():
            return Outcome.read(folder, reused=True)
        if job.settings:
            return None
    if folder.exists():
        names = (folder.with_name(f"{folder.name}-superseded-{n}") for n in itertools.count(1))
        aside = folder.rename(next(name for name in names if not name.exists()))
        if fingerprint and job.settings:
            warn(f"{folder} came from other code or settings, so it starts anew. It is now {aside}")
    write_text(label, fingerprint or "unknown")
    return None
