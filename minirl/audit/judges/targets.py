"""Compares targets with the right formula, in each situation that a step can be in."""

from dataclasses import dataclass, replace

import numpy as np

from minirl.audit.findings import Result, passed, too_few, unread
from minirl.audit.judges.fitting import close, group_mean, share
from minirl.audit.judges.formulas import (
    CONSTANT,
    Blame,
    Formula,
    Terms,
    evaluate,
    explain,
    take,
    write,
)
from minirl.audit.recorder.records import Site
from minirl.audit.table import Array
from minirl.audit.table.steps import Steps
from minirl.audit.table.visits import groups

LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "sub")  # where a value meets its target
NO_BOOTSTRAP: dict[str, Blame] = {
    "ordinary_target": (
        "the future is cut off at a step that ends nothing",
        "Remove the bootstrap only where this very step terminated. Check that the flag is not "
        "inverted, and not another step's.",
    ),
    "time_limit": (
        "truncation treated as termination",
        "A time limit does not end the task. Where `truncated` is set, bootstrap from the value of "
        "the final observation; only `terminated` makes the future worth zero.",
    ),
    "rollout_end": (
        "a rollout's end treated as termination",
        "The episode goes on after the rollout. Evaluate the observation that follows its last "
        "step, and bootstrap from that.",
    ),
}
PAST_TERMINATION = (
    "bootstrap past a termination",
    "Multiply the bootstrap by `1 - terminated`, with the flag that this very step returned.",
)
NEXT_EPISODE = (
    "bootstrap from the next episode",
    "After an ending, the env may already have returned the next episode's first observation. Keep "
    "the final one for a time limit, and bootstrap from nothing after a termination.",
)
SUM_RUNS_ON = (
    "the sum runs on into the next episode",
    "Stop the sum wherever this step ended its episode, by termination or by a time limit.",
)
OWN_OBSERVATION = (
    "bootstrap from the step's own observation",
    "Bootstrap from the observation that the step led to. If that is what you store, copy it: it "
    "may share memory with the one before.",
)
SHIFTED_REWARD = (
    "rewards are off by one step",
    "Store each reward with the observation and the action that earned it.",
)
ON_ADVANTAGE = (
    "the critic is trained on the advantage",
    "Add the old value to it to get the target.",
)
LOST_REWARD = (
    "the reward is missing",
    "Add the step's reward. An ending removes only what follows.",
)
BROADCAST = "values and targets are broadcast against each other"
OTHER = ("the target is not the paper's", "Make the target follow the expected formula.")


@dataclass(frozen=True)
class Targets:
    """Targets that were read, each with the terms that could have gone into it."""

    y: Array  # [N]
    terms: Terms
    observation: Array  # [N]
    places: dict[str, Array]  # [N] each: kinds of step, to say where a rare fault lies
    steps: Steps
    exact: bool  # whether every row's name is certain
    precision: float
    site: Site

    def __getitem__(self, rows: Array) -> "Targets":
        places = {name: where[rows] for name, where in self.places.items()}
        own = dict(y=self.y[rows], observation=self.observation[rows])
        return replace(self, terms=take(self.terms, rows), places=places, **own)  # type: ignore[arg-type]

    def follow(self, formula: Formula) -> Array:
        return close(self.y, evaluate(formula, self.terms), self.precision)


def usual_places(steps: Steps, observations: Array) -> dict[str, Array]:
    return {
        "the first of an episode": steps.previous[observations] < 0,
        "just before an episode's last": steps.ended[steps.next[observations]],
    }


def judge_situation(rule: str, targets: Targets, right: Formula) -> Result:
    if not len(targets.y):
        return too_few(rule, "targets of such steps")
    fits, expected = targets.follow(right), f"target = {write(right)}"
    wrong = targets[~fits]
    found = explain(wrong.y, wrong.terms, wrong.precision) if len(wrong.y) else None
    if not targets.exact:  # a few rows may have the wrong name, or a neighbour without one
        count = len(np.unique(wrong.observation[found[1]])) if found else 0
        if count < 3 or (found and found[1].sum() < 0.02 * len(fits)):
            found, fits = None, fits | (share(fits) > 0.7)
    if fits.all():
        return passed(rule, expected, expected)
    if found is None:
        return _unexplained(rule, wrong, right, share(~fits))
    formula, matched = found
    if rule == "termination" and CONSTANT in formula and set(formula) <= {*right, CONSTANT}:
        return passed(rule, f"target = {write(formula)}: the script pays for an ending", expected)
    observed = f"target = {write(formula)}{_where(wrong[matched], len(fits))}"
    diagnosis, fix = _blame(rule, formula, right, targets.terms)
    example = _example(wrong[matched], formula, right)
    return Result(rule, "fail", expected, observed, diagnosis, example, fix, targets.site)


