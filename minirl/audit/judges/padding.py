"""The rows of a sequence that are there only to fill it, or to warm its memory."""

import numpy as np

from minirl.audit.findings import Check, Result
from minirl.audit.table.recording import Recording
from minirl.rules import faults


def judge_padding(recording: Recording) -> Result:
    check = Check("padding", "a padded or burn-in row gets no gradient", recording.site(()))
    derivatives = [pair for update in recording.updates for pair in update.derivatives]
    padded = sum(int(answer.padding.sum()) for answer, _ in derivatives)
    batches = [np.abs(s.gradient[answer.padding]).max(1) for answer, s in derivatives]
    # A running normaliser turns its first observation into zeros, which look like padding.
    if max(map(np.count_nonzero, batches)) > (0 if recording.names.exact else 1):
        sizes = np.concatenate(batches)
        found = f"{np.count_nonzero(sizes)} of {padded} padded outputs got a gradient"
        example = f"a row that is no observation had a gradient of {sizes.max():.3g}."
        return check.failed(faults.TRAINED_PADDING, found, example)
    return check.passed() if recording.world.lost_memories else _judge_burn_in(recording, check)


def _judge_burn_in(recording: Recording, check: Check) -> Result:
    """A burn-in row passes the memory without a graph, in a batch whose other rows have one."""
    histories = recording.world.histories
    has_graph = np.array([call.has_graph for call in histories.calls])[histories.call]
    for answer, derivative in (pair for update in recording.updates for pair in update.derivatives):
        moments = histories.find(answer.output.moments)
        trained = derivative.gradient.any(1) & (moments >= 0)
        burned = trained & ~has_graph[moments]
        if 0 < burned.sum() < trained.sum():
            found = f"{burned.sum()} of a batch's {trained.sum()} trained rows are burn-in"
            step = recording.steps.describe(answer.observations[burned.argmax()])
            example = f"{step} passed the memory under `no_grad`, and then got a loss."
            return check.failed(faults.TRAINED_BURN_IN, found, example)
    return check.passed()
