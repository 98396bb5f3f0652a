"""The rules of deep RL that minirl checks, and the one report on them.

The audit and the probes are two kinds of evidence for a rule. Each gives `Result`s, and neither is
known here.
"""

from minirl.rules.catalogue import ALGORITHMS, RULES, Fault, Rule, faults, rules_of
from minirl.rules.result import Readings, Result, Verdict

__all__ = [
    "ALGORITHMS",
    "RULES",
    "Fault",
    "Readings",
    "Result",
    "Rule",
    "Verdict",
    "faults",
    "rules_of",
]
