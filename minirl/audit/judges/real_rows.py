"""Whether only real steps are trained on."""

from collections.abc import Sequence

import numpy as np

from minirl.audit.findings import Check, Result
from minirl.audit.table.errors import Errors
from minirl.audit.table.recording import Recording
from minirl.audit.table.scores import Scores
from minirl.rules import faults


def judge_real_rows(recording: Recording, tables: Sequence[Errors | Scores]) -> Result:
    right = "only observations that an action was taken from get a gradient"
    check, steps = Check("real_rows", right, recording.site(())), recording.steps
    trained = np.unique(np.concatenate([table.observation[table.trained] for table in tables]))
    finals = trained[steps.final[trained]]
    misnamed = 0 if recording.names.exact else 2 + 0.005 * len(trained)
    if len(finals) <= misnamed:
        endings = np.count_nonzero(steps.final & (steps.shown_at < tables[0].time[-1]))
        return check.passed() if endings >= 20 else check.too_few("endings")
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
