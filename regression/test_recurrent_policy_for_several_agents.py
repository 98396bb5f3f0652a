"""Symptom: a saved recurrent policy, played in a new process, raises a `NoneType` error from deep
inside the network, because nobody passed it a state.

It was seen with a custom RNN as the shared policy of an RLlib-style env, and the best checkpoint.
The quiet form of the same fault is one state for all agents, so that each overwrites the others'.
"""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import minirl

AGENTS, EPISODE_STEPS = ["red", "green", "blue"], 3

PLAY = """
import json, runpy, sys
import minirl

mine = runpy.run_path(sys.argv[1])
player = minirl.Player(minirl.load(sys.argv[2], model=mine["TwoLayers"], checkpoint="best"))
env, returns = mine["Cues"](), []
for seed in range(20):
    (observations, _), terminated = env.reset(seed=seed), {"__all__": False}
    player.reset()
    while not terminated["__all__"]:
        actions = {agent: player.act(obs, agent) for agent, obs in observations.items()}
        observations, rewards, terminated, _, _ = env.step(actions)
    returns.append(rewards)
print(json.dumps(returns))
"""


class Cues:
    """Each agent sees a cue of its own at the start, and is paid for naming it at the end."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.cues, self.time = {agent: int(self.rng.integers(2)) for agent in AGENTS}, 0
        return {agent: np.float32([2 * cue - 1]) for agent, cue in self.cues.items()}, {}

    def step(self, actions):
        self.time += 1
        is_over = self.time == EPISODE_STEPS
        rewards = {agent: float(is_over and actions[agent] == self.cues[agent]) for agent in AGENTS}
        blank = {agent: np.float32([0]) for agent in AGENTS}
        return blank, rewards, {"__all__": is_over}, {"__all__": False}, {}


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower, self.upper = nn.RNNCell(1, 16), nn.GRUCell(16, 12)
        self.actor, self.critic = nn.Linear(12, 2), nn.Linear(12, 1)

    def initial_state(self, n):
        return [torch.zeros(n, 16), torch.zeros(n, 12)]

    def forward(self, obs, state):
        (lower, upper), outputs = state, []
        for step in obs:
            lower = self.lower(step, lower)
            upper = self.upper(lower, upper)
            outputs.append(upper)
        features = torch.stack(outputs)
        return self.actor(features), self.critic(features), [lower, upper]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It learns the task, and then loses it, so that only the best checkpoint can play."""

    def forget(run):
        if run.steps >= run.now.total:
            nn.init.zeros_(run.network.torso.module.actor.weight)

    out = tmp_path_factory.mktemp("recurrent")
    config = minirl.PPO(rollout_length=8, lr=0.01, eval_every_steps=1, eval_episodes=16)
    minirl.train(config, Cues, steps=4_000, model=TwoLayers, out=out, callback=forget)
    return out


@pytest.mark.xdist_group("several-agents")
def test_the_best_checkpoint_plays_each_agent_with_its_own_memory(run):
    command = [sys.executable, "-c", PLAY, __file__, str(run)]
    assert json.loads(subprocess.check_output(command)) == [dict.fromkeys(AGENTS, 1)] * 20

    last = minirl.evaluate(minirl.load(run, model=TwoLayers), Cues, episodes=64)
    assert last.lengths == [EPISODE_STEPS] * 64
    assert last.mean_agent_returns == pytest.approx(dict.fromkeys(AGENTS, 0.5), abs=0.25)


@pytest.mark.xdist_group("several-agents")
def test_acting_without_a_state_says_what_to_pass(run):
    with pytest.raises(minirl.MinirlError, match=r"policy\.initial_state\(\).*minirl\.Player"):
        minirl.load(run, model=TwoLayers).act(np.zeros(1))
