"""A Q head and the actions around it: which one is trained, dueling, and exploration."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges.progress import judge_greed
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.statistics import SIGMAS, share
from minirl.rules import faults


def judge_trained_action(replayed: Replayed) -> Result:
    site = replayed.recording.site(replayed.layers, "gather", "__getitem__", "max")
    check = Check("scored_action", "Q(t)[the action that was taken] is trained", site)
    visits = replayed.visits[np.asarray(replayed.visits.gradients.any(1))]
    taken = replayed.action[visits.observation]
    several, other = visits.columns > 1, visits.column != taken
    if share(several | other) <= (0 if replayed.recording.names.exact else 0.02):
        return check.passed()
    row = int(np.argmax(several if several.any() else other))
    step = f"{replayed.steps.describe(visits.observation[row])} took action {taken[row]}"
    if several.any():
        example = f"{step}, and {visits.columns[row]} actions got a gradient."
        return check.failed(faults.SEVERAL_ACTIONS, "several actions are trained", example)
    best = replayed.values("online", visits.observation, visits.time)[:, 0].argmax(1)
    which = "the best action" if share(best == visits.column) > 0.98 else "another action"
    example = f"{step}, and action {visits.column[row]} was trained."
    return check.failed(faults.OTHER_ACTION, f"Q(t)[{which}] is trained", example)


def judge_dueling(replayed: Replayed) -> Iterator[Finding]:
    own = [answer for answer in replayed.answers if answer.output.layers == replayed.layers]
    last = max(own[::-1], key=lambda answer: len(answer.observations))
    stages = [last, *replayed.recording.ancestors(last)]
    q, by_action = (
        next((a for a in stages if a.output.stage == "sum"), last),
        replayed.roles.by_action,
    )
    check = Check("dueling", "Q = V + A - A.mean(over the actions)", q.output.site)
    by_width = {a.width: a.output.values for a in stages if a.output.stage in ("head", "part")}
    atoms = q.width // replayed.roles.choices
    if q.output.stage != "sum" or not {atoms, q.width} <= set(by_width):
        yield Setting("dueling", None)
        yield check.passed("the head is not a dueling one")
        return
    advantages = by_action(by_width[q.width])  # [N, actions, atoms]
    centre = by_width[atoms][:, None] + advantages - by_action(q.output.values)
    steps, legal = replayed.steps, replayed.legal[q.observations][..., None]
    # No value after a termination is used, so a script may put any mask there.
    named = (q.observations >= 0) & ~steps.terminated[steps.previous[q.observations]]
    rights = [("mean", advantages.mean(1)), ("max", advantages.max(1))]
    rights += [("mean", advantages.mean(1, where=legal))]
    rights += [("max", np.where(legal, advantages, -np.inf).max(1))]
    for name, right in rights:
        if np.allclose(centre[named], right[named, None], atol=1e-5):
            yield Setting("dueling", name)
            yield check.passed(check.right.replace("mean", name))
            return
    wrong = {
        "Q = V + A": 0,
        "Q = V + A - A.mean(over the batch)": advantages.mean(0),
        "Q = V + A - A.mean(over everything)": advantages.mean(),
        "Q = V + A - A.mean(over the atoms)": advantages.mean(2, keepdims=True),
    }
    matches = (formula for formula in wrong if np.allclose(centre, wrong[formula], atol=1e-5))
    example = f"a row's advantages had the mean {advantages[0, :, 0].mean():.4g}"
    example += f", and {centre[0, 0, 0]:.4g} was subtracted."
    yield check.failed(faults.DUELING_AXIS, next(matches, "Q = V + A - something else"), example)


def judge_exploration(replayed: Replayed) -> Iterator[Finding]:
    right = "action = argmax Q, or with probability epsilon a random one"
    check = Check("exploration", right, replayed.answers[0].output.site)
    steps, visits = replayed.steps, replayed.visits
    playing = replayed.recording.playing & (replayed.legal.sum(1) > 1)
    between = (steps.shown_at > visits.time[0]) & (steps.stepped_at < visits.time[-1])
    here = np.flatnonzero(playing & between)
    q, taken = replayed.acting.latest(here, steps.stepped_at[here]), replayed.action[here]
    asked = ~np.isnan(q[:, 0])  # a script may not even ask its network when it explores
    legal = replayed.legal[here]
    best = asked & (np.where(legal, q, -np.inf).argmax(1) == taken)
    worst = asked & (np.where(legal, q, np.inf).argmin(1) == taken)

    meant = asked & replayed.recording.shown_for_acting(replayed.acting_answers)[here]
    yield (greed := judge_greed(replayed, 1 / legal[meant].sum(1), best[meant]))
    if len(here) < 200:
        yield check.too_few("steps between updates")
        return

    per_miss = legal.sum(1) / (legal.sum(1) - 1)  # a random action is sometimes the best one
    epsilon = min(1.0, float(np.where(asked, ~best * per_miss, 1).mean()))
    margin = 4 * np.sqrt(max(epsilon, 0.01) * per_miss.mean() / len(here))
    bounds = max(0.0, round(epsilon - margin, 2)), min(1.0, round(epsilon + margin, 2))
    yield Setting("epsilon", round(epsilon, 2), "after the first update", bounds)

    # A noisy layer has parameters beside its weights, and the puppet hides its noise.
    is_noisy = any(not parameter.feeds for parameter in replayed.recording.parameters.values())
    yield Setting("noisy_layers", is_noisy)
    if worst.sum() - best.sum() > SIGMAS * np.sqrt(worst.sum() + best.sum()):
        example = (
            f"{worst.sum()} of {asked.sum()} actions were the worst, and {best.sum()} the best."
        )
        yield check.failed(faults.WORST_ACTION, "action = argmin Q", example)
    elif greed.wants_more and (meant.any() or len(here) < 400):
        yield check.too_few("greedy actions")
    elif is_noisy or not best.all():
        yield check.passed(f"{share(best):.0%} of the actions were the network's best")
    elif len(here) < 1000:
        yield check.too_few("steps between updates")
    else:
        example = f"all {len(here)} actions after the first update were the best one."
        yield check.failed(faults.NO_EXPLORATION, "action = argmax Q", example)
