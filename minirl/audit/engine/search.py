"""Finds the variants of a paper that leave the fewest rows different.

It changes one thing at a time, on a sample. Then it tries the result on all rows, and any that
still differ go into the next sample.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile, tee

import numpy as np

from minirl.audit.engine.fit import Fit, evaluate, refit
from minirl.audit.engine.model import PaperError, Part, Values, Variants
from minirl.audit.engine.settings import Number, Variant
from minirl.audit.table import Array

SAMPLED_ROWS, SAMPLED_NUMBERS = 360, 4000
MAX_SAMPLES, MAX_CHANGES = 3, 8
ENOUGH = 0.6  # a change that leaves less than this share of the cost is made at once


def search(part: Part, options: Sequence[Variant], variants: Variants) -> tuple[Fit, Fit]:
    """-> the fit of all rows, and of a sample. Sound options come first, and so win a tie."""
    found: list[tuple[Fit, Fit]] = []
    rows = first_rows = _sample(part, np.zeros(len(part.visits), bool))
    numbers: Values = {}
    for _ in range(MAX_SAMPLES):
        start = refit(evaluate(part[np.sort(rows)], variants, numbers), widely=True)
        sample = _descend(start, options)
        taken = [one for one in sample.variants.values() if one not in variants.values()]
        if not sample.is_clean and taken:  # the first change may only have come near
            detour = _descend(start, [one for one in options if one is not taken[0]])
            detour = sample if detour is start else _descend(detour, options)
            sample = detour if detour.beats(sample, 1 - ENOUGH) else sample
        if found and sample.variants == variants and not sample.is_clean:
            break
        found.append((whole := refit(evaluate(part, sample.variants, sample.numbers)), sample))
        if whole.is_clean or sample.share_wrong > 0.5:
            break
        variants, numbers = whole.variants, whole.numbers
        rows = np.union1d(first_rows, _sample(part, whole.wrong)[: len(first_rows) // 2])
    return _simplest(*min(found, key=lambda pair: pair[0].cost), options)


def _applies(variant: Variant, to: Fit) -> bool:
    changed = {name for name in list(variant.changes)[:1] if not name.startswith("step.")}
    has_all = {*variant.needs, *changed} <= to.model.used | to.part.heads.features
    return has_all and (variant.when is None or variant.when(to))


def _descend(current: Fit, options: Sequence[Variant]) -> Fit:
    """Each option is first tried with the numbers as they are, since that is quick."""
    least_known = 0.15 * current.known.sum()
    for changes in range(MAX_CHANGES):
        if current.is_clean or (changes >= 3 and current.share_wrong > 0.8):
            break
        quick, again = tee(_neighbours(current, options))
        best = _best(current, quick)
        best = current if best is current else refit(best, widely=True)
        slow = ((variant, tried) for variant, tried in again if _moves_numbers(current, tried))
        if best.cost > ENOUGH * current.cost:
            best = _best(best, ((variant, refit(tried)) for variant, tried in slow))
        elif best.is_clean and current.share_wrong > 0.2 and len(best.faults) > len(current.faults):
            sound = (refit(tried) for _, tried in takewhile(lambda pair: not pair[0].fault, slow))
            best = next((one for one in sound if one.is_clean and one.beats(current)), best)
        if best is current or best.known.sum() < least_known:
            break
        current = best
    return current


def _best(start: Fit, candidates: Iterable[tuple[Variant, Fit]]) -> Fit:
    best, slot = start, ""
    for variant, tried in candidates:
        if variant.slot != slot and best.cost < ENOUGH * start.cost:
            break
        if variant.holds and (tried.beats(start) or not variant.fault) and variant.holds(tried):
            return tried
        slot, best = variant.slot, tried if tried.beats(best) and not variant.holds else best
        if best.is_clean:
            break
    return best


def _neighbours(current: Fit, options: Sequence[Variant]) -> Iterator[tuple[Variant, Fit]]:
    """With one option more, or one less. Numbers that were fitted to noise start anew."""
    variants, wrong = current.variants, current.share_wrong
    numbers = {k: x for k, x in current.numbers.items() if wrong < (0.2 if np.shape(x) else 0.9)}
    for variant in options:
        changed = {**variants, variant.slot: variant}
        if variants.get(variant.slot) is variant and not variant.holds:
            del changed[variant.slot]
        elif variants.get(variant.slot) is variant or not _applies(variant, current):
            continue
        with suppress(PaperError):  # a user's paper may not have what the variant expects
            kept = {k: x for k, x in numbers.items() if k not in variant.changes}
            yield variant, evaluate(current.part, changed, kept)


def _moves_numbers(current: Fit, tried: Fit) -> bool:
    """A variant that changes few rows leaves the numbers as they are, and so do rows that fit."""
    if (
        tried.model.of_kind(Number).items() - current.model.of_kind(Number).items()
        or (tried.rows.group != current.rows.group).any()
    ):
        return True
    is_same = np.isclose(
        tried.solution.misses.min(0), current.solution.misses.min(0), equal_nan=True
    )
    return current.share_wrong > 0.2 and bool(is_same.mean() < 0.8 or not current.part.is_loss)


def _simplest(whole: Fit, sample: Fit, options: Sequence[Variant]) -> tuple[Fit, Fit]:
    """In each slot, the first option that does as well, and none if no row needs one."""
    for slot, variant in dict(whole.variants).items():
        earlier = takewhile(partial(operator.is_not, variant), options)
        for simpler in [None, *(one for one in earlier if one.slot == slot and not one.fault)]:
            fewer = {k: v for k, v in {**whole.variants, slot: simpler}.items() if v}
            on_sample = evaluate(sample.part, fewer, sample.numbers)
            if _is_as_good(on_sample, sample):
                tried = evaluate(whole.part, fewer, whole.numbers)
                if _is_as_good(tried, whole):
                    whole, sample = tried, on_sample
                    break
    return whole, sample


def _is_as_good(fit: Fit, other: Fit) -> bool:
    return bool(fit.wrong.sum() <= other.wrong.sum() and fit.fits.sum() >= other.fits.sum())


def _sample(part: Part, wrong: Array) -> Array:
    """Some rows of some updates. Up to a third are `wrong`, so that the rest still lead a fit."""
    random, time = np.random.default_rng(0), part.visits.time
    size = np.clip(SAMPLED_NUMBERS // part.observed.shape[1], 16, SAMPLED_ROWS)
    updates = np.split(np.arange(len(time)), np.flatnonzero(np.diff(time)) + 1)
    taken: list[int] = []
    runs = np.argsort(random.random(len(updates))[np.arange(len(updates)) // 4], kind="stable")
    for index in sorted(runs, key=lambda i: not wrong[updates[i]].any()):
        rows, most = random.permutation(updates[index]), min(48 if part.is_loss else 15, size)
        if len(rows) < 3 and wrong[rows].any() and len(taken) > size / 3:
            continue
        first = rows[wrong[rows]][: most // 3]
        taken += [*first, *rows[~np.isin(rows, first)][: most - len(first)]]
        if len(taken) >= size:
            break
    return np.array(taken)
