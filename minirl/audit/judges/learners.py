"""Several learners that train one model: their weights, their data, and each row's share."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.recorder.records import Applied, Parameter, Seeded, Weights
from minirl.audit.table import Array
from minirl.audit.table.errors import Errors, read_errors
from minirl.audit.table.recording import Recording
from minirl.audit.table.roles import Roles
from minirl.audit.table.statistics import share
from minirl.rules import faults


def are_one_group(roles: Sequence[Roles]) -> bool:
    """As opposed to separate runs, or to workers that each update shared weights in their time."""
    if len(roles) < 2:
        return False
    if all(one.recording.world.ranks.get(one.recording.learner) is not None for one in roles):
        return True
    first, second = ({tuple(row) for row in _sketches(one)[1].tolist()} for one in roles[:2])
    return len(first & second) > max(2, len(first) / 2)


def judge_learners(roles: Sequence[Roles]) -> Iterator[Finding]:
    yield Setting("learners", len(roles))
    yield (agreement := _judge_agreement(roles))
    yield _judge_data([one.recording for one in roles])
    if agreement.verdict == "pass" and all(one.value for one in roles):
        yield _judge_row_weights(roles)


def _sketches(roles: Roles) -> tuple[list[Parameter], Array]:
    """The trained parameters and then the target network's, and [updates, parameters] of them."""
    recording = roles.recording
    parameters = [p for number, p in recording.parameters.items() if number in recording.applied]
    copies = recording.feeding(roles.copy_among(roles.policies or roles.values()))
    parameters += [parameter for parameter in copies if parameter not in parameters]
    times, weights = zip(*recording.timed(Weights), strict=True)
    latest = [weights[i].sketches for i in np.searchsorted(times, recording.update_times) - 1]
    return parameters, np.array([[w.get(p.number, np.nan) for p in parameters] for w in latest])


def _judge_agreement(roles: Sequence[Roles]) -> Result:
    check = Check("learners_agree", "before each update, all learners have the same weights")
    (parameters, first), *others = map(_sketches, roles)
    if any(other.shape[1] != len(parameters) for _, other in others) or not parameters:
        return check.unread(obstacles.UNLIKE_LEARNERS)
    updates = min(len(first), *(len(other) for _, other in others))
    for rank, (_, other) in enumerate(others, 1):
        apart = np.abs(first[:updates] - other[:updates]) > 1e-6 * (1 + np.abs(first[:updates]))
        if not apart.any():
            continue
        update, column = np.argwhere(apart)[0]
        recording, parameter = roles[0].recording, parameters[column]
        fault, site = faults.COPIES_DRIFT, parameter.site
        if parameter.number in recording.applied:
            fault = faults.LEARNERS_DRIFT if update else faults.LEARNERS_START_APART
            site = recording.all(Applied)[0].site
        found = (
            f"{apart[update].sum()} of {len(parameters)} parameters differ, after {update} updates"
        )
        example = f"{parameter.name} is not the same in learners 0 and {rank}."
        return check._replace(site=site).failed(fault, found, example)
    return check.passed() if updates >= 8 else check.too_few("updates")


def _judge_data(recordings: Sequence[Recording]) -> Result:
    check = Check("own_data", "each learner trains on steps of its own", recordings[0].site(()))
    steps = recordings[0].steps
    seed_of = dict(one[:2] for *_, one in recordings[0].world.entries(Seeded)[::-1])  # the first
    for (rank, one), (other_rank, other) in combinations(enumerate(recordings), 2):
        who = f"learners {rank} and {other_rank}"
        batches = zip(_batches(one), _batches(other), strict=False)
        overlaps = np.array([len(a & b) / len(a) for a, b in batches if a])
        if share(overlaps > 0.9) > 0.9:
            example = (
                f"{who} had the same steps in {(overlaps > 0.9).sum()} of {len(overlaps)} updates."
            )
            return check.failed(faults.SAME_BATCH, "all learners train on the same batch", example)
        own, theirs = (set(steps.env[recording.playing].tolist()) for recording in (one, other))
        seeds = [
            {seed_of.get(env) for env in envs} - {None} for envs in (own - theirs, theirs - own)
        ]
        if shared := seeds[0] & seeds[1]:
            found = f"{len(shared)} of {len(own)} envs have the seed of another learner's env"
            example = f"{who} each reset an env with the seed {next(iter(shared))}."
            return check.failed(faults.SAME_SEEDS, found, example)
    return check.passed()


def _batches(recording: Recording) -> Iterator[set[int]]:
    for update in recording.updates:
        yield {o for answer, _ in update.derivatives for o in answer.observations.tolist()} - {-1}


def _judge_row_weights(roles: Sequence[Roles]) -> Result:
    """A row's weight is its own learner's, times that learner's share in the applied gradient."""
    recordings = [one.recording for one in roles]
    right = "loss = the sum over all learners' rows, divided by their number"
    check = Check("row_weights", right, recordings[0].site(()))
    together = zip(*(_value_updates(one, read_errors(one)) for one in roles), strict=False)
    updates = [parts for parts in together if all(len(part[0]) for part in parts)]
    uneven = np.array([any(np.ptp(w) > 1e-3 * w.max() for w, *_ in parts) for parts in updates])
    # While all priorities are equal, importance weights are even within a learner, and rightly
    # differ between learners whose buffers differ in size. So such updates prove nothing either.
    if share(uneven) > 0.1:
        return check.unread(obstacles.WEIGHTED_ROWS)
    read = 0
    for index in np.flatnonzero(~uneven):
        weights, gradients, applied = zip(*updates[index], strict=True)
        columns = np.stack(gradients, 1)
        shares, _, rank, _ = np.linalg.lstsq(columns, applied[0], rcond=1e-3)
        misfit = np.linalg.norm(columns @ shares - applied[0]) / np.linalg.norm(applied[0])
        if rank < len(roles) or not misfit < 1e-3:
            continue
        each, read = shares * [one[0] for one in weights], read + 1
        if np.ptp(each) > 5e-3 * each.max():
            heavy, light = each.argmax(), each.argmin()
            found = (
                "loss = the mean of the learners' means"
                if each[light] > 1e-3 * each[heavy]
                else "a learner's rows do not count"
            )
            example = (
                f"in one update, a row of learner {light} weighed {each[light] / each[heavy]:.4g} "
                f"times as much as a row of learner {heavy}."
            )
            return check.failed(faults.UNEQUAL_ROWS, found, example)
    return check.passed() if read >= 8 else check.unread(obstacles.WEIGHTED_ROWS)


def _value_updates(roles: Roles, errors: Errors) -> Iterator[tuple[Array, Array, Array]]:
    """The rows' weights, and a sample of the value head's own gradient and of the applied one."""
    recording, head = roles.recording, min(roles.value_layers)
    steps = [(time, step) for time, step in recording.timed(Applied) if head in step.samples]
    times = [time for time, _ in steps]
    for visits in errors.split(errors.time):
        update = recording.updates[np.searchsorted(recording.update_times, visits.time[0])]
        if (index := np.searchsorted(times, update.time)) < len(steps):
            weights = visits.weight[visits.weight != 0]
            yield weights, update.backward.samples[head], steps[index][1].samples[head]
