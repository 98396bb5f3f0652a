"""A linear fit that finds the rows which follow it exactly, and ignores the others."""

from typing import NamedTuple

import numpy as np

from minirl.audit.table import Array

WIDTHS = 1, 1, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4, 1e-4  # of the misses that still count
RIDGE = 1e-9


class Rows(NamedTuple):
    """Each is [N]."""

    group: Array  # numbered from 0
    size: Array  # that a row's miss is measured by
    tolerance: Array


class Solution(NamedTuple):
    coefficients: Array  # [N, C]
    misses: Array  # [forms, N]; NaN where a form is unknown
    errors: Array  # of the shared coefficients, in sizes; inf if two cannot be told apart


def regress(x: Array, y: Array, own: int, rows: Rows, widely: bool = False) -> Solution:
    """x [forms, N, W, C], y [forms, N, W]. Each row takes the form that fits it best.

    Each group has the first `own` coefficients to itself. Rows that miss count less and less,
    unless it fits `widely`.
    """
    known = np.isfinite(y.sum(2) + x.sum((2, 3)))
    both = np.where(known[..., None, None], np.concatenate([x, y[..., None]], 3), 0)
    products = both.swapaxes(2, 3) @ both / rows.size[:, None, None] ** 2  # [forms, N, C+1, C+1]
    each, order = np.arange(len(rows.group)), np.argsort(rows.group, kind="stable")
    starts = np.flatnonzero(np.diff(rows.group[order], prepend=-1))

    def misses_of(coefficients: Array) -> Array:
        residuals = both[..., -1] - np.einsum("fnwc,nc->fnw", both[..., :-1], coefficients)
        return np.where(known, np.linalg.norm(residuals, axis=2), np.inf)

    def anneal(form: Array, trust: Array, widths: tuple[float, ...]) -> tuple[Array, Solution]:
        for width in widths:
            by_group = np.add.reduceat((products[form, each] * trust[:, None, None])[order], starts)
            solved, errors = _solve(by_group, own)
            misses = misses_of(solved[rows.group])
            form, nearest = misses.argmin(0), np.where(known.any(0), misses.min(0), 0)
            if (nearest < 0.02 * rows.tolerance).all():
                break
            trust = (1 + (nearest / (width * rows.size)) ** 2) ** -2
        return nearest > rows.tolerance, Solution(
            solved[rows.group], np.where(known, misses, np.nan), errors
        )

    # At first, the rows lead whose form makes no difference.
    leading = np.where((both == both[0]).all((0, 2, 3)), 1, 1e-3)
    wrong, found = anneal(known.argmax(0), leading, WIDTHS[:3] if widely else WIDTHS)
    is_lost = np.isin(rows.group, rows.group[wrong])
    if len(both) == 1 or widely or is_lost.mean() >= 0.5:
        return found
    # A term that shows in few rows can lead those to the wrong form. So a group that is lost starts
    # again from the last form, and from the others' weights. Any tries theirs for its later terms.
    usual, misses = np.median(found.coefficients[~is_lost], 0), misses_of(found.coefficients)
    starts_again = [(np.where(is_lost, len(both) - 1, misses.argmin(0)), leading**is_lost)]
    for replaced in is_lost[:, None], np.arange(len(usual)) > 0:
        form = misses_of(np.where(replaced, usual, found.coefficients)).argmin(0)
        starts_again.append((form, np.ones(len(each))))
    for form, trust in starts_again:
        if (misses[form, each] > rows.tolerance)[known.any(0)].any():
            still_wrong, again = anneal(form, trust, WIDTHS)
            if still_wrong.sum() <= wrong.sum():
                wrong, found = still_wrong, again
    return found


def _solve(products: Array, own: int) -> tuple[Array, Array]:
    """The normal equations [groups, C+1, C+1], by way of the Schur complement. -> [groups, C]."""
    local = np.linalg.solve(_ridged(products[:, :own, :own]), products[:, :own, own:])
    reduced = (products[:, own:, own:] - products[:, own:, :own] @ local).sum(0)
    alone = products.sum(0).diagonal()[own:-1]
    inverse = np.linalg.inv(reduced[:-1, :-1] + np.diag(RIDGE * alone + 1e-12))
    shared, variances = inverse @ reduced[:-1, -1], np.abs(inverse.diagonal())
    errors = np.where((variances * alone < 1e6) & (alone > 0), np.sqrt(variances), np.inf)
    local = local[..., -1] - local[..., :-1] @ shared
    return np.c_[local, np.broadcast_to(shared, (len(local), len(shared)))], errors


def _ridged(squares: Array) -> Array:
    diagonal = squares.diagonal(axis1=1, axis2=2)
    ridge = RIDGE * diagonal + 1e-14 * diagonal.sum(1, keepdims=True) + 1e-100
    return np.asarray(squares + ridge[..., None] * np.eye(squares.shape[1]))
