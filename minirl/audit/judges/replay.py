"""Which steps a DQN's buffer keeps."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import NOT_READ, Check, Finding, Setting
from minirl.audit.judges import obstacles
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.statistics import SIGMAS, close, share
from minirl.rules import faults


def judge_buffer(replayed: Replayed) -> Iterator[Finding]:
    steps, visits = replayed.steps, replayed.visits
    now = steps.taken_before(visits.time, visits.observation)
    position = steps.taken_before(steps.stepped_at[visits.observation], visits.observation)
    oldest = int((now - position).max())
    if replayed.recording.world.recurs:
        yield Setting("buffer_size", NOT_READ, "steps of one observation cannot be told apart")
    elif ((now - oldest).clip(min=0) / now).sum() > 20:  # so many draws would have been older
        bounds = 0.98 * oldest, 1.15 * oldest + 50  # some buffers count resets too
        yield Setting("buffer_size", oldest, "the age of the oldest step drawn", bounds)
    else:
        yield Setting("buffer_size", oldest, "at least: it had not filled", hidden=(oldest, np.inf))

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


def judge_even_draws(replayed: Replayed) -> Iterator[Finding]:
    """Where observations recur, priorities cannot be read. That there are none can."""
    looks, visits = replayed.recording.world.looks, replayed.visits
    so_far = np.eye(looks.of_step.max() + 1)[looks.of_step[looks.taken]].cumsum(0)
    stored = so_far[np.searchsorted(looks.times, visits.time) - 1]  # [draws, looks]
    due = (stored / stored.sum(1, keepdims=True)).sum(0)
    drawn = np.bincount(looks.of_step[visits.observation], minlength=len(due))
    is_even = (np.abs(drawn - due) <= SIGMAS * np.sqrt(due) + 0.05 * due).all()
    weights = visits.weight[visits.weight != 0]
    is_plain = is_even and len(visits) > 2000 and share(close(weights, np.median(weights))) > 0.9
    for check in map(Check, ["prioritized_sampling", "importance_weights"]):
        yield (
            check.passed("steps are drawn evenly")
            if is_plain
            else check.unread(obstacles.RECURRING_STEPS)
        )
