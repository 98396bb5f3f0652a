"""Proximal policy optimisation.

Schulman et al. (2017), "Proximal Policy Optimization Algorithms", with the advantages of Schulman
et al. (2016), "High-Dimensional Continuous Control Using Generalized Advantage Estimation".

Beyond the papers:
- A truncated episode is bootstrapped from its final observation; only termination counts as zero.
- Advantages are standardised once per rollout, over all learners, and not per minibatch.
- Rewards are scaled, so that one set of defaults suits envs that pay in ones or in thousands.
- The gradient's norm is clipped. Value clipping and a stop on large KL are optional.

Tensors are time-major, [T, B]. `minirl.core.batch` describes the rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import Batch, check_shapes
from minirl.core.config import Config
from minirl.core.networks import ActorCritic
from minirl.core.normalization import standardize
from minirl.core.schedules import Clock, Linear
from minirl.core.settings import Count, Fraction, Positive, Rate
from minirl.core.transfers import send
from minirl.runner.run import Run


@dataclass(frozen=True, kw_only=True)
class PPO(Config):
    """Proximal policy optimisation: on-policy, for any kind of action."""

    num_envs: Count = 8  # copies of the env that step together (the paper's N)
    rollout_length: Count = 128  # rows that each copy adds in one iteration (T)
    epochs: Count = 4  # passes over each rollout (K)
    minibatch_size: Count = 256  # rows in one update, at most (M)
    lr: Rate = Linear(1e-3, 0.0)  # Adam's learning rate
    gamma: Fraction = 0.99  # discount
    lam: Fraction = 0.95  # GAE's lambda: 0 trusts the critic, 1 the rewards
    clip: Rate = 0.2  # how far the probability ratio is rewarded for moving (epsilon)
    value_coef: Rate = 0.5  # weight of the squared value error (c1)
    entropy_coef: Rate = 0.01  # weight of the entropy bonus (c2)
    value_clip: Rate | None = None  # how far a value is rewarded for moving; none: any distance
    target_kl: Positive | None = None  # leave a rollout once the KL from its policy exceeds this
    normalize_advantages: bool = True  # to mean 0 and deviation 1
    normalize_rewards: bool = True  # divide by the typical size of the discounted return
    shared_torso: bool | None = None  # for actor and critic; none: on images and your own encoder
    sequence_length: Count | None = None  # rows that gradients flow through; none: all that fit

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.needs(self.recurrent, "recurrent", "sequence_length")
        if self.unroll_length > min(self.rollout_length, self.minibatch_size):
            yield "sequence_length must be at most rollout_length, and at most minibatch_size"

    @property
    def unroll_length(self) -> int:
        """Rows that stay together when a rollout is shuffled."""
        if not self.recurrent or self.sequence_length:
            return self.sequence_length or 1
        rows, longest = self.rollout_length, min(self.rollout_length, self.minibatch_size)
        # A length that divides the rollout needs no padding, but may be too short to remember.
        dividing = next(n for n in range(longest, 0, -1) if rows % n == 0)
        return dividing if 2 * dividing >= longest else math.ceil(rows / math.ceil(rows / longest))


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """Generalised advantage estimates (PPO eqs. 11 and 12). All tensors are [T] or [T, B].

    `next_values[t]` is the value of the state that step t led to, in the same episode.
    """
    check_shapes(rewards, values, next_values, terminated, truncated)
    # Termination removes the bootstrap. Either kind of ending stops the sum.
    deltas = rewards + gamma * torch.where(terminated.bool(), 0, next_values) - values
    decays = gamma * lam * (~torch.logical_or(terminated, truncated)).to(deltas.dtype)
    advantages = list(deltas)
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] = advantages[t] + decays[t] * advantages[t + 1]
    return torch.stack(advantages)


def clipped_objective(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Eq. 7: no credit for moving a ratio beyond 1 +- clip, but full blame for a wrong move."""
    return torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def value_error(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """The squared error. With `clip`, the same pessimism as for the policy."""
    errors = (values - returns).square()
    if clip is None:
        return errors
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(errors, (clipped - returns).square())


def loss(
    network: ActorCritic,
    batch: Batch,
    advantages: Tensor,
    old_values: Tensor,
    returns: Tensor,
    config: PPO,
    now: Clock,
) -> dict[str, Tensor]:
    """Eq. 9, negated, for each row, and its parts. The optimizer averages over the valid rows."""
    policy, values = network(batch, batch.state[0])
    log_ratios = policy.log_prob(batch.action) - batch.log_prob
    ratios = log_ratios.exp()
    policy_loss = -clipped_objective(ratios, advantages, now(config.clip))
    value_clip = None if config.value_clip is None else now(config.value_clip)
    value_loss = value_error(values, old_values, returns, value_clip)
    entropy = policy.entropy()
    total = policy_loss + now(config.value_coef) * value_loss - now(config.entropy_coef) * entropy
    with torch.no_grad():
        kl = ratios - 1 - log_ratios  # estimates KL(old || new), and is never negative
    return dict(loss=total, policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, kl=kl)


def minibatches(
    batch: Batch, size: int, length: int, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut a batch into sequences of `length` rows, shuffle them, and yield indices into [T, B].

    Each index picks [length, n] rows, at most `size` in all. Invalid rows stay in, so that all
    learners get the same number of minibatches.
    """
    (rows, columns), device = batch.valid.shape, batch.valid.device
    sequences = rows // length * columns
    order = send(rng.permutation(sequences), device)
    first_row, column = order // columns * length, order % columns  # of each sequence
    row = first_row + torch.arange(length, device=device)[:, None]  # [length, sequences]

    sequences_that_fit = size // length
    count = math.ceil(sequences / sequences_that_fit)
    yield from zip(row.tensor_split(count, dim=1), column.tensor_split(count), strict=True)


class Learner:
    def __init__(self, config: PPO, run: Run) -> None:
        self.config, self.run = config, run
        self.network = run.build(ActorCritic, shared_torso=config.shared_torso)
        self.optimizer = run.build_optimizer()

    def update(self, rollout: Batch) -> None:
        """Learn from [T + 1, B] rows that the current policy has just played."""
        config, run = self.config, self.run
        batch = rollout[:-1]  # the last row is there only for its value
        with torch.no_grad():
            _, all_values = self.network(rollout, rollout.state[0])
        values, next_values = all_values[:-1], all_values[1:]
        ends = batch.terminated, batch.truncated
        advantages = gae(batch.reward, values, next_values, *ends, config.gamma, config.lam)
        returns = values + advantages
        if config.normalize_advantages:
            advantages = standardize(advantages, batch.valid, run.learners)
        if padding := -len(values) % config.unroll_length:  # invalid rows fill the last sequences
            times = torch.arange(len(values) + padding, device=values.device)
            batch = rollout[times.clamp(max=len(values))]
            batch.valid[-padding:] = False
            zeros = values.new_zeros(padding, values.shape[1])
            advantages, values, returns = (
                torch.cat([estimate, zeros]) for estimate in (advantages, values, returns)
            )

        for _ in range(config.epochs):
            for rows in minibatches(batch, config.minibatch_size, config.unroll_length, run.rng):
                minibatch, estimates = batch[rows], (advantages[rows], values[rows], returns[rows])
                arguments = self.network, minibatch, *estimates, config, run.now
                means, _ = self.optimizer.minimize(loss, arguments, minibatch.valid)
                if config.target_kl is not None and means["kl"] > config.target_kl:
                    return  # the mean is over all learners, so they all stop here


def learn(config: PPO, run: Run) -> None:
    """Algorithm 1."""
    learner = Learner(config, run)
    for _ in run.iterations():
        rows = run.collect()
        learner.update(run.batch(rows))


if __name__ == "__main__":  # a copy of this file takes the flags of `minirl train`
    from minirl.cli import train_file

    train_file(__file__)
