"""Trains a Stable-Baselines3 algorithm: `library.py ALGORITHM ENV SETTINGS`, the last as JSON."""

import importlib
import json
import sys

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize


class Camera(gym.Env):
    """The audit needs nothing of an env but its spaces."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 3), np.uint8), joints=spaces.Box(-1, 1, (5,))
    )
    action_space = spaces.MultiDiscrete([3, 2, 4])


class Screen(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (40, 36, 1), np.uint8), spaces.Discrete(4)


class Board(gym.Env):
    observation_space, action_space = spaces.Box(-1, 1, (7,)), spaces.Discrete(5)

    def action_masks(self):
        """The audit answers in its place."""


class Panel(Board):
    action_space = spaces.MultiDiscrete([3, 4])


class Arm(gym.Env):
    observation_space = spaces.Box(-1, 1, (5,))
    action_space = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))


gym.register("Arm-v0", Arm)
gym.register("Board-v0", Board)
gym.register("Panel-v0", Panel)
gym.register("Camera-v0", Camera)
gym.register("Screen-v0", Screen)

if __name__ == "__main__":
    algorithm, name, settings = *sys.argv[1:3], json.loads(sys.argv[3])
    processes = SubprocVecEnv if settings.pop("processes", False) else None
    policy = {"Camera-v0": "MultiInput", "Screen-v0": "Cnn"}.get(name, "Mlp")
    if "NoFrameskip" in name:
        importlib.import_module("ale_py")  # registers the games
        games = make_atari_env(name, settings.pop("envs"), wrapper_kwargs=dict(screen_size=42))
        env, policy = VecFrameStack(games, 4), "Cnn"
    else:
        env = make_vec_env(name, settings.pop("envs", 1), vec_env_cls=processes)
    env = VecNormalize(env) if settings.pop("normalize", False) else env
    library = stable_baselines3 if hasattr(stable_baselines3, algorithm) else sb3_contrib
    policy += "LstmPolicy" if algorithm == "RecurrentPPO" else "Policy"
    getattr(library, algorithm)(policy, env, **settings).learn(1_000_000)
