"""Whether only real steps are trained on."""

from collections.abc import Sequence

import numpy as np

from minirl.audit.findings import Check, Result
from minirl.audit.table import Array
from minirl.audit.table.errors import Errors
from minirl.audit.table.recording import Recording
from minirl.audit.table.scores import Scores
from minirl.audit.table.statistics import share
from minirl.rules import faults


def judge_real_rows(recording: Recording, tables: Sequence[Errors | Scores]) -> Result:
    right = "only observations that an action was taken from get a gradient"
    check, steps = Check("real_rows", right, recording.site(())), recording.steps
    trained = np.unique(np.concatenate([table.observation[table.trained] for table in tables]))
    finals = trained[steps.final[trained]]
    misnamed = 0 if recording.names.exact else 2 + 0.005 * len(trained)
    if len(finals) <= misnamed:
        endings = np.count_nonzero(steps.final & (steps.shown_at < tables[0].time[-1]))
        return check.passed() if endings >= 10 else check.too_few("endings")
    if steps.next[finals[0]] >= 0:
        fault = faults.NO_RESET
    elif np.isin(steps.start[steps.ended], trained).any():
        fault = faults.RESET_ROW
    else:
        fault = faults.FINAL_AS_FIRST
    found = f"{len(finals)} of {len(trained)} trained observations were an episode's final one"
    example = (
        f"{steps.describe(steps.previous[finals[0]])} ended its episode. The observation that it "
        "led to got a gradient, though no action can be taken there."
    )
    return check.failed(fault, found, example)


def find_stuck_observation(recording: Recording, trained: Array) -> Result | None:
    """`trained` has each row's observation. Nothing else can be read of a script that is stuck."""
    steps, trained = recording.steps, trained[trained >= 0]
    is_first = steps.previous < 0
    played = np.isin(steps.env, steps.env[trained]) & (steps.next >= 0)
    right = "each row starts where the step before it ended"
    check = Check("real_rows", right, recording.world.step_site)
    batches = [a.observations for update in recording.updates for a, _ in update.derivatives]
    alike = [
        np.bincount(rows + 1)[1:].max(initial=0) / len(rows) for rows in batches if len(rows) >= 16
    ]
    if len(alike) >= 3 and np.median(alike) > 0.9 and np.count_nonzero(played) > 50:
        example = f"the last batch held only the observation of {steps.describe(trained[-1])}."
        return check.failed(faults.REUSED_ARRAY, "all rows of a batch are one observation", example)
    if len(trained) < 100 or share(is_first[trained]) < 0.9 or share(is_first[played]) > 0.5:
        return None
    found = f"{is_first[trained].sum()} of {len(trained)} rows start at an episode's first"
    example = f"the observation of {steps.describe(trained[-1])} stood in for the later ones."
    return check.failed(faults.STUCK_OBSERVATION, found, example)
