"""The ways in which scripts differ from the papers: sound habits, and faults.

Each function here takes what the paper's own takes, and then the right result. A fault is named
only if, with it, no row of its situation differs. In its formula, {r} is the reward, {next} the
discounted value, and {later} the discounted advantage. Three dots are the later steps, if any.
"""

from collections.abc import Callable
from typing import Any

from minirl.audit.engine.settings import Variant
from minirl.rules import Fault


def fault(
    rules: str,
    kind: Fault,
    found: str,
    name: str,
    change: Callable[..., Any],
    *needs: str,
    also: dict[str, Any] | None = None,
) -> Variant:
    """Faults of one rule that change the same name exclude each other."""
    return Variant(f"{rules} {name}", {name: change} | (also or {}), kind, found, rules, needs)
