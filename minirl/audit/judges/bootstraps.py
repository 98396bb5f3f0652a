"""Which network chooses the next action, and which values it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed
from minirl.audit.judges.formulas import Blame
from minirl.audit.judges.targets import LOSSES
from minirl.audit.table import Array
from minirl.audit.table.replayed import QValues, Replayed

PLAIN, DOUBLE = "max of target(next)", "target(next)[argmax of online(next)]"
NO_TARGET = (
    "the online network values its own bootstrap",
    "Value the next action with a separate copy of the network, which is refreshed now and then.",
)
NOT_BEST = (
    "the bootstrap is not the best action's value",
    "Take the maximum over the next observation's actions, row by row.",
)


class Bootstrap(NamedTuple):
    value: Callable[[QValues], Array]
    blame: Blame | None = None


def _pick(values: Array, actions: Array) -> Array:
    return np.asarray(values[np.arange(len(values)), actions.clip(0, values.shape[1] - 1)])


BOOTSTRAPS = {
    PLAIN: Bootstrap(lambda q: q.target.max(1)),
    DOUBLE: Bootstrap(lambda q: _pick(q.target, q.online.argmax(1))),
    "max of online(next)": Bootstrap(lambda q: q.online.max(1), NO_TARGET),
    "online(next)[argmax of target(next)]": Bootstrap(
        lambda q: _pick(q.online, q.target.argmax(1)),
        (
            "double Q's networks are swapped",
            "The online network chooses, and the target one values.",
        ),
    ),
    "min of target(next)": Bootstrap(lambda q: q.target.min(1), NOT_BEST),
    "mean of target(next)": Bootstrap(lambda q: q.target.mean(1), NOT_BEST),
    "sum of target(next)": Bootstrap(lambda q: q.target.sum(1), NOT_BEST),
    "target(next)[the step's own action]": Bootstrap(
        lambda q: _pick(q.target, q.own_action), NOT_BEST
    ),
    "target(next)[the action played there]": Bootstrap(
        lambda q: _pick(q.target, q.next_action), NOT_BEST
    ),
    "target(next)[argmin of online(next)]": Bootstrap(
        lambda q: _pick(q.target, q.online.argmin(1)), NOT_BEST
    ),
}


def judge_bootstrap(replayed: Replayed, name: str, reached: Array) -> Iterator[Finding]:
    """`reached` is the observation that each visit bootstraps from."""
    value, blame = BOOTSTRAPS[name]
    if blame is None:
        yield Setting("double_q", name == DOUBLE)
        yield passed("bootstrap", f"Q(next) = {name}")
        return
    q = replayed.at(reached)
    row = np.argmax(np.nan_to_num(np.abs(value(q) - q.target.max(1))) + ~np.isnan(value(q)))
    given = [
        f"{network}(next) = {np.array2string(values[row], precision=3, threshold=6)}"
        for network, values in (("online", q.online), ("target", q.target))
        if not np.isnan(values[row]).any()
    ]
    step = replayed.steps.describe(replayed.visits.observation[row])
    example = f"{step}: {', '.join(given)}. The bootstrap was {value(q)[row]:.3f}."
    site = replayed.recording.site(replayed.layers, *LOSSES)
    expected, observed = f"Q(next) = {PLAIN}, or {DOUBLE}", f"Q(next) = {name}"
    yield Result("bootstrap", "fail", expected, observed, blame[0], example, blame[1], site)
