"""Trains a Stable-Baselines3 algorithm: `library.py ALGORITHM ENV SETTINGS`, the last as JSON."""

import json
import sys

import gymnasium as gym
import numpy as np
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize


class Camera(gym.Env):
    """The audit needs nothing of an env but its spaces."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (36, 36, 3), np.uint8), joints=spaces.Box(-1, 1, (5,))
    )
    action_space = spaces.MultiDiscrete([3, 2, 4])


class Screen(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (40, 36, 1), np.uint8), spaces.Discrete(4)


gym.register("Camera-v0", Camera)
gym.register("Screen-v0", Screen)

if __name__ == "__main__":
    algorithm, name, settings = *sys.argv[1:3], json.loads(sys.argv[3])
    processes = SubprocVecEnv if settings.pop("processes", False) else None
    env = make_vec_env(name, settings.pop("envs", 1), vec_env_cls=processes)
    env = VecNormalize(env) if settings.pop("normalize", False) else env
    policy = {"Camera-v0": "MultiInputPolicy", "Screen-v0": "CnnPolicy"}.get(name, "MlpPolicy")
    getattr(stable_baselines3, algorithm)(policy, env, **settings).learn(1_000_000)
