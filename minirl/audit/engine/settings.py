"""What a paper leaves open: numbers to fit, choices to make, and variants of its functions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from minirl.rules import Fault


class Number(NamedTuple):
    guess: float
    low: float
    high: float
    per: str | None


class Choice(NamedTuple):
    values: tuple[Any, ...]


class Threshold(NamedTuple):
    least: float


class Either(NamedTuple):
    """Each row may have any of these values."""

    values: tuple[Any, ...]


def number(
    guess: float,
    low: float = -math.inf,
    high: float = math.inf,
    per: Literal["update", "round"] | None = None,
) -> Any:
    """A setting to fit. It is a tensor: one number, or with `per` one for each row."""
    if not low <= guess <= high or per not in (None, "update", "round"):
        raise ValueError('write number(guess, low, high), and per="update" or "round" if it moves')
    return Number(float(guess), low, high, per)


def choice(first: Any, *others: Any) -> Any:
    """A setting that has one of these values, any of which may be a `number`."""
    return Choice((first, *others))


def threshold(least: float = 0.0) -> Any:
    """A setting beyond which a row's gradient stops, as a clip's. It may be infinite."""
    return Threshold(least)


@dataclass(frozen=True, eq=False)
class Variant:
    """A change to a paper. With a `fault` it breaks its `rules`, and otherwise it is a habit.

    `changes` has a new value for a setting, or a function in place of one of the paper's, which is
    also given the right result. A name that starts with "step." changes what the paper reads.
    """

    slot: str  # at most one variant of a slot is in force
    changes: Mapping[str, Any]
    fault: Fault | None = None
    found: str = ""  # its formula
    rules: str = ""
    needs: tuple[str, ...] = ()  # features of the script, or names that the paper uses
    holds: Callable[[Any], bool] | None = None  # the evidence, where a better fit is none
    when: Callable[[Any], bool] | None = None  # whether a fit without it makes it worth a try
