"""minirl's Atari envs, scores and default network, one step at a time."""

from functools import cached_property

import numpy as np
import torch

import minirl
from minirl.adapters.hooks import first_convolution_input
from minirl.core.batch import Inputs, row_dtype
from minirl.core.networks import Network
from minirl.runner.progress import Metrics
from minirl.runner.source import EnvSource
from minirl.testing.views import AtariStep


class AtariView:
    def __init__(self, game: str, life_loss: bool) -> None:
        self.env_id, options = f"ALE/{game}-v5", {"life_loss": life_loss}
        self.envs, self.metrics = EnvSource(self.env_id, options, seed=0).open(1), Metrics()
        self.rows = np.zeros((2, 1), row_dtype(self.envs.spec))  # the latest step, and its result
        self.envs.reset(self.rows[1], seed=0)

    def step(self, action: int) -> AtariStep:
        self.rows = np.stack([self.rows[1], np.zeros_like(self.rows[1])])
        self.rows["action"] = action
        self.envs.step(*self.rows)
        if not self.rows["valid"][0]:  # that was the reset
            return self.step(action)
        self.metrics.count_episodes(self.rows, actor=0)
        score = self.metrics.finished.pop()[0] if self.metrics.finished else None
        row = self.rows[0, 0]
        return AtariStep(
            terminated=bool(row["terminated"]), score=score, reward=float(row["reward"])
        )

    @cached_property
    def network(self) -> Network:
        config = minirl.PPO(num_envs=1, rollout_length=2, epochs=1, threads=1)
        return minirl.train(config, self.env_id, 1, device="cpu", progress=False).network

    def first_layer_input(self) -> torch.Tensor:
        network = self.network
        inputs = Inputs.from_rows(self.rows[1:], network.device)
        return first_convolution_input(network, lambda: network.advance(inputs, torch.zeros(1, 0)))
