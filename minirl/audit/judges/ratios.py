"""PPO's ratio, and the clip on each side of it."""

import math
from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, too_few, unread
from minirl.audit.judges.advantages import RIGHT_RATIO, Advantages
from minirl.audit.judges.fitting import bracket, roundest, share
from minirl.audit.judges.surrogate import Played, Surrogate
from minirl.audit.recorder.records import Applied
from minirl.audit.table import Array

OBJECTIVE = "min(ratio x A, clamp(ratio, 1 - clip, 1 + clip) x A)"
FAR = 0.7  # no clip is this wide
DUAL_CLIP = 2.0  # from this ratio on, a loss may be stopped too (Ye et al., 2020)
POWERS = {
    0.0: ("log p(now), or a difference of logarithms", "the loss has no ratio"),
    -1.0: ("exp(log p(when it acted) - log p(now))", "the ratio is upside down"),
}


def judge_ratio(played: Played, surrogate: Surrogate, found: Advantages) -> Result:
    expected = f"ratio = {RIGHT_RATIO}"
    if surrogate.power == 1 and found.ratio_formula == RIGHT_RATIO:
        return passed("ratio", expected, expected)
    other_policy = found.ratio_formula, "the ratio is not against the policy that acted"
    averaged = "exp(mean over the action's dimensions of the log ratio)", "the ratio is a root"
    formula, diagnosis = (
        other_policy if surrogate.power == 1 else POWERS.get(surrogate.power, averaged)
    )
    right = _true_ratios(played)
    row = int(np.abs(np.log(right)).clip(max=1).argmax())
    used = found.ratios[row] ** surrogate.power
    return Result(
        "ratio",
        "fail",
        expected,
        f"ratio = {formula}",
        diagnosis,
        f"{played.steps.describe(played.scores.observation[row])}: its action had become "
        f"{right[row]:.4g} times as likely, and its gradient was weighed by {used:.4g}.",
        "Store the action's log-probability when it is drawn, summed over its dimensions. The ratio "
        "is `exp(new - stored)`.",
        played.recording.site(played.policy.layers, "exp", "div", "mul"),
    )


def judge_first_ratio(played: Played) -> Result:
    scores, rule = played.scores, "first_ratio"
    stepped = min((time for time, _ in played.recording.timed(Applied)), default=math.inf)
    first = (scores.time == played.all.time[0]) & scores.real
    ratios = _true_ratios(played)[first]
    if first.any() and share(np.abs(ratios - 1) < 2e-5) > 0.8:
        return passed(rule, "ratio = 1", "ratio = 1")
    if not first.any() or stepped < scores.time[0]:
        obstacle = (
            "the policy's first update came after other weights had moved, or had no named row"
        )
        return unread(rule, obstacle, "Nothing: the other rules do not depend on this one.")
    row = int(np.abs(ratios - 1).argmax())
    return Result(
        rule,
        "fail",
        "ratio = 1",
        f"ratios from {ratios.min():.6f} to {ratios.max():.6f}",
        "the network answers differently when it learns",
        f"{played.steps.describe(scores.observation[first][row])}: no weight had moved since it "
        f"acted, and its ratio was {ratios[row]:.6f}.",
        "Take dropout and batch norm out of the policy. Update a normaliser after learning, or "
        "store the observations as the network saw them.",
        played.recording.site(played.policy.layers, "exp"),
    )


