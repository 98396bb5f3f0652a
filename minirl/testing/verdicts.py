"""What a check can come to, and how repeated misses become a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from minirl.rules import Fault, Readings, Verdict
from minirl.testing.protocol import Unsupported
from minirl.testing.signatures import distance


class Unread(Unsupported):
    """The trainer ran, but gave no evidence either way."""


class Crash(Exception):
    """The adapter or its library raised, died, or gave an answer of the wrong form."""

    def __init__(self, summary: str, details: str = "", kinds: Sequence[str] = ()) -> None:
        super().__init__(summary)
        self.details = details  # a traceback, or the end of the log
        self.kinds = kinds  # the class names of the exception in the host
        self.before_first_step = False  # the env had not been stepped yet


class Timeout(Crash):
    """A call did not return."""


@dataclass(frozen=True)
class Finding:
    """One comparison of what was observed with what should have been."""

    expected: Readings | str
    observed: Readings | str
    tolerance: float | None = None
    signatures: Mapping[Fault, Readings] = field(default_factory=dict)
    faults: Sequence[Fault] = ()  # the check's own faults that match
    lookalikes: Sequence[Fault] = ()  # other rules' faults that would read the same

    @property
    def error(self) -> float | None:
        if isinstance(self.expected, str) or isinstance(self.observed, str):
            return None
        return distance(self.observed, self.expected)


class Miss(Exception):
    """A finding that breaks the rule. Unless it is final, more training might fix it."""

    def __init__(self, finding: Finding, final: bool) -> None:
        super().__init__(finding)
        self.finding, self.final = finding, final


def weigh(misses: Sequence[Miss], attempts: int) -> Verdict | None:
    """The verdict after these misses, each with twice the last one's steps. None: try again."""
    if misses[-1].final:
        return "fail"
    if len(misses) == 1:
        return None
    before, last = (miss.finding for miss in misses[-2:])
    if last.faults and last.faults == before.faults:
        return "fail"
    if _settled_far_off(before, last):
        return "fail"
    if len(misses) < attempts:
        return None
    still_closing = before.error and last.error and last.error < 0.7 * before.error
    return "unread" if still_closing and not last.faults else "fail"


def _settled_far_off(before: Finding, last: Finding) -> bool:
    """Another seed and twice the steps gave the same wrong numbers, so more would not help."""
    if isinstance(before.observed, str) or isinstance(last.observed, str):
        return False
    if not last.tolerance or not last.error or before.observed.keys() != last.observed.keys():
        return False
    moved = distance(before.observed, last.observed)
    return moved < last.tolerance / 2 and last.error > 3 * last.tolerance
