"""Symptom: a saved recurrent policy, played in a new process, raises a `NoneType` error from deep
inside the network, because nobody passed it a state.

The quiet form of the same fault is one state for all agents, so that each overwrites the others'.
"""

import json
import subprocess
import sys

import numpy as np
import pytest

import minirl

PLAY_TOGETHER = """
import json, sys
import minirl

player = minirl.Player(minirl.load(sys.argv[1]))
actions = [player.act_many(observations) for observations in json.load(sys.stdin)]
print(json.dumps([{agent: a.item() for agent, a in step.items()} for step in actions]))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("recurrent") / "policy.pt"
    config = minirl.PPO(recurrent=True, num_envs=2, rollout_length=32)
    minirl.train(config, "Pendulum-v1", steps=128).save(path)
    return path


def play_alone(policy, observations):
    state, actions = policy.initial_state(), []
    for obs in observations:
        action, state = policy.act(obs, state)
        actions.append(action.item())
    return actions


def test_each_agent_acts_as_it_would_alone(saved):
    rng, agents = np.random.default_rng(0), ["red", "green", "blue"]
    steps = [{agent: rng.uniform(-1, 1, 3).tolist() for agent in agents} for _ in range(6)]
    command = [sys.executable, "-c", PLAY_TOGETHER, str(saved)]
    together = json.loads(subprocess.check_output(command, input=json.dumps(steps), text=True))

    policy = minirl.load(saved)
    for agent in agents:
        alone = play_alone(policy, [step[agent] for step in steps])
        assert [step[agent] for step in together] == pytest.approx(alone, abs=1e-6)
        [without_memory] = play_alone(policy, [steps[-1][agent]])
        assert abs(alone[-1] - without_memory) > 1e-5  # or shared memory would not have shown


def test_acting_without_a_state_says_what_to_pass(saved):
    with pytest.raises(minirl.MinirlError, match=r"policy\.initial_state\(\).*minirl\.Player"):
        minirl.load(saved).act(np.zeros(3))
