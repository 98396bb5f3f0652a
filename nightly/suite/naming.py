"""What the suite says of a fault, and whether that is one cause with a true name."""

from dataclasses import asdict

from minirl.testing.causes import causes, trace
from minirl.testing.verdicts import BAD, UNNAMED, Result

FLAWS = "missed", "false name", "several causes", "unnamed"


def diagnoses_of(fault, folder):
    """Of each cell that the fault nominates. None if it does not fail."""
    results = fault.results(folder).items()
    return {cell: r.diagnosis if r.verdict == "fail" else None for cell, r in results}


def causes_of(fault, folder):
    """{first cell: diagnosis} from the quick cells, or else from the first other that fails."""
    results = fault.column(folder / "quick", fault.cases[:1])
    if failed := [result.cell for result in results if result.verdict in BAD]:
        fault.rule_out_false_alarm(folder, failed[0])
    elif later := fault.first_failure(folder, fault.cases, skip={r.cell for r in results}):
        results.append(later)
    return {cause.first.cell: cause.first.diagnosis for cause in causes(trace(results))}


def column_of(fault, folder):
    """The quick cells of the fault's case, and those that it nominates."""
    return [asdict(result) for result in fault.column(folder, [fault.case], also=fault.caught)]


def grade(fault, column):
    """The first of `FLAWS` that applies, or "right"."""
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
