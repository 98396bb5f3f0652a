"""A critic against its paper, in each situation that a step can be in."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from minirl.audit.engine.fit import Fit, evaluate
from minirl.audit.engine.model import PaperError
from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step
from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges.differences import (
    EARNED,
    count_steps,
    counted,
    example,
    statement,
    without,
    written,
)
from minirl.audit.judges.formulas import recover_formula
from minirl.audit.judges.holding import MIN_ROWS, Held
from minirl.audit.judges.own_paper import own_names
from minirl.audit.judges.readings import read_settings
from minirl.audit.table import Array
from minirl.audit.table.statistics import close, group_mean, rounded, share
from minirl.audit.table.visits import groups
from minirl.audit.variants.steps import ORDINARY, situations
from minirl.rules import faults

LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "sub")  # where a value meets its target
# Rules about a function of the paper. Each is judged on the ordinary steps.
FUNCTIONS = {"bootstrap": "next_value", "vtrace_weights": "w", "squashing": "correction"}
FUNCTIONS |= {"next_action": "correction"}


def judge_targets(held: Held) -> Iterator[Finding]:
    whole, heads = held.fit, held.fit.part.heads
    rows = _situations(whole)
    ordinary, is_sound = (
        _judge(held, ORDINARY, rows[ORDINARY]),
        not whole.differing(rows[ORDINARY]).any(),
    )
    yield ordinary
    if not is_sound or ordinary.verdict == "unread":
        return
    yield from _judge_functions(whole, rows[ORDINARY])
    if ordinary.verdict != "pass":
        return
    yield from (
        setting
        for setting in read_settings(held.found)
        if not (setting.name.startswith("reward_") and _runs(whole))
    )
    yield from _judge_rewards(whole)
    if "returns" in whole.model.used:  # each of those holds its episode's end
        return
    steps, played = heads.steps, heads.recording.playing
    early = played & (steps.stepped_at < np.median(whole.part.visits.time))
    chance = share(np.isin(np.flatnonzero(early), heads.errors.observation[heads.errors.trained]))
    for rule, ends in ("termination", steps.terminated), ("time_limit", steps.truncated):
        if rule == "time_limit" and steps.played_on.any() and not ends.any():
            yield Setting("time_limits", "ignored", "the script plays on, so no episode is cut")
            yield _judge(held, rule, steps.played_on[_last(whole).here])
        elif ends[heads.errors.observation[heads.errors.trained]].any():
            yield _judge(held, rule, rows[rule])
        else:
            yield _judge_untrained(_check(whole, rule), chance * (ends & early).sum())
    if heads.data != "replay":
        cut = situations(
            Step(heads, heads.errors[heads.errors.trained & steps.real[heads.errors.observation]])
        )
        if not cut["rollout_end"].any() and heads.errors.round[-1] >= 3:
            yield Check("rollout_end").passed("every rollout ends with an episode")
        else:
            yield _judge(held, "rollout_end", rows["rollout_end"])


def bootstrapped(fit: Fit, visits: object) -> Array:
    """The observation that each visit's target takes a value from, or -1."""
    last = Step(fit.part.heads, visits).last(getattr(fit.paper, "n_step", 1))
    return np.where(last.terminated, -1, last.next.here)


def _last(fit: Fit) -> Step:
    return Step(fit.part.heads, fit.part.visits).last(getattr(fit.paper, "n_step", 1))


def _situations(fit: Fit) -> dict[str, Array]:
    rows = situations(_last(fit))
    if "returns" in fit.model.used:
        rows[ORDINARY] = np.ones_like(rows[ORDINARY])
    elif not rows[ORDINARY].any():  # it learns after every step
        rows[ORDINARY] = rows["rollout_end"]
    return rows


def _judge(held: Held, rule: str, rows: Array) -> Result:
    whole = held.fit
    check, is_episodic = _check(whole, rule), "returns" in whole.model.used
    own = [
        v for v in whole.variants.values() if rule in v.rules.split() or (is_episodic and v.fault)
    ]
    right = without(whole, own)
    wrong, unknown = right.differing(rows), rows & ~right.fits & ~right.wrong
    # Where the right value was never computed and names are guesses, rows are unknown, not wrong.
    suspects = wrong if wrong.any() or unknown.sum() < 0.9 * rows.sum() else unknown
    for variant, tried in _explanations(held, rule, right, own) if suspects.any() else ():
        explained = suspects & tried.fits
        is_clear = (
            3 * explained.sum() > (suspects & (tried.known | right.known)).sum()
        )  # the rest may have a second
        if is_clear and count_steps(whole, explained) >= EARNED and variant.fault:
            found = written(whole, variant.found)
            if explained.sum() < 0.9 * (rows & (right.fits | explained)).sum():
                found += f", in {explained.sum()} of {rows.sum()} rows"
            return check.failed(variant.fault, found, example(right, explained))
    if wrong.any():
        return _unnamed(check, right, wrong, rows)
    least = MIN_ROWS if rule == ORDINARY else 1
    return (
        check.passed()
        if (rows & right.fits).sum() >= least
        else check.too_few("targets of such steps")
    )


