"""A policy's loss against its paper."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.findings import Check, Finding, Result, failed
from minirl.audit.judges import obstacles
from minirl.audit.judges.clips import SIDES, judge_thresholds
from minirl.audit.judges.differences import (
    AT,
    counted,
    example,
    judge_variants,
    nearest_settings,
    statement,
)
from minirl.audit.judges.holding import MIN_ROWS, Held
from minirl.audit.judges.readings import read_settings
from minirl.audit.judges.weights import judge_weights
from minirl.audit.table.recording import Recording
from minirl.audit.table.statistics import share
from minirl.audit.variants import ADVANTAGE
from minirl.rules import faults

ADVANTAGE_RULES = {"rollouts": "gae", "fragments": "vtrace_advantage"}
ENTROPY = "entropy = -sum over all actions of p log p"
DRAWN = "log p(the action that was drawn)"


def judge_softmax(recording: Recording) -> Result:
    check = Check("softmax", "p = softmax(logits), over the actions")
    remark = recording.world.remarks.get("softmax")
    if remark is None:
        return check.passed()
    shown = (
        "logits of 5 and -5 should give the probabilities 1.00 and 0.00. A second softmax makes "
        "them 0.73 and 0.27, and one over the batch makes them depend on other rows."
    )
    check = check._replace(site=remark.site)
    return check.failed(faults.NOT_A_SOFTMAX, f"p = {remark.text}", shown)


def judge_policy(held: Held | None) -> Iterator[Finding]:
    if held is None or (held.fit.is_clean and held.fit.fits.sum() < MIN_ROWS):
        yield Check("policy_loss").too_few("rows of the policy's loss")
        return
    fit = held.fit
    if not fit.is_clean:
        right = fit.without([variant for variant in fit.faults if variant.rules not in AT])
        check = _check(fit, "policy_loss", statement(fit, "policy_loss"), "mul")
        found = counted(right, right.wrong, right.known)
        shown = example(right, right.wrong) + nearest_settings(right)
        yield check.failed(faults.OTHER_LOSS, found, shown)
        return
    yield from (results := list(_judge_functions(fit)))
    is_broadcast = any(variant.fault == faults.BROADCAST_ADVANTAGES for variant in fit.faults)
    weights = [] if is_broadcast else list(judge_weights(fit))
    if failed(results).isdisjoint({"ratio", "scored_action"}) and "loss_terms" not in failed(
        weights
    ):
        yield from _judge_limits(fit)
    yield from weights
    yield from read_settings(held)


def _judge_functions(fit: Fit) -> Iterator[Result]:
    def judge(rule: str, right: str, *operations: str) -> Result:
        return judge_variants(_check(fit, rule, right, *operations), fit, fit.faults_of(rule))

    yield judge("policy_loss", statement(fit, "policy_loss"), "mul")
    if "advantage" in fit.model.used:
        yield _judge_sampling(fit) or judge("scored_action", DRAWN, "log_prob", "gather")
        yield judge("advantage_axis", "one mean and one deviation for all rows of an update", "mul")
        is_episodic = hasattr(fit.part.paper, "returns")
        rule = "returns" if is_episodic else ADVANTAGE_RULES[fit.part.heads.data]
        own = [variant for variant in fit.faults if variant.rules in (ADVANTAGE, *AT)]
        yield judge_variants(_check(fit, rule, statement(fit, "advantage"), "mul"), fit, own)
    if own := fit.faults_of("loss_terms"):
        yield judge_variants(_check(fit, "loss_terms", ENTROPY, "exp", "mul"), fit, own)
    if "ratio" in fit.model.used and _ratios_move(fit):
        yield judge("ratio", statement(fit, "ratio"), "exp", "div", "mul")
    if "correction" in fit.model.used:
        yield judge("squashing", statement(fit, "log_prob"), "log_prob")
        yield judge("reparameterization", "x = mean + std x noise, with its gradient", "log_prob")


def _judge_limits(fit: Fit) -> Iterator[Finding]:
    if "ratio" in fit.model.used and not _ratios_move(fit):
        for check in map(Check, ["ratio", *SIDES]):
            is_early = fit.part.visits.round[-1] <= 3
            yield check.too_few("ratios") if is_early else check.unread(obstacles.ONE_UPDATE)
        return
    own, limits = fit.faults_of("clip_above"), list(judge_thresholds(fit))
    # With its sign flipped, the larger of two objectives is the smaller of their opposites.
    if not own or np.nanmedian(next(iter(fit.weights.values()))) < 0:
        yield from limits
        return
    # That fault is named only if one width sorts the rows.
    yield from (one for one in limits if faults.OTHER_CLIP.name in getattr(one, "faults", ()))
    for rule in SIDES:
        check = _check(fit, rule, statement(fit, "objective"), "clamp", "clip", "mul")
        yield judge_variants(check, fit, own)


def _ratios_move(fit: Fit) -> bool:
    return bool(((fit.model.step.log_prob - fit.model.step.old_log_prob).abs() > 1e-3).any())


def _judge_sampling(fit: Fit) -> Result | None:
    heads, step, visits = fit.part.heads, fit.model.step, fit.part.visits
    if heads.policy.family not in ("Categorical", "Normal"):
        return None
    greedy = ((step.action - step.old_policy.mode).abs() < 1e-6).reshape(len(visits), -1).all(1)
    if share(greedy.numpy()) <= 0.99 or len(np.unique(visits.observation)) <= 100:
        return None
    shown = f"{heads.steps.describe(step.here[-1])} played the mode, {step.action[-1].tolist()}."
    check = _check(fit, "scored_action", DRAWN, "log_prob", "gather")
    return check.failed(faults.GREEDY, "every action was the most likely one", shown)


def _check(fit: Fit, rule: str, right: str, *operations: str) -> Check:
    heads = fit.part.heads
    return Check(rule, right, heads.recording.site(heads.policy.layers, *operations))
