"""Playing whole episodes, to measure a policy."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch

from minirl.core.networks import Network
from minirl.core.rollout import Collector
from minirl.core.seeding import seeded
from minirl.core.settings import Count, Range, Settings
from minirl.envs.source import EnvLike, EnvSource
from minirl.errors import EnvError
from minirl.policy import Policy

MAX_COPIES = 16
MAX_EPISODE_STEPS = 200_000


@dataclass(frozen=True)
class Evaluation:
    """Raw returns of whole episodes. With several agents, an episode's is their mean."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))


@dataclass(frozen=True, kw_only=True)
class _Arguments(Settings):
    episodes: Count = 10
    seed: Annotated[int, Range(0, 2**30)] = 0


def evaluate(
    policy: Policy,
    env: EnvLike,
    episodes: int = 10,
    *,
    seed: int = 0,
    greedy: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Play `episodes` episodes. An Atari id gets the preprocessing saved in the policy."""
    checked = _Arguments(episodes=episodes, seed=seed)
    with seeded(checked.seed):
        source = EnvSource(env, env_kwargs or {}, checked.seed, saved_atari=policy.spec.atari)
    problems = source.spec.differences(policy.spec)
    if policy.spec.masked and not source.spec.masked:
        problems.append("it gives no action mask")
    if problems:
        raise EnvError(f"{source.name} does not fit this policy: {'; '.join(problems)}")
    return Evaluation(
        *play_episodes(policy.network, source, checked.episodes, checked.seed, greedy)
    )


def play_episodes(
    network: Network, source: EnvSource, episodes: int, seed: int, greedy: bool
) -> tuple[list[float], list[int]]:
    """Each copy plays one episode, and then all are reset with new seeds.

    Taking the first episodes to finish would favour the short ones.
    """
    returns: list[float] = []
    lengths: list[int] = []
    if not episodes:
        return returns, lengths
    rounds = -(-episodes // MAX_COPIES)
    copies = -(-episodes // rounds)
    with seeded(seed), closing(source.open(copies, threads=torch.get_num_threads())) as envs:
        while len(returns) < episodes:
            new_returns, new_lengths = _play_one_each(Collector(envs, network, seed, greedy))
            returns, lengths, seed = (
                returns + new_returns,
                lengths + new_lengths,
                seed + envs.copies,
            )
    return returns[:episodes], lengths[:episodes]


def _play_one_each(collector: Collector) -> tuple[list[float], list[int]]:
    envs, row = collector.envs, collector.pending
    shape = envs.copies, envs.columns // envs.copies  # [copies, agents]
    rewards, steps = np.zeros(shape), np.zeros(shape, int)
    playing = np.ones((envs.copies, 1), bool)
    for _ in range(MAX_EPISODE_STEPS):
        next_row = np.zeros(envs.columns, row.dtype)
        collector.play(row, next_row)
        counted = row["valid"].reshape(shape) & playing
        rewards += row["reward"].reshape(shape) * counted
        steps += counted
        goes_on = ~next_row["first"] if envs.resets_in_same_step else next_row["valid"]
        playing &= goes_on.reshape(shape).any(1, keepdims=True)
        if not playing.any():
            return (rewards.sum(1) / (steps > 0).sum(1)).tolist(), steps.max(1).tolist()
        row = next_row
    raise EnvError(
        f"an episode of {envs.name} has not ended after {MAX_EPISODE_STEPS:,} steps of evaluation. "
        "Give the env a time limit, as gymnasium.wrappers.TimeLimit does"
    )