def judge_clip(played: Played, surrogate: Surrogate, found: Advantages) -> Iterator[Finding]:
    weighted, ratios, time = found.weighted, found.ratios, played.scores.time
    clear = surrogate.fits & (np.abs(weighted) > 0.05 * np.nanmedian(np.abs(weighted)))
    stopped = np.abs(surrogate.slope) < 0.02 * np.abs(weighted * ratios)
    # With a flipped sign, `weighted` is what the loss rewards, whether it flipped before the min or after.
    if (
        np.nanmedian(found.scale) < 0
        and share((weighted * (ratios - 1))[clear & stopped] < 0) > 0.5
    ):
        weighted = -weighted
    widths = {}
    for rule, direction in ("clip_above", 1), ("clip_below", -1):
        distance = direction * (ratios - 1)
        side = clear & (distance > 1e-4)
        gains = direction * weighted > 0
        free, held = side & gains & ~stopped, side & gains & stopped
        widths[rule] = bracket(distance[free], distance[held], (time[free], time[held]))
        losses_held = side & ~gains & stopped
        if direction > 0 and losses_held.any() and ratios[losses_held].min() > DUAL_CLIP:
            kept = ratios[side & ~gains & ~stopped].max(initial=1)
            yield _setting("dual_clip", (kept, ratios[losses_held].min()), refine=False)
            losses_held[:] = False
        yield _judge_side(
            rule, played, found, distance, (free, held, losses_held), bool(surrogate.penalty)
        )
    above, below = widths.values()
    both = max(above[0], below[0]), min(above[1], below[1])
    if both[0] <= both[1] < math.inf:
        yield _setting("clip", both)
    elif both[0] > both[1] and max(above[1], below[1]) < math.inf:
        yield _setting("clip", below)
        yield _setting("clip_above", above)
    elif min(above[0], below[0]) > FAR:
        yield Setting("clip", None)


def _judge_side(
    rule: str,
    played: Played,
    found: Advantages,
    distance: Array,
    rows: tuple[Array, Array, Array],
    has_penalty: bool,
) -> Result:
    (free, held, losses_held), time = rows, played.scores.time
    noise = 0 if played.recording.names.exact else 0.02 * (free | held).sum() + 2
    site = played.recording.site(played.policy.layers, "clamp", "clip", "mul")
    side = "above 1" if rule == "clip_above" else "below 1"

    def fail(observed: str, diagnosis: str, among: Array, outcome: str) -> Result:
        row = int(np.argmax(distance * among))
        step = played.steps.describe(played.scores.observation[row])
        sign = "positive" if found.weighted[row] > 0 else "negative"
        example = (
            f"{step}: its ratio was {found.ratios[row]:.4g} and its advantage {sign}. {outcome}"
        )
        fix = f"Maximise `{OBJECTIVE}`. For a loss, negate all of it, or take the max of the negated terms."
        return Result(rule, "fail", OBJECTIVE, observed, diagnosis, example, fix, site)

    if losses_held.sum() > noise:
        form = "clamp(ratio) x A" if held.any() else "max(ratio x A, clamp(ratio) x A)"
        return fail(
            form,
            "the clip stops losses",
            losses_held,
            "It got no gradient, so it cannot come back.",
        )
    if held.sum() <= noise and (distance[free] > FAR).sum() > noise:
        if has_penalty:
            return passed(rule, "there is no clip, and a KL penalty in its place")
        return fail(
            f"ratio x A, however far {side}",
            "the ratio is not clipped",
            free,
            "It was still pushed.",
        )
    if held.sum() <= noise or not free.any():
        if np.abs(distance).max() < 1e-3 and played.scores.round[-1] > 3:
            obstacle = "each rollout gets one update, so no ratio ever leaves 1"
            return unread(rule, obstacle, "Run the script with more than one epoch.")
        return too_few(rule, f"ratios far {side}")
    nearest_held = np.full(time.max() + 1, np.inf)
    np.minimum.at(nearest_held, time[held], distance[held])
    beyond = free & (distance > nearest_held[time] + 1e-3)
    if beyond.sum() > noise:
        observed = "rows are stopped by something other than their ratio"
        return fail(
            observed,
            "the clip is not on the ratio",
            beyond,
            "Nearer ones were stopped, and not it.",
        )
    low, high = bracket(distance[free], distance[held], (time[free], time[held]))
    return passed(
        rule, f"gains are free up to {low:.4f} {side}, and stopped from {high:.4f}", OBJECTIVE
    )


def _setting(name: str, bounds: tuple[float, float], refine: bool = True) -> Setting:
    rough = refine and bounds[1] - bounds[0] > 0.02 * bounds[1]
    return Setting(name, roundest(*bounds), bounds=bounds, wants_more=rough)


def _true_ratios(played: Played) -> Array:
    drawn, log_prob = played.drawn(played.scores.observation), played.family.log_prob
    return np.asarray(
        np.exp(log_prob(played.scores.parameters, drawn) - log_prob(played.acted, drawn))
    )
