"""A cell is one rule on one case. Here they are listed, and each is judged by its evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from minirl.errors import SettingsError
from minirl.rules import RULES, Result, Rule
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
        for algorithm in ("ppo", "appo", "dqn")
        if options.algorithm in (None, algorithm)
        for cell in _cells_of(rule, algorithm, options)
        if options.selects(rule.name, str(cell.case))
    ]
    if not cells:
        raise SettingsError("these options select no cell. `minirl check --list` shows the rules")
    return cells


def _cells_of(rule: Rule, algorithm: str, options: CheckOptions) -> list[Cell]:
    checks = [check for check in all_checks() if check.rule == rule.name]
    if options.quick:
        checks = [check for check in checks if cases.only(check.quick, algorithm)]
    probed = [case for check in checks for case in check.cases]
    quick = [case for check in checks for case in check.quick]
    if (rule.audit and rule.name != "algorithm") or rule.name == "settings":
        audited = [case for case in audits.CASES if rule.holds_for(algorithm, features(case))]
        quick += [case for case in audits.QUICK if case in audited]
    else:
        audited = list(audits.CASES) if rule.setting else []
        audited = [case for case in audited if any(check.can_run(case) for check in checks)]
    audited = [] if options.evidence == "probe" else audited
    checks = [] if options.evidence == "audit" else checks

    def cell(case: Case) -> Cell:
        return Cell(rule, case, case in audited, [each for each in checks if each.can_run(case)])

    def with_evidence(among: Sequence[Case]) -> list[Cell]:
        cells = map(cell, dict.fromkeys(cases.only(among, algorithm)))
        return [each for each in cells if each.is_audited or each.checks]

    usual = (audited if rule.audit else []) + probed + (audited if not probed else [])
    own = with_evidence(quick if options.quick else usual)
    siblings = [each.case for each in own]
    others = with_evidence([*usual, *cases.MASKED_RECURRENT])
    stand_ins = [other for other in others if other.case not in siblings]
    return [replace(own[0], stand_ins=stand_ins, siblings=siblings), *own[1:]] if own else []


def features(case: Case) -> list[str]:
    present = {"masks": case.masked, "memory": case.recurrent, "learners": case.learners > 1}
    return [name for name, is_present in present.items() if is_present]


def judge(
    cell: Cell, bench: Bench, options: CheckOptions, audits_of: Callable[[Case], Audits]
) -> Result:
    """The audit comes first. Probes run where it has not settled the rule, or if asked to."""
    results, is_settled = [], False
    try:
        cell = _supported(cell, bench)
        if cell.is_audited:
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
    def refusal(case: Case) -> str | None:
        return bench.adapter.call("unsupported", case)  # type: ignore[no-any-return]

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
    agree = {other.evidence for other in results if other.verdict == "pass"}
    return (
        replace(result, evidence="both")
        if result.verdict == "pass" and agree > {"audit"}
        else result
    )
