"""Symptom: masked PPO crashes while it computes values, or evaluation takes illegal actions.

It was seen with 100 actions, the mask in a dict beside five floats, four envs, an evaluation after
every iteration and a checkpoint after every fifth. The value network was handed the whole dict.
"""

import json
import math
from itertools import pairwise

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch.nn.utils import parameters_to_vector

import minirl

EPISODE_STEPS, ROLLOUT_LENGTH, ENVS = 7, 32, 4
STEPS_PER_ITERATION = ENVS * ROLLOUT_LENGTH * EPISODE_STEPS // (EPISODE_STEPS + 1)


class FewLegalActions(gymnasium.Env):
    """Pays for illegal actions, so that a policy which can take them soon will."""

    action_space = Discrete(100)
    observation_space = Dict(observations=Box(-1, 1, (5,)), action_mask=Box(0, 1, (100,)))

    def __init__(self, was_legal):
        self.was_legal = was_legal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.was_legal.append(bool(self.mask[action]))
        reward, self.time = 1 - self.mask[action], self.time + 1
        return self.observe(), reward, False, self.time == EPISODE_STEPS, {}

    def observe(self):
        self.mask = (self.np_random.permutation(100) < 10).astype(np.float32)
        floats = self.np_random.uniform(-1, 1, 5).astype(np.float32)
        return {"observations": floats, "action_mask": self.mask}


def test_it_is_evaluated_and_saved_without_one_illegal_action(tmp_path):
    was_legal, weights = [], []

    def save_every_fifth(run):
        if run.iteration % 5 == 0:
            run.save()
            weights.append(parameters_to_vector(run.network.parameters()))

    def make():
        return FewLegalActions(was_legal)

    config = minirl.PPO(
        num_envs=ENVS, rollout_length=ROLLOUT_LENGTH, eval_every_steps=1, eval_episodes=2
    )
    minirl.train(config, make, 20 * STEPS_PER_ITERATION, out=tmp_path, callback=save_every_fifth)

    saved = minirl.checkpoints(tmp_path)
    assert list(saved) == [iteration * STEPS_PER_ITERATION for iteration in (5, 10, 15, 20)]
    for steps, expected in zip(saved, weights, strict=True):
        policy = minirl.load(tmp_path, checkpoint=steps)
        assert torch.equal(parameters_to_vector(policy.network.parameters()), expected)
        minirl.evaluate(policy, make, episodes=5, greedy=False)
    assert not any(torch.equal(*pair) for pair in pairwise(weights))

    assert was_legal == [True] * (20 * STEPS_PER_ITERATION + (20 * 2 + 4 * 5) * EPISODE_STEPS)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["eval_return"] for line in lines] == [0] * 20
    assert all(math.isfinite(line["value_loss"]) for line in lines)
