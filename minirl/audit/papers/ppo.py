"""PPO (Schulman et al., 2017), eq. 7 and 8, with the dual clip of Ye et al. (2020)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from minirl.audit.engine.settings import choice, threshold
from minirl.audit.engine.step import Step
from minirl.audit.papers.a2c import A2C

PENALTIES: dict[str, Callable[[Step, Tensor], Tensor]] = {
    "KL(old || new)": lambda step, log_ratio: kl_divergence(step.old_policy, step.policy),
    "KL(new || old)": lambda step, log_ratio: kl_divergence(step.policy, step.old_policy),
    "KL(target || new)": lambda step, log_ratio: kl_divergence(step.target_policy, step.policy),
    "KL(new || target)": lambda step, log_ratio: kl_divergence(step.policy, step.target_policy),
    "(ratio - 1 - log ratio)": lambda step, log_ratio: log_ratio.expm1() - log_ratio,
    "(log ratio)^2 / 2": lambda step, log_ratio: log_ratio**2 / 2,
    "-log ratio": lambda step, log_ratio: -log_ratio,
}


class PPO(A2C):
    algorithm = "ppo"
    clip_below, clip_above, dual_clip = threshold(0.01), threshold(0.01), threshold(2.0)
    penalty = choice(None, *PENALTIES)

    def old_log_prob(self, step: Step) -> Tensor:
        return step.old_log_prob

    def ratio(self, step: Step) -> Tensor:
        """ratio = exp(log p(now) - log p(when it acted))"""
        return (self.log_prob(step) - self.old_log_prob(step)).exp()

    def clipped(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 - self.clip_below, 1 + self.clip_above)

    def objective(self, step: Step, advantage: Tensor) -> Tensor:
        """min(ratio x A, clamp(ratio, 1 - clip, 1 + clip) x A)"""
        ratio = self.ratio(step)
        ratio = torch.where(advantage < 0, ratio.clamp(max=self.dual_clip), ratio)
        return torch.min(ratio * advantage, self.clipped(ratio) * advantage)

    def policy_loss(self, step: Step) -> dict[str, Tensor]:
        """loss = -min(ratio x A, clamp(ratio) x A) - entropy + KL"""
        terms = super().policy_loss(step)
        if self.penalty:
            terms["kl"] = PENALTIES[self.penalty](step, step.log_prob - step.old_log_prob)
        return terms
