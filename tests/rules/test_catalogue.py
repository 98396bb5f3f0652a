"""The records are whole, and agree with the code that gathers their evidence."""

import re
import runpy
from collections import Counter
from pathlib import Path

from minirl.rules import ALGORITHMS, RULES, faults
from minirl.rules.catalogue import ADAPTED, TOPICS
from minirl.rules.known import FEATURES
from minirl.rules.settings import SETTINGS
from minirl.testing.cells import features, plan
from minirl.testing.checks import all_checks
from minirl.testing.options import CheckOptions

ROOT = Path(__file__).parents[2]
RECORDS = [path.read_text("utf-8") for path in (ROOT / "minirl/rules/records").glob("*.toml")]


def repeated(words):
    return [word for word, count in Counter(words).items() if count > 1]


def test_each_rule_and_each_fault_has_one_record():
    assert len(RECORDS) == len([*TOPICS, "groups"])
    assert not repeated(re.findall(r"^\[(\w+)\]", "\n".join(RECORDS), re.M))
    assert not repeated(re.findall(r"^faults\.(\w+)(?:\.name)? =", "\n".join(RECORDS), re.M))
    assert not repeated(fault.name for fault in vars(faults).values())


def test_records_name_only_what_exists():
    for rule in RULES.values():
        assert {*rule.rests_on, *rule.probes_rest_on} <= RULES.keys(), rule.name
        assert set(rule.algorithms) <= set(ALGORITHMS)
        assert {rule.needs, rule.unless} <= {None, "masks", "memory", "learners"}
        assert rule.audit in (None, "core", "minor")
        assert rule.setting in (None, *SETTINGS)
    assert {key for fault in vars(faults).values() for key in fault.explains} <= set(vars(faults))


def test_the_code_names_the_faults_of_the_records_and_no_others():
    files = [*ROOT.glob("minirl/**/*.py"), *ROOT.glob("conformance/*.py")]
    source = "".join(path.read_text("utf-8") for path in files)
    assert set(re.findall(r"\bfaults\.([A-Z_]+)\b", source)) - {"KEY"} == set(vars(faults))


def test_every_rule_has_evidence_and_only_where_it_holds():
    cells = plan(CheckOptions())
    others = {name for name, rule in RULES.items() if {*ADAPTED}.isdisjoint(rule.algorithms)}
    assert all(RULES[name].audit for name in others)
    assert {cell.rule.name for cell in cells} == RULES.keys() - others - {"algorithm"}
    assert not [str(c) for c in cells if not c.rule.holds_for(c.case.algorithm, features(c.case))]
    assert {word for cell in cells for word in str(cell.case).split("-")[1:]} == set(FEATURES)
    assert not repeated(check.name for check in all_checks())


def test_the_page_of_rules_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "rules.py"))["page"]()
    is_current = page == (ROOT / "docs" / "rules.md").read_text("utf-8").rstrip()
    assert is_current, "run: make docs"
