"""Rates and coefficients that change with the number of environment steps."""

import ast
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from minirl.errors import SettingsError


@dataclass(frozen=True)
class Linear:
    """From `start` to `end` over `steps` steps (by default the whole run), then constant."""

    start: float
    end: float
    steps: float | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and not self.steps > 0:
            raise SettingsError(f"a linear schedule needs steps above 0, not {self.steps}")

    @property
    def values(self) -> tuple[float, ...]:
        return self.start, self.end

    def at(self, step: int, total: int) -> float:
        return self.start + (self.end - self.start) * min(1.0, step / (self.steps or total))

    def __str__(self) -> str:
        return f"linear:{self.start},{self.end}" + (f",{self.steps}" if self.steps else "")


@dataclass(frozen=True, init=False)
class Piecewise:
    """Straight lines through `(step, value)` points, constant before and after them."""

    points: tuple[tuple[float, float], ...]

    def __init__(self, *points: tuple[float, float]) -> None:
        try:
            pairs = tuple((float(step), float(value)) for step, value in points)
        except (TypeError, ValueError):
            pairs = ()
        if not pairs or not all(a[0] < b[0] for a, b in pairwise(pairs)):
            raise SettingsError(
                "a piecewise schedule needs (step, value) points with rising steps, "
                f"as in Piecewise((0, 1.0), (10_000, 0.1)), not {points}"
            )
        object.__setattr__(self, "points", pairs)

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(value for _, value in self.points)

    def at(self, step: int, total: int) -> float:
        return float(np.interp(step, [step for step, _ in self.points], self.values))

    def __str__(self) -> str:
        return "piecewise:" + ",".join(f"{step:.15g}={value}" for step, value in self.points)


Schedule = Linear | Piecewise


@dataclass
class Clock:
    """How far a run has come. Calling it gives a setting's value there."""

    total: int  # env steps in the whole run
    step: int = 0  # of those, the ones before this iteration

    def __call__(self, setting: float | Schedule) -> float:
        return setting.at(self.step, self.total) if isinstance(setting, Schedule) else setting


def parse_schedule(text: str) -> Schedule:
    """Read what `str(schedule)` writes, or a list of (step, value) points."""
    kind, _, rest = text.partition(":")
    parts = rest.split(",")
    try:
        if text.startswith("["):
            return Piecewise(*ast.literal_eval(text))
        if kind == "linear" and len(parts) in (2, 3):
            return Linear(*map(float, parts))
        if kind == "piecewise":
            pairs = (part.split("=") for part in parts)
            return Piecewise(*((float(step), float(value)) for step, value in pairs))
    except (ValueError, SyntaxError):
        pass
    raise SettingsError(
        "must be a number, linear:START,END[,STEPS] or piecewise:STEP=VALUE,... with rising steps"
    )
