"""A correct TD3, or with --ddpg a DDPG. Its actions are in the env's own uneven units."""

import copy
import random
import sys

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
GAMMA, TAU, WARM_UP, BATCH = 0.95, 0.02, 300, 96
TWINS, DELAY, NOISE, NOISE_CLIP = (1, 1, 0, 0) if "--ddpg" in sys.argv else (2, 2, 0.25, 0.4)
LOW, HIGH = torch.tensor([-1, 0.0]), torch.tensor([3, 0.5])
MIDDLE, HALF = (HIGH + LOW) / 2, (HIGH - LOW) / 2


class Arm(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (5,))
    action_space = gym.spaces.Box(LOW.numpy(), HIGH.numpy())


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, obs):
        return MIDDLE + HALF * self.body(obs).tanh()


class Critic(nn.Module):
    """As in DDPG's paper, the action comes in at the second layer."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(5, 16), nn.Linear(18, 16), nn.Linear(16, 1)

    def forward(self, obs, action):
        features = torch.cat([self.first(obs).relu(), action], 1)
        return self.head(self.second(features).tanh())[:, 0]


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


def update(online, target, optimizers, rows, count):
    obs, action, reward, reached, terminated = map(tensor, zip(*rows))
    (actor, critics), (target_actor, target_critics) = online, target
    with torch.no_grad():
        noise = (torch.randn_like(action) * NOISE).clamp(-NOISE_CLIP, NOISE_CLIP)
        next_action = (target_actor(reached) + noise * HALF).clamp(LOW, HIGH)
        future = torch.stack([critic(reached, next_action) for critic in target_critics]).amin(0)
        goal = reward + GAMMA * (1 - terminated) * future
    optimizers[1].zero_grad()
    sum(F.mse_loss(critic(obs, action), goal) for critic in critics).backward()
    optimizers[1].step()
    if count % DELAY == 0:
        optimizers[0].zero_grad()
        (-critics[0](obs, actor(obs)).mean()).backward()
        optimizers[0].step()
        for own, other in zip(target.parameters(), online.parameters()):
            own.data.copy_((1 - TAU) * own.data + TAU * other.data)


def main():
    for seed in random.seed, torch.manual_seed:
        seed(SEED)
    gym.register("Arm-v0", Arm)
    env = gym.make("Arm-v0")
    online = nn.ModuleList([Actor(), nn.ModuleList(Critic() for _ in range(TWINS))])
    target = copy.deepcopy(online)
    optimizers = [torch.optim.Adam(part.parameters(), lr=1e-3) for part in online]
    obs, buffer = env.reset()[0], []
    for count in range(3000):
        if count < WARM_UP:
            action = LOW + (HIGH - LOW) * torch.rand(2)
        else:
            action = online[0](tensor(obs)).detach() + 0.1 * HALF * torch.randn(2)
        action = action.clamp(LOW, HIGH).numpy()
        reached, reward, terminated, truncated, _ = env.step(action)
        buffer.append((obs, action, reward, reached, terminated))
        obs = env.reset()[0] if terminated or truncated else reached
        if count >= WARM_UP:
            update(online, target, optimizers, random.choices(buffer, k=BATCH), count)


if __name__ == "__main__":
    main()
