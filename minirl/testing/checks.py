"""How a check is declared, and how one is run for one case."""

import inspect
import runpy
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from minirl.testing.controls import learns
from minirl.testing.faults import Fault
from minirl.testing.fidelity import ENVS_DROPPED
from minirl.testing.host.bench import Bench, BrokenAdapter
from minirl.testing.lab import TOLERANCE, Lab
from minirl.testing.mdp import Mdp
from minirl.testing.protocol import Case, Unsupported
from minirl.testing.suites import suite_path
from minirl.testing.verdicts import (
    UNREADABLE,
    Crash,
    Finding,
    Miss,
    Result,
    Timeout,
    Verdict,
    weigh,
)

ATTEMPTS = 3


@dataclass(frozen=True)
class Values:
    """The commonest experiment: train on a tabular probe, then compare with the solver."""

    probe: Mdp
    settings: Mapping[str, Any]
    effort: float
    within: float


@dataclass(frozen=True)
class Check:
    name: str
    topic: str  # the file it is in
    rule: str
    method: str
    cases: Sequence[Case]
    quick: Sequence[Case]
    faults: tuple[Fault, ...]
    body: Callable[[Lab], None]
    values: Values | None = None
    exact: bool = False  # whether it is the audit's, which names faults by its own evidence
    contract: bool = False  # whether it holds whatever was learned


Test = Callable[[Case, Callable[[Check, Case], None]], None]


def check(
    cases: Sequence[Case], *faults: Fault, quick: Sequence[Case] = ()
) -> Callable[[Callable[[Lab], None]], Test]:
    """Make `test_NAME(lab)` a check, run once for each case, that may name these faults.

    The first paragraph of its docstring is the rule, and the rest says how the rule is tested.
    """
    return lambda body: as_test(_declare(body, cases, faults, quick))


def contract_check(
    cases: Sequence[Case], *faults: Fault, quick: Sequence[Case] = ()
) -> Callable[[Callable[[Lab], None]], Test]:
    """As `check`, for a rule about what the env, the caller or the first layer is given.

    No weight has a part in its evidence, so a trainer that learns nothing may pass it.
    """
    return lambda body: as_test(replace(_declare(body, cases, faults, quick), contract=True))


def value_check(
    cases: Sequence[Case],
    *faults: Fault,
    quick: Sequence[Case] = (),
    effort: float = 1,
    within: float = TOLERANCE,
    **settings: Any,
) -> Callable[[Callable[[], Mdp]], Test]:
    """Make `test_NAME()`, which returns a probe, a check that the probe's values are learned."""

    def decorate(make_probe: Callable[[], Mdp]) -> Test:
        values = Values(make_probe(), settings, effort, within)

        def body(lab: Lab) -> None:
            lab.expect_values(lab.train(values.probe, effort=effort, **settings), within)

        declared = _declare(make_probe, cases, faults, quick)
        return as_test(replace(declared, body=body, values=values))

    return decorate


def _declare(
    body: Callable[..., Any],
    cases: Sequence[Case],
    faults: tuple[Fault, ...],
    quick: Sequence[Case],
) -> Check:
    rule, _, method = (inspect.getdoc(body) or "").partition("\n\n")
    name, topic = body.__name__, Path(inspect.getfile(body)).stem
    return Check(
        name.removeprefix("test_"),
        topic.removeprefix("test_"),
        " ".join(rule.split()),
        " ".join(method.split()),
        cases,
        quick,
        faults,
        body,
    )


def as_test(declared: Check) -> Test:
    @pytest.mark.conformance(declared)
    @pytest.mark.parametrize("case", declared.cases, ids=str)
    def test(case: Case, examine: Callable[[Check, Case], None]) -> None:
        examine(declared, case)

    vars(test)["declared"] = declared
    return test


def all_checks() -> list[Check]:
    """Every check of the conformance suite, without running pytest."""
    files = sorted(suite_path("conformance").glob("test_*.py"))
    members = [member for file in files for member in runpy.run_path(str(file)).values()]
    checks = [member.declared for member in members if hasattr(member, "declared")]
    return sorted(checks, key=lambda declared: not declared.exact)


