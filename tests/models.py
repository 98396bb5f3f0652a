"""Whole models, as users write them."""

import torch
from gymnasium.spaces import Box, MultiDiscrete, flatdim
from torch import nn


def outputs_for(action_space):
    if isinstance(action_space, MultiDiscrete):
        return int(action_space.nvec.sum())
    return flatdim(action_space)


class Heads(nn.Module):
    def __init__(self, size, action_space, q_values):
        super().__init__()
        self.actions = nn.Linear(size, outputs_for(action_space))
        self.value = None if q_values else nn.Linear(size, 1)
        is_box = isinstance(action_space, Box)
        self.log_std = nn.Parameter(torch.zeros(flatdim(action_space))) if is_box else None

    def forward(self, features):
        if self.value is None:
            return (self.actions(features),)
        spread = () if self.log_std is None else (self.log_std,)
        return self.actions(features), *spread, self.value(features)


class Plain(nn.Module):
    def __init__(self, observation_space, action_space, q_values=False, extra=nn.Identity):
        super().__init__()
        first = nn.Linear(flatdim(observation_space), 32)
        self.body = nn.Sequential(nn.Flatten(), first, extra(), nn.Tanh())
        self.heads = Heads(32, action_space, q_values)

    def forward(self, obs):
        return self.heads(self.body(obs))


class Stacked(nn.Module):
    """Two LSTM layers. Their state has the batch on its second axis."""

    def __init__(self, observation_space, action_space, q_values=False):
        super().__init__()
        self.lstm = nn.LSTM(flatdim(observation_space), 32, num_layers=2)
        self.heads = Heads(32, action_space, q_values)

    def initial_state(self, n):
        return torch.zeros(2, n, 32), torch.zeros(2, n, 32)

    def forward(self, obs, state):
        features, state = self.lstm(obs.flatten(2), state)
        return *self.heads(features), state


class Leaky(nn.Module):
    """A cell written by hand, whose state is a dict and starts from learned numbers."""

    def __init__(self, observation_space, action_space, q_values=False):
        super().__init__()
        self.write, self.start = (
            nn.Linear(flatdim(observation_space), 6),
            nn.Parameter(torch.ones(6)),
        )
        self.heads = Heads(6, action_space, q_values)

    def initial_state(self, n):
        return {"trace": self.start.expand(n, 6).reshape(n, 2, 3), "age": torch.zeros(n)}

    def forward(self, obs, state):
        trace, features = state["trace"].flatten(1), []
        for age, row in enumerate(obs.flatten(2)):
            trace = 0.8 * trace + self.write(row).tanh()
            features.append(trace + 0.1 * (state["age"][:, None] + age))
        state = {"trace": trace.view(-1, 2, 3), "age": state["age"] + len(obs)}
        return *self.heads(torch.stack(features)), state


def plain_q(observation_space, action_space):
    return Plain(observation_space, action_space, q_values=True)


def stacked_q(observation_space, action_space):
    return Stacked(observation_space, action_space, q_values=True)
