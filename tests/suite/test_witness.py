"""The probe envs, and what they write down."""

import pickle

import gymnasium as gym
import numpy as np
import pytest

from minirl.testing import probes
from minirl.testing.checks import all_checks
from minirl.testing.mdp import Mdp, cut, finish, go
from minirl.testing.witness import ILLEGAL, NO_RESET, OUTSIDE_SPACE, Journal, Witnessed

DOOR = Mdp({"A": [go("B", 1)], "B": [finish(2, action=1)]}, starts=["A"])
PROBES = {check.name: check.values.probe for check in all_checks() if check.values}
PROBES |= {kind.__name__: kind for kind in probes.OneState.__subclasses__()}


@pytest.mark.parametrize("name", PROBES)
def test_probes_survive_pickling_and_keep_to_their_spaces(name, tmp_path):
    """Gymnasium's own checker would not do: it forbids a time limit of one step, for instance."""
    masked = isinstance(PROBES[name]().action_space, gym.spaces.Discrete)
    env = pickle.loads(pickle.dumps(Witnessed(PROBES[name], tmp_path, masked)))()
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    for _ in range(50):
        assert observation in env.observation_space
        action = env.action_space.sample(observation["action_mask"] if masked else None)
        observation, reward, terminated, truncated, _ = env.step(action)
        assert list(map(type, (reward, terminated, truncated))) == [float, bool, bool]
        assert observation in env.observation_space
        if terminated or truncated:
            observation, _ = env.reset()
    assert [step.offence for step in Journal.read(tmp_path).steps] == [None] * 50


def test_bad_actions_are_noted_and_the_episode_goes_on(tmp_path):
    env = Witnessed(DOOR, tmp_path, masked=True)()
    env.reset(seed=0)
    rewards = [env.step(action)[1] for action in (7, 0, 0, 1.0)]
    assert rewards == [1, 2, 1, 2]
    offences = [step.offence for step in Journal.read(tmp_path).steps]
    assert offences == [OUTSIDE_SPACE, ILLEGAL, NO_RESET, OUTSIDE_SPACE]


def test_the_mask_is_the_same_in_all_three_places(tmp_path):
    env = Witnessed(DOOR, tmp_path, masked=True)()
    env.reset(seed=0)
    observation, *_, info = env.step(0)
    assert observation in env.observation_space
    for mask in (observation["action_mask"], info["action_mask"], env.action_masks()):
        assert list(mask) == [0, 1, 0]


def test_each_part_of_a_masked_multi_discrete_action_gets_an_illegal_choice(tmp_path):
    space = gym.spaces.MultiDiscrete([2, 3])
    grid = Mdp({"A": [go("A")]}, starts=["A"], actions=6, action_space=space)
    env = Witnessed(grid, tmp_path, masked=True)()
    assert list(env.reset(seed=0)[0]["action_mask"]) == [1, 1, 0, 1, 1, 1, 0]
    for action in [1, 2], [2, 0], [0, 3], [0, 4]:
        env.step(np.array(action))
    offences = [step.offence for step in Journal.read(tmp_path).steps]
    assert offences == [None, ILLEGAL, ILLEGAL, OUTSIDE_SPACE]


def test_copies_in_other_processes_keep_their_own_journals(tmp_path):
    make_env = Witnessed(probes.Wages, tmp_path, masked=False)
    envs = gym.vector.AsyncVectorEnv([make_env] * 2, context="spawn")
    envs.reset(seed=0)
    envs.step(np.zeros(2, int))
    journal = Journal.read(tmp_path)  # before the envs close: nothing may wait in a buffer
    envs.close()
    rewards = [[step.reward for step in copy] for copy in journal.copies]
    assert rewards == [[probes.Wages.LOW], [probes.Wages.HIGH]]


def test_half_a_line_from_a_killed_process_is_left_out(tmp_path):
    env = Witnessed(DOOR, tmp_path, masked=False)()
    env.reset(seed=0)
    env.step(0)
    env.file.write(b'["B", 1, 2.')
    assert len(Journal.read(tmp_path).steps) == 1


def test_the_env_plays_moves_with_the_chances_that_the_solver_assumes():
    env = Mdp({"A": [finish(1), *[cut("A")] * 3], "B": [finish(0)]}, starts=["A", "A", "B"])()
    env.reset(seed=0)
    outcomes = [(env.reset()[1]["state"], env.step(0)[1]) for _ in range(6000)]
    shares = [outcomes.count(outcome) / 6000 for outcome in [("A", 1), ("A", 0), ("B", 0)]]
    assert shares == pytest.approx([1 / 6, 1 / 2, 1 / 3], abs=0.02)
