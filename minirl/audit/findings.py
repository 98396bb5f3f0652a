"""What a judge returns: a verdict on a rule, or a reading of a setting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from minirl import rules
from minirl.audit.recorder.records import Site
from minirl.audit.sites import text_of, where
from minirl.rules import Fault
from minirl.rules.settings import Value

NOT_READ = "unread"  # the value of a setting that is in force, but whose size did not show
ANYTHING = -math.inf, math.inf
UNKNOWN = "unknown"  # in place of an algorithm


@dataclass(frozen=True)
class Result(rules.Result):
    wants_more: bool = False  # whether a longer run could decide it
    wants_whole_episodes: bool = False  # that last until the env's real time limit

    @property
    def name(self) -> str:
        return self.rule


@dataclass(frozen=True)
class Setting:
    name: str
    value: Value
    note: str = ""
    bounds: tuple[float, float] | None = None  # where a number is only known to lie between two
    precision: float = 1e-5  # relative, of any other number
    hidden: tuple[float, float] | None = None  # other values that would have looked the same
    wants_more: bool = False


Finding = Result | Setting


class Judgement(NamedTuple):
    """All that the judges found of one script."""

    algorithm: str
    findings: list[Finding]
    features: frozenset[str] = frozenset()  # that bring rules of their own

    def names(self, *faults: Fault) -> bool:
        """Whether any of them was found."""
        found = {name for finding in self.findings for name in getattr(finding, "faults", ())}
        return any(fault.name in found for fault in faults)


class Check(NamedTuple):
    """A rule that is being judged: the right formula, and the line that a failure points to."""

    rule: str
    right: str = ""
    site: Site | None = None

    def passed(self, found: str = "") -> Result:
        return Result(self.rule, "pass", self.right, found or self.right)

    def failed(self, fault: Fault, found: str, example: str) -> Result:
        result = Result(
            self.rule, "fail", self.right, found, fault.name, fault.fix, example=example
        )
        return located(replace(result, faults=[fault.name]), self.site)

    def unread(self, obstacle: Fault, found: str = "", example: str = "") -> Result:
        right = self.right if found else ""
        return Result(
            self.rule, "unread", right, found, obstacle.name, obstacle.fix, example=example
        )

    def too_few(self, what: str) -> Result:
        fix = "Let the script train for longer, and raise --max-seconds if that ended it."
        return replace(self.unread(Fault(f"too few {what} were seen", fix)), wants_more=True)


def located(result: Result, site: Site | None, trail: str = "") -> Result:
    return replace(result, where=where(site), line=text_of(site), trail=trail) if site else result


def passed(findings: Iterable[Finding]) -> set[str]:
    return {f.rule for f in findings if isinstance(f, Result) and f.verdict == "pass"}


def failed(findings: Iterable[Finding]) -> set[str]:
    return {f.rule for f in findings if isinstance(f, Result) and f.verdict == "fail"}
