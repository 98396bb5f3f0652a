"""Asynchronous PPO: actors keep playing with slightly old weights while the learner updates.

Luo et al. (2020), "IMPACT: Importance Weighted Asynchronous Architectures with Clipped Target
Networks", on the V-trace of Espeholt et al. (2018), "IMPALA". Three policies take part:

    behaviour   played the batch, with weights up to `max_lag` iterations old
    target      a copy of the network that is refreshed now and then: the trust region's centre
    online      is being trained

The loss is the one that RLlib calls APPO. V-trace corrects from the behaviour to the target policy,
and the values come from the online network, so the target supplies only policy outputs.

Deviations:
- A truncated episode is bootstrapped from its final observation, and its trace is cut there.
- The circular buffer uses each batch exactly `epochs` times, at evenly spread ages, instead of
  sampling at random and dropping what is left. All learners then take the same number of steps.
- Rewards are scaled, so that one set of defaults suits envs that pay in ones or in thousands.
- The actors wait rather than run further than `max_lag` ahead.

Tensors are time-major, [T, B]. `minirl.core.batch` describes the rows.
"""

import copy
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from minirl.core.batch import Batch, check_shapes
from minirl.core.config import Config
from minirl.core.learners import Learners
from minirl.core.networks import ActorCritic
from minirl.core.normalization import standardize
from minirl.core.schedules import Clock, Linear
from minirl.core.settings import Count, Fraction, Natural, Positive, Range, Rate
from minirl.runner.run import Run


@dataclass(frozen=True, kw_only=True)
class APPO(Config):
    """Asynchronous PPO: actor processes, V-trace and a target network."""

    actors: Natural = 1  # processes that sample; 0 gives the same lag within the learner's process
    num_envs: Count = 10  # copies of the env in each actor
    rollout_length: Count = 25  # rows in a fragment
    minibatch_size: Count = 250  # rows in one batch, at most; it is made of whole fragments
    max_lag: Natural | None = None  # iterations that actors run ahead; none: enough for all to work
    buffer_batches: Count = 4  # batches in the circular buffer (the paper's N)
    epochs: Count = 2  # times that each batch is trained on (K)
    target_every_updates: Count = 8  # period of the target network's refresh
    lr: Rate = Linear(1e-3, 0.0)  # Adam's learning rate
    gamma: Fraction = 0.99  # discount
    lam: Fraction = 1.0  # shortens V-trace's traces, as in TD(lambda)
    rho_max: Positive = 1.0  # limit of V-trace's importance weights (rho bar)
    target_ratio_max: Annotated[float, Range(1)] = 2.0  # limit of behaviour / target (IMPACT's rho)
    clip: Rate = 0.4  # how far the probability ratio is rewarded for moving
    value_coef: Rate = 0.25  # weight of the squared value error
    entropy_coef: Rate = 0.01  # weight of the entropy bonus
    target_kl: Positive | None = None  # adds a penalty that steers KL(target || online) to this
    kl_coef: Positive = 1.0  # that penalty's first weight
    normalize_advantages: bool = False  # to mean 0 and deviation 1, in each batch
    normalize_rewards: bool = True  # divide by the typical size of the discounted return
    shared_torso: bool | None = None  # for actor and critic; none: on images and your own encoder

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.needs(self.target_kl, "target_kl", "kl_coef")
        yield from self.needs(self.epochs > 1, "epochs above 1", "buffer_batches")
        if self.minibatch_size < self.rollout_length:
            yield "minibatch_size must be at least rollout_length: a batch holds whole fragments"


