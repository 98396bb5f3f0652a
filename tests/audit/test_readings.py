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
CLIP_BY_HAND = """norm = sum(p.grad.square().sum() for p in agent.parameters()).sqrt()
    for p in agent.parameters():
        p.grad *= min(1, 1000 / norm)"""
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


def test_a_setting_that_did_not_show_is_unread_and_one_that_did_may_fail(tmp_path):
    """The script has all three limits, each too wide to be reached."""
    limits = [
        ("nn.utils.clip_grad_norm_(agent.parameters(), 0.5)", CLIP_BY_HAND),
        ("(values - old_values).clamp(-0.3, 0.3)", "(values - old_values).clamp(-50, 50)"),
        ("    clipped = ", "    if -ratio.log().mean() > 9:\n        return\n    clipped = "),
    ]
    write_trainer(tmp_path, "vector_ppo", limits)
    unseen = ["max_grad_norm=1000", "value_clip=50", "kl_stop=9"]
    refuted = ["max_grad_norm=0.001", "value_clip=0.2", "loss=huber"]
    report = audit(tmp_path, options=["--expect", *unseen, *refuted])
    verdicts = [r["verdict"] for r in report["results"] if r["rule"].startswith("expect_")]
    assert verdicts == ["unread"] * 3 + ["fail"] * 3, report["text"]


@pytest.mark.parametrize(
    ("edit", "unread"),
    [
        # With the real env's long episodes, this script would reach its refreshes.
        ("if ended and step > 3500:\n            break\n        if step % 5000 == 0:", "refresh"),
        ("if ended and (episodes := locals().get('episodes', 0) + 1) % 10 == 0:", "period"),
    ],
)
def test_what_depends_on_the_length_of_real_episodes_is_unread(edit, unread, tmp_path):
    write_trainer(tmp_path, "rainbow_dqn", [("if step % PERIOD == 0:", edit)])
    report = audit(tmp_path, options=["--expect", "target_period=5000"])
    verdicts = {r["rule"]: r["verdict"] for r in report["results"] if "target_" in r["rule"]}
    refresh = "unread" if unread == "refresh" else "pass"
    assert verdicts == {"target_refresh": refresh, "expect_target_period": "unread"}


def test_a_priority_of_another_form_is_not_read_as_r2d2s(tmp_path):
    mixed = "MIX * sizes.amax(1) + (1 - MIX) * sizes.sum(1) / counts"
    write_trainer(tmp_path, "sequence_dqn", [(mixed, "sizes.square().sum(1).sqrt()")])
    settings = audit(tmp_path)["settings"]
    assert (settings["prioritized"], settings["priority_mix"]) == (True, "unread")


def test_a_lag_that_the_audit_made_is_not_the_scripts(tmp_path):
    """The objective is SPO's, and the clip is only for a statistic."""
    objective = "(ratio * advantages - advantages.abs() / (2 * CLIP) * (ratio - 1) ** 2)"
    edits = [
        ("torch.min(ratio * advantages, clipped * advantages)", objective),
        ("ratio.clamp(1 - CLIP", "ratio.detach().clamp(1 - CLIP"),
    ]
    write_trainer(tmp_path, "vector_ppo", edits)
    verdicts = {r["rule"]: r["verdict"] for r in audit(tmp_path)["results"]}
    assert verdicts["first_ratio"] == "unread"
