"""Moves a failure's `where` from the loss back to the line that made the wrong number."""

from typing import NamedTuple

from minirl.audit.findings import Finding, Result, located
from minirl.audit.recorder.records import EXITS, Operation
from minirl.audit.sites import where
from minirl.audit.table.roles import Roles
from minirl.rules import faults


class Lead(NamedTuple):
    """The operation that such a number comes from. None is for either value of its field."""

    names: str  # the likeliest first
    of: str  # whose answers go into it: "values", "policies", or "values policies"
    after_sum: bool | None = None
    has_gradient: bool | None = None
    in_loss: bool | None = True
    is_last: bool = False  # otherwise it is the first without a gradient, if there is one


DISCOUNT = Lead("mul masked_fill addcmul", "values", after_sum=False)
LATER_STEPS = Lead("mul masked_fill addcmul", "values", after_sum=True, has_gradient=False)
CHOICE = Lead("amax max amin min minimum mean argmax argmin __getitem__", "values", False, False)
TOTAL = Lead("add sub neg", "policies", has_gradient=True, is_last=True)
ENTROPY_IN_TARGET = Lead("sub add", "values policies", has_gradient=False)
WEIGHTS = Lead("exp div", "policies", has_gradient=False, in_loss=None)
TRACE = Lead("mul", "values policies", after_sum=True, has_gradient=False, is_last=True)
ACTING = Lead("argmin argmax max", "values", after_sum=False, in_loss=False)

ENDINGS = "termination", "time_limit"
TARGETS = "ordinary_target", *ENDINGS, "rollout_end", "reward_scaling"
# For a rule or a fault: its leads in turn. A word is the topic of a remark that has a site.
LEADS: dict[str, list[Lead | str]] = {
    **{rule: [DISCOUNT, LATER_STEPS, Lead("where", "values", None, False)] for rule in TARGETS},
    **{rule: [CHOICE] for rule in ("bootstrap", "bootstrap_mask")},
    **{rule: [TOTAL] for rule in ("entropy_sign", "kl_penalty", "loss_terms")},
    **{rule: [ENTROPY_IN_TARGET, CHOICE] for rule in ("temperature", "next_action")},
    **{rule: [ACTING, "step"] for rule in ("exploration", "even_exploration", "legal_actions")},
    **{rule: ["step"] for rule in ("real_rows", "buffer", "critic_action")},
    "vtrace_weights": [WEIGHTS, TRACE],
    "temperature_loss": [Lead("detach item", "policies", in_loss=None, is_last=True)],
    "prioritized_sampling": [Lead("numpy tolist item", "values", True, in_loss=False)],
    "smoothing": [Lead("add", "policies", has_gradient=False, in_loss=False, is_last=True)],
    "row_use": ["shuffle"],
    faults.SUM_RUNS_ON.name: [LATER_STEPS, DISCOUNT],
    faults.SUM_RUNS_FORWARDS.name: [LATER_STEPS, DISCOUNT],
    faults.NO_TERMINAL_STEPS.name: ["step"],
    faults.ATTACHED_TARGET.name: [DISCOUNT],
    faults.ATTACHED_ADVANTAGE.name: [Lead("sub", "values", has_gradient=True)],
    faults.SILENT_TERM.name: [
        Lead("detach", "policies", True),
        Lead("tolist", "policies", True, in_loss=False),
        TOTAL,
    ],
    faults.PARTIAL_VTRACE.name: [TRACE],
    faults.SHIFTED_TRACE.name: [TRACE],
    faults.NOT_OPTIMIZED.name: ["optimizer"],
    faults.NO_STEP.name: ["optimizer"],
    # These are made in the loss itself.
    faults.BROADCAST_TARGETS.name: [],
    faults.MIRRORED_QUANTILES.name: [],
}


def point_at_line(roles: Roles, finding: Finding) -> Finding:
    if not isinstance(finding, Result) or finding.verdict != "fail":
        return finding
    world = roles.recording.world
    for lead in LEADS.get(finding.diagnosis, LEADS.get(finding.rule, [])):
        if isinstance(lead, str) and lead in world.remarks:
            return located(finding, world.remarks[lead].site)
        if isinstance(lead, Lead) and (found := _follow(roles, lead)):
            if not (finding.rule in ENDINGS and world.step_site):
                return located(finding, found.site)
            trail = (
                "Its flags come through Python or numpy, where the audit cannot follow them: from "
                f"{where(world.step_site)} to {where(found.entry or found.site)}."
            )
            return located(finding, found.site, trail)
    return _around_numpy(roles, finding) if finding.rule in TARGETS else finding


def _follow(roles: Roles, lead: Lead) -> Operation | None:
    fields = "after_sum", "has_gradient", "in_loss"
    fitting = [
        operation
        for operation in _operations_on(roles, lead.of)
        if all(getattr(lead, field) in (None, getattr(operation, field)) for field in fields)
    ]
    for name in lead.names.split():
        if named := [operation for operation in fitting if operation.name == name]:
            plain = [one for one in named if not (one.has_gradient or lead.is_last)]
            return plain[0] if plain else named[-1]
    return None


def _around_numpy(roles: Roles, result: Result) -> Result:
    operations = _operations_on(roles, "values")
    exits = [one.site for one in operations if one.name in EXITS and not one.after_sum]
    entries = [one.entry for one in operations if one.in_loss and one.has_gradient and one.entry]
    if not (exits and entries) or not LEADS.get(result.diagnosis, True):
        return result
    trail = (
        "The target is made in Python or numpy, where the audit cannot follow it. Its values leave "
        f"torch at {where(exits[0])}, and it enters at {where(entries[-1])}."
    )
    return located(result, exits[0], trail)


def _operations_on(roles: Roles, whose: str) -> list[Operation]:
    answers = {"values": roles.values(), "policies": roles.policies}
    heads = [{layer for one in answers[name] for layer in one.kind[0]} for name in whose.split()]
    return [
        operation
        for operation in sorted(roles.recording.all(Operation))
        if all(any(layers & some for layers, _ in operation.sources) for some in heads)
    ]
