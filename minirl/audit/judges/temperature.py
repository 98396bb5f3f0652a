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

NEGLIGIBLE = 1e-5
LOSS = "loss = alpha, or its logarithm, x (entropy - target entropy)"


def judge_temperature(critic: Fit, actor: Fit) -> Iterator[Finding]:
    recording = critic.part.heads.recording
    # At each `backward` that reaches a learned one: the time, and its value and gradient.
    learned = np.array(
        [
            (update.time, *value, *gradient)
            for update in recording.updates
            for number, (value, gradient) in update.backward.bare.items()
            if len(value) == 1 and number in update.applied
        ]
    ).reshape(-1, 3)
    yield Setting("learned_temperature", bool(len(learned)))
    yield _judge_use(critic, actor, learned[:, 1])
    check = Check(
        "temperature_loss",
        LOSS,
        next((u.backward.site for u in recording.updates if u.time in learned[:1, 0]), None),
    )
    yield from _judge_loss(check, actor, learned) if len(learned) else [check.passed("it is fixed")]


def _judge_use(critic: Fit, actor: Fit, learned: Array) -> Result:
    check = Check(
        "temperature",
        "one alpha > 0 weighs log p, in the target and in the actor's loss",
        critic.part.heads.recording.site(()),
    )
    in_target = critic.numbers["temperature"][critic.fits]
    in_actor = (actor.weights["entropy"] / np.abs(actor.weights["value"]))[actor.fits]
    first, second = np.median(in_target), np.nanmedian(in_actor)
    found = f"alpha = {first:.4g} in the target, and {second:.4g} in the actor's loss"
    shown = f"a next action with a log p of -1 changes the target by gamma x {first:.4g}."
    if abs(first) < NEGLIGIBLE:
        return check.failed(faults.HARD_TARGET, "the target has no log p", shown)
    if first < 0:
        return check.failed(faults.ENTROPY_PENALTY, found, shown)
    if abs(first - abs(second)) > 0.01 * first + np.ptp(in_target) / 2:
        return check.failed(faults.TWO_TEMPERATURES, found, shown)
    if (
        len(learned)
        and np.ptp(learned) > 5e-3
        and np.ptp(np.quantile(in_target, [0.1, 0.9])) < 1e-4 * first
    ):
        shown = f"its parameter went from {learned[0]:.4g} to {learned[-1]:.4g}."
        return check.failed(faults.STALE_TEMPERATURE, f"alpha stays {first:.4g}", shown)
    return check.passed()


def _judge_loss(check: Check, actor: Fit, learned: Array) -> Iterator[Finding]:
    if len(learned) < 8:
        yield check.too_few("updates of the temperature")
        return
    times, value, gradient = learned.T
    answers = [
        a
        for a in actor.part.heads.roles.policies
        if a.output.path == actor.part.heads.policy.paths[0] and not a.remote
    ]
    latest = np.searchsorted([answer.time for answer in answers], times)
    tried = []
    for back in 1, 2, 3:  # the batch may have gone through the policy again since
        entropy = np.array([_entropy(actor, answers[max(index - back, 0)]) for index in latest])
        if (known := np.isfinite(entropy)).sum() >= 8:
            for y in gradient[known], (gradient / np.exp(value))[known]:
                line = np.polyfit(entropy[known], y, 1)
                misses = np.abs(np.polyval(line, entropy[known]) - y)
                tried.append(
                    (
                        np.quantile(misses, 0.75) / (y.std() + 1e-30) if np.ptp(y) else 1,
                        *line,
                        entropy[known][-1],
                    )
                )
    miss, slope, offset, last = min(tried, default=(1, 0, 0, 0))
    shown = f"at an entropy of {last:.4g}, its gradient was {gradient[-1]:.4g}."
    if miss > 0.1:
        yield check.failed(
            faults.OTHER_LOSS, "its gradient does not follow the batch's entropy", shown
        )
        return
    target, heads = rounded(-offset / slope, max(1e-3, miss)), actor.part.heads
    least, most = 0.0, np.log(max(heads.roles.choices, 1))
    if not heads.roles.choices:  # that of a uniform policy
        least, most = (
            -np.inf,
            float((np.log(2) + actor.paper.correction(actor.model.step, tensor([[0.0]]))).sum()),
        )
    if slope < 0:
        yield check.failed(
            faults.RUNAWAY_TEMPERATURE, "loss = alpha x (target entropy - entropy)", shown
        )
    elif not least <= target <= most:
        shown = f"no policy has an entropy above {most:.4g}, or below {least:g}."
        yield check.failed(faults.UNREACHABLE_ENTROPY, f"target entropy = {target:g}", shown)
    else:
        yield Setting("target_entropy", target, precision=2 * max(1e-3, miss))
        yield check.passed()


def _entropy(actor: Fit, answer: Answer) -> float:
    """Of the policy in that batch, as the paper estimates it."""
    heads, values = actor.part.heads, answer.output.values
    step = Step(heads, actor.part.visits)
    if not heads.policy.is_categorical:
        draw = heads.recording.answers.get(answer.output.number + 2)  # after the mean and the std
        is_drawn = draw and draw.output.stage == "draw"
        step.rsample = tensor(draw.output.values if draw and is_drawn else values * np.nan)
        values = heads.policy.parameters(answer)
    step.policy = step.distribution(tensor(values.clip(min=-1e4)))
    return -float(actor.paper.log_prob(step).mean())
