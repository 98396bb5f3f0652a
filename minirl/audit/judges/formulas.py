"""The last resort for targets that no variant explains: a search for a sum of a few terms."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.judges.differences import value_letter
from minirl.audit.table import Array
from minirl.audit.table.statistics import close, consensus, rounded

CONSTANT = "1"
SPARE_ROWS, SEARCHED_ROWS = (
    4,
    200,
)  # the first beyond a fit's coefficients, so that it is no accident


def recover_formula(fit: Fit, rows: Array) -> str | None:
    rows = np.flatnonzero(rows)[:: rows.sum() // SEARCHED_ROWS + 1]
    terms = {name: np.asarray(values)[rows] for name, values in _terms(fit)}
    formula = explain(fit.part.observed[rows, 0], terms)
    return None if formula is None else write(formula)


def explain(y: Array, terms: dict[str, Array]) -> dict[str, float] | None:
    """Each term's factor in the shortest formula that matches most of the rows."""
    terms = {name: np.nan_to_num(x, nan=1e3) for name, x in terms.items() if np.nan_to_num(x).any()}
    for names in (names for size in (1, 2, 3, 4) for names in combinations(terms, size)):
        factors, fits = consensus(y, np.stack([terms[name] for name in names], 1), trials=20)
        if fits.mean() > 0.8 and len(np.unique(y[fits].round(4))) >= len(names) + SPARE_ROWS:
            return {name: rounded(x, 2e-6) for name, x in zip(names, factors, strict=True)}
    return {} if close(y, 0).all() else None


def write(formula: dict[str, float]) -> str:
    text = ""
    for name, factor in formula.items():
        number = f"{abs(factor):.4g}"
        product = number if name == CONSTANT else name if number == "1" else f"{number} {name}"
        text += f" {'-' if factor < 0 else '+'} {product}"
    return text.removeprefix(" + ").strip() or "0"


def _terms(fit: Fit) -> Iterator[tuple[str, Array]]:
    paper, step, letter = fit.paper, fit.model.step, value_letter(fit)
    n = fit.n_step
    yield from (
        (f"r(t+{k})" if k else "r", one.reward) for k, one in enumerate(step.onwards(min(n, 3)))
    )
    reached = {"next" if n == 1 else f"t+{n}": step.last(n).next, "t": step}
    with suppress(Exception):  # a user's paper may value nothing else
        for name, other in (reached | {"start": step.at(step.steps.start[step.here])}).items():
            yield f"{letter}({name})", paper.next_value(other).detach()
        yield "A(t+1)", paper.later_errors(step)
    yield CONSTANT, np.ones(len(step.here))
