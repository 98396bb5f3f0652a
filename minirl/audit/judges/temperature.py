"""SAC's temperature: one in both losses, and if it is learned, towards which entropy."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.engine.step import Step, tensor
from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.statistics import rounded
from minirl.rules import faults

SHARED = "one alpha > 0 weighs log p, in the target and in the actor's loss"
LOSS = "loss = alpha, or its logarithm, x (entropy - target entropy)"


def judge_temperature(critic: Fit, actor: Fit) -> Iterator[Finding]:
    learned = [
        (update, *bare)
        for update in critic.part.heads.recording.updates
        for number, bare in update.backward.bare.items()
        if len(bare[0]) == 1 and number in update.applied
    ]
    # At each `backward` that reaches its parameter: the time, and its value and gradient.
    table = np.array([(update.time, *x, *gradient) for update, x, gradient in learned])
    yield Setting("learned_temperature", bool(learned))
    yield _judge_use(critic, actor, table[:, 1] if learned else np.zeros(1))
    check = Check("temperature_loss", LOSS, learned[0][0].backward.site if learned else None)
    if len(learned) >= 8:
        yield from _judge_loss(check, critic, *table.T)  # only its targets show log p whole
    else:
        yield (
            check.too_few("updates of the temperature") if learned else check.passed("it is fixed")
        )


def _judge_use(critic: Fit, actor: Fit, parameter: Array) -> Result:
    check = Check("temperature", SHARED, critic.part.heads.recording.site(()))
    in_target = critic.numbers["temperature"][critic.fits]
    alpha = np.median(in_target)
    in_actor = np.nanmedian((actor.weights["entropy"] / np.abs(actor.weights["value"]))[actor.fits])
    found = f"alpha = {alpha:.4g} in the target, and {in_actor:.4g} in the actor's loss"
    shown = f"a next action with a log p of -1 changes the target by gamma x {alpha:.4g}."
    if abs(alpha) < 1e-5:
        return check.failed(faults.HARD_TARGET, "the target has no log p", shown)
    if alpha < 0:
        return check.failed(faults.ENTROPY_PENALTY, found, shown)
    if abs(alpha - abs(in_actor)) > 0.01 * alpha + np.ptp(in_target) / 2:
        return check.failed(faults.TWO_TEMPERATURES, found, shown)
    if np.ptp(parameter) > 5e-3 and np.ptp(np.quantile(in_target, [0.1, 0.9])) < 1e-4 * alpha:
        shown = f"its parameter went from {parameter[0]:.4g} to {parameter[-1]:.4g}."
        return check.failed(faults.STALE_TEMPERATURE, f"alpha stays {alpha:.4g}", shown)
    return check.passed()


def _judge_loss(
    check: Check, fit: Fit, times: Array, value: Array, gradient: Array
) -> Iterator[Finding]:
    """Its gradient is a line of the batch's entropy, which crosses 0 at the target."""
    heads, lines = fit.part.heads, []
    answers = [a for a in heads.roles.policies if a.output.path == heads.policy.paths[0]]
    latest = np.searchsorted([answer.time for answer in answers], times)
    drawn = [a.output for a in heads.roles.answers if a.output.stage == "draw"]
    draws = {parent: draw.values for draw in drawn[::-1] for parent in draw.parents}  # the first
    for back in 1, 2, 3:  # other rows may have gone through the policy since
        entropy = np.array([_entropy(fit, answers[max(i - back, 0)], draws) for i in latest])
        known = np.isfinite(entropy)
        for y in (gradient[known], (gradient / np.exp(value))[known]) if known.sum() >= 8 else ():
            line = np.polyfit(entropy[known], y, 1)
            miss = np.quantile(np.abs(np.polyval(line, entropy[known]) - y), 0.75)
            lines.append((miss / y.std() if np.ptp(y) else 1, *line, entropy[known][-1]))
    miss, slope, offset, last = min(lines, default=(1, 1, 0, np.nan))
    target, precision = -offset / slope, max(1e-3, miss)
    least, most = 0.0, np.log(heads.roles.choices)  # the second is a uniform policy's
    if not heads.roles.choices:
        widths = np.log(2) + fit.paper.correction(fit.model.step, tensor([[0.0]]))
        least, most = -np.inf, float(widths.sum())
    shown = f"at an entropy of {last:.4g}, its gradient was {gradient[-1]:.4g}."
    if miss > 0.1:
        yield check.failed(faults.OTHER_LOSS, "its gradient is no line of the entropy", shown)
    elif slope < 0:
        found = "loss = alpha x (target entropy - entropy)"
        yield check.failed(faults.RUNAWAY_TEMPERATURE, found, shown)
    elif not least <= target <= most:
        shown = f"no policy has an entropy above {most:.4g}, or below {least:g}."
        yield check.failed(faults.UNREACHABLE_ENTROPY, f"target entropy = {target:.3g}", shown)
    else:
        yield Setting("target_entropy", rounded(target, precision), precision=2 * precision)
        yield check.passed()


def _entropy(fit: Fit, answer: Answer, draws: dict[int, Array]) -> float:
    """Of the policy in that batch, as the paper estimates it."""
    heads, values = fit.part.heads, answer.output.values
    step = Step(heads, fit.part.visits)
    if not heads.policy.is_categorical:
        step.rsample = tensor(draws.get(answer.output.number, values * np.nan))
        values = heads.policy.parameters(answer)
    step.policy = step.distribution(tensor(values.clip(min=-1e4)))
    return -float(fit.paper.log_prob(step).mean())
