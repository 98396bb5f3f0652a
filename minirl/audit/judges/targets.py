"""Compares targets with the right formula, in each situation that a step can be in."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.fitting import close, group_mean, share
from minirl.audit.judges.formulas import CONSTANT, Formula, Terms, evaluate, explain, take, write
from minirl.audit.recorder.records import Site
from minirl.audit.table import Array
from minirl.audit.table.errors import Errors
from minirl.audit.table.recording import Recording
from minirl.audit.table.visits import groups
from minirl.rules import Fault, faults

LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "sub")  # where a value meets its target
NO_BOOTSTRAP = {
    "ordinary_target": faults.CUT_OFF,
    "time_limit": faults.TRUNCATION_AS_TERMINATION,
    "rollout_end": faults.ROLLOUT_END_AS_TERMINATION,
}


@dataclass(frozen=True)
class Targets:
    """Targets that were read, each with the terms that could have gone into it."""

    y: Array  # [N]
    observation: Array  # [N]
    last: Array  # [N]: the last step that the target should hold a reward of
    terms: Terms  # the rewards come first, and the bootstrap second
    precision: float
    recording: Recording
    site: Site
    form: str = "{}"  # the target, of which `y` may be a part

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Array) -> Self:
        y, observation, last = self.y[rows], self.observation[rows], self.last[rows]
        return replace(self, y=y, observation=observation, last=last, terms=take(self.terms, rows))

    @property
    def paid(self) -> Array:
        return next(iter(self.terms.values())).values

    @property
    def bootstrap(self) -> str:
        return list(self.terms)[1]

    @property
    def readable(self) -> Array:
        return np.asarray(
            self.recording.steps.real[self.observation] & ~np.isnan(self.y + self.paid)
        )

    def write(self, formula: Formula) -> str:
        return f"target = {self.form.format(write(formula))}"

    def usual(self, *names: str) -> Formula:
        """The formula of the reward and those terms."""
        names = next(iter(self.terms)), CONSTANT, *names
        return {name: self.terms[name].usual for name in names if self.terms[name].usual}


def judge_situation(rule: str, targets: Targets, right: Formula) -> Result:
    check = Check(rule, targets.write(right), targets.site)
    if not len(targets):
        return check.too_few("targets of such steps")
    fits = close(targets.y, evaluate(right, targets.terms), targets.precision)
    if fits.all():
        return check.passed()
    wrong = targets[~fits]
    found = explain(wrong.y, wrong.terms, wrong.precision)
    if not targets.recording.names.exact:  # a few rows have the wrong name, or neighbours with none
        alike = wrong.observation[found[1]] if found else np.zeros(0)
        if len(np.unique(alike)) < 3 or len(alike) < 0.02 * len(targets):
            return check.passed() if share(fits) > 0.7 else _unexplained(check, wrong, right, fits)
    if found is None:
        return _unexplained(check, wrong, right, fits)
    formula, matched = found
    if rule == "termination" and CONSTANT in formula and set(formula) <= {*right, CONSTANT}:
        return check.passed(f"{targets.write(formula)}: the script pays for an ending")
    observed = f"{targets.write(formula)}{_where(wrong[matched], len(targets))}"
    # A formula with as many terms as it has steps would fit any targets.
    is_earned = len(np.unique(wrong.observation[matched])) > len(formula)
    fault = _diagnose(rule, formula, right, targets.terms) if is_earned else faults.OTHER_TARGET
    return check.failed(fault, observed, _example(wrong[matched], formula, right))


def judge_endings(
    targets: Targets, bootstrap: Formula, ordinary: Targets, right: Formula, drawn: Array
) -> Iterator[Finding]:
    """`right` is the `ordinary` targets' formula. `drawn` is each step's chance to be trained."""
    steps = targets.recording.steps
    endings = {
        "termination": (steps.terminated, targets.usual()),
        "time_limit": (steps.truncated, bootstrap),
    }
    for rule, (ends_so, formula) in endings.items():
        if rule == "time_limit" and steps.played_on.any() and not ends_so.any():
            yield Setting("time_limits", "ignored", "the script plays on, so no episode is cut")
            yield judge_situation(rule, ordinary[steps.played_on[ordinary.last]], right)
        elif ends_so[targets.last].any():
            yield judge_situation(rule, targets[targets.readable & ends_so[targets.last]], formula)
        else:
            yield _judge_untrained(Check(rule, "target = r", targets.site), drawn[ends_so].sum())


def judge_without_discount(targets: Targets, errors: Errors, right: str) -> Result:
    """For ordinary steps whose targets no discount explains. `right` has symbols for numbers."""
    check, shown = Check("ordinary_target", right, targets.site), errors[errors.weight != 0]
    same = close(shown.target, group_mean(shown.target, groups(shown.time)), 1e-4)
    if share(same[shown.batch_size() > 1]) > 0.9:
        example = f"every row of the last update had the target {shown.target[-1]:.4g}."
        observed = "target = the mean of the minibatch's targets"
        return check.failed(faults.BROADCAST_TARGETS, observed, example)
    if len(targets) < 50:
        return check.too_few("targets of ordinary steps")
    found = explain(targets.y, targets.terms, targets.precision)
    if found is None:
        return _unexplained(check, targets, {}, np.zeros(len(targets), bool))
    formula, matched = found
    right_terms = [name for name in targets.terms if name in right.split()]
    fault = _diagnose(check.rule, formula, right_terms, targets.terms)
    observed = f"{targets.write(formula)}{_where(targets[matched], len(targets))}"
    return check.failed(fault, observed, _example(targets[matched], formula, {}))


def _judge_untrained(check: Check, due: float) -> Result:
    """For a kind of step that no update used, where chance alone would have used `due`."""
    if due < 20:
        return check.too_few("such steps")
    if check.rule == "time_limit":
        return check._replace(right="").passed("steps that end at a time limit are left out")
    example = f"about {due:.0f} of them should have been in an update, and none was."
    return check.failed(faults.NO_TERMINAL_STEPS, "no step that terminates is trained on", example)


def _diagnose(rule: str, found: Formula, right: Collection[str], terms: Terms) -> Fault:
    if found.get("V(t)") == -1:
        return faults.CRITIC_LEARNS_ADVANTAGE
    if found == {"V(t)": 1}:  # that is no bootstrap: the step has no advantage at all
        return faults.OTHER_TARGET
    for name in found:
        if name not in right and (fault := terms[name].fault):
            return fault
    rewards = {name for name in terms if name.startswith("r")}
    bootstraps = bool(set(found) - rewards - {CONSTANT})
    if rule == "termination" and bootstraps:
        return faults.PAST_TERMINATION
    if rule != "termination" and not bootstraps:
        return NO_BOOTSTRAP[rule]
    return faults.OTHER_TARGET if rewards & set(found) else faults.LOST_REWARD


def _where(wrong: Targets, total: int) -> str:
    """Where a fault lies, if it is not in all rows."""
    if len(wrong) > 0.9 * total:
        return ""
    steps, here = wrong.recording.steps, wrong.observation
    updates_before = np.searchsorted(wrong.recording.update_times, steps.stepped_at)
    places = {
        ", each the first of an episode": steps.previous[here] < 0,
        ", each just before an episode's last": steps.ended[steps.next[here]],
        ", each the last of a rollout": updates_before[steps.following[here]]
        > updates_before[here],
    }
    place = next((name for name, rows in places.items() if rows.all()), "")
    return f", in {len(wrong)} of {total} rows{place}"


def _example(wrong: Targets, found: Formula, right: Formula) -> str:
    """A row with a large miss, and with a reward if any has one."""
    should = evaluate(right, wrong.terms)
    misses = np.nan_to_num(np.abs(wrong.y - should)).clip(max=1)
    row = int(np.argmax(misses + (np.nan_to_num(wrong.paid) != 0)))
    values = {name: wrong.terms[name].values[row] for name in right | found if name != CONSTANT}
    given = ", ".join(
        f"{name} was never computed" if np.isnan(value) else f"{name} = {value:.4g}"
        for name, value in values.items()
    )
    step = wrong.recording.steps.describe(wrong.observation[row])
    should_be = f", and should be {should[row]:.4g}" if right and np.isfinite(should[row]) else ""
    what = "The target" if wrong.form == "{}" else "The sum of these terms"
    return f"{step}{given and ': '}{given}. {what} was {wrong.y[row].round(6) + 0:.4g}{should_be}."


def _unexplained(check: Check, wrong: Targets, right: Formula, fits: Array) -> Result:
    """A script may add to the reward, so a target that fits nothing is not yet a wrong one."""
    observed = f"{len(wrong)} of {len(fits)} targets follow no formula of rewards and values"
    example = _example(wrong, {}, right)
    misses = wrong.y - evaluate(right, wrong.terms)
    spread = np.abs(misses - group_mean(misses, groups(wrong.observation)))
    varies = bool(right) and share(spread > 1e-3) > 0.2  # a reward would be the same at each visit
    if wrong.recording.names.exact and (varies or check.rule in ("time_limit", "rollout_end")):
        return check.failed(faults.OTHER_TARGET, observed, example)
    result = check.unread(obstacles.FOREIGN_TERMS, observed, example)
    return replace(result, wants_more=len(wrong) < 10)
