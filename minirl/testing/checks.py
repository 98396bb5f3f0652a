"""A check gathers evidence for a rule on a probe. Here is how one is declared, and how it runs."""

import inspect
import runpy
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

from minirl.rules import RULES, Result, Verdict, faults
from minirl.rules.catalogue import TOPICS
from minirl.rules.result import UNNAMED
from minirl.testing.controls import learns
from minirl.testing.host.bench import Bench, BrokenAdapter
from minirl.testing.lab import TOLERANCE, Lab
from minirl.testing.mdp import Mdp
from minirl.testing.protocol import Case, Unsupported
from minirl.testing.signatures import Model
from minirl.testing.suites import suite_path
from minirl.testing.verdicts import Crash, Finding, Miss, Timeout, Unread, weigh

ATTEMPTS = 3
UNREADABLE = "The check could not read what the adapter gave it"
STILL_SHRINKING = "did not converge: the error was still shrinking at the last attempt"

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Values:
    """The commonest experiment: train on a tabular probe, then compare with the solver."""

    probe: Mdp
    models: Sequence[Model]
    settings: Mapping[str, Any]
    effort: float
    within: float

    def __call__(self, lab: Lab) -> None:
        agent = lab.train(self.probe, effort=self.effort, **self.settings)
        lab.expect_values(agent, self.within, self.models)


@dataclass(frozen=True)
class Check:
    name: str
    rule: str
    method: str
    cases: Sequence[Case]
    quick: Sequence[Case]
    body: Callable[[Lab], None]
    contract: bool  # whether it holds whatever was learned

    @property
    def values(self) -> Values | None:
        return self.body if isinstance(self.body, Values) else None

    def can_run(self, case: Case) -> bool:
        """Masks spoil no experiment on memory."""
        return case in self.cases or (case.recurrent and replace(case, masked=False) in self.cases)


_declared: list[Check] = []


def check(
    cases: Sequence[Case], rule: str = "", quick: Sequence[Case] = (), contract: bool = False
) -> Callable[[Function], Function]:
    """Makes `NAME(lab)` a check of the rule of that name, or of `rule`. Its docstring says how.

    A `contract` is about what the env, the caller or the first layer is given. No weight has a part
    in its evidence, so a trainer that learns nothing may pass it.
    """
    return lambda body: _declare(body, body, cases, rule, quick, contract)


def value_check(
    cases: Sequence[Case],
    *models: Model,
    rule: str = "",
    quick: Sequence[Case] = (),
    effort: float = 1,
    within: float = TOLERANCE,
    **settings: Any,
) -> Callable[[Function], Function]:
    """As `check`, for a function that returns a probe whose values must be learned."""
    return lambda make_probe: _declare(
        make_probe, Values(make_probe(), models, settings, effort, within), cases, rule, quick
    )


def _declare(
    function: Function,
    body: Callable[[Lab], None],
    cases: Sequence[Case],
    rule: str,
    quick: Sequence[Case],
    contract: bool = False,
) -> Function:
    name, method = function.__name__, " ".join((inspect.getdoc(function) or "").split())
    assert (rule or name) in RULES, f"{rule or name} needs a record in minirl/rules/records/"
    _declared.append(Check(name, rule or name, method, cases, quick, body, contract))
    return function


@cache
def all_checks() -> list[Check]:
    """Those of conformance/, which has a file for each topic with a probe."""
    _declared.clear()
    for path in (suite_path("conformance") / f"{topic}.py" for topic in TOPICS):
        if path.exists():
            runpy.run_path(str(path))
    return list(_declared)


def new_lab(bench: Bench, case: Case, seed: int, attempt: int = 0) -> Lab:
    # Seeds lie far apart, since libraries give their env copies seed, seed + 1, ...
    return Lab(bench, case, (seed * ATTEMPTS + attempt) * 1000, attempt)


