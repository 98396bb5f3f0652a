"""A critic against its paper, in each situation that a step can be in."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.engine.model import PaperError
from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step
from minirl.audit.findings import NOT_READ, Check, Finding, Result, Setting
from minirl.audit.judges import differences
from minirl.audit.judges.differences import EARNED, count_steps, example, statement, written
from minirl.audit.judges.formulas import recover_formula
from minirl.audit.judges.holding import MIN_ROWS, Held
from minirl.audit.judges.own_paper import own_names
from minirl.audit.judges.readings import read_settings
from minirl.audit.table import Array
from minirl.audit.table.statistics import close, group_mean, rounded, share
from minirl.audit.table.visits import groups
from minirl.audit.variants import ORDINARY, normalizer
from minirl.audit.variants.steps import situations
from minirl.rules import Fault, faults

LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "sub")  # where a value meets its target
LARGEST_C_MAX = 2  # the paper's is 1
FOLDED = Fault(
    "the final observation's value is added to a shaped reward, and cannot be told from it",
    "Keep the shaped reward in a variable such as `reward`, and add the value to a copy.",
)


def judge_targets(held: Held) -> Iterator[Finding]:
    fit, rows = held.fit, situations(held.fit.last)
    is_episodic = "returns" in fit.model.used  # then each target holds its episode's end
    if is_episodic or not rows[ORDINARY].any():  # as when it learns after every step
        rows[ORDINARY] = rows["rollout_end"] | is_episodic
    own = fit.faults if is_episodic else fit.faults_of(ORDINARY)
    yield (ordinary := _judge(held, ORDINARY, rows[ORDINARY], own))
    if ordinary.verdict != "unread" and not fit.differing(rows[ORDINARY]).any():
        yield from _judge_functions(fit)
    if ordinary.verdict == "pass":
        yield from _judge_rewards(fit)
        yield from read_settings(held)
        yield from () if is_episodic else _judge_endings(held, rows)


def _judge_endings(held: Held, rows: dict[str, Array]) -> Iterator[Finding]:
    fit, heads, steps = held.fit, held.fit.part.heads, held.fit.part.heads.steps
    trained = heads.errors[heads.errors.trained & steps.real[heads.errors.observation]]
    occurs = {rule: bool(some.any()) for rule, some in situations(Step(heads, trained)).items()}
    occurs = {rule: occurs[rule] or bool(rows[rule].any()) for rule in occurs}  # or ends a window
    if (
        steps.played_on.any()
        and not (steps.truncated & (steps.start >= 0))[trained.observation].any()
    ):
        yield Setting("time_limits", "ignored", "the script plays on, so no episode is cut")
        rows["time_limit"], occurs["time_limit"] = steps.played_on[fit.last.here], True
    # How many steps of a kind chance alone would have put into an update.
    early = heads.recording.playing & (steps.stepped_at < np.median(trained.time))
    due = early * share(np.isin(np.flatnonzero(early), trained.observation))
    for rule in ["termination", "time_limit", "rollout_end"][: 2 + (heads.data != "replay")]:
        check = _check(fit, rule)
        if occurs[rule] or (rule == "rollout_end" and trained.round[-1] < 3):
            result = _judge(held, rule, rows[rule], fit.faults_of(rule))
            seems_cut = faults.TRUNCATION_AS_TERMINATION.name in result.faults
            yield check.unread(FOLDED) if seems_cut and _reward_holds_next_value(fit) else result
        elif rule == "time_limit" and "endless" in heads.recording.world.remarks:
            yield Check(rule).passed("the env has no time limit")
        elif rule == "termination" and "no terminations" in heads.recording.world.remarks:
            yield Check(rule).passed("the env never terminates")
        elif rule == "rollout_end":
            yield Check(rule).passed("every rollout ends with an episode")
        elif (
            count := due[steps.terminated if rule == "termination" else steps.truncated].sum()
        ) < 20:
            yield check.too_few("such steps")
        elif rule == "time_limit":
            yield Check(rule).passed("steps that end at a time limit are left out")
        else:
            shown = f"about {count:.0f} of them should have been in an update, and none was."
            found = "no step that terminates is trained on"
            yield check.failed(faults.NO_TERMINAL_STEPS, found, shown)


def _reward_holds_next_value(fit: Fit) -> bool:
    """At time limits, as in SB3. No shaping follows V(next) by itself, since that is scripted."""
    if fit.part.heads.data == "replay" or not (shaped := fit.variants.get("shaped")):
        return False
    step, variables = fit.last, fit.part.heads.recording.world.variables
    pairs = np.c_[variables[shaped.found][step.here], step.next.value.numpy()]
    rows = np.flatnonzero(step.truncated.numpy() & np.isfinite(pairs).all(1))
    pairs = pairs[rows[np.unique(step.here[rows], return_index=True)[1]]]
    # Chance gives a correlation of 1 / sqrt(n), and seldom three times that.
    return len(pairs) > 9 and np.corrcoef(pairs.T)[0, 1] * np.sqrt(len(pairs)) > 3


def _judge(held: Held, rule: str, rows: Array, own: list[Variant]) -> Result:
    check, right = _check(held.fit, rule), held.fit.without(own)
    wrong, unknown = right.differing(rows), rows & ~right.known
    # Where the right value was never computed and names are guesses, rows are unknown, not wrong.
    suspects = wrong if wrong.any() or unknown.sum() < 0.9 * rows.sum() else unknown
    for variant, tried in _explanations(held, rule, right, own) if suspects.any() else ():
        explained = suspects & tried.fits
        # It must give a third of them exactly. The others may have a second fault.
        is_clear = 3 * explained.sum() > (suspects & (tried.known | right.known)).sum()
        is_partial = (rows & tried.fits).sum() < 0.9 * (rows & tried.known).sum()
        # A variant may come to less than its name says: a sum of one step, or one without rewards.
        is_short = is_partial and "step.after" in variant.changes
        if is_short or abs(tried.paper.reward_scale) < 1e-5:
            continue
        if variant.fault and is_clear and count_steps(right, explained) >= EARNED:
            found = written(held.fit, rule, variant.found)
            found += f", in {explained.sum()} of {rows.sum()} rows" * bool(is_partial)
            return check.failed(variant.fault, found, example(right, explained))
    if wrong.any():
        return _unnamed(check, right, wrong, rows)
    has_enough = (rows & right.fits).sum() >= (MIN_ROWS if rule == ORDINARY else 1)
    return check.passed() if has_enough else check.too_few("targets of such steps")


def _explanations(
    held: Held, rule: str, right: Fit, own: list[Variant]
) -> Iterator[tuple[Variant, Fit]]:
    """The search finds a fault of most rows. Another may lie in only some."""
    yield from ((variant, held.fit) for variant in own[:1])
    for variant in (variant for variant in held.faults if variant.rules == rule):
        with suppress(PaperError):
            yield variant, right.plus(variant)


def _unnamed(check: Check, right: Fit, wrong: Array, rows: Array) -> Result:
    part, heads, visits = right.part, right.part.heads, right.part.visits
    found = differences.counted(right, wrong, rows)
    shown = example(right, wrong) + differences.nearest_settings(right)
    if not part.is_loss and check.rule == ORDINARY:
        updates = groups(visits.time)
        same = close(visits.target, group_mean(visits.target, updates), 1e-4)
        if share(same[visits.size > 1]) > 0.9 and np.ptp(visits.target):
            shown = f"every row of the last update had the target {visits.target[-1]:.4g}."
            found = "target = the mean of the minibatch's targets"
            return check.failed(faults.BROADCAST_TARGETS, found, shown)
        has_one_weight = share(close(visits.weight / group_mean(visits.weight, updates), 1)) > 0.9
        are_made_once = heads.data == "rollouts" and not heads.critic.reevaluates
        if has_one_weight and are_made_once and heads.critic.targets_move:
            found = "a step gets another target at each visit, though no value was computed anew"
            return check.failed(faults.MISPLACED_TARGETS, found, shown)
    if not part.is_loss and (formula := recover_formula(right, wrong)):
        found = f"target = {formula}: {found}"
    result = check.failed(faults.OTHER_TARGET, found, shown)
    return replace(result, wants_more=count_steps(right, wrong) < EARNED)


def _judge_functions(fit: Fit) -> Iterator[Result]:
    """The rules about one function of the paper, which every target goes through."""
    heads, used = fit.part.heads, fit.model.used
    has_q = "next_value" in used and (heads.data == "replay" or heads.roles.width > 1)
    for rule, function, applies in [
        ("bootstrap", "next_value", has_q),
        ("bootstrap_mask", "next_value", has_q and heads.steps.has_masks),
        ("vtrace_weights", "w", "w" in used),
        ("squashing", "log_prob", "correction" in used),
        ("next_action", "log_prob", "correction" in used),
    ]:
        if applies:
            check = _check(fit, rule)._replace(right=statement(fit, function))
            own = fit.faults_of(rule)
            if function == "w" and not own:
                yield _judge_trace_limit(check, fit)
            else:
                yield differences.judge_variants(check, fit, own)


def _judge_trace_limit(check: Check, fit: Fit) -> Result:
    """A limit shows only in a row beyond it."""
    w = fit.paper.w(fit.model.step).nan_to_num().numpy()
    if w.max() > fit.paper.c_max + 0.01:
        return check.passed()
    if w.max() < LARGEST_C_MAX:
        return check.too_few("steps that the policy had changed since")
    step = fit.part.heads.steps.describe(fit.part.visits.observation[w.argmax()])
    return check.failed(faults.UNCLIPPED_VTRACE, "c = w", f"{step} had c = w = {w.max():.4g}.")


def _judge_rewards(fit: Fit) -> Iterator[Finding]:
    scale = round(rounded(float(fit.paper.reward_scale), 1e-4), 5)
    check = _check(fit, "reward_scaling")._replace(right=f"{abs(scale) or 1:g} r")
    if normalizer.has_units(fit):
        yield Setting("return_normalization", "running", "values are in its units too")
        yield Setting("reward_scale", 1.0 if fit.part.fixed else NOT_READ)
    elif "return_std" in fit.model.used:
        yield Setting("return_normalization", "rollout" if "return_std" in fit.numbers else None)
    if "running" in fit.variants:
        yield Setting("reward_transform", "running", "so targets are read where the reward is 0")
        yield check.passed("r times a running scale")
    elif scale > 0:
        if shaped := fit.variants.get("shaped"):
            yield Setting("reward_transform", "shaped", f"as in the variable `{shaped.found}`")
        yield check.passed()
    else:
        fault = faults.NEGATED_REWARD if scale else faults.LOST_REWARD
        yield check.failed(fault, f"{scale:g} r", f"a reward of 1 enters the target as {scale:g}.")


def _check(fit: Fit, rule: str) -> Check:
    heads, right = fit.part.heads, statement(fit, fit.part.function)
    if rule != ORDINARY and not own_names(fit.part.paper):
        right = written(fit, ORDINARY, "{r}" if rule == "termination" else "{r} + {next}(next)")
    return Check(rule, right, heads.recording.site(heads.roles.value_layers, *LOSSES))
