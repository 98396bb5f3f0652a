"""Which steps a DQN's buffer keeps."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Check, Finding, Setting
from minirl.audit.table.replayed import Replayed
from minirl.rules import faults


def judge_buffer(replayed: Replayed) -> Iterator[Finding]:
    steps, visits = replayed.steps, replayed.visits
    now = steps.taken_before(visits.time, visits.observation)
    position = steps.taken_before(steps.stepped_at[visits.observation], visits.observation)
    oldest = int((now - position).max())
    if oldest < 0.9 * now[-1]:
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