def vtrace(
    log_rhos: Tensor,
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    *,
    lam: float = 1.0,
    rho_max: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace's value targets (IMPALA eq. 1) and advantages. All tensors are [T] or [T, B].

    `log_rhos` is log(evaluated policy / behaviour policy) of the actions taken. `next_values[t]` is
    the value of the state that step t led to, in the same episode. No gradient passes through.
    """
    check_shapes(log_rhos, rewards, values, next_values, terminated, truncated)
    with torch.no_grad():
        rhos = log_rhos.exp().clamp(max=rho_max)
        traces = lam * log_rhos.exp().clamp(max=1)
        next_values = torch.where(terminated.bool(), 0, next_values)
        goes_on = ~torch.logical_or(terminated, truncated)
        goes_on[-1] = False  # as far as these rows can tell

        deltas = rhos * (rewards + gamma * next_values - values)
        corrections = list(deltas)  # will be targets - values
        for t in reversed(range(len(rewards) - 1)):
            carried = torch.where(goes_on[t], gamma * traces[t] * corrections[t + 1], 0)
            corrections[t] = corrections[t] + carried
        targets = values + torch.stack(corrections)
        # After an episode's last step, the next target belongs to another episode.
        next_targets = torch.where(goes_on, targets.roll(-1, 0), next_values)
        return targets, rhos * (rewards + gamma * next_targets - values)


def impact_ratio(online: Tensor, target: Tensor, behaviour: Tensor, ratio_max: float) -> Tensor:
    """online / max(target, behaviour / ratio_max), from the three log-probabilities.

    The ratio is to the target policy, unless that has all but dropped an action that was played.
    """
    return (online - torch.maximum(target, behaviour - math.log(ratio_max))).exp()


def loss(
    network: ActorCritic,
    target: ActorCritic,
    fragments: Batch,
    kl_coef: Tensor,
    config: APPO,
    now: Clock,
    learners: Learners,
) -> dict[str, Tensor]:
    """The loss for each step of [T + 1, B] rows, and its parts, each [T, B]."""
    batch = fragments[:-1]  # the last row is there only for its value
    policy, all_values = network(fragments, fragments.state[0])
    with torch.no_grad():
        target_policy = target.policy(fragments, fragments.state[0])
    log_probs = policy.log_prob(fragments.action)[:-1]
    target_log_probs = target_policy.log_prob(fragments.action)[:-1]

    values, next_values = all_values[:-1], all_values[1:]
    value_targets, advantages = vtrace(
        target_log_probs - batch.log_prob,
        batch.reward,
        values,
        next_values,
        batch.terminated,
        batch.truncated,
        config.gamma,
        lam=config.lam,
        rho_max=config.rho_max,
    )
    if config.normalize_advantages:
        advantages = standardize(advantages, batch.valid, learners)

    ratios = impact_ratio(log_probs, target_log_probs, batch.log_prob, config.target_ratio_max)
    clipped = ratios.clamp(1 - now(config.clip), 1 + now(config.clip))
    policy_loss = -torch.minimum(ratios * advantages, clipped * advantages)
    value_loss = (values - value_targets).square()
    entropy, kl = policy.entropy()[:-1], target_policy.kl(policy)[:-1]
    total = policy_loss + now(config.value_coef) * value_loss - now(config.entropy_coef) * entropy
    if config.target_kl is not None:
        total = total + kl_coef * kl
    return dict(loss=total, policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, kl=kl)


def adapt_kl_coef(kl_coef: Tensor, kl: Tensor, target_kl: float) -> Tensor:
    """Raise the penalty when the KL is twice its target, and lower it at half of it."""
    factor = torch.where(kl > 2 * target_kl, 1.5, torch.where(kl < target_kl / 2, 0.5, 1.0))
    return (kl_coef * factor).clamp(1e-6, 1e6)  # it could never recover from zero or infinity


class Learner:
    def __init__(self, config: APPO, run: Run) -> None:
        self.config, self.run = config, run
        self.network = run.build(ActorCritic, shared_torso=config.shared_torso)
        self.optimizer = run.build_optimizer()
        self.target = run.keep("target", copy.deepcopy(self.network).to(run.device))
        self.kl_coef = run.keep("kl_coef", torch.tensor(config.kl_coef).to(run.device))

    def update(self, fragments: Batch) -> None:
        """One gradient step on [T + 1, B] rows."""
        config, run = self.config, self.run
        networks = self.network, self.target
        arguments = *networks, fragments, self.kl_coef, config, run.now, run.learners
        means, _ = self.optimizer.minimize(loss, arguments, fragments.valid[:-1])
        if config.target_kl is not None:
            self.kl_coef.copy_(adapt_kl_coef(self.kl_coef, means["kl"], config.target_kl))
            run.log(kl_coef=self.kl_coef.clone())
        if self.optimizer.updates % config.target_every_updates == 0:
            self.target.load_state_dict(self.network.state_dict())


def learn(config: APPO, run: Run) -> None:
    """IMPACT's algorithm 1. The actors play on while the learner updates."""
    learner = Learner(config, run)
    actors = run.start_actors(config.actors, config.minibatch_size, config.max_lag)
    run.require_rows(config.buffer_batches * config.minibatch_size)
    buffer: deque[Batch] = deque(maxlen=config.buffer_batches)  # newest first
    # A batch is trained on once at each of these ages, counted in batches that came after it.
    ages = np.linspace(0, config.buffer_batches - 1, config.epochs).round().astype(int)
    for _ in run.iterations():
        # The actors get the latest weights with a new order, and play it in the background.
        actors.publish(learner.network)
        while len(actors.orders) <= actors.max_lag:
            actors.order()
        # The learner waits only for the oldest order, which was placed `max_lag` iterations ago.
        # So its behaviour policy lags by all the updates since, and by more while it is buffered.
        for rows in run.receive(actors):
            buffer.appendleft(run.batch(rows))
            for age in ages[ages < len(buffer)]:
                learner.update(buffer[age])


if __name__ == "__main__":  # a copy of this file takes the flags of `minirl train`
    from minirl.cli import train_file

    train_file(__file__)
