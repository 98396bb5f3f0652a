"""What a judge returns: a verdict on a rule, or a reading of a setting."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from minirl.audit.recorder.records import Site

Verdict = Literal["pass", "fail", "unread"]
NOT_READ = "unread"  # the value of a setting that is in force, but whose size did not show
ANYTHING = -math.inf, math.inf


@dataclass(frozen=True)
class Result:
    rule: str
    verdict: Verdict
    expected: str = ""
    observed: str = ""
    diagnosis: str = ""  # of a failure, its name; of an unread rule, what was in the way
    example: str = ""  # one concrete step, with its numbers
    fix: str = ""
    site: Site | None = None
    wants_more: bool = False  # whether a longer run could decide it
    known: str | None = None  # the user's reason for accepting a failure

    @property
    def name(self) -> str:
        return self.rule


@dataclass(frozen=True)
class Setting:
    name: str
    value: float | str | bool | None
    note: str = ""
    bounds: tuple[float, float] | None = None  # where a number is only known to lie between two
    precision: float = 1e-5  # relative, of any other number
    hidden: tuple[float, float] | None = None  # other values that would have looked the same
    wants_more: bool = False


Finding = Result | Setting


class Diagnosis(NamedTuple):
    """A fault, or an obstacle to reading a rule."""

    name: str
    fix: str


class Check(NamedTuple):
    """A rule that is being judged: the right formula, and the line that a failure points to."""

    rule: str
    right: str = ""
    site: Site | None = None

    def passed(self, found: str = "") -> Result:
        return Result(self.rule, "pass", self.right, found or self.right)

    def failed(self, fault: Diagnosis, found: str, example: str) -> Result:
        name, fix = fault
        return Result(self.rule, "fail", self.right, found, name, example, fix, self.site)

    def unread(self, obstacle: Diagnosis, found: str = "", example: str = "") -> Result:
        name, fix = obstacle
        return Result(self.rule, "unread", self.right if found else "", found, name, example, fix)

    def too_few(self, what: str) -> Result:
        fix = "Let the script train for longer, and raise --max-seconds if that ended it."
        return replace(self.unread(Diagnosis(f"too few {what} were seen", fix)), wants_more=True)
