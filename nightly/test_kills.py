"""Fifty kills at random moments. After each, the run must load, and the next one resumes it."""

import random

import pytest

from nightly.kills import kill_at_random, saved_steps

KILLS = {"ppo": 16, "dqn": 16, "appo": 8, "dqn-2-learners": 10}


@pytest.mark.parametrize("shape", KILLS)
def test_kills(shape, smoke, note, tmp_path):
    rng, kills = random.Random(0), 1 if smoke else KILLS[shape]
    for _ in range(kills):
        before = saved_steps(tmp_path / "run")
        kill_at_random(shape, tmp_path / "run", rng)
        assert saved_steps(tmp_path / "run") > before
    note(kills=kills)
