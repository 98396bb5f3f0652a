"""A correct SAC with a learned temperature, on an env whose bounds are uneven."""

import copy
import random

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

SEED = 0
GAMMA, TAU, TARGET_ENTROPY, WARM_UP, BATCH = 0.95, 0.02, -2.0, 300, 64
LOW, HIGH = np.float32([-1, 0]), np.float32([3, 0.5])


class Arm(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (5,)), gym.spaces.Box(LOW, HIGH)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


def sample(actor, obs):
    """-> an action in [-1, 1], and its log-probability."""
    mean, log_std = actor(obs).chunk(2, -1)
    policy = Normal(mean, log_std.clamp(-5, 2).exp())
    x = policy.rsample()
    action = x.tanh()
    correction = (1 - action**2 + 1e-6).log()
    return action, policy.log_prob(x).sum(-1) - correction.sum(-1)


def values(critics, obs, action):
    """[twins, rows]."""
    return torch.stack([critic(torch.cat([obs, action], 1))[:, 0] for critic in critics])


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def update(actor, critics, targets, log_alpha, optimizers, rows):
    obs, action, reward, reached, terminated = map(tensor, zip(*rows))
    alpha = log_alpha.detach().exp()
    with torch.no_grad():
        next_action, next_log_prob = sample(actor, reached)
        future = values(targets, reached, next_action).amin(0) - alpha * next_log_prob
        goal = reward + GAMMA * (1 - terminated) * future
    first, second = values(critics, obs, action)
    step(optimizers[0], F.mse_loss(first, goal) + F.mse_loss(second, goal))

    proposed, log_prob = sample(actor, obs)
    step(optimizers[1], (alpha * log_prob - values(critics, obs, proposed).amin(0)).mean())
    step(optimizers[2], -(log_alpha * (log_prob.detach() + TARGET_ENTROPY)).mean())
    for own, other in zip(targets.parameters(), critics.parameters()):
        own.data.lerp_(other.data, TAU)


def main():
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(SEED)
    gym.register("Arm-v0", Arm)
    env, actor, critics = gym.make("Arm-v0"), mlp(5, 4), nn.ModuleList([mlp(7, 1), mlp(7, 1)])
    targets, log_alpha = copy.deepcopy(critics), torch.tensor(-1.0, requires_grad=True)
    groups = critics.parameters(), actor.parameters(), [log_alpha]
    optimizers = [torch.optim.Adam(group, lr=3e-4) for group in groups]
    obs, buffer = env.reset()[0], []
    for count in range(3000):
        if count < WARM_UP:
            action = np.random.uniform(-1, 1, 2)
        else:
            action = sample(actor, tensor(obs))[0].detach().numpy()
        sent = LOW + (action + 1) / 2 * (HIGH - LOW)
        reached, reward, terminated, truncated, _ = env.step(sent)
        buffer.append((obs, action, reward, reached, terminated))
        obs = env.reset()[0] if terminated or truncated else reached
        if count >= WARM_UP:
            update(actor, critics, targets, log_alpha, optimizers, random.choices(buffer, k=BATCH))


if __name__ == "__main__":
    main()
