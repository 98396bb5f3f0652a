"""What a run notes of each new rollout: steps, episodes, and the statistics for normalising."""

from functools import partial

import numpy as np

from minirl.core.batch import Rows
from minirl.core.learners import Learners
from minirl.core.networks import Network
from minirl.core.normalization import RewardScaler
from minirl.runner.infos import InfoStats
from minirl.runner.job import Job
from minirl.runner.progress import Metrics
from minirl.runner.resuming import Storage

START_WEIGHT = 10_000  # steps that the reward scale of a policy to start from counts for


class RolloutStats:
    def __init__(self, job: Job, learners: Learners, storage: Storage) -> None:
        self.config, self.learners = job.config, learners
        clip = job.config.clip_rewards
        clip = job.source.spec.atari is not None if clip is None else clip
        self.reward_scaler = RewardScaler(job.config.gamma, clip, job.config.normalize_rewards)
        if job.start and (scale := job.start.packed.get("reward_scale", 1)) != 1:
            self.reward_scaler.variance.fill_(scale**2)  # its values are in these units
            self.reward_scaler.count.fill_(START_WEIGHT)
        self.metrics = Metrics()
        self.metrics.steps = storage.resumed_at or 0
        self.infos = InfoStats(job.source.spec.info_keys) if job.source.spec.info_keys else None
        self.observed: list[Rows] = []  # valid rows that the network's normaliser has yet to see
        storage.keep("reward_scale", self.reward_scaler)
        storage.keep("metrics", self.metrics)
        storage.before_saving.append(partial(self.metrics.synchronize, learners))
        if storage.is_another_env:
            self.metrics.recent.clear()
        if self.infos:
            storage.keep("info_keys", self.infos)
            storage.before_saving.append(partial(self.infos.synchronize, learners))
            if storage.is_another_env:
                self.infos.recent.clear()

    def add(self, rollouts: list[tuple[int, Rows]], network: Network) -> int:
        """Takes [T + 1, B] rows, each with its actor's number. -> the steps of all learners."""
        count = 0
        for actor, rows in rollouts:
            steps = rows[:-1]
            count += steps["valid"].sum()
            self.metrics.count_episodes(rows, actor)
            if self.infos:
                self.infos.count(rows, actor)
            if self.config.normalize_rewards:
                self.reward_scaler.observe(steps, actor, self.learners)
                network.reward_scale = self.reward_scaler.scale
            if self.config.normalize_observations:
                self.observed.append(steps[steps["valid"]])
        return self.learners.count(count)

    def update_normalizer(self, network: Network) -> None:
        """Only after the updates: the learner has to see the inputs that the actor saw."""
        network.preprocess.observe(np.concatenate(self.observed), self.learners)
        self.observed = []
