"""An audit as a set of pytest tests."""

from collections.abc import Callable
from functools import cache
from typing import Any

import pytest

from minirl.audit.expectations import parse_expectation
from minirl.audit.function import Trainer, audit
from minirl.audit.report import Cause, Report, is_core
from minirl.audit.rules import RULES


def audit_tests(train: Trainer, **options: Any) -> Callable[[str], None]:
    """`test_audit = audit_tests(train)` is one test for each rule. `options` go to `audit`.

    They share one audit. A rule that does not apply is skipped, as is a minor one that is unread.
    """
    stated = (options.get("expect") or {}).items()
    expected = [parse_expectation(f"{name}={value}").rule for name, value in stated]
    algorithm = options.get("algorithm")
    rules = [name for name, rule in RULES.items() if algorithm in (None, *rule.algorithms)]
    report = cache(lambda: audit(train, **options))

    @pytest.mark.xdist_group(f"audit-{getattr(train, '__name__', 'train')}")
    @pytest.mark.parametrize("rule", dict.fromkeys(["algorithm", *rules, *expected]))
    def test(rule: str) -> None:
        _judge(report(), rule)

    return test


def _judge(report: Report, rule: str) -> None:
    result = next((result for result in report.results if result.rule == rule), None)
    if rule == "algorithm" and report.outcome.trouble:
        pytest.fail(f"{report.outcome.trouble}\n{report.outcome.output}", pytrace=False)
    if result is None:
        if rule != "algorithm":  # which is listed only when it was not read
            pytest.skip(f"it does not apply to this trainer ({report.algorithm})")
        return
    if result.verdict == "fail" and result.known:
        pytest.xfail(result.known)
    if result.verdict == "unread" and not is_core(rule):
        pytest.skip(f"unread: {result.diagnosis}")
    if result.verdict != "pass":
        lines = [f"{label}: {text}" for label, text in Cause(result, []).lines().items()]
        pytest.fail("\n".join([f"{result.verdict}: {result.diagnosis}", *lines]), pytrace=False)
