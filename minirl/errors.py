"""The errors and warnings that minirl raises on purpose. Each names its cause and the fix."""

from __future__ import annotations

import sys
import warnings


class MinirlError(Exception):
    """A problem whose message is enough: the command line prints it without a traceback."""


class SettingsError(MinirlError, ValueError, TypeError):
    """Settings or arguments that are unknown, of the wrong type or impossible."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} problems with the settings:", *self.problems])


class ModelShapeError(SettingsError):
    """A user's model or encoder that does not fit the env's spaces, or the algorithm."""


class EnvError(MinirlError, ValueError):
    """An environment, observation or mask that breaks its contract."""


class CheckpointError(MinirlError, ValueError):
    """A checkpoint or run folder that cannot be read or written."""


class ExportError(MinirlError, RuntimeError):
    """A policy that cannot be exported, or whose exported form would act otherwise."""


class JobError(MinirlError, RuntimeError):
    """Why a nightly job has no verdict on its learning: a crash, say, or a missing score."""


class TrainingError(MinirlError, RuntimeError):
    """A run that cannot go on: a loss that is not finite, or a process that failed."""


class LearnerLostError(TrainingError):
    """Another learner died or stalled. Its own error, if it left one, says more."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run early, after it had saved. `policy` is what it had learned."""

    def __init__(
        self, signal_number: int, policy: object, out: str | None, is_saved: bool = True
    ) -> None:
        saved = f"saved in {out}: continue with --resume"
        if not (out and is_saved):
            saved = f"not saved: {out} is as it was" if out else "not saved: it has no out folder"
        super().__init__(f"the run was interrupted, and is {saved}")
        self.signal_number, self.policy = signal_number, policy


class Aborted(KeyboardInterrupt):
    """A signal ended the work at once, with nothing more saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class MinirlWarning(UserWarning):
    """Something runs, but perhaps not as it was meant. The message says how to put it right."""


def warn(message: str) -> None:
    """Unlike `warnings.warn`, this speaks again when a notebook's cell is run again."""
    warnings.warn_explicit(message, MinirlWarning, "minirl", 0)


def say(notice: str) -> None:
    print(f"minirl: {notice}", file=sys.stderr, flush=True)
