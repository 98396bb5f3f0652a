"""A correct SAC for Discrete actions, with a learned temperature."""

import copy
import math
import random

import gymnasium as gym
import numpy as np
import torch
from torch import nn

SEED = 0
GAMMA, PERIOD, TARGET_ENTROPY, WARM_UP, BATCH = 0.9, 20, 0.5 * math.log(3), 300, 64


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def update(actor, critics, targets, log_alpha, optimizers, rows):
    obs, action, reward, reached, terminated = map(tensor, zip(*rows))
    alpha = log_alpha.exp().item()
    with torch.no_grad():
        next_log_probs = actor(reached).log_softmax(1)
        soft = torch.min(targets[0](reached), targets[1](reached)) - alpha * next_log_probs
        goal = reward + GAMMA * (1 - terminated) * (next_log_probs.exp() * soft).sum(1)
    taken = [critic(obs).gather(1, action.long()[:, None])[:, 0] for critic in critics]
    step(optimizers[0], sum(((q - goal) ** 2).mean() for q in taken))

    log_probs, least = actor(obs).log_softmax(1), torch.min(critics[0](obs), critics[1](obs))
    step(optimizers[1], (log_probs.exp() * (alpha * log_probs - least)).sum(1).mean())
    entropy = -(log_probs.exp() * log_probs).sum(1).detach()
    step(optimizers[2], (log_alpha.exp() * (entropy - TARGET_ENTROPY)).mean())


def main():
    for seed in random.seed, torch.manual_seed:
        seed(SEED)
    env, actor, critics = gym.make("Acrobot-v1"), mlp(), nn.ModuleList([mlp(), mlp()])
    targets, log_alpha = copy.deepcopy(critics), nn.Parameter(torch.tensor([-1.0]))
    groups = critics.parameters(), actor.parameters(), [log_alpha]
    optimizers = [torch.optim.Adam(group, lr=3e-4) for group in groups]
    obs, buffer = env.reset()[0], []
    for count in range(3000):
        action = actor(tensor(obs)).softmax(0).multinomial(1).item()
        reached, reward, terminated, truncated, _ = env.step(action)
        buffer.append((obs, action, reward, reached, terminated))
        obs = env.reset()[0] if terminated or truncated else reached
        if count >= WARM_UP:
            update(actor, critics, targets, log_alpha, optimizers, random.choices(buffer, k=BATCH))
        if count % PERIOD == 0:
            targets.load_state_dict(critics.state_dict())


if __name__ == "__main__":
    main()
