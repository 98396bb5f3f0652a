"""A task's env behind TorchRL's wrapper and transforms."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import torch
from torchrl.envs import (
    DoubleToFloat,
    DTypeCastTransform,
    GymWrapper,
    InitTracker,
    RewardSum,
    SerialEnv,
    ToTensorImage,
    TransformedEnv,
    VecNormV2,
)

from minirl.testing import History, Task, Unsupported

MASK = "action_mask"


def build_envs(task: Task, make_env: Callable[[], gym.Env[Any, Any]], copies: int) -> Any:
    space: Any = task.make_env().observation_space
    if _has_tuple(space):
        raise Unsupported("TorchRL's modules take no Tuple observations")
    envs = TransformedEnv(SerialEnv(copies, lambda: GymWrapper(make_env())))
    keys = observation_keys(envs)
    shape = envs.observation_spec[keys[0]].shape[1:]
    if len(shape) == 3:
        if shape[0] < shape[-1]:
            raise Unsupported("TorchRL's ToTensorImage takes images with their channels last")
        envs.append_transform(ToTensorImage(in_keys=keys))
    if task.case.masked:
        envs.append_transform(DTypeCastTransform(torch.int8, torch.bool, in_keys=[MASK]))
    if task.normalize_observations:
        envs.append_transform(VecNormV2(keys, decay=1.0, reduce_batch_dims=True))
    for transform in DoubleToFloat(), InitTracker(), RewardSum():
        envs.append_transform(transform)
    return envs


def observation_keys(envs: Any) -> list[Any]:
    return [key for key in envs.base_env.observation_spec.keys(True, True) if key != MASK]


def share_statistics(trained: Any, other: Any) -> None:
    """Make `other` normalise as `trained` does now."""
    for i, transform in enumerate(trained.transform):
        if isinstance(transform, VecNormV2):
            other.transform[i] = transform.frozen_copy()


def _has_tuple(space: gym.Space[Any]) -> bool:
    if isinstance(space, gym.spaces.Dict):
        return any(map(_has_tuple, space.values()))
    return isinstance(space, gym.spaces.Tuple)


class Script(gym.Env[Any, Any]):
    """Shows a given history, so that an agent is read through the transforms it was trained on."""

    def __init__(self, like: gym.Env[Any, Any]) -> None:
        self.observation_space, self.action_space = like.observation_space, like.action_space
        self.history: History = [like.observation_space.sample()]
        self.time, self.last_action = 0, None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.time = 0
        return deepcopy(self.history[0]), {}  # the wrapper writes into a dict that it is given

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time, self.last_action = min(self.time + 1, len(self.history) - 1), action
        return deepcopy(self.history[self.time]), 0.0, False, False, {}
