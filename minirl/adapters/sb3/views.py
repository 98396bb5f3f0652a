"""SB3's GAE, replay buffer and Atari wrappers, each on its own."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import (
    VecFrameStack,
)

from minirl.adapters.hooks import first_convolution_input
from minirl.testing import Draw, ReplaySpec, Step, Unsupported
from minirl.testing.views import AtariStep, Flags, Floats

ONE_FLOAT = gym.spaces.Box(-np.inf, np.inf, (1,))
FOUR_ACTIONS = gym.spaces.Discrete(4)


def gae(
    rewards: Floats,
    values: Floats,
    next_values: Floats,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
    lam: float,
) -> Any:
    if truncated.any():
        raise Unsupported("SB3 bootstraps a truncation while collecting, not in its GAE")
    buffer = RolloutBuffer(len(rewards), ONE_FLOAT, FOUR_ACTIONS, "cpu", lam, gamma)
    buffer.rewards[:, 0], buffer.values[:, 0] = rewards, values
    buffer.episode_starts[1:, 0] = terminated[:-1]
    buffer.compute_returns_and_advantage(torch.tensor(next_values[-1:]), terminated[-1:])
    return buffer.advantages[:, 0]


class _Replay:
    def __init__(self, spec: ReplaySpec) -> None:
        np.random.seed(spec.seed)  # SB3 samples with numpy's global generator
        self.buffer = ReplayBuffer(spec.capacity, ONE_FLOAT, FOUR_ACTIONS, "cpu")

    def add(self, episode: Sequence[Step]) -> None:
        for step in episode:
            done = step.terminated or step.truncated
            row = [step.observation], [step.next_observation], [step.action], [step.reward], [done]
            seen, following, action, reward, ended = map(np.array, row)
            info = {"TimeLimit.truncated": step.truncated and not step.terminated}
            self.buffer.add(seen, following, action, reward, ended, [info])

    def sample(self, size: int) -> list[Draw]:
        batch = self.buffer.sample(size)
        steps = [
            Step(
                observation=float(batch.observations[i]),
                action=int(batch.actions[i]),
                reward=float(batch.rewards[i]),
                next_observation=float(batch.next_observations[i]),
                terminated=bool(batch.dones[i]),
            )
            for i in range(size)
        ]
        return [Draw(steps=[step]) for step in steps]


def replay(spec: ReplaySpec) -> _Replay:
    return _Replay(spec)


class _Atari:
    def __init__(self, game: str, life_loss: bool) -> None:
        options = {"terminal_on_life_loss": life_loss}
        games = make_atari_env(f"ale_py:{game}NoFrameskip-v4", seed=0, wrapper_kwargs=options)
        self.model = PPO("CnnPolicy", VecFrameStack(games, 4), n_steps=64, device="cpu")
        self.env = cast(Any, self.model.env)  # with the wrappers that the model has added
        self.observations = self.env.reset()

    def step(self, action: int) -> AtariStep:
        self.observations, [reward], [done], [info] = self.env.step(np.array([action]))
        terminated = bool(done) and not info["TimeLimit.truncated"]
        score = info.get("episode", {}).get("r")
        return AtariStep(terminated=terminated, score=score, reward=float(reward))

    def first_layer_input(self) -> torch.Tensor:
        model = self.model
        return first_convolution_input(model.policy, lambda: model.predict(self.observations))


def atari(game: str, life_loss: bool) -> _Atari:
    if find_spec("cv2") is None:
        raise Unsupported("SB3's Atari wrappers need opencv-python-headless")
    return _Atari(game, life_loss)
