"""What a paper may read of a batch of N steps. Each tensor starts with that axis."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Categorical, Distribution, Independent
from torch.nn.utils.rnn import pad_sequence

from minirl.audit.table import Array
from minirl.audit.table.heads import Heads
from minirl.audit.table.proposals import Proposal
from minirl.audit.table.scores import FLOOR, Scores

HORIZON = 300  # steps of a sum that are followed


class Step:
    """A number is NaN where the audit cannot know it. A row that depends on one is not judged."""

    def __init__(self, heads: Heads, visits: Any, here: Array | None = None) -> None:
        self.heads, self.steps, self.visits = heads, heads.steps, visits
        self.here = visits.observation if here is None else here
        self.trains_policy = here is None and isinstance(visits, Scores)

    def at(self, observations: Array) -> Self:
        """Other steps, as the same updates saw them."""
        return type(self)(self.heads, self.visits, observations)

    # What the env did

    @cached_property
    def reward(self) -> Tensor:
        return tensor(self.steps.reward[self.here])

    @cached_property
    def terminated(self) -> Tensor:
        return torch.from_numpy(self.steps.terminated[self.here])

    @cached_property
    def truncated(self) -> Tensor:
        return torch.from_numpy(self.steps.truncated[self.here])

    @cached_property
    def legal(self) -> Tensor:
        """[N, actions], or [N, 1] if nothing is ever forbidden."""
        return torch.from_numpy(self.steps.legal[self.here])

    @cached_property
    def action(self) -> Tensor:
        """[N] for a Discrete one, from 0. Otherwise [N, dimensions], in the policy's own units."""
        if self.heads.roles.critiques:
            return tensor(self.heads.proposals.stored.latest(self.here, self.visits.time))
        if self.heads.roles.trains_policy:
            return self.as_action(self.heads.policy.drawn(self.here))
        return torch.from_numpy(self.heads.replayed.action[self.here].clip(min=0))

    # Other steps

    @cached_property
    def next(self) -> Self:
        """The observation that the step led to, also if that is its episode's final one."""
        return self.at(self.steps.next[self.here])

    @cached_property
    def ends_rollout(self) -> Tensor:
        """Whether the env's next step is not in the data that the update had."""
        if self.heads.data != "replay" and self.heads.roles.value:
            return torch.from_numpy(self.heads.critic.is_last_of_rollout(self.here, self.visits))
        following = self.steps.following[self.here]
        return torch.from_numpy(self.steps.stepped_at[following] > self.visits.time)

    @cached_property
    def goes_on(self) -> Tensor:
        """Whether a sum over steps goes on after this one."""
        return self.exists & ~torch.from_numpy(self.steps.ended[self.here]) & ~self.ends_rollout

    @cached_property
    def after(self) -> Self:
        """The step that such a sum goes on with."""
        return self.at(np.where(self.goes_on, self.steps.following[self.here], -1))

    @cached_property
    def previous(self) -> Self:
        """In its episode."""
        return self.at(self.steps.previous[self.here])

    @cached_property
    def following(self) -> Self:
        """The env's next step, also across an ending."""
        return self.at(self.steps.following[self.here])

    @cached_property
    def trained(self) -> Self:
        """The one whose row this is."""
        return self.at(self.visits.observation)

    @cached_property
    def first(self) -> Self:
        """Of its episode."""
        return self.at(self.steps.episode[self.here])

    @cached_property
    def index(self) -> Tensor:
        """In its episode, from 0."""
        return tensor(self.steps.index[self.here])

    @cached_property
    def exists(self) -> Tensor:
        return torch.from_numpy(self.here >= 0)

    def onwards(self, count: int = HORIZON) -> Iterator[Self]:
        """This step and those after it. Each `exists` only in the rows whose sum reaches it."""
        yield (step := self)
        while (count := count - 1) and (step := step.after).exists.any():
            yield step

    def last(self, count: int) -> Self:
        """Each row's last one among `onwards(count)`."""
        if (key := f"last of {count}") not in vars(self):
            chain = np.stack([step.here for step in self.onwards(count)])
            vars(self)[key] = self.at(chain[(chain >= 0).sum(0) - 1, np.arange(chain.shape[1])])
        return vars(self)[key]

    # What the critics said

    @cached_property
    def q(self) -> Tensor:
        """[N, actions]; [N, actions, atoms] for distributions; [N, twins, ...] for SAC and TD3."""
        if self.heads.data == "replay":
            return self.replayed("online")
        return self.computed(self.heads.critic.value_of(self.here, self.visits))

    @cached_property
    def target_q(self) -> Tensor:
        """The target network's. A critic that reads an action was given the policy's."""
        return self.replayed("target")

    @cached_property
    def value(self) -> Tensor:
        return self.q[:, 0]

    @cached_property
    def seen_target(self) -> Tensor:
        """The one that the script pulled this step's value to, read from the second derivative."""
        return tensor(self.heads.critic.target_of(self.here, self.visits))

    @cached_property
    def prediction(self) -> Tensor:
        """What `value_loss` trains: [N], or the [N, atoms] of the action that was taken."""
        return self.outputs.squeeze(1)

    def critics(self, action: Tensor) -> Tensor:
        """[N, dimensions] in the policy's units -> [N, twins], near the action that they read."""
        slopes = np.stack([self.proposal(one).slope for one in self.heads.roles.critics], 1)
        slopes = np.nan_to_num(slopes) * self.heads.proposals.line[0]
        return self.q + (tensor(slopes) * (action - action.detach())[:, None]).sum(2)

    # What the policy said

    @cached_property
    def outputs(self) -> Tensor:
        """Those of the head that is trained. The paper is differentiated by them."""
        return tensor(self.visits.outputs).requires_grad_()

    @cached_property
    def policy(self) -> Any:
        """A torch distribution over whole actions, or a deterministic policy's [N, dimensions]."""
        policy = self.heads.policy
        if self.trains_policy:
            return self.distribution(self.outputs)
        if self.heads.roles.critiques:
            return self.distribution(self.computed(self._proposed.parameters))
        return self.policy_of(policy.online, self.visits.time)

    @cached_property
    def old_policy(self) -> Any:
        """As it was when it acted."""
        return self.distribution(tensor(self.heads.policy.acted(self.here)))

    @cached_property
    def target_policy(self) -> Any:
        return self.policy_of(self.heads.policy.target, self.visits.time)

    @cached_property
    def log_prob(self) -> Tensor:
        return self.policy.log_prob(self.action)

    @cached_property
    def old_log_prob(self) -> Tensor:
        return self.old_policy.log_prob(self.action)

    @cached_property
    def target_log_prob(self) -> Tensor:
        return self.target_policy.log_prob(self.action)

    @cached_property
    def rsample(self) -> Tensor:
        """[N, dimensions]: the Gaussian's draw whose tanh the critics read, with its gradient."""
        mean, std = self.policy.mean, self.policy.stddev
        return mean + std * ((self.computed(self._proposed.draw) - mean) / std).detach()

    @cached_property
    def action_scale(self) -> Tensor:
        """[dimensions]: half the width of the env's Box."""
        return tensor(self.heads.recording.actions.high - self.heads.recording.actions.low) / 2

    # For variants

    def computed(self, outputs: Array) -> Tensor:
        """The script cannot have used what it never computed, so noise stands in for that. But
        behind a normaliser, it may only have gone unnamed."""
        if self.heads.recording.names.exact and (missing := np.isnan(outputs)).any():
            outputs = np.where(
                missing, np.random.default_rng(0).uniform(0.1, 1, outputs.shape), outputs
            )
        return tensor(outputs)

    def as_action(self, actions: Array) -> Tensor:
        if self.heads.policy.is_categorical:
            return torch.from_numpy(actions).long().clamp(min=0).squeeze(1)
        return tensor(actions)

    def policy_of(self, lookup: Any, before: Array) -> Distribution:
        parameters = self.heads.policy.masked(lookup, self.here, before)
        return self.distribution(self.computed(parameters))

    def distribution(self, parameters: Tensor) -> Any:
        policy, sizes = self.heads.policy, self.heads.recording.actions.sizes
        if not policy.family:
            return parameters
        if policy.is_categorical and len(sizes) == 1:
            return Categorical(logits=parameters, validate_args=False)
        if policy.is_categorical:
            padded = pad_sequence(list(parameters.T.split(list(sizes))), padding_value=FLOOR)
            each: Distribution = Categorical(logits=padded.permute(2, 1, 0), validate_args=False)
        else:
            names = [path.partition(".")[2] for path in policy.paths]
            names = names if names[-1] else ["loc", "scale"]
            arguments = dict(zip(names, parameters.chunk(len(names), 1), strict=True))
            each = getattr(distributions, policy.family)(**arguments, validate_args=False)
        return each if each.event_shape else Independent(each, 1, validate_args=False)

    def proposal(self, critic: frozenset[int]) -> Proposal:
        visits = self.visits
        return self.heads.proposals.latest(critic, self.here, visits.time, visits.position)

    @cached_property
    def _proposed(self) -> Proposal:
        copies = [] if self.trains_policy else self.heads.replayed.copies
        return self.proposal([*copies, *self.heads.roles.critics][0])

    def replayed(self, network: str) -> Tensor:
        roles, replayed, visits = self.heads.roles, self.heads.replayed, self.visits
        values = replayed.values(network, self.here, visits.time, visits.position)
        if roles.has_twins:
            return self.computed(values[..., 0] if roles.critiques else values)
        return self.computed(roles.by_action(values[:, 0])).squeeze(2)


def tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
