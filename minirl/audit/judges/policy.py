"""A policy's loss against its paper."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.engine.settings import Variant
from minirl.audit.findings import Check, Finding, Result
from minirl.audit.judges import obstacles
from minirl.audit.judges.clips import judge_thresholds
from minirl.audit.judges.differences import counted, example, statement, without, written
from minirl.audit.judges.holding import MIN_ROWS, Held
from minirl.audit.judges.readings import read_settings
from minirl.audit.judges.weights import judge_weights
from minirl.audit.recorder.records import Remark, Site
from minirl.audit.table.heads import Heads
from minirl.audit.table.recording import Recording
from minirl.audit.table.statistics import share
from minirl.audit.variants.policies import ADVANTAGE
from minirl.audit.variants.steps import ORDINARY
from minirl.rules import faults

AT = dict(
    termination=" at a termination",
    time_limit=" at a time limit",
    rollout_end=" at a rollout's end",
)
OF_TARGETS = {ADVANTAGE, ORDINARY, *AT}
ADVANTAGE_RULES = {"rollouts": "gae", "fragments": "vtrace_advantage"}
ONE_AXIS = "one mean and one deviation for all rows of an update"


def judge_softmax(recording: Recording) -> Result:
    check = Check("softmax", "p = softmax(logits), over the actions")
    remark = next((r for r in recording.all(Remark) if r.topic == "softmax"), None)
    if remark is None:
        return check.passed()
    shown = (
        "logits of 5 and -5 should give the probabilities 1.00 and 0.00. A second softmax makes "
        "them 0.73 and 0.27, and one over the batch makes them depend on other rows."
    )
    check = check._replace(site=remark.site)
    return check.failed(faults.NOT_A_SOFTMAX, f"p = {remark.text}", shown)


def judge_policy(held: Held) -> Iterator[Finding]:
    whole, heads = held.fit, held.fit.part.heads
    check = Check("policy_loss", statement(whole, "policy_loss"), _site(heads, "mul"))
    faulty = whole.faults
    if not whole.is_clean:
        right = without(whole, [v for v in faulty if v.rules not in OF_TARGETS])
        everything = np.ones_like(right.wrong)
        found = counted(right, right.wrong, everything)
        yield check.failed(faults.OTHER_LOSS, found, example(right, right.wrong))
        return
    if whole.fits.sum() < MIN_ROWS:
        yield check.too_few("rows of the policy's loss")
        return

    # With its sign flipped, the larger of two objectives is the smaller of their opposites.
    is_negated = np.nanmedian(next(iter(whole.weights.values()))) < 0
    faulty = [v for v in faulty if not (is_negated and v.found.startswith("max("))]
    results = {}
    for check in (check, *_checks(whole)):
        own = [variant for variant in faulty if check.rule in _rules(variant, whole)]
        results[check.rule] = check.passed()
        if own and own[0].fault:
            right, found = without(whole, own), own[0].found
            if own[0].rules in OF_TARGETS - {ADVANTAGE}:
                found = written(whole, found) + AT.get(own[0].rules, "")
            results[check.rule] = check.failed(
                own[0].fault, found, example(right, ~right.fits & whole.fits)
            )
    if "scored_action" in results and (greedy := _judge_sampling(whole)):
        results["scored_action"] = greedy
    failed = {rule for rule, result in results.items() if result.verdict == "fail"}
    is_still = (
        "ratio" in results
        and not ((whole.model.step.log_prob - whole.model.step.old_log_prob).abs() > 1e-3).any()
    )
    if is_still and heads.played.round[-1] > 3:
        yield from (
            Check(rule).unread(obstacles.ONE_UPDATE)
            for rule in ("ratio", "clip_above", "clip_below")
        )
        failed.add("ratio")
        del results["ratio"]
    # A fault of the clip is named only if one width sorts the rows, so these findings come first.
    limits = [] if failed & {"ratio", "scored_action"} else list(judge_thresholds(whole))
    yield from (
        f
        for f in limits
        if "clip_above" not in failed or getattr(f, "diagnosis", "") == faults.OTHER_CLIP.name
    )
    yield from (result for rule, result in results.items() if rule in failed or "clip_" not in rule)
    if not any(variant.fault == faults.BROADCAST_ADVANTAGES for variant in faulty):
        yield from judge_weights(whole)
    yield from read_settings(held.found)


def _checks(fit: Fit) -> Iterator[Check]:
    heads, used = fit.part.heads, fit.model.used
    if "centre" in used:
        site = _site(heads, "mul")
        yield Check(
            "scored_action", "log p(the action that was drawn)", _site(heads, "log_prob", "gather")
        )
        yield Check(_advantage_rule(fit), statement(fit, "advantage"), site)
        yield Check("advantage_axis", ONE_AXIS, site)
    if hasattr(fit.part.paper, "ratio"):
        yield Check("ratio", statement(fit, "ratio"), _site(heads, "exp", "div", "mul"))
        site = _site(heads, "clamp", "clip", "mul")
        yield from (
            Check(rule, statement(fit, "objective"), site) for rule in ("clip_above", "clip_below")
        )
    if "correction" in used:
        yield Check("squashing", statement(fit, "log_prob"), _site(heads, "log_prob"))
        yield Check(
            "reparameterization",
            "x = mean + std x noise, with its gradient",
            _site(heads, "log_prob"),
        )


def _advantage_rule(fit: Fit) -> str:
    return "returns" if hasattr(fit.part.paper, "returns") else ADVANTAGE_RULES[fit.part.heads.data]


def _rules(variant: Variant, fit: Fit) -> list[str]:
    return [_advantage_rule(fit)] if variant.rules in OF_TARGETS else variant.rules.split()


def _judge_sampling(fit: Fit) -> Result | None:
    heads, step, visits = fit.part.heads, fit.model.step, fit.part.visits
    if heads.policy.family not in ("Categorical", "Normal"):
        return None
    greedy = ((step.action - step.old_policy.mode).abs() < 1e-6).reshape(len(visits), -1).all(1)
    if share(greedy.numpy()[~visits.real]) <= 0.99 or len(np.unique(visits.observation)) <= 100:
        return None
    check = Check(
        "scored_action", "log p(the action that was drawn)", _site(heads, "log_prob", "gather")
    )
    shown = f"{heads.steps.describe(step.here[-1])} played the mode, {step.action[-1].tolist()}."
    return check.failed(faults.GREEDY, "every action was the most likely one", shown)


def _site(heads: Heads, *operations: str) -> Site:
    return heads.recording.site(heads.policy.layers, *operations)
