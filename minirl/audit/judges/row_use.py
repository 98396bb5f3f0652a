"""How a round goes through its rollout: epochs, minibatches, and stopping early."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import ANYTHING, NOT_READ, Check, Finding, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.ratios import is_lagging, true_log_ratios
from minirl.audit.table import Array
from minirl.audit.table.heads import Heads
from minirl.audit.table.recording import Recording
from minirl.audit.table.statistics import roundest
from minirl.audit.table.visits import Visits, groups
from minirl.rules import Fault, faults

Epoch = list[Visits]  # its updates


class Round(NamedTuple):
    visits: Visits
    epochs: list[Epoch]
    fresh: Array  # the steps that were taken since the round before

    @property
    def length(self) -> int:
        return sum(map(len, self.epochs))

    @property
    def uses(self) -> Array:
        """Of each fresh step."""
        counts = np.bincount(self.visits.observation + 1, minlength=self.fresh.max(initial=0) + 2)
        return np.asarray(counts[self.fresh + 1])

    @property
    def is_cyclic(self) -> bool:
        """Whether a minibatch spans the end of one shuffle and the start of the next."""
        steps = self.visits[np.isin(self.visits.observation, self.fresh)]
        return bool(len(steps) and groups(steps.time, steps.observation).max() + 1 < len(steps))

    @property
    def passes(self) -> float:
        """Through the rollout. A last epoch that lacks only a short minibatch is a whole one."""
        if len(self.fresh) and np.ptp(self.uses) <= 1 and self.is_cyclic:
            return float(self.uses.min())
        last, first = (sum(map(len, self.epochs[index])) for index in (-1, 0))
        whole = first if len(self.epochs) > 1 else len(self.fresh)
        is_whole = last > whole - self.visits.size.max()
        return len(self.epochs) - 1 + (1 if is_whole else last / whole)


class Problem(NamedTuple):
    fault: Fault
    found: str
    observation: int  # one that shows it


def judge_row_use(recording: Recording, visits: Visits) -> Iterator[Finding]:
    check = Check(
        "row_use", "each epoch uses each step of the latest rollout once", recording.site(())
    )
    rounds = list(_rounds(recording, visits))
    if len(recording.world.learners) > 1:  # another one may have ended the audit
        rounds = _finished(recording, rounds) or rounds
    may_stop_early = len({one.passes for one in rounds}) > 1 or len(rounds) < 2
    named = [one for one in rounds if np.mean(one.visits.observation >= 0) > 0.8]
    if not named:
        yield check.unread(obstacles.UNNAMED_ROWS)
        return
    for one in named:
        if problem := _find_problem(recording, _taken(recording, visits), one, may_stop_early):
            step = recording.steps.describe(problem.observation)
            uses = np.count_nonzero(one.visits.observation == problem.observation)
            example = f"{step} was used {uses} times in a round of {one.length} updates."
            yield check.failed(problem.fault, problem.found, example)
            return
    yield check.passed()
    epochs = max(math.ceil(np.median(one.uses)) if len(one.fresh) else 1 for one in named)
    if len({one.passes for one in _finished(recording, named)}) > 1:
        yield Setting("epochs", epochs, "at least: rounds stop early", hidden=(epochs, np.inf))
    else:
        yield Setting("epochs", epochs)
    yield Setting("minibatch_size", int(visits.size.max()))


def read_kl_stop(heads: Heads) -> Setting:
    """It lies above the KL of each update that was followed by another, and below the others'."""
    rounds = _finished(heads.recording, list(_rounds(heads.recording, heads.scores)))
    most = max((one.passes for one in rounds), default=0)
    stops = [one.visits.time[-1] for one in rounds if one.passes < most]
    if not stops:
        return Setting("kl_stop", None, "no round was seen to stop early", hidden=ANYTHING)
    log_ratios = true_log_ratios(heads)
    times, update = np.unique(heads.played.time, return_inverse=True)
    kl = np.bincount(update, np.expm1(log_ratios) - log_ratios) / np.bincount(update)
    updates = [time for one in rounds for time in np.unique(one.visits.time)[:-1]]
    epoch_ends = [epoch[-1].time[0] for one in rounds for epoch in one.epochs[:-1]]
    for went_on in updates, epoch_ends:  # a script may look after each epoch only
        low = kl[np.isin(times, went_on)].max(initial=0)
        high = kl[np.isin(times, stops)].min(initial=np.inf)
        if len(stops) >= 3 and len(went_on) >= 3 and low < high < np.inf:
            return Setting("kl_stop", roundest(low, high), bounds=(low, high))
    # A script that tests the KL before its `backward` never shows the update that it stops at.
    return Setting("kl_stop", NOT_READ, f"{len(stops)} of {len(rounds)} rounds stopped early")


def _finished(recording: Recording, rounds: list[Round]) -> list[Round]:
    """Without one that the audit may have cut short."""
    last_step = recording.steps.stepped_at[recording.playing].max()
    return [one for one in rounds if one.visits.time[-1] < last_step]


def _rounds(recording: Recording, everyone: Visits) -> Iterator[Round]:
    taken, steps, since = _taken(recording, everyone), recording.steps, -1
    playing = recording.playing & ~recording.seen_elsewhere
    lags = is_lagging(recording, taken)
    for visits in taken.split(taken.round):
        began = visits.round_began[0]
        if lags:  # the newest steps are for the rounds to come
            real = visits.observation[steps.real[visits.observation]]
            began = steps.stepped_at[real].max(initial=since) + 1
        fresh = np.flatnonzero(playing & (steps.stepped_at >= since) & (steps.stepped_at < began))
        unused, since = np.setdiff1d(fresh, taken.observation), began
        if not np.isin(steps.episode[unused], steps.episode[visits.observation]).any():
            fresh = np.setdiff1d(fresh, unused)  # whole episodes, which the script may evaluate on
        yield Round(visits, _epochs(visits), fresh)


def _taken(recording: Recording, visits: Visits) -> Visits:
    """Without the observations after a rollout, which a batch may hold for their values."""
    steps, here = recording.steps, visits.observation
    return visits[(steps.stepped_at[here] < visits.time) | steps.final[here] | (here < 0)]


def _epochs(visits: Visits) -> list[Epoch]:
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


def _find_problem(
    recording: Recording, taken: Visits, one: Round, may_stop_early: bool
) -> Problem | None:
    visits, epochs, fresh = one
    real, batch_size = recording.steps.real, visits.size.max()
    misnamed = 0 if recording.names.exact else 3 + 0.02 * len(fresh)

    earlier = taken.observation[taken.round < visits.round[0]]
    stale = np.intersect1d(visits.observation[real[visits.observation]], earlier)
    if len(stale) > max(misnamed, 0.2 * len(fresh)):
        found = f"{len(stale)} steps of an earlier rollout were used again"
        return Problem(faults.OLD_ROLLOUTS, found, stale[0])

    if len(fresh) and one.uses.min() > 1 and np.ptp(one.uses) <= 1:
        return None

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
