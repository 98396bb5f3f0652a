"""How a round goes through its rollout: epochs, minibatches, and stopping early."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Check, Diagnosis, Finding, Setting
from minirl.audit.judges import faults, obstacles
from minirl.audit.judges.fitting import roundest
from minirl.audit.judges.played import Played
from minirl.audit.table import Array
from minirl.audit.table.scores import Scores

Epoch = list[Scores]  # its updates


class Round(NamedTuple):
    visits: Scores
    epochs: list[Epoch]
    fresh: Array  # the steps that were taken since the round before

    @property
    def length(self) -> int:
        return sum(map(len, self.epochs))


class Problem(NamedTuple):
    fault: Diagnosis
    found: str
    observation: int  # one that shows it


def judge_row_use(played: Played) -> Iterator[Finding]:
    check = Check("row_use", "each epoch uses each step of the latest rollout once", played.site())
    rounds = list(_rounds(played))
    may_stop_early = len({one.length for one in rounds}) > 1 or len(rounds) < 2
    named = [one for one in rounds if np.mean(one.visits.observation >= 0) > 0.8]
    if not named:
        yield check.unread(obstacles.UNNAMED_ROWS)
        return
    for one in named:
        if problem := _find_problem(played, one, may_stop_early):
            step = played.steps.describe(problem.observation)
            uses = np.count_nonzero(one.visits.observation == problem.observation)
            example = f"{step} was used {uses} times in a round of {one.length} updates."
            yield check.failed(problem.fault, problem.found, example)
            return
    yield check.passed()
    yield Setting("epochs", max(len(one.epochs) for one in named))
    yield Setting("minibatch_size", int(played.all.batch_size().max()))


def read_kl_stop(played: Played) -> Setting:
    """Rounds of one batch size but of several lengths were stopped early."""
    last_step = played.steps.shown_at[:-1].max()  # the audit may have cut a later round short
    rounds = [one for one in _rounds(played) if one.visits.time[-1] < last_step]
    sizes = {int(one.visits.batch_size().max()) for one in rounds}
    if len({one.length for one in rounds}) < 2 or len(sizes) > 1:
        return Setting("kl_stop", None, "no round was seen to stop early")
    log_ratios, longest = played.log_ratios(), max(one.length for one in rounds)
    times, update = np.unique(played.scores.time, return_inverse=True)
    kl = np.bincount(update, np.expm1(log_ratios) - log_ratios) / np.bincount(update)
    went_on = ~np.isin(times, [one.visits.time[-1] for one in rounds]) & (times < last_step)
    stopped = np.isin(times, [one.visits.time[-1] for one in rounds if one.length < longest])
    ends_epoch = np.isin(times, [epoch[-1].time[0] for one in rounds for epoch in one.epochs])
    for tested in went_on, went_on & ends_epoch:
        low, high = kl[tested].max(initial=0), kl[stopped].min(initial=np.inf)
        if low < high < np.inf:
            return Setting("kl_stop", roundest(low, high), bounds=(low, high))
    # A script that tests the KL before its `backward` never shows the update that it stops at.
    low = kl[went_on].max(initial=0)
    return Setting("kl_stop", float(f"{low:.2g}"), "at least: rounds stop early", (low, np.inf))


def _rounds(played: Played) -> Iterator[Round]:
    scores, steps, since = played.all, played.steps, -1
    playing = steps.real & np.isin(steps.env, steps.env[played.scores.observation])
    for visits in scores.split(scores.round):
        began = visits.round_began[0]
        fresh = np.flatnonzero(playing & (steps.stepped_at > since) & (steps.stepped_at < began))
        unused, since = np.setdiff1d(fresh, scores.observation), began
        if not np.isin(steps.episode[unused], steps.episode[visits.observation]).any():
            fresh = np.setdiff1d(fresh, unused)  # whole episodes, which the script may evaluate on
        yield Round(visits, _epochs(visits), fresh)


def _epochs(visits: Scores) -> list[Epoch]:
    """A new one begins where a step recurs."""
    epochs: list[Epoch] = [[]]
    seen: set[int] = set()
    for update in visits.split(visits.time):
        named = set(update.observation.tolist()) - {-1}
        if seen & named:
            epochs.append([])
            seen = set()
        epochs[-1].append(update)
        seen |= named
    return epochs


def _find_problem(played: Played, one: Round, may_stop_early: bool) -> Problem | None:
    visits, epochs, fresh = one
    real, batch_size = played.steps.real, visits.batch_size().max()
    misnamed = 0 if played.recording.names.exact else 3 + 0.02 * len(fresh)

    earlier = played.all.observation[played.all.round < visits.round[0]]
    stale = np.intersect1d(visits.observation[real[visits.observation]], earlier)
    if len(stale) > max(misnamed, 0.2 * len(fresh)):
        found = f"{len(stale)} steps of an earlier rollout were used again"
        return Problem(faults.OLD_ROLLOUTS, found, stale[0])

    for epoch in epochs:
        for update in epoch:
            named, uses = np.unique(
                update.observation[real[update.observation]], return_counts=True
            )
            if np.count_nonzero(uses > 1) > misnamed:
                found = "a minibatch holds the same step twice"
                return Problem(faults.WITH_REPLACEMENT, found, named[uses.argmax()])

    last_may_be_cut = may_stop_early or len(epochs) > 1
    for epoch in epochs[:-1] if last_may_be_cut else epochs:
        used = np.concatenate([update.observation for update in epoch])
        missing = np.setdiff1d(fresh, used)
        short_minibatch = batch_size - 1 if len(epoch) > 1 else batch_size / 2
        if len(missing) > short_minibatch + np.count_nonzero(used < 0) + misnamed:
            found = f"an epoch left out {len(missing)} of the rollout's {len(fresh)} steps"
            return Problem(faults.UNEVEN_USE, found, missing[-1])
    return None
