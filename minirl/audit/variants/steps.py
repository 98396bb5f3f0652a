"""Faults in which steps a target is made of. They change what a paper reads, so they fit any."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step, tensor
from minirl.audit.table import Array
from minirl.audit.variants import ORDINARY, faults_of
from minirl.rules import Fault, faults

Reading = Callable[[Step], Any]
FAULTS: list[Variant] = []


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


def _at(rule: str, fault: Fault, found: str, **wrong: Any) -> None:
    """A fault in the steps of one situation. Each new value may be a function of the step."""

    def change(new: Any) -> Callable[[Step, Any], Any]:
        def changed(step: Step, right: Any) -> Any:
            rows, value = situations(step)[rule], new(step) if callable(new) else new
            if isinstance(right, Step):
                return step.at(np.where(rows, value, right.here))
            return torch.where(torch.from_numpy(rows), value, right)

        return changed

    (name, first), *others = ((f"step.{name}", change(new)) for name, new in wrong.items())
    faults_of(FAULTS, rule, name, "reward")(fault, found, first, dict(others))


def _start(step: Step) -> Array:
    return step.steps.start[step.here]


def _is_signalled(step: Step) -> Any:
    return torch.from_numpy(step.steps.signalled[step.here])


def _before(step: Step) -> Array:
    """The env's step before, also across an ending."""
    before = np.full(len(step.steps.env), -1)
    before[step.steps.following[step.steps.real]] = np.flatnonzero(step.steps.real)
    return before[step.here]


def _reward_of(other: Reading) -> Callable[[Step, Any], Any]:
    return lambda step, _: tensor(np.where(other(step) < 0, np.nan, step.steps.reward[other(step)]))


def _forwards(earlier: Reading) -> None:
    faults_of(FAULTS, ORDINARY, "step.after", "reward")(
        faults.SUM_RUNS_FORWARDS,
        "a sum over the steps before this one",
        lambda step, _: step.at(earlier(step)),
        {"step.goes_on": lambda step, _: torch.from_numpy(earlier(step) >= 0)},
    )


_at("time_limit", faults.TRUNCATION_AS_TERMINATION, "{r}", terminated=True)
# A script may still be right where it cuts an episode itself.
_at("time_limit", faults.TRUNCATION_AS_TERMINATION, "{r}", terminated=_is_signalled)
_at("rollout_end", faults.ROLLOUT_END_AS_TERMINATION, "{r}", terminated=True)
_at("time_limit", faults.NEXT_EPISODE, "{r} + {next}(start)", next=_start)
for rule in "time_limit", "rollout_end":
    _at(rule, faults.OWN_OBSERVATION, "{r} + {next}(t)", next=lambda step: step.here)
_at("termination", faults.PAST_TERMINATION, "{r} + {next}(next)", terminated=False)
_at("termination", faults.NEXT_EPISODE, "{r} + {next}(start)", terminated=False, next=_start)
for rule, target in {"termination": "{r}", "time_limit": "{r} + {next}(next)"}.items():
    _at(rule, faults.SUM_RUNS_ON, target + " + {later}(start)", goes_on=lambda s: ~s.ends_rollout)
_at("termination", faults.LOST_REWARD, "0", reward=0)
_at(ORDINARY, faults.CUT_OFF, "{r}", terminated=True, goes_on=False)

add = faults_of(FAULTS, ORDINARY, "step.next", "reward")
add(faults.OWN_OBSERVATION, "{r} + {next}(t) ...", lambda step, _: step.at(step.here))
add = faults_of(FAULTS, ORDINARY, "step.reward", "reward")
add(faults.SHIFTED_REWARD, "r(t-1) + {next}(next) ...", _reward_of(_before))
add(faults.SHIFTED_REWARD, "r(t+1) + {next}(next) ...", _reward_of(lambda s: s.following.here))
_forwards(lambda step: np.where(step.steps.ended[step.here], -1, _before(step)))
_forwards(lambda step: step.previous.here)
