"""An audit as a set of pytest tests."""

from collections.abc import Callable
from functools import cache
from typing import Any

import pytest

from minirl.audit.expectations import parse_expectation
from minirl.audit.function import Trainer, audit
from minirl.audit.session import as_paper
from minirl.rules import RULES
from minirl.rules.outcomes import end_test, require_whole_run


def audit_tests(train: Trainer, **options: Any) -> Callable[[str], None]:
    """`test_audit = audit_tests(train)` is one test for each rule. `options` go to `audit`.

    They share one audit, and one of them fails for each cause. A rule that does not apply is
    skipped, as is a minor one that is unread.
    """
    stated, paper = (options.get("expect") or {}).items(), as_paper(options.get("paper"))
    expected = [parse_expectation(f"{name}={value}", paper).rule for name, value in stated]
    algorithm = options.get("algorithm")
    rules = [r.name for r in RULES.values() if r.audit and algorithm in (None, *r.algorithms)]
    run = cache(lambda: audit(train, **options))

    @pytest.mark.xdist_group(f"audit-{getattr(train, '__name__', 'train')}")
    @pytest.mark.parametrize("rule", dict.fromkeys(["algorithm", *rules, *expected]))
    def test(rule: str) -> None:
        report = run()
        if rule == "algorithm":  # which has a result only if it was not read
            require_whole_run(report)
        if result := next((result for result in report.results if result.rule == rule), None):
            end_test(report, result)
        elif rule != "algorithm":
            pytest.skip(f"it does not apply to this trainer ({report.about['algorithm']})")

    return test
