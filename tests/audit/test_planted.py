"""Every rule fails on a planted fault, and prints the formula that the fault has.

The nightly plants each fault alone.
"""

import pytest

from minirl.rules import RULES
from nightly.audit.planted import FAULTS, GROUPS, write_trainer
from nightly.audit.recordings import PLANTED, SAVED, replay


@pytest.mark.parametrize("name", PLANTED)
def test_planted_faults_are_named(name, tmp_path):
    if name in SAVED:
        replay(name, tmp_path)
    else:
        PLANTED[name](tmp_path)


def test_every_rule_has_a_fault():
    failing = {rule for group in GROUPS for name in group.split() for rule in FAULTS[name].fails}
    read = {name for name, rule in RULES.items() if rule.audit}
    assert failing == read


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_applies(name, tmp_path):
    write_trainer(tmp_path, FAULTS[name].trainer, FAULTS[name].edits)
    compile((tmp_path / "train.py").read_text(), name, "exec")
