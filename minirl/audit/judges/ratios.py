"""The policy that acted beside the one that learns: whether they start alike, and the lag."""

import math
from collections.abc import Iterator

import numpy as np

from minirl.audit.engine.step import Step
from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.recorder.records import Applied, Remark
from minirl.audit.table import Array
from minirl.audit.table.answers import Lookup
from minirl.audit.table.heads import Heads
from minirl.audit.table.recording import Recording
from minirl.audit.table.scores import Scores
from minirl.audit.table.statistics import share
from minirl.audit.table.visits import Visits
from minirl.rules import faults

TF32_ROUNDING = 2**-10  # it keeps ten bits of each factor
LONGEST_LAG = 100  # in updates


def true_log_ratios(heads: Heads) -> Array:
    """Of the rows of `heads.played`, whatever the script computes."""
    step = Step(heads, heads.played)
    return (step.log_prob - step.old_log_prob).detach().numpy()


def is_lagging(recording: Recording, visits: Visits) -> bool:
    """Whether a round of updates usually comes between a step and its own first update."""
    first = visits[np.unique(visits.observation, return_index=True)[1]]
    began = np.unique([update.round_began for update in recording.updates])
    next_round = np.searchsorted(began, recording.steps.stepped_at[first.observation])
    return share(first.round_began > began[next_round.clip(max=len(began) - 1)]) > 0.5


def judge_lag(heads: Heads) -> Iterator[Finding]:
    """From the checksum of the weights that each step was played with."""
    held_at = {
        answer.output.version: index
        for index, update in enumerate(heads.recording.updates)
        for answer, _ in update.derivatives
        if answer.kind in heads.roles.policy_kinds
    }
    ages = [
        answer.with_values(np.full((len(answer.observations), 1), held_at[answer.output.version]))
        for answer in heads.policy.acting_answers
        if answer.output.version in held_at
    ]
    first = _first_visits(heads)
    played_with = Lookup(ages, 1).latest(
        first.observation, heads.steps.stepped_at[first.observation]
    )
    lags = np.searchsorted(heads.recording.update_times, first.time) - played_with[:, 0]
    if len(lags := lags[~np.isnan(lags)]):
        note = "updates between a step's weights and its first use"
        bounds = (lags.min(), lags.max()) if np.ptp(lags) else None
        yield Setting("policy_lag", int(np.median(lags)), note, bounds)
    acting, steps = heads.policy.acting_answers, heads.steps
    check = Check("actor_weights", "actors load the learner's weights", acting[0].output.site)
    played = [a for a in acting if (steps.stepped_at[a.observations] > a.time).all()]
    if len({(a.process, a.output.version) for a in played}) > len({a.process for a in played}):
        yield check.passed()
    elif len(held_at) < LONGEST_LAG:
        yield check.too_few("updates for the actors to get new weights")
    else:
        example = f"the learner's weights had changed {len(held_at) - 1} times."
        yield check.failed(faults.STALE_ACTOR, "they act with their first weights", example)


def _first_visits(heads: Heads) -> Scores:
    return heads.played[np.unique(heads.played.observation, return_index=True)[1]]


def judge_first_ratio(heads: Heads, lags: bool) -> Result:
    """A head's first weights give its real answers, which dropout or a normaliser would change."""
    check, scores = (
        Check("first_ratio", "ratio = 1", heads.recording.site(heads.policy.layers, "exp")),
        heads.played,
    )
    rows = np.flatnonzero((scores.time == heads.scores.time[0]) & scores.real)
    ratios = np.exp(true_log_ratios(heads)[rows])
    if share(np.abs(ratios - 1) < 2e-5) > 0.8:
        return check.passed() if lags else _judge_later_rounds(check, heads)
    first_step = min((time for time, _ in heads.recording.timed(Applied)), default=math.inf)
    if not len(rows) or first_step < scores.time[0]:
        return check.unread(obstacles.MOVED_BEFORE)
    worst = np.abs(ratios - 1).argmax()
    if abs(ratios[worst] - 1) < TF32_ROUNDING and _may_use_tf32(heads):
        return check.unread(obstacles.ROUNDED_RATIOS)
    example = (
        f"{heads.steps.describe(scores.observation[rows[worst]])}: no weight had moved since "
        f"it acted, and its ratio was {ratios[worst]:.6f}."
    )
    found = f"ratios from {ratios.min():.6f} to {ratios.max():.6f}"
    return check.failed(faults.UNSTEADY_NETWORK, found, example)


def _may_use_tf32(heads: Heads) -> bool:
    """The recorder switches it off, but cannot see whether each library obeys."""
    asked = any(remark.text == "TF32" for remark in heads.recording.all(Remark))
    return asked or any(p.device != "cpu" for p in heads.recording.parameters.values())


def _judge_later_rounds(check: Check, heads: Heads) -> Result:
    """A copy of a network answers as the original did when it was copied."""
    scores, log_ratios = heads.played, true_log_ratios(heads)
    first_updates = [visits.time[0] for visits in heads.scores.split(heads.scores.round)]
    played_in = np.searchsorted(first_updates, heads.steps.stepped_at[scores.observation])
    next_update = np.array([*first_updates, -1])[played_in]
    rows = np.flatnonzero((scores.time == next_update) & ~scores.real)
    if not heads.recording.names.exact or share(np.abs(log_ratios[rows]) > 2e-5) < 0.3:
        return check.passed()
    if any(remark.topic == "lag" for remark in heads.recording.all(Remark)):
        return check.unread(obstacles.PUPPETS_LAG)
    worst = rows[np.abs(log_ratios[rows]).argmax()]
    example = (
        f"{heads.steps.describe(scores.observation[worst])}: no weight had moved since "
        f"it acted, and its ratio was {np.exp(log_ratios[worst]):.4g}."
    )
    return check.failed(faults.STALE_ACTOR, "ratio = 1 in the first round only", example)
