"""Exact fits. The right formula matches to float precision, so a row either fits or does not."""

import math

import numpy as np

from minirl.audit.table import Array

PRECISION = 2e-5  # of a float32 target, after a sum over an episode and a division by its weight
SIGMAS = 6  # for the few verdicts that rest on chance, so that chance alone fails no run
SCORED_ROWS, EARLY_ROWS = 400, 60


def close(found: Array, expected: Array | float, precision: float = PRECISION) -> Array:
    return np.asarray(np.abs(found - expected) <= precision * (1 + np.abs(found)))


def consensus(
    y: Array, columns: Array, precision: float = PRECISION, trials: int = 120
) -> tuple[Array, Array]:
    """[N], [N, K] -> the coefficients [K] that match the most rows, and those rows [N] (RANSAC)."""
    random, size = np.random.default_rng(0), columns.shape[1]
    if len(y) <= size:
        return np.zeros(size), np.zeros(len(y), bool)
    drawn = random.integers(len(y), size=(trials, size + 1))
    candidates = (np.linalg.pinv(columns[drawn]) @ y[drawn, None])[..., 0]
    scored = random.permutation(len(y))[:SCORED_ROWS]
    best = candidates[close(y[scored], candidates @ columns[scored].T, precision).sum(1).argmax()]
    for _ in range(2):
        fits = close(y, columns @ best, precision)
        best = np.linalg.lstsq(columns[fits], y[fits], rcond=None)[0] if fits.any() else best
    return best, close(y, columns @ best, precision)


def group_mean(values: Array, group: Array, among: Array | None = None) -> Array:
    """[N] -> [N]: the mean of each row's group."""
    among = np.ones(len(values), bool) if among is None else among
    sums, counts = np.bincount(group, np.where(among, values, 0)), np.bincount(group, among)
    return np.asarray((sums / np.maximum(counts, 1))[group])


def share(rows: Array) -> float:
    return float(rows.mean()) if len(rows) else 0.0


def roundest(low: float, high: float) -> float:
    """The number in [low, high] with the fewest digits: the one that someone would have typed."""
    if low <= 0 <= high:
        return 0.0
    middle = (low + high) / 2
    for digits in range(-math.ceil(math.log10(abs(middle))), 16):
        for number in round(middle, digits), round(2 * middle, digits) / 2:
            if low <= number <= high:
                return float(number)
    return middle


def rounded(number: float, precision: float = PRECISION) -> float:
    if not math.isfinite(number):
        return number
    margin = abs(number) * precision
    return roundest(float(number - margin), float(number + margin))


def bracket(below: Array, above: Array, times: tuple[Array, Array]) -> tuple[float, float]:
    """The interval that a threshold lies in, between two sets of numbers.

    If they overlap, it is on a schedule. Then this is the interval that the first few show.
    """
    low, high = below.max(initial=0), above.min(initial=math.inf)
    if low > high + 1e-5:
        low, high = 0, math.inf
        early = max(np.sort(when)[:EARLY_ROWS][-1] for when in times)
        for time in np.unique(np.concatenate(times)):
            new_low = below[times[0] == time].max(initial=low)
            new_high = above[times[1] == time].min(initial=high)
            if new_low > new_high + 1e-5 or time > early:
                break
            low, high = new_low, new_high
    return float(low) - 1e-5, float(high) + 1e-5
