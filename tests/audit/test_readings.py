"""Correct trainers raise no alarm, and unknown algorithms are not judged. The nightly has more."""

import pytest

from tests.audit.correct import CHOICES, LIBRARIES, SB3

QUICK = [
    "reference-ppo",
    "reference-dqn",
    "sb3-a2c",
    "sb3-dqn",
    "episodic",
    "images-in-a-dict-and-several-choices",
]


@pytest.mark.parametrize("name", QUICK)
def test_the_settings_read_are_those_given(name, tmp_path):
    (LIBRARIES | CHOICES)[name].check(tmp_path)


def test_sac_is_not_judged_as_another_algorithm(tmp_path):
    given = dict(batch_size=512, policy_kwargs=dict(net_arch=[8]))
    report = SB3("SAC", "Pendulum-v1", given, {}).run(tmp_path)
    assert (report["algorithm"], report["exit_code"]) == ("unknown", 3)
    assert [result["rule"] for result in report["results"]] == ["algorithm"]
    assert "SAC" in report["text"]
