"""A Q head and the actions around it: which one is trained, dueling, and exploration."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, too_few
from minirl.audit.judges.fitting import share
from minirl.audit.table.replayed import Replayed

SIGMAS = 6  # so that chance alone fails no run


def judge_trained_action(replayed: Replayed) -> Result:
    rule, expected = "scored_action", "Q(t)[the action that was taken] is trained"
    visits = replayed.visits[replayed.visits.gradient != 0]
    taken = replayed.action[visits.observation]
    several, wrong = visits.columns > 1, visits.column != taken
    if share(several | wrong) <= (0 if replayed.recording.names.exact else 0.02):
        return passed(rule, expected, expected)
    row = int(np.argmax(several | wrong))
    step = f"{replayed.steps.describe(visits.observation[row])} took action {taken[row]}"
    if several.any():
        observed, example = (
            "several actions are trained",
            f"{step}, and {visits.columns[row]} got a gradient.",
        )
        fix = "Use `gather` to take each row's own action. `q[:, actions]` takes all of them."
    else:
        best = replayed.online.latest(visits.observation, visits.time).argmax(1)
        which = "the best action" if share(best == visits.column) > 0.98 else "another action"
        observed, example = (
            f"Q(t)[{which}] is trained",
            f"{step}, and {visits.column[row]} was trained.",
        )
        fix = "Store each action with the observation that it was taken from, and gather that one."
    site = replayed.recording.site(replayed.layers, "gather", "__getitem__", "max")
    return Result(
        rule, "fail", expected, observed, "the loss scores another action", example, fix, site
    )


def judge_dueling(replayed: Replayed) -> Iterator[Finding]:
    recording = replayed.recording
    trained = (
        a
        for u in recording.updates[::-1]
        for a, _ in u.slopes
        if a.output.layers == replayed.layers
    )
    answer = max(
        (a for a, _ in zip(trained, range(8), strict=False)), key=lambda a: len(a.observations)
    )
    sources = [
        a.output.values for a in recording.ancestors(answer) if a.output.stage in ("head", "part")
    ]
    q, shape = answer.output.values, answer.output.values.shape
    value = next((values for values in sources if values.shape == (shape[0], 1)), None)
    advantages = next((values for values in sources if values.shape == shape), None)
    if answer.output.stage != "sum" or value is None or advantages is None:
        yield Setting("dueling", None)
        yield passed("dueling", "the head is not a dueling one")
        return
    centre = value + advantages - q
    expected = "Q = V + A - A.mean(over the actions)"
    for name, right in ("mean", advantages.mean(1)), ("max", advantages.max(1)):
        if np.allclose(centre, right[:, None], atol=1e-5):
            yield Setting("dueling", name)
            yield passed("dueling", expected.replace("mean", name), expected)
            return
    centres = {
        "": 0,
        " - A.mean(over the batch)": advantages.mean(0),
        " - A.mean(over everything)": advantages.mean(),
    }
    found = next(
        (name for name, wrong in centres.items() if np.allclose(centre, wrong, atol=1e-5)), " - ?"
    )
    yield Result(
        "dueling",
        "fail",
        expected,
        f"Q = V + A{found}",
        "dueling advantages are not centred over the actions",
        f"a row whose advantages have the mean {advantages[0].mean():.4g} had {centre[0, 0]:.4g} taken off.",
        "Subtract `A.mean(dim=-1, keepdim=True)`, so that no row depends on the rest of its batch.",
        answer.output.site,
    )


def judge_exploration(replayed: Replayed) -> Iterator[Finding]:
    rule, steps, count = "exploration", replayed.steps, replayed.online.values.shape[1]
    playing = steps.real & np.isin(steps.env, steps.env[replayed.visits.observation])
    window = (steps.shown_at > replayed.visits.time[0]) & (
        steps.stepped_at < replayed.visits.time[-1]
    )
    here = np.flatnonzero(playing & window)
    if len(here) < 200:
        yield too_few(rule, "steps between updates")
        return
    q, taken = replayed.online.latest(here, steps.stepped_at[here]), replayed.action[here]
    asked = ~np.isnan(q[:, 0])  # a script may not even ask its network when it explores
    best, worst = asked & (q.argmax(1) == taken), asked & (q.argmin(1) == taken)
    epsilon = min(1.0, float(np.mean(np.where(asked, ~best * count / (count - 1), 1))))
    margin = 4 * np.sqrt(max(epsilon, 0.01) * count / (count - 1) / len(here))
    bounds = max(0.0, epsilon - margin), min(1.0, epsilon + margin)
    yield Setting(
        "epsilon", round(epsilon, 2), f"over {len(here)} steps after the first update", bounds
    )
    noisy = any(not parameter.feeds for parameter in replayed.recording.parameters.values())
    expected = "action = argmax Q, or with probability epsilon a random one"
    site = replayed.answers[0].output.site
    if worst.sum() - best.sum() > SIGMAS * np.sqrt(worst.sum() + best.sum()):
        example = (
            f"{worst.sum()} of {asked.sum()} actions were the worst, and {best.sum()} the best."
        )
        fix = "Play the action with the highest Q-value."
        yield Result(
            rule,
            "fail",
            expected,
            "action = argmin Q",
            "the agent plays its worst action",
            example,
            fix,
            site,
        )
    elif best.all() and not noisy and len(here) >= 1000:
        example = f"all {len(here)} actions after the first update were the best one."
        fix = "Check epsilon's schedule, and the direction of the comparison with it."
        yield Result(
            rule,
            "fail",
            expected,
            "action = argmax Q",
            "the agent never explores",
            example,
            fix,
            site,
        )
    elif best.all() and not noisy:
        yield too_few(rule, "steps between updates")
    else:
        yield passed(rule, f"{share(best):.0%} of the actions were the network's best", expected)
