"""A cell is one rule on one case. Here they are listed, and each is judged by its evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from minirl.errors import SettingsError
from minirl.rules import RULES, Result, Rule
from minirl.rules.catalogue import ADAPTED
from minirl.rules.result import BAD
from minirl.testing import audits, cases
from minirl.testing.audits import Audits
from minirl.testing.checks import Check, all_checks, result_of_error, run
from minirl.testing.host.bench import Bench
from minirl.testing.options import CheckOptions
from minirl.testing.protocol import Case, Unsupported


@dataclass(frozen=True)
class Cell:
    rule: Rule
    case: Case
    is_audited: bool
    checks: Sequence[Check]
    # For an adapter that supports none of the `siblings`, the first of these that it does runs.
    stand_ins: Sequence["Cell"] = ()
    siblings: Sequence[Case] = ()

    def __str__(self) -> str:
        return f"{self.rule.name}[{self.case}]"


def plan(options: CheckOptions) -> list[Cell]:
    """In the catalogue's order."""
    cells = [
        cell
        for rule in RULES.values()
        for algorithm in ADAPTED
        if options.algorithm in (None, algorithm)
        for cell in _cells_of(rule, algorithm, options)
        if options.selects(rule.name, str(cell.case))
    ]
    if not cells:
        raise SettingsError("these options select no cell. `minirl check --list` shows the rules")
    return cells


def _cells_of(rule: Rule, algorithm: str, options: CheckOptions) -> list[Cell]:
    checks = [check for check in all_checks() if check.rule == rule.name]
    checks = [check for check in checks if not options.quick or cases.only(check.quick, algorithm)]
    uses_audit, uses_probes = options.evidence != "probe", options.evidence != "audit"
    has_judge = (rule.audit and rule.name != "algorithm") or rule.name == "settings"
    judged = [c for c in audits.CASES if has_judge and rule.holds_for(c.algorithm, features(c))]
    judged = judged if uses_audit else []

    def cell(case: Case) -> Cell:
        own = [check for check in checks if check.can_run(case)]
        reads_setting = uses_audit and bool(rule.setting and own) and case in audits.CASES
        return Cell(rule, case, case in judged or reads_setting, own if uses_probes else [])

    def cells(among: Sequence[Case]) -> list[Cell]:
        found = map(cell, dict.fromkeys(cases.only(among, algorithm)))
        return [each for each in found if each.is_audited or each.checks]

    every = judged + [case for check in checks for case in check.cases]
    quick = [c for c in judged if c in audits.QUICK] + [c for each in checks for c in each.quick]
    own = cells(quick if options.quick else every)
    siblings = [each.case for each in own]
    stand_ins = cells([case for case in [*every, *cases.MASKED_RECURRENT] if case not in siblings])
    return [replace(own[0], stand_ins=stand_ins, siblings=siblings), *own[1:]] if own else []


def features(case: Case) -> list[str]:
    present = {"masks": case.masked, "memory": case.recurrent, "learners": case.learners > 1}
    return [name for name, is_present in present.items() if is_present]


def judge(
    cell: Cell, bench: Bench, options: CheckOptions, audits_of: Callable[[Case], Audits]
) -> Result:
    """The audit comes first. Probes run where it has not settled the rule, or if asked to."""
    try:
        cell = _supported(cell, bench)
    except Exception as error:
        return replace(result_of_error(cell.rule.name, error), case=str(cell.case))
    results, is_settled = [], False
    if cell.is_audited:
        try:
            found = audits_of(cell.case)
            results.append(found.result(cell.rule))
            is_settled = options.evidence != "both" and found.settles(cell.rule)
        except Exception as error:
            results.append(result_of_error(cell.rule.name, error))
    for check in cell.checks:
        if is_settled or any(result.verdict == "fail" for result in results):
            break
        results.append(run(check, cell.case, bench, options.seed))
    return replace(_combined(results), case=str(cell.case))


def _supported(cell: Cell, bench: Bench) -> Cell:
    refusal = partial(bench.adapter.call, "unsupported")
    if not (reason := refusal(cell.case)):
        return cell
    if all(map(refusal, cell.siblings)):
        for other in cell.stand_ins:
            if not refusal(other.case):
                return other
    raise Unsupported(reason)


def _combined(results: Sequence[Result]) -> Result:
    """A failure outweighs a pass, and a pass the lack of evidence. Of equals, a probe's speaks."""

    def weight(result: Result) -> tuple[bool, bool, bool]:
        is_wrong = result.verdict in BAD or result.is_obstacle
        return result.verdict == "fail", is_wrong, result.verdict == "pass"

    result = max(reversed(results), key=weight)
    passed_by = {other.evidence for other in results if other.verdict == "pass"}
    is_both = result.verdict == "pass" and len(passed_by) > 1
    return replace(result, evidence="both") if is_both else result
