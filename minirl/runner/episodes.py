"""Playing whole episodes, to measure a network."""

import math
from contextlib import closing

import numpy as np
import torch

from minirl.core.networks import Network
from minirl.errors import EnvError
from minirl.runner.rollout import Collector
from minirl.runner.seeding import seeded
from minirl.runner.source import EnvSource

MAX_COPIES = 16
MAX_EPISODE_STEPS = 200_000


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
    rounds = math.ceil(episodes / MAX_COPIES)
    copies = math.ceil(episodes / rounds)
    with seeded(seed), closing(source.open(copies, threads=torch.get_num_threads())) as envs:
        while len(returns) < episodes:
            new_returns, new_lengths = _play_one_each(Collector(envs, network, seed, greedy))
            returns += new_returns
            lengths += new_lengths
            seed += envs.copies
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
