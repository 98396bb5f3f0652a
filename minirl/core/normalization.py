"""Statistics of advantages, observations and returns, the same on every learner."""

import numpy as np
import torch
from torch import Tensor, nn

from minirl.core.batch import Rows
from minirl.core.learners import Learners

START_WEIGHT = 10_000  # steps that the reward scale of a policy to start from counts for


def standardize(values: Tensor, valid: Tensor, learners: Learners) -> Tensor:
    """Shift and scale [T, B] to mean 0 and deviation 1, over the valid rows of all learners."""
    kept = torch.where(valid, values, 0).double()
    sums = torch.stack([valid.sum().double(), kept.sum(), kept.square().sum()])
    learners.sum(sums)
    count, total, total_of_squares = sums[0].clamp(min=1), sums[1], sums[2]
    mean = total / count
    deviation = (total_of_squares / count - mean.square()).clamp(min=0).sqrt()
    return ((kept - mean) / (deviation + 1e-8)).to(values.dtype)


class Moments(nn.Module):
    """The mean and variance of all samples so far, in float64."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, samples: Tensor, learners: Learners) -> None:
        """Add every learner's samples [N, ...]. N may be zero."""
        sums = [torch.zeros_like(self.mean), torch.zeros_like(self.mean)]
        for chunk in samples.split(256):  # a rollout of frames is too large to widen at once
            offsets = chunk.to(self.mean.device).double() - self.mean
            sums[0] += offsets.sum(0)
            sums[1] += offsets.square().sum(0)
        added = torch.full_like(self.count, len(samples))
        learners.sum(added, *sums)
        if added > 0:
            total = self.count + added
            move = sums[0] / total
            self.variance.copy_((self.variance * self.count + sums[1]) / total - move.square())
            self.variance.clamp_(min=0)
            self.mean += move
            self.count += added


class Standardizer(Moments):
    """Standardises one leaf of the observation. It is part of the network, and travels with it."""

    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], pixels: bool) -> None:
        super().__init__(shape)
        # Most pixels hardly ever change. Without a floor, the first change would be magnified.
        self.floor, self.limit = (5.0, 5.0) if pixels else (1e-4, 10.0)
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.full(shape, 1 / 255 if pixels else 1.0))

    def update(self, samples: Tensor, learners: Learners) -> None:
        super().update(samples, learners)
        self.shift.copy_(self.mean)
        self.scale.copy_(1 / (self.variance.sqrt() + self.floor))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.shift).mul_(self.scale).clamp_(-self.limit, self.limit)


class RewardScaler(Moments):
    """Clips rewards, divides them by the size of the discounted return, both or neither.

    The size is a root mean square. The more usual deviation is zero for a constant return, and
    then needs a second clip, which changes what is optimal.
    """

    def __init__(self, gamma: float, clip: bool, normalize: bool, scale: float = 1) -> None:
        """`scale` is that of the policy to start from, whose values are in those units."""
        super().__init__()
        self.gamma, self.clip, self.normalize = gamma, clip, normalize
        self.returns: dict[int, Rows] = {}  # for each actor, the running return of its columns
        if scale != 1:
            self.variance.fill_(scale**2)
            self.count.fill_(START_WEIGHT)

    def observe(self, steps: Rows, actor: int, learners: Learners) -> None:
        if not self.normalize:
            return
        rewards = steps["reward"].clip(-1, 1) if self.clip else steps["reward"]
        decays = self.gamma * (steps["valid"] & ~steps["terminated"] & ~steps["truncated"])
        returns = rewards.astype(np.float64)
        running = self.returns.get(actor, np.zeros(steps.shape[1]))
        for row, decay in zip(returns, decays, strict=True):
            row += running
            running = row * decay
        self.returns[actor] = running
        self.update(torch.from_numpy(returns[steps["valid"]]), learners)

    @property
    def scale(self) -> float:
        if not self.normalize:
            return 1.0
        return float(self.variance + self.mean.square()) ** 0.5 or 1.0  # 1 until a reward is seen

    def forward(self, rewards: Tensor) -> Tensor:
        if self.clip:
            rewards = rewards.clamp(-1, 1)
        return rewards / self.scale if self.normalize else rewards
