"""Which network chooses the next action, and which values it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import ANYTHING, Check, Finding, Result, Setting
from minirl.audit.judges.targets import LOSSES
from minirl.audit.table import Array
from minirl.audit.table.replayed import QValues, Replayed
from minirl.rules import Fault, faults

PLAIN, DOUBLE = "max of target(next)", "target(next)[argmax of online(next)]"


class Bootstrap(NamedTuple):
    value: Callable[[QValues], Array]
    fault: Fault | None = None


def _pick(values: Array, actions: Array) -> Array:
    return np.asarray(values[np.arange(len(values)), actions.clip(0, values.shape[1] - 1)])


def _best(values: Array, legal: Array) -> Array:
    return np.asarray(np.where(legal, values, -np.inf).argmax(1))


BOOTSTRAPS = {
    PLAIN: Bootstrap(lambda q: _pick(q.target, _best(q.target, q.legal))),
    DOUBLE: Bootstrap(lambda q: _pick(q.target, _best(q.online, q.legal))),
    "max of online(next)": Bootstrap(
        lambda q: _pick(q.online, _best(q.online, q.legal)), faults.NO_TARGET_NETWORK
    ),
    "online(next)[argmax of target(next)]": Bootstrap(
        lambda q: _pick(q.online, _best(q.target, q.legal)), faults.SWAPPED_NETWORKS
    ),
}
_NOT_THE_BEST: dict[str, Callable[[QValues], Array]] = {
    "min of target(next)": lambda q: q.target.min(1),
    "mean of target(next)": lambda q: q.target.mean(1),
    "sum of target(next)": lambda q: q.target.sum(1),
    "target(next)[the step's own action]": lambda q: _pick(q.target, q.own_action),
    "target(next)[the action played there]": lambda q: _pick(q.target, q.next_action),
    "target(next)[argmin of online(next)]": lambda q: _pick(q.target, q.online.argmin(1)),
}
BOOTSTRAPS |= {name: Bootstrap(value, faults.NOT_THE_BEST) for name, value in _NOT_THE_BEST.items()}


NEXT_MASK = "over the actions that are legal at the next step"
# What a bootstrap may do in place of using the next step's mask.
MASKS: dict[str, Callable[[QValues], QValues]] = {
    NEXT_MASK: lambda q: q,
    "over all actions": lambda q: q._replace(legal=np.ones_like(q.legal)),
    "over the actions that are legal at this step": lambda q: q._replace(legal=q.own_legal),
    "with 0 for each forbidden action": lambda q: q._replace(
        online=q.online * q.legal, target=q.target * q.legal, legal=np.ones_like(q.legal)
    ),
}


def judge_bootstrap_mask(replayed: Replayed, name: str, mask: str, reached: Array) -> Result:
    site = replayed.recording.site(replayed.layers, *LOSSES)
    check = Check("bootstrap_mask", f"Q(next) = {name}, {NEXT_MASK}", site)
    if mask == NEXT_MASK:
        return check.passed()
    q, value = replayed.at(reached), BOOTSTRAPS[name].value
    row = np.argmax(np.nan_to_num(np.abs(value(MASKS[mask](q)) - value(q))))
    example = (
        f"{replayed.steps.describe(replayed.visits.observation[row])}: the next step's legal "
        f"actions were {np.flatnonzero(q.legal[row]).tolist()}. The bootstrap was "
        f"{value(MASKS[mask](q))[row]:.3f}, and should be {value(q)[row]:.3f}."
    )
    return check.failed(faults.BOOTSTRAP_MASK, f"Q(next) = {name}, {mask}", example)


def judge_bootstrap(replayed: Replayed, name: str, reached: Array) -> Iterator[Finding]:
    """`reached` is the observation that each visit bootstraps from."""
    site = replayed.recording.site(replayed.layers, *LOSSES)
    check = Check("bootstrap", f"Q(next) = {PLAIN}, or {DOUBLE}", site)
    value, fault = BOOTSTRAPS[name]
    q = replayed.at(reached)
    if fault is None:
        # A target network that is copied at every update never disagrees with the online one.
        are_alike = np.array_equal(q.online, q.target, equal_nan=True)
        yield Setting("double_q", name == DOUBLE, hidden=ANYTHING if are_alike else None)
        yield check.passed(f"Q(next) = {name}")
        return
    row = np.argmax(
        np.nan_to_num(np.abs(value(q) - BOOTSTRAPS[PLAIN].value(q))) + ~np.isnan(value(q))
    )
    given = [
        f"{network}(next) = {np.array2string(values[row], precision=3, threshold=6)}"
        for network, values in (("online", q.online), ("target", q.target))
        if not np.isnan(values[row]).any()
    ]
    step = replayed.steps.describe(replayed.visits.observation[row])
    example = f"{step}: {', '.join(given)}. The bootstrap was {value(q)[row]:.3f}."
    yield check.failed(fault, f"Q(next) = {name}", example)
