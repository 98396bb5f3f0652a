"""Evaluating a policy, during a run and after it, and seeing it play."""

import json
import os

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from imageio_ffmpeg import read_frames

import minirl
from minirl.cli import main
from minirl.errors import EnvError, SettingsError
from minirl.store.runfiles import read_metrics
from tests.helpers import ALGORITHMS, Wander, small, train

pytestmark = pytest.mark.filterwarnings("error::minirl.MinirlWarning")


class Lasts(gymnasium.Env):
    """Pays `wage` and the action at each step. Its picture gets brighter as time passes."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, length=3, wage=0, bonus=0, render_mode=None):
        self.length, self.wage, self.bonus, self.render_mode = length, wage, bonus, render_mode

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1), {"time": -1}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "process": os.getpid() % 2**16}
        info |= {"is_success": np.True_} if self.time == 2 else {}
        return np.ones(1), self.wage + self.bonus * action, self.time == self.length, False, info

    def render(self):
        return np.full((32, 48, 3), 60 * self.time, np.uint8)


@pytest.fixture(scope="module")
def policy():
    return train(small("ppo", lr=0), Lasts, steps=1)


def last_line(out, config, env=Lasts, **options):
    train(config, env, 60, out=out, **options)
    return read_metrics(out)[-1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 3 * 2),
        ({"eval_env_kwargs": {"length": 5}}, 5 * 2),
        ({"eval_env": Lasts}, 0),
        ({"eval_env": Lasts, "eval_env_kwargs": {"wage": 7}}, 3 * 7),
    ],
)
def test_evaluation_has_its_own_env(options, expected, tmp_path):
    config = small("ppo", eval_every_steps=1)
    line = last_line(tmp_path, config, env_kwargs={"wage": 2}, **options)
    assert (line["mean_return"], line["eval_return"]) == (3 * 2, expected)


def test_an_evaluation_env_must_fit_and_be_used():
    with pytest.raises(SettingsError, match="the evaluation's env does not fit"):
        train(small("ppo", eval_every_steps=1), Lasts, eval_env=Wander)
    with pytest.raises(SettingsError, match="no effect without eval_every_steps"):
        train(small("ppo"), Lasts, eval_env=Lasts)


@pytest.mark.parametrize("greedy", [True, False])
def test_evaluation_can_sample(greedy, tmp_path):
    config = small("ppo", lr=0, eval_every_steps=60, eval_greedy=greedy)
    share = last_line(tmp_path, config, env_kwargs={"length": 100, "bonus": 0.01})["eval_return"]
    # The first policy is even, and 1,000 draws have a deviation of 0.016.
    assert abs(share - 0.5) == pytest.approx(0.5 if greedy else 0, abs=0.06)


def test_evaluation_uses_env_workers(policy, tmp_path):
    here = os.getpid() % 2**16
    config = small("ppo", eval_every_steps=1, eval_episodes=1, env_workers=1, info_keys=["process"])
    last_line(tmp_path, config)
    [worker] = {line["eval_info/process"] for line in read_metrics(tmp_path)}
    assert worker != here
    result = minirl.evaluate(policy, Lasts, 4, env_workers=2, info_keys=["process"])
    assert len(set(result.info["process"]) - {here}) == 2


def test_an_endless_episode_is_cut_and_the_run_goes_on(policy, tmp_path):
    config, endless = small("ppo", eval_every_steps=1, eval_max_steps=9), {"length": 0, "wage": 1}
    with pytest.warns(minirl.MinirlWarning, match="10 of 10 .* cut after 9 steps") as warned:
        line = last_line(tmp_path, config, eval_env_kwargs=endless)
    assert (len(warned), line["eval_cut"], line["eval_return"]) == (1, 10, 9)
    assert line["steps"] >= 60
    with pytest.warns(minirl.MinirlWarning, match="Change max_steps"):
        assert minirl.evaluate(policy, Lasts, 2, max_steps=2).cut == [True, True]
    assert minirl.evaluate(policy, Lasts, 2, max_steps=3).cut == [False, False]


@pytest.mark.parametrize("mode", [None, *AutoresetMode], ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_episodes_last_info_is_logged_and_evaluated(algorithm, mode, tmp_path):
    env = (lambda: SyncVectorEnv([Lasts] * 4, autoreset_mode=mode)) if mode else Lasts
    config = small(algorithm, eval_every_steps=1, info_keys=["time", "is_success"])
    line = last_line(tmp_path, config, env)
    assert [line[f"{kind}/time"] for kind in ("info", "eval_info")] == [3, 3]
    assert [line[f"{kind}/is_success"] for kind in ("info", "eval_info")] == [1, 1]


def test_an_info_key_that_never_comes_is_reported(policy):
    with pytest.warns(minirl.MinirlWarning, match="no episode has had 'sucess'"):
        train(small("ppo", info_keys=["sucess"]), Lasts)
    with pytest.warns(minirl.MinirlWarning, match="no episode has had 'sucess'"):
        minirl.evaluate(policy, Lasts, info_keys=["sucess"])


def frames_of(video):
    facts, *frames = read_frames(video)
    return np.frombuffer(b"".join(frames), np.uint8).reshape(-1, *facts["size"][::-1], 3)


def test_a_video_has_every_frame_of_every_episode(policy, tmp_path, capsys):
    policy.save(tmp_path / "policy.pt")
    video = tmp_path / "new folder" / "a.mp4"
    flags = f"--env={__name__}:Lasts", f"--video={video}", "--episodes=2"
    assert main(["eval", str(tmp_path / "policy.pt"), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 2
    assert frames_of(video).mean((1, 2, 3)) == pytest.approx([0, 60, 120, 180] * 2, abs=5)


def test_an_atari_video_is_in_colour_and_changes_no_score(tmp_path):
    config, short = small("ppo", num_envs=1, conv_layers=[(2, 8, 8)]), {"max_frames": 400}
    policy = train(config, "ALE/Pong-v5", 1, env_kwargs=short)
    seen = minirl.evaluate(policy, "ALE/Pong-v5", 1, video=tmp_path / "a.mp4")
    assert seen == minirl.evaluate(policy, "ALE/Pong-v5", 1)
    frames = frames_of(tmp_path / "a.mp4")
    assert frames.shape == (seen.lengths[0] + 1, 210, 160, 3)
    assert frames[-1, 100, 40] == pytest.approx([144, 72, 17], abs=8)  # the brown of the court


def test_rendering_draws_each_frame_in_a_window(policy, monkeypatch):
    import pygame

    shown = []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    note = lambda: shown.append(pygame.display.get_surface().get_at((0, 0)).r)  # noqa: E731
    monkeypatch.setattr(pygame.display, "flip", note)
    minirl.evaluate(policy, Lasts, 1, render=True)
    assert shown == [0, 60, 120, 180]


def test_what_cannot_be_recorded_is_refused(policy, tmp_path):
    with pytest.raises(SettingsError, match=r"ends in \.mp4"):
        minirl.evaluate(policy, Lasts, video=tmp_path / "a.gif")
    blind = type("Blind", (Lasts,), {"render": lambda _: None})
    with pytest.raises(EnvError, match=r"render\(\) must return an array"):
        minirl.evaluate(policy, blind, video=tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())
