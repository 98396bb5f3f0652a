"""Faults in which steps a target is made of. They change what a paper reads, so they fit any."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step, tensor
from minirl.audit.table import Array
from minirl.audit.variants import fault
from minirl.rules import Fault, faults

ORDINARY = "ordinary_target"


def situations(step: Step) -> dict[str, Array]:
    """Each rule, and the rows that it is about."""
    steps, here = step.steps, step.here
    cut = step.ends_rollout.numpy() & ~steps.ended[here] & (step.heads.data != "replay")
    return {
        ORDINARY: ~steps.ended[here] & ~cut,
        "termination": steps.terminated[here],
        "time_limit": steps.truncated[here],
        "rollout_end": cut,
    }


def _at(rule: str, kind: Fault, found: str, name: str, wrong: Callable[[Step], Any]) -> Variant:
    """A fault in the steps of one situation."""

    def change(step: Step, right: Any) -> Any:
        rows = torch.from_numpy(situations(step)[rule])
        if isinstance(right, Step):
            return step.at(np.where(rows, wrong(step), right.here))
        return torch.where(rows, wrong(step), right)

    return fault(rule, kind, found, f"step.{name}", change, "reward")


def _own(step: Step) -> Array:
    return step.here


def _start(step: Step) -> Array:
    return np.asarray(step.steps.start[step.here])


def _before(step: Step) -> Array:
    """The env's step before, also across an ending."""
    steps = step.steps
    before = np.full(len(steps.env), -1)
    before[steps.following[steps.real]] = np.flatnonzero(steps.real)
    return np.asarray(before[step.here])


def _reward_of(other: Callable[[Step], Array]) -> Callable[[Step, Any], Any]:
    return lambda step, _: tensor(np.where(other(step) < 0, np.nan, step.steps.reward[other(step)]))


def _forwards(earlier: Callable[[Step], Array]) -> Variant:
    goes_on = {"step.goes_on": lambda step, _: torch.from_numpy(earlier(step) >= 0)}
    found, kind = "a sum over the steps before this one", faults.SUM_RUNS_FORWARDS
    return fault(
        ORDINARY, kind, found, "step.after", lambda s, _: s.at(earlier(s)), "reward", also=goes_on
    )


def _runs_on(step: Step) -> Any:
    return ~step.ends_rollout


_CUT_OFF = {
    ORDINARY: faults.CUT_OFF,
    "time_limit": faults.TRUNCATION_AS_TERMINATION,
    "rollout_end": faults.ROLLOUT_END_AS_TERMINATION,
}
_PAST = _at(
    "termination", faults.PAST_TERMINATION, "{r} + {next}(next)", "terminated", lambda _: False
)
_NEXT = _at("termination", faults.NEXT_EPISODE, "{r} + {next}(start)", "next", _start)
_CUT = _at(ORDINARY, faults.CUT_OFF, "{r}", "terminated", lambda _: True)
_STOP = _at(ORDINARY, faults.CUT_OFF, "{r}", "goes_on", lambda _: False)

STEP_FAULTS = [
    *(
        _at(r, _CUT_OFF[r], "{r}", "terminated", lambda _: True)
        for r in ("time_limit", "rollout_end")
    ),
    _at("time_limit", faults.NEXT_EPISODE, "{r} + {next}(start)", "next", _start),
    *(
        _at(r, faults.OWN_OBSERVATION, "{r} + {next}(t)", "next", _own)
        for r in ("time_limit", "rollout_end")
    ),
    _at(
        "time_limit", faults.SUM_RUNS_ON, "{r} + {next}(next) + {later}(start)", "goes_on", _runs_on
    ),
    _PAST,
    replace(_NEXT, slot=_PAST.slot, changes={**_NEXT.changes, **_PAST.changes}),
    _at("termination", faults.SUM_RUNS_ON, "{r} + {later}(start)", "goes_on", _runs_on),
    _at("termination", faults.LOST_REWARD, "0", "reward", lambda _: 0),
    replace(_CUT, changes={**_CUT.changes, **_STOP.changes}),
    fault(
        ORDINARY,
        faults.OWN_OBSERVATION,
        "{r} + {next}(t) ...",
        "step.next",
        lambda s, _: s.at(s.here),
        "reward",
    ),
    _forwards(lambda step: np.where(step.steps.ended[step.here], -1, _before(step))),
    _forwards(lambda step: step.steps.previous[step.here]),
    *(
        fault(
            ORDINARY,
            faults.SHIFTED_REWARD,
            f"{name} + {{next}}(next) ...",
            "step.reward",
            _reward_of(other),
            "reward",
        )
        for name, other in {
            "r(t+1)": lambda s: s.steps.following[s.here],
            "r(t-1)": _before,
        }.items()
    ),
]
