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


STANDARDIZED = {"return_mean": number(0, per="round"), "return_std": number(1, 1e-3, per="round")}
RUNNING = Variant(
    "return_normalization",
    STANDARDIZED
    | {"value_mean": STANDARDIZED["return_mean"], "value_std": STANDARDIZED["return_std"]}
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


def chained(fit: Fit) -> Fit | None:
    """If values are in the units of the round before. Only that tells gamma from their scale."""
    rounds, fixed = fit.part.visits.round, {}
    free = refit(
        fit.without([one for slot, one in fit.variants.items() if "reward" in slot.split("_")])
    )
    for name, first in FIRST.items():
        fixed[f"value_{name}"] = np.append(first, _by_round(free, f"return_{name}"))[rounds]
    tied = refit(evaluate(replace(fit.part, fixed=fixed), free.variants, free.numbers), widely=True)
    return (
        tied
        if tied.wrong.sum() <= fit.wrong.sum() and tied.fits.sum() > fit.fits.sum() / 2
        else None
    )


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
