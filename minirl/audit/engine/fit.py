"""Fits a paper's numbers, and says which rows then differ from the recording.

Each term of a loss has a weight of its own in each update. So a mean or a sum, a schedule and a
learned temperature all fit, and what is left to compare is the form of each term.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from minirl.audit.deadline import require_time
from minirl.audit.engine.model import Model, Part, Values, Variants
from minirl.audit.engine.regression import Rows, Solution, regress
from minirl.audit.engine.settings import Number, Variant
from minirl.audit.engine.step import Step
from minirl.audit.table import Array
from minirl.audit.table.statistics import PRECISION, group_mean, share

GRADIENT_PRECISION = 1e-3  # scripts add small constants inside their logarithms
ROUNDING = 5e-7  # what a paper's `rounding` is, where float32 loses more than that
NUDGE, MAX_STEPS, WIDE_STEPS = 1e-6, 12, 4


@dataclass(frozen=True)
class Fit:
    model: Model
    numbers: Values  # [N] for one that moves
    rows: Rows
    terms: Array  # [forms, N, W, terms]
    solution: Solution  # of the terms' weights

    @property
    def part(self) -> Part:
        return self.model.part

    @property
    def variants(self) -> Variants:
        return self.model.variants

    @property
    def faults(self) -> list[Variant]:
        return [variant for variant in self.variants.values() if variant.fault]

    def faults_of(self, rule: str) -> list[Variant]:
        return [variant for variant in self.faults if rule in variant.rules.split()]

    def plus(self, variant: Variant) -> "Fit":
        return evaluate(self.part, {**self.variants, variant.slot: variant}, self.numbers)

    def without(self, variants: list[Variant]) -> "Fit":
        kept = {slot: one for slot, one in self.variants.items() if one not in variants}
        return evaluate(self.part, kept, self.numbers) if variants else self

    @property
    def n_step(self) -> int:
        return int(getattr(self.paper, "n_step", 1))

    @cached_property
    def last(self) -> Step:
        """The last step that each row's target should hold a reward of."""
        return Step(self.part.heads, self.part.visits).last(self.n_step)

    @cached_property
    def form(self) -> Array:
        return np.asarray(np.nan_to_num(self.solution.misses, nan=np.inf).argmin(0))

    @cached_property
    def fits(self) -> Array:
        return np.asarray((self.solution.misses <= self.rows.tolerance).any(0))

    @cached_property
    def wrong(self) -> Array:
        return np.asarray(~self.fits & ~np.isnan(self.solution.misses).any(0))

    @property
    def known(self) -> Array:
        return self.fits | self.wrong

    @property
    def share_wrong(self) -> float:
        return share(self.wrong[self.known])

    @property
    def is_clean(self) -> bool:
        return not self.differing().any()

    def differing(self, among: Array | bool = True) -> Array:
        """The wrong rows, unless there are only so few as a normaliser may have had misnamed."""
        wrong, fits = self.wrong & among, self.fits & among
        return np.asarray(
            wrong & (wrong.sum() > self.part.heads.recording.names.doubt * fits.sum())
        )

    @cached_property
    def costs(self) -> Array:
        """Of each row. A near miss is better than a far one."""
        misses = self.solution.misses.min(0) / self.rows.tolerance
        return np.where(self.wrong, 0.7 + 0.1 * np.log10(misses), 0)

    @cached_property
    def cost(self) -> float:
        return float(self.costs.sum() / max(self.known.sum(), 1))

    def beats(self, other: Self, margin: float = 0.02) -> bool:
        """On the rows that both know, so that nothing is gained by knowing fewer."""
        both = self.known & other.known
        before, after = other.costs[both].sum(), self.costs[both].sum()
        return bool(both.sum() > 0.3 * other.known.sum() and after < (1 - margin) * before)

    @cached_property
    def weights(self) -> dict[str, Array]:
        """Each term's, for each row. NaN where the term is too flat for it to show."""
        sizes = np.nan_to_num(np.abs(self.terms[-1]).sum(1))
        sizes = np.stack([np.bincount(self.rows.group, size) for size in sizes.T], 1)
        shows = (sizes > 1e-4 * sizes.max(1, keepdims=True))[self.rows.group]
        shares = np.abs(self.solution.coefficients) * sizes[self.rows.group]
        is_silent = shares < 1e-6 * shares.sum(1, keepdims=True)
        weights = np.where(shows, self.solution.coefficients * ~is_silent, np.nan)
        return dict(zip(self.model.names, weights.T, strict=True))

    @property
    def predicted(self) -> Array:
        """[N, W]."""
        terms = self.terms[self.form, np.arange(len(self.form))]
        return np.einsum("nwt,nt->nw", terms, self.solution.coefficients)

    @property
    def paper(self) -> Any:
        return self.model.paper(self.numbers)

    def step(self, widely: bool = False) -> tuple[Values, dict[str, float]]:
        """One of Gauss and Newton's. -> the next numbers, and how sure each shared one is."""
        model, part, weights = self.model, self.part, self.solution.coefficients
        free = model.of_kind(Number)
        moving = [name for name in free if free[name].per]
        shared = [name for name in free if name not in moving]
        columns = [self.terms if part.is_loss else self.terms[..., :0]]
        for name in moving + shared:
            nudged = {**self.numbers, name: self.numbers[name] + NUDGE}
            slopes = (_predict(model, nudged) - self.terms) / NUDGE
            # A moving number lies in the first term, whose weight is fitted along with it.
            columns.append(slopes[..., :1] if name in moving else _weighed(slopes, weights))
        x, count = np.concatenate(columns, 3), columns[0].shape[3]
        y = part.observed - (0 * x[..., 0] if part.is_loss else self.terms[..., 0])
        found = regress(x, y, count + len(moving), self.rows, widely)
        changes, numbers = found.coefficients[:, count:].T, dict(self.numbers)
        for name, change in zip(moving + shared, changes, strict=True):
            if name in moving and part.is_loss:
                change = np.nan_to_num(change / found.coefficients[:, 0], posinf=0, neginf=0)
            reach = np.inf if name in moving else max(1, abs(numbers[name]) / 2)
            moved = numbers[name] + np.clip(change if name in moving else change[0], -reach, reach)
            is_divisor = name in moving and free[name].low > 0  # a full step would overshoot
            least = np.maximum(free[name].low, numbers[name] / 2) if is_divisor else free[name].low
            numbers[name] = np.clip(moved, least, free[name].high)
        errors = found.errors * np.median(self.rows.tolerance / self.rows.size)
        return numbers, dict(zip(shared, errors, strict=True))


