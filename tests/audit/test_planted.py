"""Every rule fails on a planted fault, and prints the formula that the fault has.

Faults are planted several at a time, which is quick, and shows that one does not hide another. The
nightly plants each of them alone.
"""

import pytest

from minirl.audit.findings import Diagnosis
from minirl.audit.judges import faults
from minirl.audit.rules import RULES
from nightly.audit.planted import FAULTS, assert_caught, write_trainer
from tests.helpers import skip_without_fork

TOGETHER = [
    "time-limit-as-termination rollout-end-as-termination entropy-sign no-zero-grad "
    "clip-without-min value-clip-with-min dropout-in-policy layer-not-optimized",
    "bootstrap-past-termination advantages-per-env kl-rewarded drawn-with-replacement "
    "value-loss-maximised",
    "clipped-action-scored advantage-sign ratio-against-itself clip-before-backward reward-negated",
    "reset-row-trained softmax-twice",
    "own-sum-runs-on",
    "clip-before-unscale",
    "q-time-limit-as-termination networks-swapped polyak-swapped weights-inverted plays-the-worst",
    "n-step-one-discount dueling-over-batch priorities-inverted buffer-stops-filling",
    "q-target-attached",
    "loss-without-mask memory-never-reset padding-trained",
    "explores-among-all bootstrap-without-mask sequence-weights-unused",
    "exploration-repaired burn-in-outputs-trained",
    "weights-upside-down",
    "advantage-past-termination",
    "mean-of-means seeds-overlap",
    "bias-not-reduced",
]


@pytest.mark.parametrize("names", TOGETHER, ids=lambda names: names.split()[0])
def test_planted_faults_are_named(names, tmp_path):
    skip_without_fork(FAULTS[names.split()[0]].trainer)
    assert_caught(tmp_path, names.split())


def test_every_rule_has_a_fault():
    failing = {rule for names in TOGETHER for name in names.split() for rule in FAULTS[name].fails}
    assert failing == set(RULES) - {"algorithm"}  # which is read or unread, and never fails


def test_every_diagnosis_has_a_fault():
    named = {diagnosis for fault in FAULTS.values() for diagnosis, _ in fault.fails.values()}
    assert named >= {one.name for one in vars(faults).values() if isinstance(one, Diagnosis)}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_applies(name, tmp_path):
    write_trainer(tmp_path, FAULTS[name].trainer, FAULTS[name].edits)
    compile((tmp_path / "train.py").read_text(), name, "exec")
