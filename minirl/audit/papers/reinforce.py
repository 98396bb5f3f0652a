"""REINFORCE (Williams, 1992), as in Sutton and Barto (2018), sections 13.3 and 13.4."""

from torch import Tensor

from minirl.audit.engine.settings import choice, number
from minirl.audit.engine.step import Step
from minirl.audit.papers.paper import Paper


class PolicyGradient(Paper):
    """Standardised advantages have a centre, and their deviation is part of the term's weight."""

    centre = number(0.0, -100, 100, per="update")
    discounts_the_state = choice(False, True)  # the gamma^t that most scripts leave out

    def advantage(self, step: Step) -> Tensor:
        raise NotImplementedError

    def log_prob(self, step: Step) -> Tensor:
        return step.log_prob

    def entropy(self, step: Step) -> Tensor:
        return step.policy.entropy()

    def objective(self, step: Step, advantage: Tensor) -> Tensor:
        discount = self.gamma**step.index if self.discounts_the_state else 1
        return discount * advantage * self.log_prob(step)

    def policy_loss(self, step: Step) -> dict[str, Tensor]:
        """loss = -advantage x log p - entropy"""
        objective = self.objective(step, self.advantage(step) - self.centre)
        return {"policy": -objective, "entropy": -self.entropy(step)}


class REINFORCE(PolicyGradient):
    algorithm, data = "reinforce", "rollouts"
    reward_scale = 1.0  # it cannot be told from the loss's weight
    rewards_to_go = True

    def returns(self, step: Step) -> Tensor:
        """Without a critic, nothing can stand in for what a time limit cuts off."""
        return self.discounted((step if self.rewards_to_go else step.first).onwards())

    def advantage(self, step: Step) -> Tensor:
        """advantage = the discounted rewards from this step to the end of its episode"""
        return self.returns(step)


class REINFORCEWithBaseline(REINFORCE):
    reward_scale = number(1.0)
    return_mean, return_std = 0.0, 1.0

    def target(self, step: Step) -> Tensor:
        """target = the discounted rewards from this step to the end of its episode"""
        return (self.returns(step) - self.return_mean) / self.return_std

    def advantage(self, step: Step) -> Tensor:
        """advantage = target - V(t)"""
        return step.seen_target - step.value
