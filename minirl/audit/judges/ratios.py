"""PPO's ratio: which two policies it compares, and whether it starts at 1."""

import math

import numpy as np

from minirl.audit.findings import Check, Result
from minirl.audit.judges import obstacles
from minirl.audit.judges.advantages import RIGHT_RATIO, Advantages
from minirl.audit.judges.fitting import share
from minirl.audit.judges.played import Played
from minirl.audit.judges.surrogate import Surrogate
from minirl.audit.recorder.records import Applied, Remark
from minirl.rules import faults

TF32_ROUNDING = 2**-10  # it keeps ten bits of each factor


def judge_ratio(played: Played, surrogate: Surrogate, advantages: Advantages) -> Result:
    check = Check("ratio", f"ratio = {RIGHT_RATIO}", played.site("exp", "div", "mul"))
    if surrogate.power == 1 and advantages.ratio.is_right:
        return check._replace(right=f"ratio = {advantages.ratio.formula}").passed()
    by_power = {
        1.0: (faults.OTHER_POLICY, advantages.ratio.formula),
        0.0: (faults.NO_RATIO, "log p(now), or a difference of logarithms"),
        -1.0: (faults.INVERTED_RATIO, "exp(log p(when it acted) - log p(now))"),
    }
    averaged = faults.ROOT_OF_RATIO, "exp(mean over the action's dimensions of the log ratio)"
    fault, formula = by_power.get(surrogate.power, averaged)
    log_ratios = played.log_ratios()
    row = int(np.abs(log_ratios).clip(max=1).argmax())
    example = (
        f"{played.describe(row)}: its action had become {np.exp(log_ratios[row]):.4g} times as "
        f"likely, and its gradient was weighed by {advantages.ratios[row] ** surrogate.power:.4g}."
    )
    return check.failed(fault, f"ratio = {formula}", example)


def judge_first_ratio(played: Played) -> Result:
    """A head's first weights give its real answers, which dropout or a normaliser would change."""
    check, scores = Check("first_ratio", "ratio = 1", played.site("exp")), played.scores
    rows = np.flatnonzero((scores.time == played.all.time[0]) & scores.real)
    ratios = np.exp(played.log_ratios()[rows])
    if share(np.abs(ratios - 1) < 2e-5) > 0.8:
        return _judge_later_rounds(check, played)
    first_step = min((time for time, _ in played.recording.timed(Applied)), default=math.inf)
    if not len(rows) or first_step < scores.time[0]:
        return check.unread(obstacles.MOVED_BEFORE)
    worst = np.abs(ratios - 1).argmax()
    if abs(ratios[worst] - 1) < TF32_ROUNDING and _may_use_tf32(played):
        return check.unread(obstacles.ROUNDED_RATIOS)
    example = (
        f"{played.describe(rows[worst])}: no weight had moved since it acted, and its ratio was "
        f"{ratios[worst]:.6f}."
    )
    found = f"ratios from {ratios.min():.6f} to {ratios.max():.6f}"
    return check.failed(faults.UNSTEADY_NETWORK, found, example)


def _may_use_tf32(played: Played) -> bool:
    """The recorder switches it off, but cannot see whether each library obeys."""
    asked = any(remark.text == "TF32" for remark in played.recording.all(Remark))
    return asked or any(p.device != "cpu" for p in played.recording.parameters.values())


def _judge_later_rounds(check: Check, played: Played) -> Result:
    """A copy of a network answers as the original did when it was copied."""
    scores, log_ratios = played.scores, played.log_ratios()
    first_updates = [visits.time[0] for visits in played.all.split(played.all.round)]
    played_in = np.searchsorted(first_updates, played.steps.stepped_at[scores.observation])
    next_update = np.array([*first_updates, -1])[played_in]
    rows = np.flatnonzero((scores.time == next_update) & ~scores.real)
    if not played.recording.names.exact or share(np.abs(log_ratios[rows]) > 2e-5) < 0.3:
        return check.passed()
    if any(remark.topic == "lag" for remark in played.recording.all(Remark)):
        return check.unread(obstacles.PUPPETS_LAG)
    worst = rows[np.abs(log_ratios[rows]).argmax()]
    example = (
        f"{played.describe(worst)}: no weight had moved since it acted, and its ratio was "
        f"{np.exp(log_ratios[worst]):.4g}."
    )
    return check.failed(faults.STALE_ACTOR, "ratio = 1 in the first round only", example)
