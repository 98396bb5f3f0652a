"""TorchRL's returns and replay buffers, each by itself."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    MultiStep,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.objectives.value import TD0Estimator, functional

from minirl.testing import Draw, ReplaySpec, Step
from minirl.testing.views import Flags, Floats


def _columns(*arrays: Any) -> list[torch.Tensor]:
    return [torch.as_tensor(array).unsqueeze(-1) for array in arrays]


def gae(
    rewards: Floats,
    values: Floats,
    next_values: Floats,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
    lam: float,
) -> Any:
    columns = _columns(values, next_values, rewards, terminated | truncated, terminated)
    return functional.generalized_advantage_estimate(gamma, lam, *columns)[0].flatten()


def vtrace(
    log_rhos: Floats,
    rewards: Floats,
    values: Floats,
    next_values: Floats,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
) -> Any:
    policies = _columns(log_rhos, np.zeros_like(log_rhos))
    columns = _columns(values, next_values, rewards, terminated | truncated, terminated)
    advantages, targets = functional.vtrace_advantage_estimate(gamma, *policies, *columns)
    return torch.stack([targets, advantages]).flatten(1)


def n_step_targets(
    rewards: Floats, next_values: Floats, terminated: Flags, truncated: Flags, gamma: float, n: int
) -> Any:
    """`MultiStep`, followed by the one-step estimator that `DQNLoss` uses."""
    names = "reward", "state_value", "done", "terminated", "truncated"
    columns = _columns(rewards, next_values, terminated | truncated, terminated, truncated)
    steps = TensorDict({"next": dict(zip(names, columns, strict=True))}, [len(rewards)])
    estimator = TD0Estimator(gamma=gamma, value_network=None)
    steps = MultiStep(gamma, n)(steps)
    return estimator.value_estimate(steps, next_value=steps["next", "state_value"]).flatten()


def build_sampler(capacity: int, length: int, exponents: tuple[float, float] | None) -> Any:
    """`exponents` are alpha and beta, for prioritized replay."""
    if length == 1:
        return PrioritizedSampler(capacity, *exponents) if exponents else RandomSampler()
    # The default, strict_length=True, never draws from an episode that is shorter than a slice.
    slices = {"slice_len": length, "end_key": ("next", "done"), "strict_length": False}
    if exponents:
        return PrioritizedSliceSampler(capacity, *exponents, **slices)
    return SliceSampler(**slices)


class Replay:
    def __init__(self, spec: ReplaySpec) -> None:
        np.random.seed(spec.seed)
        torch.manual_seed(spec.seed)
        self.spec = spec
        self.length = spec.burn_in + spec.sequence_length
        exponents = (spec.alpha, spec.beta) if spec.prioritized else None
        self.buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(spec.capacity),
            sampler=build_sampler(spec.capacity, self.length, exponents),
        )

    def add(self, episode: Sequence[Step]) -> None:
        def column(name: str) -> torch.Tensor:
            return torch.tensor([[getattr(step, name)] for step in episode])

        now = {name: column(name) for name in ("observation", "action", "state", "first")}
        after = {name: column(name) for name in ("reward", "terminated", "truncated")}
        after["observation"] = column("next_observation")
        after["done"] = after["terminated"] | after["truncated"]
        steps = now | {"is_init": column("first"), "next": after}
        self.buffer.extend(TensorDict(steps, [len(episode)]))

    def sample(self, size: int) -> list[Draw]:
        """Slices come end to end, and `is_init` marks where each begins."""
        batch = self.buffer.sample(size * self.length)
        now, after = (
            {name: column.flatten().tolist() for name, column in part.items()}
            for part in (batch.exclude("next"), batch["next"])
        )
        steps = [
            Step(
                observation=now["observation"][i],
                action=now["action"][i],
                reward=after["reward"][i],
                next_observation=after["observation"][i],
                terminated=after["terminated"][i],
                first=now["first"][i],
            )
            for i in range(len(batch))
        ]
        starts = [i for i, begins in enumerate(now["is_init"]) if begins or self.length == 1]
        weights = now.get("priority_weight", [1.0] * len(batch))
        return [
            Draw(
                steps=steps[start:end],
                burn_in=self.spec.burn_in,  # which `BurnInTransform` cuts from every slice
                state=now["state"][start],
                weight=weights[start],
                key=now["index"][start],
            )
            for start, end in pairwise([*starts, len(batch)])
        ]

    def set_priorities(self, draws: Sequence[Draw], priorities: Sequence[float]) -> None:
        slots = torch.tensor([draw.key for draw in draws])
        self.buffer.update_priority(slots, torch.tensor(priorities, dtype=torch.float32))

    def weight_scale(self) -> Literal["buffer"]:
        return "buffer"
