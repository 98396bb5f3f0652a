"""Runs that are interrupted or killed. nightly/test_kills.py kills many more."""

import os
import random
import signal
import sys

import pytest

import minirl
from nightly.kills import kill_at_random, saved_steps
from tests.helpers import Wander, same_weights, small, train

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def test_kill_9_leaves_a_run_that_loads_and_resumes(tmp_path):
    rng = random.Random(0)
    for _ in range(2):
        kill_at_random("dqn", tmp_path / "run", rng)
    assert saved_steps(tmp_path / "run") > 0


def test_ctrl_c_saves_between_two_periodic_checkpoints_and_hands_over_the_policy(tmp_path):
    handler = signal.getsignal(signal.SIGINT)

    def press_ctrl_c(run):
        if run.steps > 100:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(minirl.Interrupted) as caught:
        train(small("ppo"), Wander, 10**9, out=tmp_path, callback=press_ctrl_c)
    assert 100 < saved_steps(tmp_path) <= 132
    assert same_weights(caught.value.policy, minirl.load(tmp_path))
    assert signal.getsignal(signal.SIGINT) is handler
