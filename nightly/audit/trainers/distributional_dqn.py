"""A correct C51 with double Q and a dueling head, or with --quantiles a QR-DQN."""

import copy
import random
import sys

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
GAMMA, EPSILON, WARM_UP, BATCH, TRAIN_EVERY, PERIOD = 0.95, 0.3, 400, 96, 4, 100
ATOMS, V_MIN, V_MAX, QUANTILES = 21, -3.0, 5.0, "--quantiles" in sys.argv
SUPPORT = torch.linspace(V_MIN, V_MAX, ATOMS)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.value, self.advantage = nn.Linear(16, ATOMS), nn.Linear(16, 3 * ATOMS)

    def forward(self, obs):
        """-> [rows, actions, atoms]: quantiles, or probabilities."""
        features = self.body(obs)
        advantages = self.advantage(features).view(-1, 3, ATOMS)
        q = self.value(features).view(-1, 1, ATOMS) + advantages - advantages.mean(1, keepdim=True)
        return q if QUANTILES else q.softmax(2)


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


def best_action(network, obs):
    return (network(obs).mean(2) if QUANTILES else network(obs) @ SUPPORT).argmax(1)


def categorical_loss(own, future, reward, discount):
    moved = (reward + discount * SUPPORT).clamp(V_MIN, V_MAX)
    place = (moved - V_MIN) / (V_MAX - V_MIN) * (ATOMS - 1)
    below, above = place.floor(), place.ceil()
    goal = torch.zeros_like(future)
    goal.scatter_add_(1, below.long(), future * (above - place + (below == above)))
    goal.scatter_add_(1, above.long(), future * (place - below))
    return -(goal * own.log()).sum(1).mean()


def quantile_loss(own, future, reward, discount):
    errors = (reward + discount * future)[:, None] - own[..., None]
    fractions = (torch.arange(ATOMS)[:, None] + 0.5) / ATOMS
    huber = F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    return ((fractions - (errors.detach() < 0).float()).abs() * huber).sum(1).mean()


def update(online, target, optimizer, rows):
    obs, action, reward, reached, terminated = map(tensor, zip(*rows))
    with torch.no_grad():
        future = target(reached)[range(BATCH), best_action(online, reached)]
    own, discount = online(obs)[range(BATCH), action.long()], GAMMA * (1 - terminated)
    loss = quantile_loss if QUANTILES else categorical_loss
    optimizer.zero_grad()
    loss(own, future, reward[:, None], discount[:, None]).backward()
    optimizer.step()


def main():
    for seed in random.seed, torch.manual_seed:
        seed(SEED)
    env, online, buffer = gym.make("Acrobot-v1"), Network(), []
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), lr=1e-3)
    obs = env.reset()[0]
    for step in range(1, 4001):
        if step < WARM_UP or random.random() < EPSILON:
            action = random.randrange(3)
        else:
            action = best_action(online, tensor([obs])).item()
        reached, reward, terminated, truncated, _ = env.step(action)
        buffer.append((obs, action, reward, reached, terminated))
        obs = env.reset()[0] if terminated or truncated else reached
        if step >= WARM_UP and step % TRAIN_EVERY == 0:
            update(online, target, optimizer, random.choices(buffer, k=BATCH))
        if step % PERIOD == 0:
            target.load_state_dict(online.state_dict())


if __name__ == "__main__":
    main()
