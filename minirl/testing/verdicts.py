"""What a check can come to, and how repeated misses become a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from minirl.testing.faults import Fault, Readings, distance

Verdict = Literal["pass", "fail", "crash", "timeout", "inconclusive", "unsupported", "known"]
BAD: tuple[Verdict, ...] = ("fail", "crash", "timeout", "inconclusive")
UNNAMED = "no known fault matches"
UNREADABLE = "The check could not read what the adapter gave it"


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
    lookalikes: Sequence[Fault] = ()  # other checks' faults that would read the same

    @property
    def error(self) -> float | None:
        if isinstance(self.expected, str) or isinstance(self.observed, str):
            return None
        return distance(self.observed, self.expected)


class Miss(Exception):
    """A finding that breaks the rule. Unless it is final, more training might mend it."""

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
    return "inconclusive" if still_closing and not last.faults else "fail"


def _settled_far_off(before: Finding, last: Finding) -> bool:
    """Another seed and twice the steps gave the same wrong numbers, so more would not help."""
    if isinstance(before.observed, str) or isinstance(last.observed, str):
        return False
    if not last.tolerance or not last.error or before.observed.keys() != last.observed.keys():
        return False
    moved = distance(before.observed, last.observed)
    return moved < last.tolerance / 2 and last.error > 3 * last.tolerance


@dataclass
class Result:
    """One cell of the table, in plain data: it travels between pytest processes and into JSON."""

    check: str
    case: str
    verdict: Verdict
    rule: str
    expected: Readings | str | None = None
    observed: Readings | str | None = None
    tolerance: float | None = None
    diagnosis: str | None = None  # the faults' names, or why the case crashed or is unsupported
    fix: str | None = None
    faults: list[str] = field(default_factory=list)
    lookalikes: list[str] = field(default_factory=list)
    signatures: dict[str, Readings] = field(default_factory=dict)
    probe: str | None = None
    details: str | None = None
    known: str | None = None  # the caller's reason for expecting a failure
    attempts: int = 0
    seconds: float = 0.0
    rerun: str | None = None
    device: str | None = None  # the one that the task named, or in an audit the one that was seen
    follows_from: str | None = None  # the failed cell that this one rests on

    @property
    def cell(self) -> str:
        return f"{self.check}[{self.case}]"

    def record(self, finding: Finding) -> None:
        self.expected, self.observed = finding.expected, finding.observed
        self.tolerance = finding.tolerance
        self.signatures = {fault.name: wrong for fault, wrong in finding.signatures.items()}
        self.faults = [fault.name for fault in finding.faults]
        self.lookalikes = [fault.name for fault in finding.lookalikes]
        self.fix = " ".join(dict.fromkeys(fault.fix for fault in finding.faults)) or None
        if self.verdict == "inconclusive":
            self.diagnosis = "did not converge: the error was still shrinking at the last attempt"
        elif self.verdict == "fail":
            self.diagnosis = ", or ".join(self.faults) or UNNAMED


def succeeded(results: Sequence[Result]) -> bool:
    """Something passed, and nothing went wrong that the caller had not listed."""
    verdicts = {result.verdict for result in results}
    return "pass" in verdicts and verdicts.isdisjoint(BAD)
