"""Holds a learner against the papers that it may follow, and keeps the nearest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.engine.model import Part, choices_of
from minirl.audit.engine.search import Found, search
from minirl.audit.engine.settings import Variant
from minirl.audit.judges.own_paper import own_names
from minirl.audit.papers import Paper
from minirl.audit.table.heads import Heads
from minirl.audit.variants.habits import habits
from minirl.audit.variants.policies import POLICY_FAULTS, SQUASHING_FAULTS
from minirl.audit.variants.steps import STEP_FAULTS
from minirl.audit.variants.values import VALUE_FAULTS

MIN_ROWS = 50
MAX_PAIRS = 1.2e7  # of quantiles, in all the rows that are judged


class Held(NamedTuple):
    found: Found
    faults: list[Variant]  # that were looked for

    @property
    def fit(self) -> Fit:
        return self.found.whole


def value_part(paper: type[Paper], heads: Heads) -> Part:
    errors, function = heads.errors, "value_loss" if hasattr(paper, "value_loss") else "target"
    kept = errors.trained if function == "value_loss" else errors.weight != 0
    rows = np.flatnonzero(kept & heads.steps.real[errors.observation] & heads.steady(errors))
    if not heads.roles.is_categorical and len(rows) > (
        most := int(MAX_PAIRS / errors.outputs.shape[1] ** 2)
    ):
        ends, spread = rows[heads.steps.ended[errors.observation[rows]]], np.random.default_rng(0)
        rows = np.union1d(
            spread.permutation(ends)[: most // 3], spread.permutation(rows)[: most - most // 3]
        )
    return Part(paper, function, heads, errors[rows])


def policy_part(paper: type[Paper], heads: Heads, values: Held | None) -> Part:
    """It has the numbers that the critic's targets were made with."""
    numbers = values.fit.numbers if values else {}
    fixed = {name: value for name, value in numbers.items() if not np.shape(value)}
    return Part(paper, "policy_loss", heads, heads.played[heads.steady(heads.played)], fixed)


def hold(parts: Sequence[Part], after: Held | None = None, without: object = None) -> Held | None:
    """The first part that fits with no fault, or else the one that leaves least to explain.

    The search starts from the variants of `after`. It does not look for the fault `without`.
    """
    parts, start = (
        [p for p in parts if len(p.visits) >= MIN_ROWS],
        after.fit.variants if after else {},
    )
    start = {slot: one for slot, one in start.items() if slot != "return_normalization"}
    if after and "vtrace_policy" in after.fit.model.used:  # the papers differ in their first choice
        start["vtrace_policy"] = Variant(
            "vtrace_policy", {"vtrace_policy": after.fit.paper.vtrace_policy}
        )
    held: list[Held] = []
    for part in parts:
        faults = [*STEP_FAULTS, *SQUASHING_FAULTS]
        faults += POLICY_FAULTS if part.function == "policy_loss" else VALUE_FAULTS
        faults = [variant for variant in _for(part, faults) if variant.fault != without]
        sound = _for(part, [*choices_of(part.paper), *habits(part)])
        held.append(Held(search(part, sound + faults, start, {}), faults))
        whole = held[-1].fit
        # A loss without a ratio may be another paper's.
        if whole.is_clean and all(one.rules != "ratio" for one in whole.variants.values()):
            break
    # A later paper is less likely, so it must explain far more.
    rivals = [one for one in held[1:] if one.fit.cost <= held[0].fit.cost / 5]
    return min(held[:1] + rivals, key=lambda one: (one.fit.cost, len(one.fit.faults)), default=None)


def _for(part: Part, variants: list[Variant]) -> list[Variant]:
    """What a user's paper says itself is not replaced, other than by its own choices."""
    names = set(own_names(part.paper))
    choices = [variant.changes for variant in choices_of(part.paper)]
    return [v for v in variants if names.isdisjoint(v.changes) or v.changes in choices]
