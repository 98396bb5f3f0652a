"""Moves a failure's `where` from the loss back to the line that made the wrong number."""

from collections.abc import Collection
from typing import NamedTuple

from minirl.audit.findings import Finding, Result, located
from minirl.audit.recorder.records import EXITS, Kind, Operation
from minirl.audit.sites import where
from minirl.audit.table.roles import Roles
from minirl.rules import faults


class Lead(NamedTuple):
    """The first operation with one of these names, on the way from an answer to a loss."""

    names: str
    answers: str = "values"  # or "policies"
    after_sum: bool | None = None  # as in an `Operation`, or None for either


DISCOUNT = Lead("mul where masked_fill addcmul", after_sum=False)
LATER_STEPS = Lead("mul where masked_fill addcmul", after_sum=True)
CHOICE = Lead("max amax min amin minimum maximum argmax argmin mean sum gather")
ENDINGS = "termination", "time_limit"
BY_RULE = dict.fromkeys(["ordinary_target", *ENDINGS, "rollout_end", "reward_scaling"], DISCOUNT)
BY_RULE |= dict.fromkeys(["bootstrap", "bootstrap_mask"], CHOICE)
BY_FAULT = {faults.SUM_RUNS_ON.name: LATER_STEPS, faults.SUM_RUNS_FORWARDS.name: LATER_STEPS}


def point_at_line(roles: Roles, finding: Finding) -> Finding:
    if not isinstance(finding, Result) or finding.verdict != "fail":
        return finding
    lead = BY_FAULT.get(finding.diagnosis) or BY_RULE.get(finding.rule)
    if lead is None:
        return finding
    answers = roles.values() if lead.answers == "values" else roles.policies
    own = _operations_on(roles, {answer.kind for answer in answers})
    if found := _first(own, lead):
        trail, start = "", roles.recording.world.step_site
        if finding.rule in ENDINGS and start and found.entry:
            trail = (
                f"The flags in it went through Python or numpy, where the audit cannot follow "
                f"them: from {where(start)} to {where(found.entry)}."
            )
        return located(finding, found.site, trail)
    left = [one for one in own if one.name in EXITS]
    entries = [one.entry for one in own if one.in_loss and one.has_gradient and one.entry]
    if not (left and entries):
        return finding
    trail = (
        f"The number is made in Python or numpy, where the audit cannot follow it. Its values "
        f"leave torch at {where(left[0].site)}, and it enters at {where(entries[-1])}."
    )
    return located(finding, left[0].site, trail)


def _operations_on(roles: Roles, kinds: Collection[Kind]) -> list[Operation]:
    return sorted(
        one for one in roles.recording.all(Operation) if not one.sources.isdisjoint(kinds)
    )


def _first(operations: list[Operation], lead: Lead) -> Operation | None:
    named = (one for one in operations if one.in_loss and one.name in lead.names.split())
    fitting = (one for one in named if lead.after_sum in (None, one.after_sum))
    return min(fitting, key=lambda one: one.has_gradient, default=None)
