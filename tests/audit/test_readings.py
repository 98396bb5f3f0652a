"""Correct trainers raise no alarm, and unknown algorithms are not judged. The nightly has more."""

import pytest

from nightly.audit.correct import CHOICES, COMBINATIONS, LIBRARIES, SB3
from nightly.audit.planted import audit, write_trainer
from tests.helpers import skip_without_fork

QUICK = [
    "reference-ppo",
    "dqn-masked-recurrent-2learners",
    "sb3-a2c",
    "sb3-dqn",
    "episodic",
    "asynchronous",
    "images-in-a-dict-and-several-choices",
]
HANDWRITTEN_CELL = "self.cell(torch.cat([obs[:, t], state * (1 - first[:, t, None])], 1)).tanh()"


@pytest.mark.parametrize("name", QUICK)
def test_the_settings_read_are_those_given(name, tmp_path):
    correct = (LIBRARIES | CHOICES | COMBINATIONS)[name]
    skip_without_fork(getattr(correct, "trainer", None))
    correct.check(tmp_path)


def test_a_memory_that_cannot_be_followed_is_named_and_the_rest_is_read(tmp_path):
    by_hand = [
        ("nn.GRUCell(6, SIZE)", "nn.Linear(6 + SIZE, SIZE)"),
        ("self.cell(obs[:, t], state * (1 - first[:, t, None]))", HANDWRITTEN_CELL),
    ]
    write_trainer(tmp_path, "sequence_dqn", by_hand)
    report = audit(tmp_path)
    unread = {r["rule"]: r["diagnosis"] for r in report["results"] if r["verdict"] != "pass"}
    assert set(unread) == {"memory_history", "acting_memory", "bootstrap_memory"}, report["text"]
    assert "a linear layer that is fed its own results, at " in unread["memory_history"]
    assert (report["exit_code"], report["settings"]["gamma"]) == (3, 0.9)


def test_sac_is_not_judged_as_another_algorithm(tmp_path):
    given = dict(batch_size=512, policy_kwargs=dict(net_arch=[8]))
    report = SB3("SAC", "Pendulum-v1", given, {}).run(tmp_path)
    assert (report["algorithm"], report["exit_code"]) == ("unknown", 3)
    assert [result["rule"] for result in report["results"]] == ["algorithm"]
    assert "SAC" in report["text"]
