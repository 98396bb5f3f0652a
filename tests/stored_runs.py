"""Small runs for one release to store and a later one to open.

`python stored_runs.py FOLDER`, with a release on the path, writes each run and what that release
makes of it. fixtures/release2/ came from commit b56b5e0.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import minirl

STEPS, RESUMED_STEPS = 48, 120
GAME = "StoredBreakout-v0"
GAME_KWARGS = dict(game="breakout", mode=4, full_action_space=True, max_num_frames_per_episode=40)


class Noise(gymnasium.Env):
    """Shows noise, and pays the action."""

    def __init__(self, seen, acted, masked=False):
        self.seen, self.action_space, self.masked = seen, acted, masked
        self.observation_space = Dict(x=seen, action_mask=Box(0, 1, (4,))) if masked else seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        x = self.np_random.uniform(self.seen.low, self.seen.high).astype(np.float32)
        obs = {"x": x, "action_mask": self.np_random.permutation(4) < 2} if self.masked else x
        return obs, float(np.sum(action)), self.np_random.random() < 0.2, False, {}


class Gaussian(nn.Linear):
    def __init__(self):
        super().__init__(3, 5)

    def forward(self, obs):
        return super().forward(obs).split(2, -1)


def regularized():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())


VECTOR, PICTURE = Box(-1, 1, (3,)), Box(0, 255, (5, 6, 7))
BOUNDS = Box(np.float32([-3, 0.5]), np.float32([2, 30]))
SMALL = dict(num_envs=2, rollout_length=8, minibatch_size=8, threads=1)
TINY = dict(**SMALL, hidden_sizes=(4,))
CONVOLVED = dict(**TINY, conv_layers=[(2, 4, 4)])
REPLAYED = dict(learning_starts=16, capacity=200, steps_per_update=4)
MEMORY = dict(recurrent=True, recurrent_size=4, rollout_length=11)
PLAIN, MASKED = (partial(Noise, VECTOR, Discrete(4), masked) for masked in (False, True))

RUNS = {  # the config, the env, and the user's own module
    "box": (minirl.PPO(**TINY), partial(Noise, VECTOR, BOUNDS), {}),
    "box_model": (minirl.PPO(**SMALL), partial(Noise, VECTOR, BOUNDS), {"model": Gaussian}),
    "masked_dueling": (minirl.DQN(**TINY, **REPLAYED), MASKED, {}),
    "masked_encoder": (minirl.DQN(**SMALL, **REPLAYED), MASKED, {"encoder": nn.Flatten}),
    "float_image": (minirl.PPO(**CONVOLVED), partial(Noise, PICTURE, Discrete(4)), {}),
    "dropout": (minirl.PPO(**SMALL), PLAIN, {"encoder": regularized}),
    "prime_rollout": (minirl.PPO(**TINY | MEMORY), PLAIN, {}),
    "atari_mode": (minirl.PPO(**CONVOLVED), GAME, {}),
}


def train(name, steps, **options):
    config, env, own = RUNS[name]
    if env == GAME:
        options["env_kwargs"] = {"frame_size": 16, "frame_stack": 2}
        if GAME not in gymnasium.registry:
            gymnasium.register(GAME, "ale_py.env:AtariEnv", kwargs=GAME_KWARGS)
    return minirl.train(config, env, steps, device="cpu", progress=False, **own, **options)


def answers(name, policy):
    """Its actions and outputs on a few observations, in one list."""
    env, state, numbers = RUNS[name][1], policy.initial_state(), []
    env = Noise(policy.observation_space, None) if env == GAME else env()
    for seed in range(4):
        obs = env.reset(seed=seed)[0]
        obs = obs.astype(np.uint8) if policy.spec.atari else obs
        action, (outputs, state) = policy.act(obs, state)[0], policy.inspect(obs, state)
        numbers += [action, *(x for x in vars(outputs).values() if x is not None)]
    return np.hstack(numbers).tolist()


def store(name, folder):
    with tempfile.TemporaryDirectory() as out:
        expected = {"stored": answers(name, train(name, STEPS, out=out))}
        folder.mkdir(parents=True)
        for file in ("checkpoint.pt", "settings.toml"):
            shutil.copy(Path(out, file), folder)
        expected["resumed"] = answers(name, train(name, RESUMED_STEPS, out=out, resume=True))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in RUNS:
        store(name, Path(sys.argv[1], name))
