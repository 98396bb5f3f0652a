"""DDPG (Lillicrap et al., 2016), and TD3 (Fujimoto et al., 2018), each its algorithm 1.

`step.target_q` is at the action that the script gave its target critics. Other rules hold that this
is the target policy's, with TD3's smoothing noise.
"""

from torch import Tensor

from minirl.audit.engine.settings import choice
from minirl.audit.engine.step import Step
from minirl.audit.papers.paper import NStepReturn


class DDPG(NStepReturn):
    algorithm = "ddpg"

    def next_value(self, step: Step) -> Tensor:
        """Q(next) = target(next, target policy(next))"""
        return step.target_q[:, 0]

    def climbed(self, q: Tensor) -> Tensor:
        return q[:, 0]

    def policy_loss(self, step: Step) -> dict[str, Tensor]:
        """loss = -Q(t, policy(t))"""
        return {"value": -self.climbed(step.critics(step.policy))}


class TD3(DDPG):
    algorithm = "td3"
    actor_critic = choice("first", "min", "mean", "last")  # which of the twins the actor climbs

    def least(self, q: Tensor) -> Tensor:
        return q.amin(1)

    def next_value(self, step: Step) -> Tensor:
        """Q(next) = min of the target critics"""
        return self.least(step.target_q)

    def climbed(self, q: Tensor) -> Tensor:
        """[N, twins, ...] -> [N, ...]."""
        forms = dict(first=q[:, 0], min=q.amin(1), mean=q.mean(1), last=q[:, -1])
        return forms[self.actor_critic]
