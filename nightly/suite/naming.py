"""What the checker says of a fault, and whether that is one cause with a true name."""

from minirl.rules.result import UNNAMED

FLAWS = "missed", "false name", "several causes", "unnamed"


def diagnoses_of(fault, folder):
    """Of each check that the fault nominates. None if it does not fail."""
    results = fault.results(folder).items()
    return {cell: r.diagnosis if r.verdict == "fail" else None for cell, r in results}


def causes_of(fault, folder):
    """{first cell: diagnosis} from the quick cells, or else from the first other that fails."""
    found = [cause.first for cause in fault.column(folder / "quick", fault.cases[0]).problems]
    if found:
        fault.rule_out_false_alarm(folder, found[0].cell)
    elif later := fault.first_failure(folder, fault.cases):
        found = [later]
    return {result.cell: result.diagnosis for result in found}


def column_of(fault, folder):
    """The causes that a default run finds in the fault's own cells and their case's quick ones."""
    case = fault.own_cells[0].partition("[")[2].removesuffix("]")
    problems = fault.column(folder, case, also=fault.own_cells).problems
    return [[c.first.cell, c.first.diagnosis, bool(c.first.faults)] for c in problems]


def grade(fault, column):
    """The first of `FLAWS` that applies, or "right"."""
    true_names = {*fault.expected.values(), *fault.also_true}
    if not column:
        return "missed"
    if any(is_named and diagnosis not in true_names for _, diagnosis, is_named in column):
        return "false name"
    if len(column) > 1:
        return "several causes"
    return "right" if column[0][2] or UNNAMED in true_names else "unnamed"