def run(declared: Check, case: Case, bench: Bench, seed: int, quick: bool = False) -> Result:
    """Run one check for one case. Raises only if the adapter cannot be loaded at all."""
    result = Result(declared.name, str(case), "pass", declared.rule)
    result.probe = str(declared.values.probe) if declared.values else declared.method or None
    started = time.monotonic()
    try:
        if reason := bench.adapter.call("unsupported", case):
            if not (quick and (other := _stand_in(declared, case, bench))):
                raise Unsupported(reason)
            case, result.case = other, str(other)
        _attempt(declared, case, bench, seed, result)
    except BrokenAdapter:
        raise
    except Unsupported as refusal:
        result.verdict, result.diagnosis = "unsupported", str(refusal)
    except Crash as crash:
        result.verdict = "timeout" if isinstance(crash, Timeout) else "crash"
        result.diagnosis, result.details = str(crash), crash.details or None
    except Exception as error:  # such as actions of another shape; no cell may be lost
        result.verdict, result.details = "crash", traceback.format_exc()
        result.diagnosis = f"{UNREADABLE}: {error!r}"
    result.seconds = round(time.monotonic() - started, 2)
    return result


def _stand_in(declared: Check, case: Case, bench: Bench) -> Case | None:
    """If the adapter has no quick case of an algorithm, the first one gives way to one it has."""
    quick, others = (
        [other for other in cases if other.algorithm == case.algorithm]
        for cases in (declared.quick, declared.cases)
    )
    supported = (other for other in quick + others if not bench.adapter.call("unsupported", other))
    found = next(supported, None) if case == quick[0] else None
    return None if found in quick else found


def _attempt(declared: Check, case: Case, bench: Bench, seed: int, result: Result) -> None:
    misses: list[Miss] = []
    for attempt in range(ATTEMPTS):
        result.attempts += 1
        lab = _lab(bench, case, seed, attempt, declared.faults)
        try:
            declared.body(lab)
        except Miss as miss:
            named = {*miss.finding.faults, *miss.finding.signatures}
            assert declared.exact or named <= set(declared.faults), (
                f"{declared.name} must declare {named}"
            )
            misses.append(miss)
            if verdict := weigh(misses, ATTEMPTS):
                result.verdict, finding = _to_blame(declared, lab, miss, verdict)
                result.record(finding)
                return
        else:
            assert lab.findings, f"{declared.name} judged nothing"
            _rule_out_empty_pass(declared, lab, seed)
            result.record(lab.findings[-1])
            return
        finally:
            result.device = lab.device


def _lab(bench: Bench, case: Case, seed: int, attempt: int, faults: tuple[Fault, ...] = ()) -> Lab:
    # Seeds lie far apart, since libraries give their env copies seed, seed + 1, ...
    return Lab(bench, case, (seed * ATTEMPTS + attempt) * 1000, attempt, faults)


def _rule_out_empty_pass(declared: Check, lab: Lab, seed: int) -> None:
    """An untrained agent may give the right answer by luck, and always agrees with itself."""
    if lab.was_cut_short:
        raise Unsupported("no evidence: it played less than half of what was asked")
    if declared.contract or lab.has_seen_learning or not lab.has_trained:
        return
    bench, case = lab.bench, lab.case
    if case not in bench.learns:
        bench.learns[case] = any(learns(_lab(bench, case, seed, n)) for n in range(ATTEMPTS))
    if not bench.learns[case]:
        raise Unsupported("no evidence: it does not learn which states pay and which cost")


def _to_blame(declared: Check, lab: Lab, miss: Miss, verdict: Verdict) -> tuple[Verdict, Finding]:
    """The trainer is not blamed for a miss on another task than the check had in mind."""
    finding = miss.finding
    if lab.has_other_envs:
        return "fail", replace(finding, faults=[ENVS_DROPPED], lookalikes=[])
    if lab.has_other_steps and finding.faults != [ENVS_DROPPED]:
        return "fail", replace(finding, faults=[lab.step_fault()], lookalikes=[])
    # The solver works with the trainer's own values. Other checks were tuned for the suite's.
    if lab.replaced and not miss.final and not (declared.values and finding.faults):
        names = " and ".join(sorted(lab.replaced))
        raise Unsupported(f"it cannot be judged with the trainer's own {names}")
    return verdict, finding
