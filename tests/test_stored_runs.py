"""Runs that an earlier release stored open, act and resume as that release had them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import minirl
from minirl.store import checkpoint
from minirl.store.runfiles import read_metrics, read_settings
from tests import helpers
from tests.stored_runs import GAME, RESUMED_STEPS, RUNS, answers, train

FIXTURES = Path(__file__).parent / "fixtures"
LEARNED_WRONGLY = "dropout", "prime_rollout"  # their weights mean the same, and they now learn
pytestmark = pytest.mark.filterwarnings("error::minirl.MinirlWarning")


def stored(name, tmp_path):
    out = shutil.copytree(FIXTURES / "release2" / name, tmp_path / "run")
    return out, json.loads((out / "expected.json").read_text())


def assert_answers(name, policy, expected):
    np.testing.assert_allclose(answers(name, policy), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_it_acts_as_it_did_and_again_once_it_is_saved_anew(name, tmp_path):
    (out, expected), own = stored(name, tmp_path), RUNS[name][2]
    assert_answers(name, policy := minirl.load(out, **own), expected["stored"])
    policy.save(tmp_path / "policy.pt")
    assert_answers(name, minirl.load(tmp_path / "policy.pt", **own), expected["stored"])


@pytest.mark.parametrize("name", [name for name in RUNS if name not in LEARNED_WRONGLY])
def test_it_resumes_as_it_did(name, tmp_path):
    out, expected = stored(name, tmp_path)
    assert_answers(name, train(name, RESUMED_STEPS, out=out, resume=True), expected["resumed"])
    assert_answers(name, minirl.load(out, **RUNS[name][2]), expected["resumed"])
    if name == "atari_mode":
        assert minirl.resume(out, steps=150, progress=False).spec.plays_the_id is False
        assert minirl.evaluate(minirl.load(out), GAME, 1).lengths == [10]  # the id's own limit


@pytest.mark.parametrize("name", LEARNED_WRONGLY)
def test_one_that_learned_wrongly_resumes_from_the_same_policy(name, tmp_path):
    (out, _), (_, env, own) = stored(name, tmp_path), RUNS[name]
    before = minirl.load(out, **own)
    with pytest.warns(minirl.MinirlWarning, match="lr from"):
        policy = minirl.resume(out, env=env, **own, steps=RESUMED_STEPS, lr=0, progress=False)
    assert helpers.same_weights(policy, before)
    assert read_metrics(out)[-1]["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", ["box", "masked_dueling", "float_image"])
def test_a_new_run_starts_from_it(name, tmp_path):
    (out, expected), (config, env, _) = stored(name, tmp_path), RUNS[name]
    frozen = type(config)(**config.to_dict() | {"lr": 0})
    policy = helpers.train(frozen, env, 1, start_from=out)
    old = minirl.load(out).network  # the reward scale and the exploration keep moving
    policy.network.reward_scale = old.reward_scale
    policy.network.epsilon = getattr(old, "epsilon", None)
    assert_answers(name, policy, expected["stored"])


def test_a_default_that_has_moved_does_not_change_a_resumed_run(tmp_path):
    out = shutil.copytree(FIXTURES / "format1" / "dqn", tmp_path / "run")
    before = read_settings(out / "settings.toml")
    assert before["loss"] == "huber" != minirl.DQN().loss
    for steps in (400, 500):
        helpers.train(minirl.DQN(), "CartPole-v1", steps, out=out, resume=True)
        assert (before | {"steps": steps}).items() <= read_settings(out / "settings.toml").items()
    with pytest.warns(minirl.MinirlWarning, match="loss from huber to squared"):
        helpers.train(minirl.DQN(loss="squared"), "CartPole-v1", 600, out=out, resume=True)
    assert read_settings(out / "settings.toml")["loss"] == "squared"


def test_a_run_of_a_copy_of_the_released_dqn_file_opens_without_it(tmp_path):
    """The release noted this fingerprint of an unchanged QNetwork, on Python 3.11."""
    out, expected = stored("masked_dueling", tmp_path)
    content = checkpoint.read(out / "checkpoint.pt")
    content["policy"]["own_class"] = {"name": "QNetwork", "fingerprint": "bb6942724fd2b0bf"}
    checkpoint.write(out / "checkpoint.pt", content)
    assert_answers("masked_dueling", minirl.load(out), expected["stored"])
