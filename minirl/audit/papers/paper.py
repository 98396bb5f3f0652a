"""What all papers share: the reward, and the returns that are made of it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from minirl.audit.engine.settings import choice, number
from minirl.audit.engine.step import Step


class Paper:
    algorithm = ""  # whose rules hold
    data = ""  # where batches come from: "rollouts", "fragments" or "replay"
    optional_terms: tuple[str, ...] = ("entropy", "kl")  # whose weight in a loss may be 0
    weights_per = "update"
    rounding = 0.0  # add it where float32 loses digits, and such a row is given that much room

    gamma = number(0.99, 0.01, 1)
    reward_transform = choice(None, "clip", "sign")
    reward_scale = number(1.0)
    reward_shift = choice(0.0, number(0.0))
    termination_reward = choice(0.0, number(0.0))

    def reward(self, step: Step) -> Tensor:
        reward = step.reward
        if self.reward_transform:
            reward = reward.sign() if self.reward_transform == "sign" else reward.clamp(-1, 1)
        extra = self.reward_shift + self.termination_reward * step.terminated
        return self.reward_scale * reward + extra

    def discounted(self, steps: Iterable[Step]) -> Tensor:
        """The sum of their rewards."""
        terms = [later.exists * self.gamma**k * self.reward(later) for k, later in enumerate(steps)]
        return torch.stack(terms).sum(0)

    def next_value(self, step: Step) -> Tensor:
        """What an observation is worth to the step that led to it."""
        return step.value

    def bootstrap(self, step: Step) -> Tensor:
        """A time limit ends the episode and not the task, so only a termination stops this."""
        return torch.where(step.terminated, 0, self.next_value(step.next))


class NStepReturn(Paper):
    """Sutton and Barto (2018), eq. 7.1. An ending shortens the window."""

    data = "replay"
    n_step = choice(*range(1, 11))

    def rewards(self, step: Step) -> Tensor:
        return self.discounted(step.onwards(self.n_step))

    def discount(self, step: Step) -> Tensor:
        return self.gamma ** sum(later.exists.double() for later in step.onwards(self.n_step))

    def target(self, step: Step) -> Tensor:
        """target = rewards(n steps) + gamma^n Q(next)"""
        return self.rewards(step) + self.discount(step) * self.bootstrap(step.last(self.n_step))


class LambdaReturn(Paper):
    """Sutton and Barto (2018), eq. 12.18. A script may standardise it in each round."""

    data = "rollouts"
    critic_lambda = number(0.95, 0, 1)
    return_mean, return_std = 0.0, 1.0

    def td_error(self, step: Step) -> Tensor:
        return self.reward(step) + self.gamma * self.bootstrap(step) - step.value

    def later_errors(self, step: Step) -> Tensor:
        """A(t+1), from the script's own target. So a fault shows only at the step that has it."""
        target = step.after.seen_target * self.return_std + self.return_mean
        return torch.where(step.goes_on, target - self.next_value(step.after), 0)

    def target(self, step: Step) -> Tensor:
        """target = r + gamma V(next) + gamma lambda A(t+1)"""
        future = self.bootstrap(step) + self.critic_lambda * self.later_errors(step)
        return (self.reward(step) + self.gamma * future - self.return_mean) / self.return_std
