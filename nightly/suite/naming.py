"""Whether a whole column of checks gives one cause for one planted fault, with a true name."""

from dataclasses import asdict

from minirl.testing.causes import causes, trace
from minirl.testing.verdicts import BAD, UNNAMED, Result


def column_of(fault, folder):
    """The quick cells of the fault's case, and those that it nominates."""
    return [asdict(result) for result in fault.column(folder, [fault.case], also=fault.caught)]


def grade(fault, column):
    """One of: missed, false name, several causes, unnamed, right."""
    results = [Result(**result) for result in column]
    if any(result.verdict not in BAD for result in results if result.cell in fault.caught):
        return "missed"
    found = [cause.first for cause in causes(trace(results))]
    true_names = {*fault.caught.values(), *fault.also_true}
    if any(first.faults and first.diagnosis not in true_names for first in found):
        return "false name"
    if len(found) > 1:
        return "several causes"
    return "right" if found[0].faults or UNNAMED in true_names else "unnamed"
