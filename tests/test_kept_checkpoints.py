"""Earlier checkpoints and the best one: keeping them, picking one, and starting from one."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import minirl
from minirl.cli import main
from minirl.errors import CheckpointError, SettingsError
from minirl.store.runfiles import read_metrics, read_settings
from tests.helpers import ALGORITHMS, Wander, same_weights, small, train, weights

STEPS = 16  # of an iteration: 4 envs for 8 rows, of which every second is a reset


class Pays(gymnasium.Env):
    """Episodes of one step, which pay whatever the class says."""

    observation_space, action_space, wage = Box(0, 1, (1,)), Discrete(2), 0.0

    def reset(self, *, seed=None, options=None):
        return np.ones(1), {}

    def step(self, action):
        return np.ones(1), Pays.wage, True, False, {}


@pytest.mark.parametrize(("keep", "kept"), [(None, []), (2, [4, 5]), ("all", [1, 2, 3, 4, 5])])
def test_the_last_ones_are_kept_with_their_own_weights(keep, kept, tmp_path):
    seen = {}
    config = small("ppo", checkpoint_every_steps=1, keep_checkpoints=keep)
    note = lambda run: seen.update({run.steps: weights(run)})  # noqa: E731
    train(config, Pays, 5 * STEPS, out=tmp_path, callback=note)
    assert list(minirl.checkpoints(tmp_path)) == [STEPS * i for i in kept]
    for steps, file in minirl.checkpoints(tmp_path).items():
        assert weights(minirl.load(tmp_path, checkpoint=steps)).equal(seen[steps])
        assert weights(minirl.load(file)).equal(seen[steps])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_best_is_the_first_highest_evaluation_across_a_resume(algorithm, tmp_path, monkeypatch):
    wages, seen = [-5, -1, -3, -2, -1, -4], {}

    def pay(run):
        monkeypatch.setattr(Pays, "wage", wages[run.iteration - 1])
        seen[run.iteration] = weights(run)

    at_once = {"learning_starts": 8, "n_step": 1} if algorithm == "dqn" else {}
    config = small(algorithm, eval_every_steps=1, **at_once)
    train(config, Pays, 3 * STEPS, out=tmp_path, callback=pay)
    minirl.resume(tmp_path, env=Pays, steps=6 * STEPS, callback=pay)
    assert [line["eval_return"] for line in read_metrics(tmp_path)] == wages
    assert weights(minirl.load(tmp_path, checkpoint="best")).equal(seen[2])
    assert not seen[2].equal(seen[5])


def test_another_evaluation_sets_the_old_best_aside(tmp_path, capsys):
    train(small("ppo", eval_every_steps=1), Pays, STEPS, out=tmp_path)
    old = minirl.load(tmp_path, checkpoint="best")
    with pytest.warns(minirl.MinirlWarning, match="eval_greedy from True to False"):
        new = minirl.resume(tmp_path, env=Pays, steps=2 * STEPS, eval_greedy=False)
    assert "set-aside-1" in capsys.readouterr().err
    assert same_weights(minirl.load(tmp_path / "kept/set-aside-1/best.pt"), old)
    assert same_weights(minirl.load(tmp_path, checkpoint="best"), new)


def test_resuming_from_an_earlier_one_loses_nothing(tmp_path, capsys):
    flags = "--env=CartPole-v1 --rollout-length=8 --checkpoint-every-steps=1 --log-every-steps=1"
    out = f"--out={tmp_path}"
    assert main(["train", "ppo", *flags.split(), "--keep-checkpoints=all", "--steps=250", out]) == 0
    first, *later = minirl.checkpoints(tmp_path)
    last, earliest = minirl.load(tmp_path), minirl.load(tmp_path, checkpoint=first)

    back = f"--checkpoint={first}", f"--steps={first + 1}", "--lr=0"
    assert main(["train", "--resume", out, *back]) == 0
    assert same_weights(minirl.load(tmp_path), earliest)
    assert [line["updates"] for line in read_metrics(tmp_path)] == [4, 8]
    aside = tmp_path / "kept/set-aside-1"
    assert str(aside) in capsys.readouterr().err
    assert same_weights(minirl.load(aside), last)
    assert {file.name for file in aside.glob("step-*")} == {f"step-{n}.pt" for n in later}

    assert main(["eval", str(tmp_path), f"--checkpoint={first}", "--episodes=3"]) == 0
    expected = minirl.evaluate(earliest, "CartPole-v1", 3).mean_return
    assert json.loads(capsys.readouterr().out)["mean_return"] == expected


def test_one_learner_can_ask_for_a_save(tmp_path):
    def save(run):
        if run.learners.rank == 1 and run.iteration == 2:
            run.save()

    train(small("ppo"), Pays, 6 * STEPS, learners=2, out=tmp_path, callback=save)
    assert list(minirl.checkpoints(tmp_path)) == [4 * STEPS]


@pytest.mark.parametrize(
    ("which", "message"),
    [("best", "takes eval_every_steps"), (7, f"It has kept {STEPS}"), ("bets", "last, best or")],
)
def test_a_missing_one_is_explained(which, message, tmp_path):
    train(small("ppo", keep_checkpoints=1), Pays, STEPS, out=tmp_path)
    with pytest.raises((CheckpointError, SettingsError), match=message):
        minirl.load(tmp_path, checkpoint=which)


def test_saving_needs_a_folder():
    with pytest.raises(SettingsError, match="nowhere to write"):
        train(small("ppo"), Pays, callback=lambda run: run.save())
    with pytest.raises(SettingsError, match="keep_checkpoints has no effect without out"):
        train(small("ppo", keep_checkpoints=2), Pays)


@pytest.mark.parametrize(("source", "algorithm"), [("ppo", "ppo"), ("ppo", "appo"), ("dqn", "dqn")])
def test_a_new_run_starts_from_a_policy(source, algorithm, tmp_path):
    same_units = {"normalize_rewards": False}
    start = train(small(source, **same_units), Wander, out=tmp_path / "old")
    seen = []

    def note(run):
        seen.append((run.iteration, run.kept.get("target", run.network)))

    for name, given in {"path": tmp_path / "old", "policy": start}.items():
        config, out = small(algorithm, lr=0, **same_units), tmp_path / name
        assert same_weights(
            train(config, Wander, 1, start_from=given, out=out, callback=note), start
        )
        assert "start_from" in read_settings(out / "settings.toml")
    assert [(i, same_weights(target, start)) for i, target in seen] == [(1, True)] * 2


def test_a_start_that_does_not_fit_is_refused():
    start = train(small("ppo"), Wander, steps=1)
    with pytest.raises(SettingsError, match="DQN has Q-values"):
        train(small("dqn"), Wander, start_from=start)
    with pytest.raises(SettingsError, match="hidden_sizes"):
        train(small("ppo", hidden_sizes=(9,)), Wander, start_from=start)
