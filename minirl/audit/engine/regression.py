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
    wrong, found = anneal(
        known.argmax(0),
        np.where((both == both[0]).all((0, 2, 3)), 1, 1e-3),
        WIDTHS[:3] if widely else WIDTHS,
    )
    is_lost = np.isin(rows.group, rows.group[wrong])
    if (
        len(both) > 1 and not widely and 0 < is_lost.mean() < 0.5
    ):  # those groups start again, from the others
        start = np.where(
            is_lost[:, None], np.median(found.coefficients[~is_lost], 0), found.coefficients
        )
        still_wrong, again = anneal(misses_of(start).argmin(0), np.ones(len(each)), WIDTHS)
        return again if still_wrong.sum() < wrong.sum() else found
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