def judge_without_discount(targets: Targets, expected: str) -> Result:
    """For ordinary steps whose targets no discount explains."""
    rule = "ordinary_target"
    if len(targets.y) < 50:
        return too_few(rule, "targets of ordinary steps")
    found = explain(targets.y, targets.terms, targets.precision)
    if found is None:
        return replace(_unexplained(rule, targets, {}, 1.0), expected=expected)
    formula, matched = found
    names = [name for name, term in targets.terms.items() if name in expected and name != CONSTANT]
    diagnosis, fix = _blame(rule, formula, dict.fromkeys(names, 1.0), targets.terms)
    observed = f"target = {write(formula)}{_where(targets[matched], len(matched))}"
    example = _example(targets[matched], formula, {})
    return Result(rule, "fail", expected, observed, diagnosis, example, fix, targets.site)


def judge_untrained(rule: str, expected_visits: float, site: Site) -> Result:
    """For a kind of step that no update used, where chance alone would have given that many."""
    if expected_visits < 20:
        return too_few(rule, "such steps")
    if rule == "time_limit":
        return passed(rule, "steps that end at a time limit are left out")
    return Result(
        rule,
        "fail",
        "target = r",
        "no step that terminates is trained on",
        "terminal steps are left out",
        f"about {expected_visits:.0f} of them should have been in an update, and none was",
        "Store the step before you leave the episode's loop. It is the one that anchors all values.",
        site,
    )


def _blame(rule: str, found: Formula, right: Formula, terms: Terms) -> Blame:
    if found.get("V(t)") == -1:
        return ON_ADVANTAGE
    for name in found:
        if name not in right and (blame := terms[name].blame):
            return blame
    rewards = {name for name in terms if name == CONSTANT or name.startswith("r")}
    if set(found) <= rewards and not set(right) <= rewards:
        return NO_BOOTSTRAP[rule]
    if rule == "termination" and not set(found) <= rewards:
        return PAST_TERMINATION
    return OTHER if set(found) & rewards - {CONSTANT} or not set(right) & rewards else LOST_REWARD


def _where(wrong: Targets, total: int) -> str:
    if len(wrong.y) > 0.9 * total:
        return ""
    places = [name for name, where in wrong.places.items() if where.all()]
    return f", in {len(wrong.y)} of {total} rows" + (f", each {places[0]}" if places else "")


def _example(wrong: Targets, found: Formula, right: Formula) -> str:
    """The row with the largest miss, among those that show a reward."""
    should = evaluate(right, wrong.terms)
    pays = np.nan_to_num(next(iter(wrong.terms.values())).values) != 0
    row = int(np.argmax(np.nan_to_num(np.abs(wrong.y - should)).clip(max=1) + pays))
    values = {name: wrong.terms[name].values[row] for name in right | found if name != CONSTANT}
    given = ", ".join(
        f"{name} was never computed" if np.isnan(value) else f"{name} = {value:.4g}"
        for name, value in values.items()
    )
    text = f"{wrong.steps.describe(wrong.observation[row])}: {given}. The target was "
    text += f"{wrong.y[row].round(6) + 0:.4g}"
    return text + (
        f", and should be {should[row]:.4g}." if right and should[row] == should[row] else "."
    )


def _unexplained(rule: str, wrong: Targets, right: Formula, portion: float) -> Result:
    """A script may add to the reward, so a target that fits nothing is not yet a wrong one."""
    expected, example = f"target = {write(right)}", _example(wrong, {}, right)
    observed = (
        f"{portion:.0%} of the targets follow no formula of {', '.join(list(wrong.terms)[:4])}, ..."
    )
    misses = wrong.y - evaluate(right, wrong.terms)
    spread = np.abs(misses - group_mean(misses, groups(wrong.observation)))
    varies = bool(right) and share(spread > 1e-3) > 0.2  # a reward would be the same at each visit
    if wrong.exact and (varies or rule in ("time_limit", "rollout_end")):
        return Result(rule, "fail", expected, observed, OTHER[0], example, OTHER[1], wrong.site)
    obstacle = "the targets hold something besides the env's rewards and the network's values"
    fix = (
        "If the script shapes rewards or normalises values, switch that off for the audit. If it "
        "does not, the targets are wrong: check that each belongs to its row."
    )
    result = unread(rule, obstacle, fix, observed, example)
    return replace(result, expected=expected, wants_more=len(wrong.y) < 10)


def broadcast(target: float, expected: str, site: Site) -> Result:
    return Result(
        "ordinary_target",
        "fail",
        expected,
        "target = the mean of the minibatch's targets",
        BROADCAST,
        f"every row of the last update had the target {target:.4g}",
        "Give both the same shape. [N, 1] minus [N] is [N, N], which pairs each row with all.",
        site,
    )
