"""How a round goes through its rollout: epochs, minibatches, and stopping early."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import ANYTHING, NOT_READ, Check, Finding, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.fitting import roundest
from minirl.audit.judges.played import Played
from minirl.audit.table import Array
from minirl.audit.table.scores import Scores
from minirl.audit.table.visits import groups
from minirl.rules import Fault, faults

Epoch = list[Scores]  # its updates


class Round(NamedTuple):
    visits: Scores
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
        is_whole = last > whole - self.visits.batch_size().max()
        return len(self.epochs) - 1 + (1 if is_whole else last / whole)


class Problem(NamedTuple):
    fault: Fault
    found: str
    observation: int  # one that shows it


def judge_row_use(played: Played) -> Iterator[Finding]:
    check = Check("row_use", "each epoch uses each step of the latest rollout once", played.site())
    rounds = list(_rounds(played))
    if len(played.recording.world.learners) > 1:  # another one may have ended the audit
        rounds = _finished(played, rounds) or rounds
    may_stop_early = len({one.passes for one in rounds}) > 1 or len(rounds) < 2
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
    epochs = max(math.ceil(np.median(one.uses)) if len(one.fresh) else 1 for one in named)
    if len({one.passes for one in _finished(played, named)}) > 1:
        yield Setting("epochs", epochs, "at least: rounds stop early", hidden=(epochs, np.inf))
    else:
        yield Setting("epochs", epochs)
    yield Setting("minibatch_size", int(played.all.batch_size().max()))


def read_kl_stop(played: Played) -> Setting:
    """It lies above the KL of each update that was followed by another, and below the others'."""
    rounds = _finished(played, list(_rounds(played)))
    most = max((one.passes for one in rounds), default=0)
    stops = [one.visits.time[-1] for one in rounds if one.passes < most]
    if not stops:
        return Setting("kl_stop", None, "no round was seen to stop early", hidden=ANYTHING)
    log_ratios = played.log_ratios()
    times, update = np.unique(played.scores.time, return_inverse=True)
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


def _finished(played: Played, rounds: list[Round]) -> list[Round]:
    """Without one that the audit may have cut short."""
    last_step = played.steps.stepped_at[played.recording.playing].max()
    return [one for one in rounds if one.visits.time[-1] < last_step]


def _rounds(played: Played) -> Iterator[Round]:
    scores, steps, since = _taken(played), played.steps, -1
    playing = played.recording.playing & ~played.recording.seen_elsewhere
    for visits in scores.split(scores.round):
        began = visits.round_began[0]
        fresh = np.flatnonzero(playing & (steps.stepped_at > since) & (steps.stepped_at < began))
        unused, since = np.setdiff1d(fresh, scores.observation), began
        if not np.isin(steps.episode[unused], steps.episode[visits.observation]).any():
            fresh = np.setdiff1d(fresh, unused)  # whole episodes, which the script may evaluate on
        yield Round(visits, _epochs(visits), fresh)


def _taken(played: Played) -> Scores:
    """Without the observations after a rollout, which a batch may hold for their values."""
    steps, here = played.steps, played.all.observation
    return played.all[(steps.stepped_at[here] < played.all.time) | steps.final[here] | (here < 0)]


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

    taken = _taken(played)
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
