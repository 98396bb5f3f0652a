"""The weight of each term in a loss that fits: its sign, and its size beside the first term's."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.findings import ANYTHING, Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.readings import moving
from minirl.audit.table import Array
from minirl.audit.table.statistics import group_mean
from minirl.audit.table.visits import groups
from minirl.rules import Fault, faults

NEGLIGIBLE = 2e-5
# For a term: the rule about its sign, the fault, and its formula with the right sign.
SIGNS: dict[str, tuple[str, Fault, str]] = {
    "policy": ("advantage_sign", faults.NEGATED_ADVANTAGE, "-advantage x {factor}"),
    "entropy": ("entropy_sign", faults.ENTROPY_PENALTY, "... - {size:g} entropy"),
    "kl": ("kl_penalty", faults.KL_REWARD, "... + {size:g} {penalty}"),
    "value_loss": ("value_loss", faults.MAXIMIZED_ERROR, "+ the value loss"),
}
OTHER_SIGN = "loss_terms", faults.NEGATED_TERM, "+ {size:g} {name}"
# What a bare parameter may be turned into a deviation by, and the derivative of that.
TO_DEVIATION: list[tuple[Callable[[Array], Array], Callable[[Array], Array]]] = [
    (np.exp, np.exp),
    (lambda x: np.logaddexp(0, x), lambda x: 1 / (1 + np.exp(-x))),
    (lambda x: np.exp(x / 2), lambda x: np.exp(x / 2) / 2),
    (np.abs, np.sign),
]


def judge_weights(fit: Fit) -> Iterator[Finding]:
    heads, paper, weights, unit = fit.part.heads, fit.paper, dict(fit.weights), _unit(fit)
    layers = heads.roles.value_layers if fit.part.function == "value_loss" else heads.policy.layers
    if "penalty" in fit.model.used:
        weights.setdefault("kl", np.zeros(len(unit)))
        yield Setting("kl_term", bool(paper.penalty))
    if "centre" in fit.model.used:
        yield from _read_policy_gradient(fit, unit)
    if "entropy" in weights and heads.policy.family == "Normal" and not fit.part.recorded.all():
        weights["entropy"] = _entropy_of_bare_deviation(fit)

    silent = []
    for index, (name, weight) in enumerate(weights.items()):
        rule, fault, formula = SIGNS.get(name, OTHER_SIGN)
        sizes = (weight / unit)[fit.fits & np.isfinite(weight / unit)]
        if not len(sizes) and name in paper.optional_terms:
            yield Check(rule).unread(obstacles.MIXED_DEVIATION)
            continue
        # The first term is the unit, so only its sign counts.
        setting = moving(f"{name}_coef", np.append(sizes if index else np.sign(sizes), 0))
        size = float(setting.value or 0)
        if abs(size) < NEGLIGIBLE or not fit.part.observed.any():
            size, setting = 0, Setting(setting.name, 0.0, hidden=(-NEGLIGIBLE, NEGLIGIBLE))
            silent += [] if name in paper.optional_terms else [name]
        if index and (name in paper.optional_terms or name not in SIGNS):
            yield setting
        factor, penalty = (
            "ratio" if "ratio" in fit.model.used else "log p",
            vars(paper).get("penalty"),
        )
        right = formula.format(factor=factor, name=name, size=abs(size), penalty=penalty or "KL")
        found = re.sub("[+-]", lambda sign: "+" if sign[0] == "-" else "-", right, count=1)
        check = Check(rule, f"loss = {right}", heads.recording.site(layers, name, "mul"))
        shown = f"in each update, the term `{name}` has {size:g} times the paper's gradient."
        yield check.passed() if size >= 0 else check.failed(fault, f"loss = {found}", shown)
    if fit.part.function == "policy_loss" or silent:
        yield judge_silence(silent, Check("loss_terms", site=heads.recording.site(layers)))


def judge_silence(terms: list[str], check: Check) -> Result:
    check = check._replace(right="each term of the loss sends a gradient")
    if not terms:
        return check.passed()
    shown = f"in each update, the gradient is what it would be without `{terms[0]}`."
    return check.failed(faults.SILENT_TERM, f"the term `{terms[0]}` sends none", shown)


def _unit(fit: Fit) -> Array:
    """The first term's weight, without a standardisation's: 1/N for a mean, and 1 for a sum."""
    first = np.abs(next(iter(fit.weights.values())))
    if not first[np.isfinite(first)].any():
        return np.ones(len(first))
    if _normalization(fit) is None:
        return np.asarray(first)
    # Standardised advantages have a size of about 1, which is enough to tell the cases apart.
    rows, paper = fit.part.heads.rows_in_loss(fit.part.visits.time), fit.paper
    advantages = (paper.advantage(fit.model.step) - paper.centre).detach().numpy()
    size = np.sqrt(np.nanmean((first * advantages * rows) ** 2))
    if size > np.sqrt(np.median(rows)):
        return np.ones(len(rows))
    return np.asarray(1 / (rows * max(1, round(1 / size - 0.2))))


def _normalization(fit: Fit) -> str | None:
    known = fit.fits & np.isfinite(next(iter(fit.weights.values())))
    centre = fit.numbers.get("centre", np.zeros(len(known)))[known]
    if not len(centre) or np.quantile(np.abs(centre), 0.75) < 1e-4:
        return None
    round_centre = group_mean(centre, groups(fit.part.visits.round[known]))
    is_shared = np.median(np.abs(centre - round_centre)) < 1e-3
    return "rollout" if is_shared and fit.part.heads.data == "rollouts" else "minibatch"


def _read_policy_gradient(fit: Fit, unit: Array) -> Iterator[Setting]:
    heads, over, times = fit.part.heads, _normalization(fit), fit.part.visits.time
    first = heads.scores[heads.scores.round == heads.scores.round[0]]
    is_one_batch = len(np.unique(first.observation)) <= first.size.max()
    if not heads.roles.value:
        yield Setting("return_normalization", over and "rollout")
        return
    hidden = ANYTHING if over and is_one_batch else None
    yield Setting("advantage_normalization", over, hidden=hidden)
    # Only where one loss holds both: two optimizers have no common scale.
    shown = heads.errors[heads.errors.weight != 0]
    places = np.searchsorted(shown.time, times).clip(max=len(shown) - 1)
    sizes = (shown.weight[places] / 2 / unit)[(shown.time[places] == times) & np.isfinite(unit)]
    if len(sizes):
        yield moving("value_coef", sizes, "of the squared error, any 0.5 included")


def _entropy_of_bare_deviation(fit: Fit) -> Array:
    """The mean shows nothing of a Gaussian's entropy. The deviation's own gradient does.

    It sums over all rows, so an update with a trained row that was not read is left out.
    """
    heads, model, visits = fit.part.heads, fit.model, fit.part.visits
    if not any(update.backward.bare for update in heads.recording.updates):
        return np.zeros(len(visits))  # the deviation is not learned
    terms, means = model.terms(fit.numbers), fit.part.recorded
    score, penalty = model.gradient(fit.paper.log_prob(model.step)), np.zeros_like(visits.outputs)
    if "kl" in terms:
        penalty = model.gradient(terms["kl"]) * np.nan_to_num(fit.weights["kl"])[:, None]
    own = ((visits.gradients - penalty) * score)[:, means].sum(1) / (score[:, means] ** 2).sum(1)
    others = (own[:, None] * score + penalty)[:, ~means]
    counts, found = heads.rows_in_loss(visits.time), np.full(len(visits), np.nan)
    trained_times = heads.scores.time[heads.scores.trained]
    for time, value, gradient in heads.policy.bare:
        rows = np.flatnonzero((visits.time == time) & visits.trained & ~fit.wrong)
        if not 0 < len(rows) == np.count_nonzero(trained_times == time):
            continue
        deviation = visits.outputs[rows[0], ~means]
        for to_deviation, derivative in TO_DEVIATION:
            if np.allclose(to_deviation(value), deviation, 1e-4):
                rest = gradient.sum() - (others[rows] * derivative(value)).sum()
                found[rows] = -rest / ((derivative(value) / deviation).sum() * counts[rows])
                break
    return found
