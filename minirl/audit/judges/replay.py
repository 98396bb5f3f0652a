"""How a DQN draws from its buffer: which steps, how often, and with what weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Check, Finding, Setting
from minirl.audit.judges import faults
from minirl.audit.judges.fitting import SIGMAS, group_mean, rounded, share
from minirl.audit.judges.targets import LOSSES
from minirl.audit.table import Array
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.visits import groups

SMALLEST_LOG_ERROR = np.log(0.02)  # below it, a priority is mostly the constant that scripts add
ALPHAS = np.linspace(-1.5, 1.5, 13)


class Sampling(NamedTuple):
    last_errors: Array  # [visits]: the log of the step's error at its last visit, if it had one
    alpha: float  # steps are drawn in proportion to error^alpha
    deviation: float  # of that estimate


def judge_buffer(replayed: Replayed) -> Iterator[Finding]:
    steps, visits = replayed.steps, replayed.visits
    now = steps.taken_before(visits.time, visits.observation)
    position = steps.taken_before(steps.stepped_at[visits.observation], visits.observation)
    oldest = int((now - position).max())
    if oldest < 0.9 * now[-1]:
        bounds = 0.98 * oldest, 1.15 * oldest + 50  # some buffers count resets too
        yield Setting("buffer_size", oldest, "the age of the oldest step drawn", bounds)
    else:
        yield Setting("buffer_size", oldest, "at least: it had not filled", (oldest, np.inf))

    right = "steps that are taken after the first update are drawn too"
    check = Check("buffer", right, replayed.recording.site(()))
    due = ((now - now[0]) / now).sum()  # if all steps were drawn evenly
    if (position >= now[0]).any():
        yield check.passed()
    elif due < 50:
        yield check.too_few("draws")
    else:
        found = f"only the first {position.max() + 1} steps are ever drawn"
        example = f"even draws would have taken {due:.0f} of the {now[-1] - now[0]} later steps."
        yield check.failed(faults.FROZEN_BUFFER, found, example)


def judge_priorities(replayed: Replayed, errors: Array) -> Iterator[Finding]:
    """`errors` are the visits' TD errors. A step's last one is what its priority would be."""
    site = replayed.recording.site(replayed.layers, *LOSSES)
    drawing = Check("prioritized_sampling", "P(step) ~ |last TD error|^alpha, alpha >= 0", site)
    weighing = Check("importance_weights", "weight ~ P(step)^-beta", site)
    last_errors, alpha, deviation = _read_sampling(replayed, np.log(np.abs(errors) + 1e-9))
    if deviation > 0.05:
        yield from (check.too_few("steps that were drawn twice") for check in (drawing, weighing))
        return
    prioritized = abs(alpha) > SIGMAS * deviation
    weighted, exponent = _read_weights(replayed, last_errors)
    yield Setting("prioritized", prioritized)
    if prioritized:
        bounds = alpha - 4 * deviation - 0.05, alpha + 4 * deviation + 0.05
        yield Setting("priority_alpha", round(alpha, 2), "from how often steps are drawn", bounds)
    if exponent:
        value = rounded(exponent, 0.01)
        yield Setting("importance_exponent", value, "alpha times beta", precision=0.03)

    found = f"P(step) ~ |last TD error|^{alpha:.2f}"
    example = f"a step with twice the error was drawn {2**alpha:.2f} times as often"
    example += f", and weighed {2**-exponent:.2f} times as much."
    if prioritized and alpha < 0:
        yield drawing.failed(faults.INVERTED_PRIORITIES, found, example)
    elif exponent and not prioritized:
        yield drawing.failed(faults.IGNORED_PRIORITIES, found, example)
    elif weighted and not prioritized:
        yield drawing.failed(faults.STRAY_PRIORITIES, f"{found}, with unequal weights", example)
    else:
        yield drawing.passed(found if prioritized else "steps are drawn evenly")

    found = f"weight ~ |last TD error|^{-exponent:.2f}" if exponent else "weight ~ 1, at any error"
    if prioritized and not exponent:
        yield weighing.failed(faults.IDLE_WEIGHTS, found, example)
    elif prioritized and exponent * alpha < 0:
        yield weighing.failed(faults.INVERTED_WEIGHTS, found, example)
    else:
        yield weighing.passed(found)


def _read_sampling(replayed: Replayed, log_errors: Array) -> Sampling:
    """By maximum likelihood, among the steps whose last error is known.

    At the most likely alpha, the drawn steps' mean log error equals the expected one.
    """
    visits, steps = replayed.visits, replayed.steps
    latest, last_errors = np.full(len(steps.env), np.nan), np.full(len(visits), np.nan)
    excess, variance = np.zeros(len(ALPHAS)), np.zeros(len(ALPHAS))
    oldest = (visits.time - steps.stepped_at[visits.observation]).max()
    for rows in np.split(np.arange(len(visits)), np.flatnonzero(np.diff(visits.time)) + 1):
        here, in_buffer = (
            visits.observation[rows],
            visits.time[rows[0]] - steps.stepped_at <= oldest,
        )
        last_errors[rows] = latest[here]
        pool = latest[in_buffer & (latest > SMALLEST_LOG_ERROR)]
        drawn = latest[here][latest[here] > SMALLEST_LOG_ERROR]
        if len(drawn):
            chances = np.exp(ALPHAS[:, None] * pool)  # [alphas, pool]
            chances /= chances.sum(1, keepdims=True)
            expected = chances @ pool
            excess += drawn.sum() - len(drawn) * expected
            variance += len(drawn) * (chances @ pool**2 - expected**2)
        latest[here] = log_errors[rows]
    alpha = float(np.interp(0, -excess, ALPHAS))
    return Sampling(last_errors, alpha, float(np.interp(alpha, ALPHAS, variance) + 1e-9) ** -0.5)


def _read_weights(replayed: Replayed, last_errors: Array) -> tuple[bool, float]:
    """Whether weights differ within an update, and the x in weight ~ error^-x, or else 0."""
    visits = replayed.visits
    rows = (visits.weight > 0) & (last_errors > SMALLEST_LOG_ERROR)
    update = groups(visits.time[rows])
    errors, weights = last_errors[rows], np.log(visits.weight[rows])
    errors, weights = errors - group_mean(errors, update), weights - group_mean(weights, update)
    differ = share(np.abs(weights) > 1e-3) > 0.2
    if not differ or abs(np.corrcoef(errors, weights)[0, 1]) < 0.25:
        return differ, 0.0
    return True, -float(np.median(weights[errors != 0] / errors[errors != 0]))
