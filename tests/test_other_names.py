"""A setting that is given by another library's name gets an error with ours, by every door."""

import dataclasses
import inspect
from functools import partial

import pytest
import stable_baselines3 as sb3

import minirl
from minirl.atari import Atari
from minirl.cli import main
from minirl.core.other_names import NOTES, OTHER_NAMES, TRAIN_ARGUMENTS
from minirl.errors import SettingsError
from tests.helpers import ALGORITHMS, small, train

NO_ANSWER = "none that is known to mean the same"
# The settings that the manual names: theirs, then the algorithms and what the error must name.
MANUAL = {
    "env_config": (ALGORITHMS, "env_kwargs"),
    "features_extractor_class": (ALGORITHMS, "encoder"),
    "use_lstm": (ALGORITHMS, "recurrent"),
    "evaluation_interval": (ALGORITHMS, "eval_every_steps"),
    "num_to_keep": (ALGORITHMS, "keep_checkpoints"),
    "reset_num_timesteps": (ALGORITHMS, "resume"),
    "train_batch_size": (["ppo"], "num_envs * rollout_length"),
    "batch_size": (ALGORITHMS, "minibatch_size"),
    "training_intensity": (["dqn"], "minibatch_size / training_intensity"),
    "clip_range_vf": (["ppo"], "value_clip"),
    "vf_clip_param": (["ppo"], "value_clip"),
}


def fields(kind):
    return {field.name for field in dataclasses.fields(kind)}


def answers(known):
    """For each of their names, what the tables say to a class whose settings are `known`."""
    found = {}
    for ours in known & OTHER_NAMES.keys():
        found |= dict.fromkeys(OTHER_NAMES[ours].split(), f"the nearest is '{ours}'")
    for theirs, needed, note in NOTES:
        if needed in known:
            found = dict.fromkeys(theirs.split(), note) | found
    return {name: answer for name, answer in found.items() if name not in known}


def refusal(call, names):
    with pytest.raises(SettingsError) as caught:
        call(**dict.fromkeys(names, 1))
    return str(caught.value)


def line_about(name, error):
    [line] = [line for line in error.splitlines() if f"no setting '{name}'" in line]
    return line


@pytest.fixture(params=["config", "train", "resume", "flags", "file"])
def door(request, tmp_path, capsys):
    """Gives the names to an algorithm in one way, and returns the error."""

    def command(algorithm, *words):
        assert main(["train", algorithm, "--env=CartPole-v1", "--steps=1", *words]) == 2
        return capsys.readouterr().err

    def give(algorithm, names):
        match request.param:
            case "config":
                return refusal(type(small(algorithm)), names)
            case "train":  # without `steps`, as from someone who calls that total_timesteps
                return refusal(partial(minirl.train, small(algorithm), "CartPole-v1"), names)
            case "resume":
                train(small(algorithm), "CartPole-v1", 1, out=tmp_path)
                return refusal(partial(minirl.resume, tmp_path), names)
            case "flags":
                return command(algorithm, *(w for name in names for w in (f"--{name}", "1")))
            case "file":
                (tmp_path / "s.toml").write_text("".join(f"{name} = 1\n" for name in names))
                return command(algorithm, f"--config={tmp_path / 's.toml'}")

    return give


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_name_gets_ours(algorithm, door):
    expected = answers(fields(small(algorithm)) | set(TRAIN_ARGUMENTS))
    error = door(algorithm, expected)
    for name, answer in expected.items():
        assert answer in line_about(name, error)
    for name, (algorithms, ours) in MANUAL.items():
        assert algorithm not in algorithms or ours in line_about(name, error)


def test_each_name_of_an_atari_option_gets_ours():
    expected = answers(fields(Atari))
    error = refusal(lambda **given: train(small("ppo"), "ALE/Pong-v5", env_kwargs=given), expected)
    for name, answer in expected.items():
        assert answer in line_about(name, error)


def test_the_tables_name_only_settings_that_exist():
    assert ("config", *TRAIN_ARGUMENTS) == tuple(inspect.signature(minirl.train).parameters)
    ours = set(TRAIN_ARGUMENTS).union(*map(fields, (minirl.PPO, minirl.APPO, minirl.DQN, Atari)))
    assert {*OTHER_NAMES, *(needed for _, needed, _ in NOTES)} <= ours


@pytest.mark.parametrize(
    ("algorithm", "without_counterpart"),
    [
        ("ppo", {"use_sde", "sde_sample_freq", "rollout_buffer_class", "rollout_buffer_kwargs"}),
        ("dqn", {"optimize_memory_usage"}),
    ],
)
def test_sb3s_own_arguments_are_covered(algorithm, without_counterpart):
    theirs, ours = getattr(sb3, algorithm.upper()), type(small(algorithm))
    names = {*inspect.signature(theirs).parameters, *inspect.signature(theirs.learn).parameters}
    names -= {"self", "_init_setup_model", "stats_window_size", *fields(ours)}
    error = refusal(ours, names)
    assert {name for name in names if NO_ANSWER in line_about(name, error)} == without_counterpart


@pytest.mark.parametrize(
    ("call", "name", "message"),
    [
        (minirl.PPO, "seed", "give it to minirl.train"),
        (minirl.PPO, "total_timesteps", "'steps' (give that to minirl.train)"),
        (partial(train, minirl.PPO(), "CartPole-v1"), "lr", "give it to the config"),
        (partial(train, minirl.PPO(), "CartPole-v1"), "n_epochs", "(give that to the config)"),
        (minirl.DQN, "n_steps", "the nearest is 'n_step'"),
        (minirl.PPO, "n_steps", "the nearest is 'rollout_length'"),
        (minirl.PPO, "rolout_length", "the nearest is 'rollout_length'"),
        (minirl.PPO, "vf_coef", "the nearest is 'value_coef'"),
        (minirl.DQN, "vf_coef", NO_ANSWER),
        (minirl.PPO, "learning_starts", NO_ANSWER),
    ],
)
def test_only_what_means_the_same_is_suggested_with_where_it_goes(call, name, message):
    assert message in refusal(call, [name])


def test_rllibs_table_for_a_model_is_not_taken_for_a_module(tmp_path, capsys):
    with pytest.raises(SettingsError, match="no table of settings: hidden_sizes"):
        train(small("ppo"), "CartPole-v1", model={"use_lstm": True})
    (tmp_path / "s.toml").write_text('env = "CartPole-v1"\nsteps = 1\n[model]\nuse_lstm = true')
    assert main(["train", "ppo", f"--config={tmp_path / 's.toml'}"]) == 2
    assert "no table of settings: hidden_sizes" in capsys.readouterr().err