def run(declared: Check, case: Case, bench: Bench, seed: int) -> Result:
    """Raises only if the adapter cannot be loaded at all."""
    labs: list[Lab] = []
    try:
        result = _attempt(declared, case, bench, seed, labs)
    except Exception as error:  # no cell may be lost
        result = result_of_error(declared.rule, error)
    return replace(
        result,
        case=str(case),
        evidence="probe",
        method=str(declared.values.probe) if declared.values else declared.method,
        attempts=len(labs),
        device=labs[-1].device if labs else None,
    )


def result_of_error(rule: str, error: Exception) -> Result:
    match error:
        case BrokenAdapter():
            raise error
        case Unread():
            return Result(rule, "unread", diagnosis=f"no evidence: {error}")
        case Unsupported():
            return Result(rule, "unsupported", diagnosis=str(error))
        case Crash():
            verdict: Verdict = "timeout" if isinstance(error, Timeout) else "crash"
            return Result(rule, verdict, diagnosis=str(error), details=error.details, core=True)
    # Such as actions of another shape. A failed check of the actions may then explain it.
    crash = Result(rule, "crash", observed=repr(error), diagnosis=UNREADABLE, core=True)
    return replace(crash, details="".join(traceback.format_exception(error)))


def _attempt(declared: Check, case: Case, bench: Bench, seed: int, labs: list[Lab]) -> Result:
    if reason := bench.adapter.call("unsupported", case):
        raise Unsupported(reason)
    misses: list[Miss] = []
    while True:
        labs.append(lab := new_lab(bench, case, seed, len(misses)))
        try:
            declared.body(lab)
        except Miss as miss:
            unlisted = {*miss.finding.faults} - {*RULES[declared.rule].faults}
            assert not unlisted, f"the record of {declared.rule} must list {unlisted}"
            misses.append(miss)
            if verdict := weigh(misses, ATTEMPTS):
                return _result(declared.rule, *_to_blame(declared, lab, miss, verdict))
        else:
            assert lab.findings, f"{declared.name} judged nothing"
            _rule_out_empty_pass(declared, lab, seed)
            return _result(declared.rule, "pass", lab.findings[-1])


def _result(rule: str, verdict: Verdict, finding: Finding) -> Result:
    names = [fault.name for fault in finding.faults]
    fix = " ".join(dict.fromkeys(fault.fix for fault in finding.faults)) or RULES[rule].fix
    diagnoses = {"fail": ", or ".join(names) or UNNAMED, "unread": STILL_SHRINKING}
    return Result(
        rule,
        verdict,
        finding.expected,
        finding.observed,
        diagnoses.get(verdict, ""),
        fix if verdict == "fail" else "",
        names,
        core=True,
        tolerance=finding.tolerance,
        signatures={fault.name: wrong for fault, wrong in finding.signatures.items()},
        lookalikes=[fault.name for fault in finding.lookalikes],
    )


def _rule_out_empty_pass(declared: Check, lab: Lab, seed: int) -> None:
    """An untrained agent may give the right answer by luck, and always agrees with itself."""
    if lab.was_cut_short:
        raise Unread("it played less than half of what was asked")
    if declared.contract or lab.has_seen_learning or not lab.has_trained:
        return
    bench, case = lab.bench, lab.case
    if case not in bench.learns:
        bench.learns[case] = any(learns(new_lab(bench, case, seed, n)) for n in range(ATTEMPTS))
    if not bench.learns[case]:
        raise Unread("it does not learn which states pay and which cost")


def _to_blame(declared: Check, lab: Lab, miss: Miss, verdict: Verdict) -> tuple[Verdict, Finding]:
    """The trainer is not blamed for a miss on another task than the check had in mind."""
    finding = miss.finding
    if lab.has_other_envs:
        return "fail", replace(finding, faults=[faults.ENVS_DROPPED], lookalikes=[])
    if lab.has_other_steps and finding.faults != [faults.ENVS_DROPPED]:
        return "fail", replace(finding, faults=[lab.step_fault()], lookalikes=[])
    # The solver works with the trainer's own values. Other checks were tuned for the suite's.
    if lab.replaced and not miss.final and not (declared.values and finding.faults):
        names = " and ".join(sorted(lab.replaced))
        raise Unsupported(f"it cannot be judged with the trainer's own {names}")
    return verdict, finding
