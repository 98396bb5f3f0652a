"""Finds the formula that a set of targets follows, from a few candidate terms, and writes it."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from minirl.audit.judges.fitting import close, consensus, rounded
from minirl.audit.table import Array
from minirl.rules import Fault

Formula = dict[str, float]  # each term's coefficient
CONSTANT = "1"
SPARE_ROWS = 4  # beyond a fit's free coefficients, so that it is no accident


class Term(NamedTuple):
    values: Array  # [N]; NaN where the script never computed it
    usual: float  # the coefficient that it would have, if it were there
    fault: Fault | None = None  # for when it is there, and should not be


Terms = Mapping[str, Term]


def take(terms: Terms, rows: Array) -> Terms:
    return {name: term._replace(values=term.values[rows]) for name, term in terms.items()}


def evaluate(formula: Formula, terms: Terms) -> Array:
    zeros = np.zeros(len(terms[CONSTANT].values))
    return sum((factor * terms[name].values for name, factor in formula.items()), zeros)


def explain(y: Array, terms: Terms, precision: float) -> tuple[Formula, Array] | None:
    """The simplest formula that matches the most rows, if those are a third at least."""
    noise = np.random.default_rng(0).normal(size=(len(terms), len(y)))
    columns = {
        name: np.where(np.isnan(term.values), stand_in, term.values)
        for (name, term), stand_in in zip(terms.items(), noise, strict=True)
        if np.nan_to_num(term.values).any()
    }
    best: tuple[Formula, Array] = {}, np.zeros(len(y), bool)
    for formula, free in _candidates(y, columns, terms, precision):
        fits = close(y, sum(factor * columns[name] for name, factor in formula.items()), precision)
        distinct = len(np.unique(y[fits].round(4))) if set(formula) - {CONSTANT} else fits.sum()
        if fits.sum() > 1.02 * best[1].sum() and (not free or distinct >= free + SPARE_ROWS):
            best = formula, fits
        if best[1].all():
            break
    return best if best[1].mean() >= 1 / 3 else None


def _candidates(
    y: Array, columns: dict[str, Array], terms: Terms, precision: float
) -> Iterator[tuple[Formula, int]]:
    """Formulas, each with its number of free coefficients. Usual ones show even in one row."""
    usual = [name for name in columns if terms[name].usual]
    for size in range(5):
        for names in combinations(usual, size):
            yield {name: terms[name].usual for name in names}, 0
    everything = np.linalg.lstsq(np.stack(list(columns.values()), 1), y)[0]
    large = [name for name, factor in zip(columns, everything, strict=True) if abs(factor) > 1e-4]
    subsets = [list(names) for size in (1, 2, 3) for names in combinations(columns, size)]
    for free in filter(None, [large, *subsets]):
        factors, _ = consensus(y, np.stack([columns[name] for name in free], 1), precision)
        found = {name: rounded(factor, 2e-6) for name, factor in zip(free, factors, strict=True)}
        yield {name: factor for name, factor in found.items() if abs(factor) > 1e-5}, len(free)


def write(formula: Formula) -> str:
    text = ""
    for name, factor in formula.items():
        number = f"{abs(factor):.4g}"
        product = number if name == CONSTANT else name if number == "1" else f"{number} {name}"
        text += f" {'-' if factor < 0 else '+'} {product}"
    return text.removeprefix(" + ").strip() or "0"
