"""Holds a learner against the papers that it may follow, and keeps the nearest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.engine.model import Part, choices_of
from minirl.audit.engine.search import search
from minirl.audit.engine.settings import Variant
from minirl.audit.judges.own_paper import own_functions, own_names
from minirl.audit.papers import Paper
from minirl.audit.table import Array
from minirl.audit.table.heads import Heads
from minirl.audit.table.visits import Visits, groups
from minirl.audit.variants import normalizer, policies, soft, steps, values
from minirl.audit.variants.habits import habits
from minirl.rules import Fault

MIN_ROWS = 50
MAX_ROWS, MANY_EPOCHS = 40_000, 20
MAX_PAIRS = 12_000_000  # of quantiles, in all the rows that are judged
SHAPING = {"reward_shift", "termination_reward"}


class Claim(NamedTuple):
    """What the user says that the script computes."""

    algorithm: str | None
    paper: type[Paper] | None


class Held(NamedTuple):
    fit: Fit
    sample: Fit  # of some of its rows
    faults: list[Variant]  # that were looked for


def value_parts(paper: type[Paper], heads: Heads) -> list[Part]:
    """There is none if the paper says nothing of values."""
    errors, is_loss = heads.errors, hasattr(paper, "value_loss")
    kept = errors.trained if is_loss else errors.weight != 0
    rows = np.flatnonzero(
        kept & heads.steps.real[errors.observation] & heads.steady(errors) & _some_updates(errors)
    )
    most = len(rows) if heads.roles.is_categorical else MAX_PAIRS // errors.outputs.shape[1] ** 2
    if len(rows) > most:  # endings are rare, so they get a third of the room
        rows = np.random.default_rng(0).permutation(rows)
        endings = rows[heads.steps.ended[errors.observation[rows]]]
        rows = np.union1d(endings[: most // 3], rows[: 2 * most // 3])
    function = "value_loss" if is_loss else "target"
    return [Part(paper, function, heads, errors[rows])] * hasattr(paper, function)


def policy_part(paper: type[Paper], heads: Heads, critic: Held | None = None) -> Part:
    """It has the numbers that the critic's targets were made with."""
    numbers = critic.fit.numbers if critic else {}
    fixed = {name: value for name, value in numbers.items() if not np.shape(value)}
    return Part(
        paper,
        "policy_loss",
        heads,
        heads.played[heads.steady(heads.played) & _some_updates(heads.played)],
        fixed,
    )


def _some_updates(visits: Visits) -> Array:
    """Of a script with very many epochs, only every so many updates are compared."""
    stride = 1 + len(visits) // MAX_ROWS if visits.epoch.max(initial=0) >= MANY_EPOCHS else 1
    return groups(visits.time) % stride == 0


def hold(parts: Sequence[Part], after: Held | None = None, no: Fault | None = None) -> Held | None:
    """The part that fits best. The search starts from the variants of `after`, and skips `no`."""
    held: list[Held] = []
    start = dict(after.fit.variants if after else {})
    start.pop("return_normalization", None)
    if after and normalizer.has_units(after.fit):
        start["units"] = normalizer.in_units_of(after.fit)
    if after and "vtrace_policy" in after.fit.model.used:  # the papers differ in their first choice
        found = {"vtrace_policy": after.fit.paper.vtrace_policy}
        start["vtrace_policy"] = Variant("vtrace_policy", found)
    for part in (part for part in parts if len(part.visits) >= MIN_ROWS):
        own = (policies if part.function == "policy_loss" else values).FAULTS
        faults = [one for one in _for(part, steps.FAULTS + soft.FAULTS + own) if one.fault != no]
        sound = [*choices_of(part.paper), *_for(part, list(habits(part)))]
        if own_functions(part.paper):  # these would take in any constant that its formula lacks
            sound = [one for one in sound if one.slot not in SHAPING - {*own_names(part.paper)}]
        whole, sample = search(part, sound + faults, start)
        if "return_std" in whole.numbers and not normalizer.units_move(whole):
            sound = [one for one in sound if one.slot != normalizer.RUNNING.slot]
            whole, sample = search(part, sound + faults, start)
        if normalizer.has_units(whole) and (simpler := normalizer.simplified(whole)):
            whole = sample = simpler
        held.append(Held(whole, sample, faults))
        # A loss without a ratio may be another paper's.
        if held[-1].fit.is_clean and not held[-1].fit.faults_of("ratio"):
            break
    # A later paper is less likely, so it must explain far more.
    rivals = [one for one in held[1:] if one.fit.cost <= held[0].fit.cost / 5]
    return min(held[:1] + rivals, key=_left_to_explain, default=None)


def _left_to_explain(held: Held) -> tuple[float, int, int]:
    return held.fit.cost, len(held.fit.faults), len(held.fit.variants)


def _for(part: Part, variants: list[Variant]) -> list[Variant]:
    """What a user's paper says itself is not replaced."""
    return [one for one in variants if set(own_names(part.paper)).isdisjoint(one.changes)]
