"""Tianshou's returns, replay buffers and Atari wrappers, each by itself."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import Algorithm
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Batch, Collector, PrioritizedReplayBuffer, ReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet

from minirl.adapters.hooks import first_convolution_input
from minirl.testing import Draw, ReplaySpec, Step, Unsupported
from minirl.testing.views import AtariStep, Flags, Floats


def _stored(rewards: Floats, terminated: Flags, truncated: Flags) -> tuple[Any, Any, Any]:
    """-> batch, buffer, indices: the arguments that an algorithm's returns begin with."""
    buffer = ReplayBuffer(len(rewards))
    for reward, ended, cut in zip(rewards, terminated, truncated, strict=True):
        buffer.add(Batch(obs=0, act=0, rew=reward, terminated=ended, truncated=cut))
    batch, indices = buffer.sample(0)
    return batch, buffer, indices


def gae(
    rewards: Floats,
    values: Floats,
    next_values: Floats,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
    lam: float,
) -> Any:
    stored = _stored(rewards, terminated, truncated)
    return Algorithm.compute_episodic_return(*stored, next_values, values, gamma, lam)[1]


def n_step_targets(
    rewards: Floats, next_values: Floats, terminated: Flags, truncated: Flags, gamma: float, n: int
) -> Any:
    def bootstrap(buffer: Any, indices: Any) -> torch.Tensor:
        return torch.tensor(next_values[indices])

    stored = _stored(rewards, terminated, truncated)
    return Algorithm.compute_nstep_return(*stored, bootstrap, gamma, n).returns.flatten()


class Replay:
    def __init__(self, spec: ReplaySpec) -> None:
        if spec.sequence_length > 1:
            raise Unsupported("Tianshou replays stacks of observations, not sequences")
        np.random.seed(spec.seed)  # which the prioritized buffer draws with
        self.buffer = ReplayBuffer(spec.capacity, random_seed=spec.seed)
        if spec.prioritized:
            self.buffer = PrioritizedReplayBuffer(spec.capacity, spec.alpha, spec.beta)
        self.episodes_added = 0

    def add(self, episode: Sequence[Step]) -> None:
        for step in episode:
            seen = {"obs": step.observation, "obs_next": step.next_observation}
            ends = {"terminated": step.terminated, "truncated": step.truncated}
            self.buffer.add(Batch(act=step.action, rew=step.reward, **seen, **ends))
        self.episodes_added += 1

    def sample(self, size: int) -> list[Draw]:
        batch, slots = self.buffer.sample(size)
        weights = batch.get("weight", np.ones(size))
        steps = [
            Step(
                observation=float(batch.obs[i]),
                action=int(batch.act[i]),
                reward=float(batch.rew[i]),
                next_observation=float(batch.obs_next[i]),
                terminated=not Algorithm.value_mask(self.buffer, slot),
            )
            for i, slot in enumerate(slots)
        ]
        return [
            Draw(steps=[step], weight=float(weight), key=(self.episodes_added, int(slot)))
            for step, weight, slot in zip(steps, weights, slots, strict=True)
        ]

    def set_priorities(self, draws: Sequence[Draw], priorities: Sequence[float]) -> None:
        if any(draw.key[0] != self.episodes_added for draw in draws):
            raise Unsupported("Tianshou updates priorities at once, before anything more is added")
        self.buffer.update_weight(np.array([draw.key[1] for draw in draws]), np.array(priorities))

    def weight_scale(self) -> Literal["batch"]:
        return "batch"


class Atari:
    """The wrappers of the training envs, which clip rewards, under a collector."""

    def __init__(self, game: str, life_loss: bool) -> None:
        if find_spec("cv2") is None:
            raise Unsupported("Tianshou's Atari wrappers need opencv-python-headless")
        from tianshou.env.atari.atari_wrapper import wrap_deepmind

        env = wrap_deepmind(gym.make(f"ale_py:{game}NoFrameskip-v4"), episode_life=life_loss)
        self.network = ScaledObsInputActionReprNet(DQNet(*env.observation_space.shape, 1))
        self.action = 0
        policy = DiscreteQLearningPolicy(model=self._scores, action_space=env.action_space)
        self.buffer = ReplayBuffer(1)
        self.collector = Collector(policy, DummyVectorEnv([lambda: env]), self.buffer)
        self.collector.reset(gym_reset_kwargs={"seed": 0})

    def _scores(self, obs: Any, **_: Any) -> tuple[torch.Tensor, None]:
        """In place of a network: the greedy action is the one that `step` was given."""
        return torch.eye(self.action + 1)[-1:], None

    def step(self, action: int) -> AtariStep:
        self.action = action
        score = next(map(float, self.collector.collect(n_step=1).returns), None)
        terminated, reward = bool(self.buffer.terminated[0]), float(self.buffer.rew[0])
        return AtariStep(terminated=terminated, score=score, reward=reward)

    def first_layer_input(self) -> torch.Tensor:
        return first_convolution_input(self.network, lambda: self.network(self.buffer.obs_next))
