"""Playing whole episodes, to measure a network."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from minirl.core.config import MAX_EPISODE_STEPS
from minirl.core.networks import Network
from minirl.envs.base import Envs
from minirl.runner.progress import means_where_given
from minirl.runner.rollout import Collector
from minirl.runner.seeding import seeded
from minirl.runner.source import EnvSource

MAX_COPIES = 16


@dataclass(frozen=True)
class Episode:
    returns: dict[Any, float]  # of each agent that took part; a lone agent is called None
    length: int
    cut: bool  # it had not ended at the limit
    info: dict[str, float]  # the last value of each of the `info_keys`, as a mean over the agents

    @property
    def score(self) -> float:
        return float(np.mean(list(self.returns.values())))


@dataclass(frozen=True)
class Evaluation:
    """Raw returns of whole episodes. With several agents, an episode's is their mean.

    `returns`, `lengths` and `cut` have an entry for each episode; a cut one had not ended at
    `max_steps`. `agent_returns` has a list for each of several agents, and `info` one for each of
    the `info_keys`, from the episodes that had that agent or key. Their means are `mean_return`
    (with `std_return`), `mean_length`, `mean_agent_returns` and `mean_info`.
    """

    returns: list[float]
    lengths: list[int]
    cut: list[bool]
    agent_returns: dict[Any, list[float]]
    info: dict[str, list[float]]

    @classmethod
    def of(cls, episodes: list[Episode]) -> Self:
        scores, lengths = [e.score for e in episodes], [e.length for e in episodes]
        result = cls(scores, lengths, [e.cut for e in episodes], agent_returns={}, info={})
        for episode in episodes:
            for agent, score in episode.returns.items():
                result.agent_returns.setdefault(agent, []).append(score)
            for key, number in episode.info.items():
                result.info.setdefault(key, []).append(number)
        result.agent_returns.pop(None, None)
        return result

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))

    @property
    def mean_agent_returns(self) -> dict[Any, float]:
        return {agent: float(np.mean(scores)) for agent, scores in self.agent_returns.items()}

    @property
    def mean_info(self) -> dict[str, float]:
        return {key: float(np.mean(numbers)) for key, numbers in self.info.items()}


def describe_cut(result: Evaluation, limit: int, setting: str) -> str:
    return (
        f"{sum(result.cut)} of {len(result.cut)} evaluated episodes were cut after {limit:,} "
        f"steps, and count with their return so far. Change {setting}, or give the env a time limit"
    )


@dataclass
class Evaluator:
    """Each copy plays one episode, and then all are reset with new seeds.

    Taking the first episodes to finish would favour the short ones.
    """

    source: EnvSource
    episodes: int
    greedy: bool
    max_steps: int = MAX_EPISODE_STEPS
    workers: int = 0
    timeout: float = 300
    watch: Callable[[Envs], None] | None = None  # is called after every reset and step of one copy
    kept: Envs | None = None  # workers take seconds to start, so they serve until `close`

    def play(self, network: Network, seed: int) -> list[Episode]:
        played: list[Episode] = []
        if not self.episodes:
            return played
        with seeded(seed), ExitStack() as cleanup:
            envs = self.kept or self._open()
            if self.workers:
                self.kept = envs
            else:
                cleanup.enter_context(closing(envs))
            while len(played) < self.episodes:
                played += self._play_one_each(Collector(envs, network, seed, self.greedy))
                seed += envs.copies
        return played[: self.episodes]

    def close(self) -> None:
        if self.kept is not None:
            self.kept.close()

    def _open(self) -> Envs:
        rounds = self.episodes if self.watch else math.ceil(self.episodes / MAX_COPIES)
        copies = math.ceil(self.episodes / rounds)
        workers = min(self.workers, copies)
        return self.source.open(copies, workers, torch.get_num_threads(), self.timeout)

    def _play_one_each(self, collector: Collector) -> list[Episode]:
        envs, row, keys = collector.envs, collector.pending, collector.envs.spec.info_keys
        shape = envs.copies, envs.columns // envs.copies  # [copies, agents]
        rewards, steps = np.zeros(shape), np.zeros(shape, int)
        numbers = np.full((*shape, len(keys)), np.nan)
        playing = np.ones((envs.copies, 1), bool)
        for _ in range(self.max_steps):
            if self.watch:
                self.watch(envs)
            next_row = np.zeros(envs.columns, row.dtype)
            collector.play(row, next_row)
            counted = row["valid"].reshape(shape) & playing
            rewards += row["reward"].reshape(shape) * playing  # an agent that has left may be paid
            steps += counted
            if keys:
                given = row["info"].reshape(numbers.shape)
                np.copyto(numbers, given, where=counted[..., None] & ~np.isnan(given))
            goes_on = ~next_row["first"] if envs.resets_in_same_step else next_row["valid"]
            playing &= goes_on.reshape(shape).any(1, keepdims=True)
            if not playing.any():
                break
            row = next_row
        if self.watch:
            self.watch(envs)
        agents = self.source.agent_names or [None]
        return [
            Episode(
                {agents[i]: rewards[copy, i].item() for i in np.flatnonzero(steps[copy])},
                steps[copy].max().item(),
                playing[copy].item(),
                means_where_given(keys, numbers[copy]),
            )
            for copy in range(envs.copies)
        ]
