"""What a judge returns: a verdict on a rule, or a reading of a setting."""

from dataclasses import dataclass
from typing import Literal

from minirl.audit.recorder.records import Site

Verdict = Literal["pass", "fail", "unread"]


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
    wants_more: bool = False


Finding = Result | Setting


def passed(rule: str, observed: str, expected: str = "") -> Result:
    return Result(rule, "pass", expected, observed)


def unread(rule: str, obstacle: str, fix: str, observed: str = "", example: str = "") -> Result:
    return Result(rule, "unread", "", observed, obstacle, example, fix)


def too_few(rule: str, what: str) -> Result:
    fix = "Let the script train for longer, and raise --max-seconds if that ended it."
    return Result(rule, "unread", diagnosis=f"too few {what} were seen", fix=fix, wants_more=True)
