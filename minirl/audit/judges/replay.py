"""How a DQN draws from its buffer: which steps, how often, and with what weights."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, too_few
from minirl.audit.judges.fitting import group_mean, rounded, share
from minirl.audit.judges.q_head import SIGMAS
from minirl.audit.judges.targets import LOSSES
from minirl.audit.table import Array
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.visits import groups

FLOOR = 0.02  # below it, a priority is mostly the constant that scripts add


def judge_buffer(replayed: Replayed) -> Iterator[Finding]:
    steps, visits = replayed.steps, replayed.visits
    now = steps.taken_before(visits.time, visits.observation)
    position = steps.taken_before(steps.stepped_at[visits.observation], visits.observation)
    oldest = int((now - position).max())
    if oldest < 0.9 * now[-1]:
        margin = 50 + 0.15 * oldest  # some buffers count resets too
        yield Setting(
            "buffer_size", oldest, "the age of the oldest step drawn", (oldest, oldest + margin)
        )
    else:
        yield Setting("buffer_size", oldest, "at least: it had not filled", (oldest, np.inf))
    due, fresh = float(((now - now[0]) / now).sum()), np.count_nonzero(position >= now[0])
    expected = "steps that are taken after the first update are drawn too"
    if fresh:
        yield passed(
            "buffer", f"{fresh} draws were of steps taken after the first update", expected
        )
    elif due < 50:
        yield too_few("buffer", "draws")
    else:
        yield Result(
            "buffer",
            "fail",
            expected,
            f"only the first {position.max() + 1} steps are ever drawn",
            "new steps never reach an update",
            f"{now[-1] - now[0]} steps came after the first update. Even draws would have taken {due:.0f}.",
            "Draw from all that the buffer holds, and overwrite its oldest step when it is full.",
            replayed.recording.site(()),
        )


def judge_priorities(replayed: Replayed, errors: Array) -> Iterator[Finding]:
    """`errors` are the visits' TD errors. A step's last one is what its priority would be."""
    visits, site = replayed.visits, replayed.recording.site(replayed.layers, *LOSSES)
    last_errors, alpha, deviation = _follow_priorities(replayed, np.log(np.abs(errors) + 1e-9))
    if deviation > 0.05:
        for rule in "prioritized_sampling", "importance_weights":
            yield too_few(rule, "steps that were drawn twice")
        return
    prioritized = abs(alpha) > SIGMAS * deviation
    rows = (visits.weight > 0) & (last_errors > np.log(FLOOR))
    update = groups(visits.time[rows])
    x, y = (v - group_mean(v, update) for v in (last_errors[rows], np.log(visits.weight[rows])))
    weighted = share(np.abs(y) > 1e-3) > 0.2
    exponent = -float(np.median(y / x)) if weighted else 0.0
    weighted_by_error = weighted and abs(np.corrcoef(x, y)[0, 1]) > 0.25
    yield Setting("prioritized", bool(prioritized))
    if prioritized:
        bounds = alpha - 4 * deviation - 0.05, alpha + 4 * deviation + 0.05
        yield Setting("priority_alpha", round(alpha, 2), "from how often steps were drawn", bounds)
    if weighted_by_error:
        yield Setting(
            "importance_exponent",
            rounded(exponent, 0.01),
            "alpha times beta",
            (0.97 * exponent, 1.03 * exponent),
        )

    right, found = (
        "P(step) ~ |last TD error|^alpha, with alpha >= 0",
        f"P(step) ~ |last TD error|^{alpha:.2f}",
    )
    example = f"a step with twice the error was drawn {2**alpha:.2f} times as often."
    if prioritized and alpha < 0:
        fix = "Make the priority grow with the size of the TD error."
        yield Result(
            "prioritized_sampling",
            "fail",
            right,
            found,
            "small errors are preferred",
            example,
            fix,
            site,
        )
    elif weighted_by_error and not prioritized:
        fix = "Draw with the probabilities that the weights are computed from."
        yield Result(
            "prioritized_sampling",
            "fail",
            right,
            found,
            "sampling ignores the priorities",
            example,
            fix,
            site,
        )
    else:
        yield passed(
            "prioritized_sampling", found if prioritized else "steps are drawn evenly", right
        )

    right, found = "weight ~ P(step)^-beta", f"weight ~ |last TD error|^{-exponent + 0:.2f}"
    example = f"a step with twice the error was drawn {2**alpha:.2f} times as often, and weighed {2**-exponent:.2f} times as much."
    fix = "Multiply each row's loss by its own (N x P)^-beta before the mean. Both must have one shape."
    if prioritized and not weighted_by_error:
        found = (
            "weights that do not follow the errors"
            if weighted
            else "weight = the same for all rows"
        )
        yield Result(
            "importance_weights",
            "fail",
            right,
            found,
            "importance weights have no effect",
            example,
            fix,
            site,
        )
    elif prioritized and exponent * alpha < 0:
        yield Result(
            "importance_weights",
            "fail",
            right,
            found,
            "importance weights are inverted",
            example,
            fix,
            site,
        )
    else:
        yield passed("importance_weights", found if weighted else "all rows weigh the same", right)


def _follow_priorities(replayed: Replayed, log_errors: Array) -> tuple[Array, float, float]:
    """Each visit's last log error, and the alpha that best predicts the draws, with its deviation.

    Among the steps whose last error is known, each is drawn in proportion to error^alpha. So the
    most likely alpha makes the drawn steps' mean log error equal to the expected one.
    """
    visits, steps = replayed.visits, replayed.steps
    latest, before = np.full(len(steps.env), np.nan), np.full(len(visits), np.nan)
    alphas = np.linspace(-1.5, 1.5, 13)
    excess, variance = np.zeros(len(alphas)), np.zeros(len(alphas))
    oldest = (visits.time - steps.stepped_at[visits.observation]).max()
    for rows in np.split(np.arange(len(visits)), np.flatnonzero(np.diff(visits.time)) + 1):
        here = visits.observation[rows]
        before[rows] = latest[here]
        kept = visits.time[rows[0]] - steps.stepped_at <= oldest
        pool, drawn = (
            latest[kept & (latest > np.log(FLOOR))],
            before[rows][before[rows] > np.log(FLOOR)],
        )
        if len(drawn):
            chances = np.exp(alphas[:, None] * pool)
            chances /= chances.sum(1, keepdims=True)
            mean = chances @ pool
            excess += drawn.sum() - len(drawn) * mean
            variance += len(drawn) * (chances @ pool**2 - mean**2)
        latest[here] = log_errors[rows]
    alpha = float(np.interp(0, -excess, alphas))
    return before, alpha, float(np.interp(alpha, alphas, variance) + 1e-9) ** -0.5
