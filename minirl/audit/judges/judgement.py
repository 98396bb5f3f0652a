"""All that the judges found of one script."""

from typing import NamedTuple

from minirl.audit.findings import Check, Finding
from minirl.rules import Fault

UNKNOWN = "unknown"


class Judgement(NamedTuple):
    algorithm: str
    findings: list[Finding]
    features: frozenset[str] = frozenset()  # that bring rules of their own


def unknown(obstacle: Fault) -> Judgement:
    return Judgement(UNKNOWN, [Check("algorithm").unread(obstacle)])


def features(**present: bool) -> frozenset[str]:
    return frozenset(name for name, is_present in present.items() if is_present)
