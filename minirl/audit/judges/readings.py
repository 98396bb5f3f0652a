"""The settings of a paper that fits."""

import math
from collections.abc import Iterator

import numpy as np

from minirl.audit.engine.fit import evaluate
from minirl.audit.engine.model import settings_of
from minirl.audit.engine.settings import Choice, Either, Number, Threshold, Variant
from minirl.audit.findings import ANYTHING, NOT_READ, Setting
from minirl.audit.judges.holding import Held
from minirl.audit.judges.own_paper import own_settings
from minirl.audit.table import Array
from minirl.audit.table.statistics import rounded, roundest
from minirl.rules.settings import SETTINGS

# With these values a setting is not in force, or is only assumed.
UNREMARKABLE = {"reward_scale": 1, "reward_shift": 0, "gae_lambda": None, "target_ratio_max": None}
UNREMARKABLE |= {"termination_reward": 0}


def read_settings(held: Held) -> Iterator[Setting]:
    whole, model = held.fit, held.fit.model
    of_its_rows = {name: value for name, value in held.sample.numbers.items() if np.shape(value)}
    sample = evaluate(held.sample.part, whole.variants, {**whole.numbers, **of_its_rows})
    numbers, errors = sample.step() if model.of_kind(Number) else ({}, {})
    reported = {*SETTINGS, *own_settings(model.part.paper)} - {*model.part.fixed}
    for name in model.used & reported & {*model.settings}:
        value = model.settings[name]
        if name in errors:
            yield _number(name, float(numbers[name]), errors[name])
        elif isinstance(value, Number):
            yield moving(name, whole.numbers[name][whole.fits])
        elif isinstance(value, Either):
            yield Setting(name, max(value.values))
        elif not isinstance(value, Threshold) and value != UNREMARKABLE.get(name, ...):
            hidden = ANYTHING if _is_hidden(held, name) else None
            yield Setting(name, None if value == math.inf else value, hidden=hidden)


def moving(name: str, values: Array, note: str = "", margin: float = 0.01) -> Setting:
    """Its median over the first rows, since it may be learned or on a schedule."""
    first, last = float(np.median(values[:200])), float(np.median(values[-200:]))
    if abs(last - first) > 3 * margin * abs(first):
        note = f"{note}; at first, and later {last:.3g}".removeprefix("; ")
    return Setting(name, rounded(first, margin), note, precision=2 * margin)


def _number(name: str, value: float, error: float) -> Setting:
    if not error < 0.02 * max(abs(value), 0.1):
        return Setting(name, NOT_READ, "it cannot be told from another setting, or had no effect")
    margin = max(3 * error, 1e-5 * abs(value))
    value = roundest(value - margin, value + margin)
    return Setting(name, value, precision=2 * margin / abs(value or 1))


def _is_hidden(held: Held, name: str) -> bool:
    """Whether the choice made no difference, as double Q makes none if both networks are alike."""
    choice, chosen = settings_of(held.fit.part.paper).get(name), held.fit.model.settings[name]
    others = [value for value in choice.values if value != chosen] if type(choice) is Choice else []
    fits = (held.sample, held.fit) if others else ()
    tried = ((one.plus(Variant(name, {name: others[0]})).fits >= one.fits).all() for one in fits)
    return bool(others) and all(tried)
