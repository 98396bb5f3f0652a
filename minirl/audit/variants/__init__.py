"""The ways in which scripts differ from the papers: sound habits, and faults.

A change takes what the paper's own function takes, and then the right result. In a formula, {r} is
the reward, {next} the discounted value, {later} the discounted advantage, and ... any later steps.
"""

from collections.abc import Callable
from typing import Any

from minirl.audit.engine.settings import Variant
from minirl.rules import Fault

ORDINARY = "ordinary_target"
ADVANTAGE = "advantage"  # stands for the rule that each paper has about it


def faults_of(table: list[Variant], rules: str, name: str, *needs: str) -> Callable[..., None]:
    """A function that adds to the table a fault of those rules, which changes that name."""

    def add(fault: Fault, found: str, change: Any, also: Any = None, holds: Any = None) -> None:
        changes = {name: change} | (also or {})
        slot = f"{rules} {name}" if "reward" in needs else rules  # an ending can have two faults
        table.append(Variant(slot, changes, fault, found, rules, needs, holds))

    return add
