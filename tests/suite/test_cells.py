"""Which evidence a cell gathers, and which choices of an adapter are audited."""

from types import SimpleNamespace

import pytest

from minirl.rules import Result
from minirl.testing import Case, Unsupported, audits, cells
from minirl.testing.audits import CHOICES, Audits
from minirl.testing.options import CheckOptions
from minirl.testing.protocol import AUDIT_EXTRAS
from minirl.testing.verdicts import Unread


def bench_of(*supported, extras=()):
    adapter = SimpleNamespace(call=lambda _, case: None if case in supported else "no")
    return SimpleNamespace(adapter=adapter, extras=lambda: set(extras))


@pytest.mark.parametrize(
    ("rule", "read", "is_complete", "evidence", "trains", "outcome"),
    [
        ("time_limit", dict(time_limit="pass"), True, "auto", False, ("pass", "audit")),
        ("time_limit", dict(time_limit="fail"), True, "auto", False, ("fail", "audit")),
        ("time_limit", dict(time_limit="unread"), True, "auto", True, ("pass", "probe")),
        ("time_limit", dict(time_limit="pass"), False, "auto", True, ("pass", "both")),
        ("time_limit", dict(time_limit="pass"), True, "both", True, ("pass", "both")),
        ("time_limit", dict(time_limit="fail"), True, "probe", True, ("pass", "probe")),
        ("time_limit", dict(time_limit="unread"), True, "audit", False, ("unread", "audit")),
        ("discount", dict(expect_gamma="pass"), True, "auto", False, ("pass", "audit")),
        ("discount", dict(expect_gamma="fail"), True, "auto", False, ("fail", "audit")),
        ("discount", dict(expect_gamma="unread"), True, "auto", True, ("pass", "probe")),
        # A trainer with no clip at all passes the audit's rule, so the limit has to be read too.
        ("gradient_clipping", dict(gradient_clipping="pass"), True, "auto", True, ("pass", "both")),
    ],
)
def test_a_probe_runs_unless_the_audit_has_settled_its_rule(
    rule, read, is_complete, evidence, trains, outcome, monkeypatch
):
    trained = []

    def run(check, *_):
        trained.append(check.name)
        return Result(check.rule, "pass", evidence="probe")

    monkeypatch.setattr(cells, "run", run)
    options = CheckOptions(select=f"test_{rule}[ppo]", evidence=evidence)
    found = Audits([Result(name, verdict) for name, verdict in read.items()], is_complete)
    [cell] = cells.plan(options)
    result = cells.judge(cell, bench_of(Case("ppo")), options, lambda _: found)
    assert (bool(trained), (result.verdict, result.evidence)) == (trains, outcome)


def test_a_failure_with_any_choice_is_a_failure():
    found = Audits([Result("first_ratio", word) for word in ("pass", "fail", "unread")], True)
    assert found.result(cells.RULES["first_ratio"]).verdict == "fail"


@pytest.mark.parametrize(("error", "settings"), [(Unsupported, "pass"), (Unread, "unread")])
def test_a_choice_that_cannot_be_audited_hides_no_other(error, settings, monkeypatch):
    def audit(lab, choices, guard):
        if choices.get("frame_stack"):
            raise error("no stacks")
        verdict = "fail" if choices.get("normalize_observations") else "pass"
        return [Result("first_ratio", verdict), Result("expect_gamma", "pass")]

    monkeypatch.setattr(audits, "_audit", audit)
    bench = bench_of(Case("ppo"), extras=["frame_stack", "normalize_observations"])
    lab = SimpleNamespace(bench=bench, adapter=bench.adapter, case=Case("ppo"))
    found = audits.audit_case(lab, None)
    verdicts = [found.result(cells.RULES[name]).verdict for name in ("first_ratio", "settings")]
    assert verdicts == ["fail", settings]


def test_an_extra_that_is_refused_for_this_case_is_left_out(monkeypatch):
    def train(*_, max_grad_norm=None, **__):
        if max_grad_norm:
            raise Unsupported("its DQN clips no gradients")
        return [Result("buffer", "pass")]

    monkeypatch.setattr(audits, "_audit", lambda lab, choices, guard: train(**choices))
    bench = bench_of(Case("dqn"), extras=["max_grad_norm", "double_q"])
    lab = SimpleNamespace(bench=bench, adapter=bench.adapter, case=Case("dqn"), train=train)
    assert [result.verdict for result in audits.audit_case(lab, None).results] == ["pass"] * 2


def test_two_ignored_settings_are_both_named():
    wrong = [Result(f"expect_{name}", "fail", diagnosis=name) for name in ("clip", "entropy_coef")]
    found = [Audits(wrong, True).result(cells.RULES[r]) for r in ("ratio_clipping", "settings")]
    assert [result.diagnosis for result in found] == ["clip", "entropy_coef"]


@pytest.mark.parametrize(
    "supported", [audits.CASES, *([case] for case in audits.CASES)], ids=lambda cases: cases[-1]
)
def test_each_choice_is_audited_on_and_off_whatever_the_adapter_supports(supported):
    bench = bench_of(*supported, extras=CHOICES)
    for name, choice in CHOICES.items():
        cases = [case for case in supported if choice.applies_to(case)]
        labs = [SimpleNamespace(bench=bench, adapter=bench.adapter, case=case) for case in cases]
        given = {each.get(name, choice.off) for lab in labs for each in audits.choices_of(lab)}
        assert given == ({choice.on, choice.off} if cases else set()), name
    assert set(AUDIT_EXTRAS) <= set(CHOICES)


@pytest.mark.parametrize("quick", [False, True])
def test_an_adapter_of_one_rare_case_gets_work_once(quick, monkeypatch):
    monkeypatch.setattr(cells, "run", lambda check, *_: Result(check.rule, "pass"))
    options = CheckOptions(quick=quick, evidence="probe")
    bench = bench_of(Case("ppo", masked=True, recurrent=True))
    results = [cells.judge(cell, bench, options, None) for cell in cells.plan(options)]
    ran = [result for result in results if result.verdict == "pass"]
    assert {result.case for result in ran} == {"ppo-masked-recurrent"}
    assert {"discount", "legal_actions", "recall", "time_limit"} <= {result.rule for result in ran}
    assert len({result.cell for result in results}) == len(results)
