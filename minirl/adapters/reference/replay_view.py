"""The reference's replay buffer, in the terms of the replay checks."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch

from minirl.core.batch import Rows
from minirl.core.learners import Learners
from minirl.replay import Replay, importance_weights
from minirl.testing import Draw, ReplaySpec, Step

FLAGS = ("first", "valid", "terminated", "truncated")


class ReplayView:
    def __init__(self, spec: ReplaySpec) -> None:
        self.spec, self.rng = spec, np.random.default_rng(spec.seed)
        fields = [("obs", np.float32), ("action", np.int64), ("reward", np.float32)]
        self.dtype = np.dtype([*fields, ("state", np.float32, (1,)), *((f, bool) for f in FLAGS)])
        self.replay = Replay(
            self.dtype,
            columns=1,
            capacity=spec.capacity,
            length=spec.sequence_length,
            stride=max(1, spec.sequence_length // 2),
            burn_in=spec.burn_in,
            alpha=spec.alpha if spec.prioritized else 0.0,
        )

    def add(self, episode: Sequence[Step]) -> None:
        rows = np.zeros(len(episode) + 1, self.dtype)  # the final observation has a row of its own
        rows["obs"] = [*(step.observation for step in episode), episode[-1].next_observation]
        rows["state"][:-1, 0] = [step.state for step in episode]
        rows["valid"][:-1] = True
        for name in ("action", "reward", "first", "terminated", "truncated"):
            rows[name][:-1] = [getattr(step, name) for step in episode]
        self.replay.add(rows[:, None])

    def sample(self, size: int) -> list[Draw]:
        sample = self.replay.sample(size, self.rng)
        alone = Learners(torch.device("cpu"))
        weights = importance_weights(sample.probabilities, self.spec.beta, alone).tolist()
        return [
            Draw(
                steps=_steps(window),
                burn_in=int(window["valid"][: self.spec.burn_in].sum()),
                state=float(sample.state[i, 0]),
                weight=weights[i],
                key=int(sample.keys[i]),
            )
            for i, window in enumerate(sample.rows.T)
        ]

    def set_priorities(self, draws: Sequence[Draw], priorities: Sequence[float]) -> None:
        self.replay.update_priorities(np.array([draw.key for draw in draws]), np.array(priorities))

    def weight_scale(self) -> Literal["batch"]:
        return "batch"


def _steps(window: Rows) -> list[Step]:
    """The valid rows of [T + 1] rows. Each leads to the row after it."""
    return [
        Step(
            observation=float(window["obs"][t]),
            action=int(window["action"][t]),
            reward=float(window["reward"][t]),
            next_observation=float(window["obs"][t + 1]),
            terminated=bool(window["terminated"][t]),
            first=bool(window["first"][t]),
        )
        for t in np.flatnonzero(window["valid"][:-1])
    ]