def evaluate(part: Part, variants: Variants, numbers: Values) -> Fit:
    """Only the terms' weights are fitted."""
    require_time()
    model = Model(part, variants)
    first = model.predict(numbers := _suited(model, numbers))
    model.used = set(model.used)  # what a judge reads later does not count
    numbers = {name: value for name, value in numbers.items() if name in model.used}
    terms = np.stack([model.predict({**numbers, **f}) if f else first for f in model.forms()])
    rows, observed = _rows(model), np.nan_to_num(part.observed, nan=1e3, posinf=1e3, neginf=1e3)
    if part.is_loss:
        solution = regress(terms, observed + 0 * terms[..., 0], terms.shape[3], rows)
    else:
        misses = np.abs(observed - terms[..., 0])[..., 0]
        solution = Solution(np.ones((len(observed), 1)), misses, np.zeros(0))
    if unknowns := terms.shape[3] * part.is_loss + sum(map(np.ndim, numbers.values())):
        # A group with no more equations than unknowns fits anything.
        known = np.bincount(rows.group, ~np.isnan(solution.misses).all(0))[rows.group]
        equations = known * (terms.shape[2] if part.function == "value_loss" else 1)
        solution.misses[:, equations <= unknowns + (part.function != "value_loss")] = np.nan
    if "rounding" in model.used:
        shift = _predict(model, {**numbers, "rounding": ROUNDING}) - terms
        doubt = np.linalg.norm(_weighed(shift, solution.coefficients), axis=(2, 3))
        looser = 1 + np.nan_to_num(doubt).max(0) / rows.tolerance  # such a row leads a fit less
        rows = Rows(rows.group, rows.size * looser, rows.tolerance * looser)
    return Fit(model, numbers, rows, terms, solution)


def refit(start: Fit, widely: bool = False) -> Fit:
    """Fits the numbers too, for as long as the rows come nearer.

    Far from their values, rows that could tell a number may be taken for faulty ones. So it can
    also begin `widely`, with all rows.
    """
    best = latest = start
    # Numbers that move may need a few steps before any row comes nearer.
    patience = 3 - 2 * start.part.is_loss if any(map(np.shape, start.numbers.values())) else 0
    for count in range(MAX_STEPS if start.numbers else 0):
        if not best.wrong.any():
            return best
        latest = evaluate(start.part, start.variants, latest.step()[0])
        is_progress, best = latest.beats(best, 0.005), latest if latest.beats(best, 0) else best
        if not is_progress and count >= patience:
            break
    if not (widely and best.share_wrong > 0.2 and 0 in map(np.ndim, start.numbers.values())):
        return best
    for _ in range(WIDE_STEPS):
        start = evaluate(start.part, start.variants, start.step(widely=True)[0])
    return again if (again := refit(start)).beats(best, 0) else best


def _predict(model: Model, numbers: Values) -> Array:
    return np.stack([model.predict({**numbers, **form}) for form in model.forms()])


def _weighed(terms: Array, weights: Array) -> Array:
    return np.asarray((terms * weights[:, None]).sum(3, keepdims=True))


def _suited(model: Model, numbers: Values) -> Values:
    """A value for each. One that moves may come from other rows, or other groups."""
    suited, rows = {}, len(model.part.visits)
    for name, setting in model.settings.items():
        if type(setting) is Number:
            value = numbers.get(name, setting.guess)
            if setting.per and np.shape(value) == (rows,):
                value = group_mean(value, _group(model, setting.per))
            elif setting.per or np.shape(value):
                value = np.full(rows if setting.per else (), np.median(value))
            suited[name] = value
    return suited


def _group(model: Model, per: str) -> Array:
    """In a loss, a number that moves does so along with the weights."""
    return model.part.group(model.settings["weights_per"] if model.part.is_loss else per)


def _rows(model: Model) -> Rows:
    part, sizes = model.part, np.linalg.norm(np.nan_to_num(model.part.observed), axis=1)
    group = _group(model, next((n.per for n in model.of_kind(Number).values() if n.per), "size"))
    if not part.is_loss:
        return Rows(group, np.ones(len(sizes)), PRECISION * (1 + sizes))
    typical = np.sqrt(np.bincount(group, sizes**2) / np.bincount(group))[group]
    typical = np.maximum(typical, 1e-3 * typical.mean() + 1e-30)
    return Rows(group, typical, GRADIENT_PRECISION * (sizes + 0.1 * typical))
