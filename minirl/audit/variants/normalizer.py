"""A critic that learns in the units of a running normaliser, which moves once in each round."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from minirl.audit.engine.fit import Fit, evaluate, refit
from minirl.audit.engine.settings import Variant, number
from minirl.audit.engine.step import Step, tensor
from minirl.audit.table import Array

CLIP = 5  # in deviations, as in skrl, Sample Factory and rl_games
FIRST = {"mean": 0.0, "std": 1.0}


def _unless_clipped(_: Any, step: Step, target: Any) -> Any:
    furthest = torch.fmax(step.seen_target.abs(), step.after.seen_target.abs())
    return target.masked_fill(furthest > 0.9999 * CLIP, torch.nan)


MEAN, STD = number(0, per="round"), number(1, 1e-3, per="round")
STANDARDIZED = Variant("return_normalization", {"return_mean": MEAN, "return_std": STD})
RUNNING = Variant(
    STANDARDIZED.slot,
    {**STANDARDIZED.changes, "value_mean": MEAN, "value_std": STD}
    | {"next_value": lambda paper, _, value: value * paper.value_std + paper.value_mean}
    | {"target": _unless_clipped, "reward_scale": 1.0},  # a scale is a part of the units
    needs=("later_errors",),
)


def has_units(fit: Fit) -> bool:
    return RUNNING in fit.variants.values()


def units_move(fit: Fit) -> bool:
    """Otherwise they have only taken in something else."""
    deviations = fit.numbers["return_std"][fit.fits]
    return bool(len(deviations) and np.ptp(np.quantile(deviations, [0.2, 0.8])) > 1e-3)


def simplified(fit: Fit) -> Fit | None:
    """The values may have no units, as where lambda is 1. Or they may have those of the round
    before, and only that tells gamma from their scale."""
    shaping = [one for slot, one in fit.variants.items() if "reward" in slot.split("_")]
    free = refit(fit.without(shaping))
    chained = {
        f"value_{name}": np.append(first, _by_round(free, f"return_{name}"))[fit.part.visits.round]
        for name, first in FIRST.items()
    }
    for part, units in (fit.part, STANDARDIZED), (replace(fit.part, fixed=chained), RUNNING):
        tried = refit(evaluate(part, {**free.variants, units.slot: units}, free.numbers), True)
        if tried.wrong.sum() <= fit.wrong.sum() and tried.fits.sum() > fit.fits.sum() / 2:
            return tried
    return None


def in_units_of(critic: Fit) -> Variant:
    """For the policy: values and targets in the units of the rewards."""

    def restored(kind: str) -> Callable[[Step, Any], Any]:
        mean, std = (_by_round(critic, f"{kind}_{name}") for name in FIRST)
        return lambda step, x: x * tensor(std[step.visits.round]) + tensor(mean[step.visits.round])

    changes = {"step.value": restored("value"), "step.seen_target": restored("return")}
    return Variant("units", changes)


def _by_round(fit: Fit, name: str) -> Array:
    found = np.full(len(fit.part.heads.recording.updates), np.nan)
    found[fit.part.visits.round] = getattr(fit.paper, name)
    return found