def _explanations(
    held: Held, rule: str, right: Fit, own: list[Variant]
) -> Iterator[tuple[Variant, Fit]]:
    """The search has found a fault of most rows. Another may lie in only some."""
    yield from ((variant, held.fit) for variant in own[:1])
    for variant in (variant for variant in held.faults if rule in variant.rules.split()):
        with suppress(PaperError):
            yield (
                variant,
                evaluate(right.part, {**right.variants, variant.slot: variant}, right.numbers),
            )


def _unnamed(check: Check, right: Fit, wrong: Array, rows: Array) -> Result:
    part, heads, shown = right.part, right.part.heads, example(right, wrong)
    found, visits = counted(right, wrong, rows), part.visits
    if not part.is_loss and check.rule == ORDINARY:
        same = close(visits.target, group_mean(visits.target, groups(visits.time)), 1e-4)
        if share(same[visits.size > 1]) > 0.9 and np.ptp(visits.target):
            shown = f"every row of the last update had the target {visits.target[-1]:.4g}."
            found = "target = the mean of the minibatch's targets"
            return check.failed(faults.BROADCAST_TARGETS, found, shown)
        if heads.data == "rollouts" and heads.critic.targets_move and not heads.critic.reevaluates:
            found = "a step gets another target at each visit, though no value was computed anew"
            return check.failed(faults.MISPLACED_TARGETS, found, shown)
    if not part.is_loss and (formula := recover_formula(right, wrong)):
        found = f"target = {formula}: {found}"
    result = check.failed(faults.OTHER_TARGET, found, shown)
    return replace(result, wants_more=count_steps(right, wrong) < EARNED)


def _judge_functions(whole: Fit, rows: Array) -> Iterator[Result]:
    used = whole.model.used
    rules = {rule: name for rule, name in FUNCTIONS.items() if name in used}
    if whole.part.heads.steps.has_masks and "legal" in vars(
        whole.model.step.last(getattr(whole.paper, "n_step", 1)).next
    ):
        rules["bootstrap_mask"] = "next_value"
    if whole.part.heads.roles.width == 1 and whole.part.heads.data != "replay":
        rules.pop("bootstrap", None)
    for rule, function in rules.items():
        check = _check(whole, rule)._replace(
            right=statement(whole, "log_prob" if function == "correction" else function)
        )
        own = [variant for variant in whole.variants.values() if rule in variant.rules.split()]
        if own and own[0].fault:
            right = without(whole, own)
            yield check.failed(
                own[0].fault, own[0].found, example(right, rows & ~right.fits & whole.fits)
            )
        elif (
            rule == "vtrace_weights"
            and not ((whole.paper.w(whole.model.step) - 1).abs() > 0.01).any()
        ):
            yield check.too_few("steps that the policy had changed since")
        else:
            yield check.passed()


def _runs(fit: Fit) -> bool:
    return "running" in fit.variants


def _judge_rewards(whole: Fit) -> Iterator[Finding]:
    scale = rounded(float(whole.paper.reward_scale), 1e-4)
    check = _check(whole, "reward_scaling")._replace(right=f"{abs(scale):g} r")
    if "return_std" in whole.model.used:
        yield Setting("return_normalization", "rollout" if "return_std" in whole.numbers else None)
    if _runs(whole):
        yield Setting("reward_transform", "running", "so targets are read where the reward is 0")
        yield check.passed("r times a running scale")
    elif scale > 1e-5:
        yield check.passed()
    else:
        fault, scale = (faults.NEGATED_REWARD, scale) if scale < -1e-5 else (faults.LOST_REWARD, 0)
        check = check._replace(right=check.right if scale else "r")
        yield check.failed(fault, f"{scale:g} r", f"a reward of 1 enters the target as {scale:g}.")


def _judge_untrained(check: Check, due: float) -> Result:
    """For a kind of step that no update used, where chance alone would have used `due`."""
    if due < 20:
        return check.too_few("such steps")
    if check.rule == "time_limit":
        return check._replace(right="").passed("steps that end at a time limit are left out")
    shown = f"about {due:.0f} of them should have been in an update, and none was."
    return check.failed(faults.NO_TERMINAL_STEPS, "no step that terminates is trained on", shown)


def _check(fit: Fit, rule: str) -> Check:
    heads, right = fit.part.heads, statement(fit, fit.part.function)
    if rule != ORDINARY and not own_names(fit.part.paper):
        right = written(fit, "{r}" if rule == "termination" else "{r} + {next}(next)")
    return Check(rule, right, heads.recording.site(heads.roles.value_layers, *LOSSES))
