"""The verdict on one rule, with what it was reached from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from minirl.rules.catalogue import RULES

Verdict = Literal["pass", "fail", "crash", "timeout", "known", "unread", "unsupported"]
Readings = Mapping[str, float]  # named numbers, such as {"V(A)": 1.0}

BAD: tuple[Verdict, ...] = ("crash", "timeout", "fail")  # the worst first
UNNAMED = "no known fault matches"


@dataclass(frozen=True)
class Result:
    """One cell of a report."""

    rule: str
    verdict: Verdict
    expected: Readings | str = ""
    observed: Readings | str = ""
    diagnosis: str = ""  # the faults' names, or what crashed, or what was in the way
    fix: str = ""
    faults: Sequence[str] = ()  # the names that were earned
    case: str = ""  # the algorithm and its features, where a report has several
    evidence: Literal["audit", "probe", "both"] = "audit"
    core: bool = False  # whether the report is incomplete if this is unread
    known: str | None = None  # the user's reason for accepting a failure
    follows_from: str | None = None  # the failed cell that this one rests on
    method: str = ""  # the probe, or the choices that an adapter was audited with
    details: str = ""  # a traceback, or the end of a log
    rerun: str = ""
    device: str | None = None
    seconds: float = 0.0

    # From the audit
    example: str = ""  # one concrete step, with its numbers
    where: str | None = None  # file:line
    line: str = ""  # its text
    trail: str = ""  # what lies outside torch, if the wrong number may have been made there

    # From a probe
    tolerance: float | None = None
    signatures: Mapping[str, Readings] = field(default_factory=dict)  # what each fault would read
    lookalikes: Sequence[str] = ()  # other rules' faults that would read the same
    attempts: int = 0

    @property
    def cell(self) -> str:
        return f"{self.rule}[{self.case}]" if self.case else self.rule

    @property
    def is_obstacle(self) -> bool:
        return self.verdict == "unread" and self.core

    @property
    def sentence(self) -> str:
        """An expectation of the user's has none."""
        return RULES[self.rule].sentence if self.rule in RULES else ""


def show(value: Readings | str) -> str:
    if isinstance(value, str):
        return value
    return "  ".join(f"{name} = {round(number, 3) + 0.0:g}" for name, number in value.items())
