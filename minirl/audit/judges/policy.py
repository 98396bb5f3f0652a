"""The rules of a policy gradient: its softmax, its action, and its advantage."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import ANYTHING, Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.advantages import TOGETHER, Advantages
from minirl.audit.judges.fitting import group_mean, share
from minirl.audit.judges.played import Played
from minirl.audit.judges.surrogate import CLIPPED, DRAWN, Surrogate
from minirl.audit.recorder.records import Remark
from minirl.audit.table import Array
from minirl.audit.table.recording import Recording
from minirl.audit.table.visits import groups
from minirl.rules import faults

GAE = Check("gae", "advantage = target - V(t), or a sum of (gamma lambda)^k TD error(t+k)")


def judge_softmax(recording: Recording) -> Result:
    check = Check("softmax", "p = softmax(logits), over the actions")
    remark = next((r for r in recording.all(Remark) if r.topic == "softmax"), None)
    if remark is None:
        return check.passed()
    example = (
        "logits of 5 and -5 should give the probabilities 1.00 and 0.00. A second softmax makes "
        "them 0.73 and 0.27, and one over the batch makes them depend on other rows."
    )
    check = check._replace(site=remark.site)
    return check.failed(faults.NOT_A_SOFTMAX, f"p = {remark.text}", example)


def judge_action(played: Played, surrogate: Surrogate) -> Result:
    check = Check("scored_action", f"log p({DRAWN})", played.site("log_prob", "gather"))
    if not surrogate.is_read:
        found = f"the best such loss fits {share(surrogate.fits):.0%} of the rows"
        return check.unread(obstacles.FOREIGN_LOSS, found)
    scores, drawn = played.scores, played.drawn(played.scores.observation)
    greedy = np.all(np.abs(drawn - played.family.mode(played.acted)) < 1e-6, axis=1)
    if share(greedy[~scores.real]) > 0.99 and len(np.unique(scores.observation)) > 100:
        example = f"{played.describe(-1)} played the mode, {_numbers(drawn[-1])}."
        return check.failed(faults.GREEDY, "every action was the most likely one", example)
    differs = np.any(np.abs(surrogate.actions - drawn) > 1e-3, axis=1)
    rows = np.flatnonzero(differs & surrogate.fits & (surrogate.log_prob_gradient != 0))
    if not len(rows):
        return check.passed()
    example = (
        f"{played.describe(rows[0])}: {_numbers(drawn[rows[0]])} was drawn, and "
        f"{_numbers(surrogate.actions[rows[0]])} was scored."
    )
    fault = faults.CLIPPED_ACTION if surrogate.scored == CLIPPED else faults.OTHER_ACTION
    return check.failed(fault, f"log p({surrogate.scored})", example)


def judge_advantages(
    played: Played, surrogate: Surrogate, advantages: Advantages, formula: Check
) -> Iterator[Finding]:
    """`formula` is the algorithm's rule for them."""
    site, estimate = played.site("mul"), advantages.estimate
    row = int(np.nanargmax(np.abs(advantages.weighted) * (surrogate.log_prob_gradient != 0)))
    step = f"{played.describe(row)} has the advantage {estimate.values[row]:.4g}"

    check, found = formula._replace(site=site), f"advantage = {estimate.formula}"
    if estimate.fault:
        yield check.failed(estimate.fault, found, f"{step}, before any normalisation.")
    else:
        yield check.passed(found)

    factor = "ratio" if surrogate.power else "log p"
    check = Check("advantage_sign", f"loss = -advantage x {factor}", site)
    if np.nanmedian(advantages.scale) > 0:
        yield check.passed()
    else:
        is_better = advantages.weighted[row] < 0
        example = f"{step}, and its action is made {'less' if is_better else 'more'} likely."
        yield check.failed(faults.NEGATED_ADVANTAGE, f"loss = +advantage x {factor}", example)

    check = Check("advantage_axis", "one mean and one deviation for all rows of an update", site)
    if advantages.axis == TOGETHER:
        yield check.passed()
        over = _normalization(played, advantages)  # V-trace makes each update's advantages anew
        first = played.all[played.all.round == played.all.round[0]]
        is_one_batch = len(np.unique(first.observation)) <= first.batch_size().max()
        yield Setting(
            "advantage_normalization",
            over if formula is GAE else over and "minibatch",
            hidden=ANYTHING if over and is_one_batch else None,
        )
    else:
        centre = -advantages.shift[row] / advantages.scale[row]
        example = f"{step}. It was centred on {centre:.4g}, and others of its update elsewhere."
        yield check.failed(faults.ONE_AXIS, f"a mean and a deviation {advantages.axis}", example)


def judge_unread_advantages(
    played: Played, surrogate: Surrogate, best: Advantages, formula: Check
) -> Result:
    check, moving = formula._replace(site=played.site("mul")), surrogate.log_prob_gradient != 0
    if len(played.scores) < 100:
        return check.too_few("rows of the policy's loss")
    sizes = np.log(
        np.abs(surrogate.log_prob_gradient / np.exp(played.log_ratios()) ** surrogate.power)
    )
    distinct = len(np.unique(np.c_[played.scores.time, sizes.round(2)][moving], axis=0))
    if 0 < distinct <= 0.2 * moving.sum():
        found = "advantage = the same for all rows of an update"
        example = f"the {len(moving)} rows that were read show {distinct} different advantages."
        return check.failed(faults.BROADCAST_ADVANTAGES, found, example)
    found = f"the best formula, {best.estimate.formula}, fits {best.share:.0%} of the rows"
    return check.unread(obstacles.FOREIGN_ADVANTAGES, found)


def row_weights(played: Played, advantages: Advantages) -> Array:
    """What each row's advantage is multiplied by in the loss: 1/N for a mean, and 1 for a sum."""
    if advantages.axis == TOGETHER and _normalization(played, advantages) is None:
        return np.asarray(np.abs(advantages.scale))
    # Standardised advantages have a size of about 1, which is enough to tell the cases apart.
    rows = played.rows_in_loss()
    size = np.sqrt(np.nanmean((advantages.weighted * rows) ** 2))
    if size > np.sqrt(np.median(rows)):
        return np.ones(len(rows))
    accumulated = max(1, round(1 / size - 0.2))
    return np.asarray(1 / (rows * accumulated))


def _normalization(played: Played, advantages: Advantages) -> str | None:
    known = ~np.isnan(advantages.scale)
    centre = (-advantages.shift / advantages.scale)[known]
    if np.median(np.abs(centre)) < 1e-4:
        return None
    round_centre = group_mean(centre, groups(played.scores.round[known]))
    return "rollout" if np.median(np.abs(centre - round_centre)) < 1e-4 else "minibatch"


def _numbers(action: Array) -> str:
    return ", ".join(f"{number:.4g}" for number in action)
