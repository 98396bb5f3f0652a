"""A correct DQN with double Q, a dueling head, n-step targets and prioritized replay."""

import argparse
import copy
import random

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--n", type=int, default=1)
N = parser.parse_args().n
SEED = 0
GAMMA, EPSILON, ALPHA, BETA = 0.95, 0.3, 0.7, 0.5
CAPACITY, WARM_UP, BATCH, TRAIN_EVERY, PERIOD = 600, 400, 96, 8, 120


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.value, self.advantage = nn.Linear(16, 1), nn.Linear(16, 3)

    def forward(self, obs):
        features = self.body(obs)
        advantages = self.advantage(features)
        return self.value(features) + advantages - advantages.mean(-1, keepdim=True)


class Replay:
    def __init__(self):
        self.rows, self.priorities, self.added = [None] * CAPACITY, np.zeros(CAPACITY), 0

    def add(self, window):
        """The first step of the window, with the rewards of all of it."""
        (obs, action, *_), (*_, reached, terminated) = window[0], window[-1]
        reward = sum(GAMMA**k * step[2] for k, step in enumerate(window))
        discount = GAMMA ** len(window) * (1 - terminated)
        slot = self.added % CAPACITY
        self.rows[slot] = obs, action, reward, reached, discount
        self.priorities[slot] = self.priorities.max() or 1
        self.added += 1

    def sample(self):
        chances = self.priorities / self.priorities.sum()
        slots = np.random.choice(CAPACITY, BATCH, p=chances)
        weights = (CAPACITY * chances[slots]) ** -BETA
        columns = [*zip(*(self.rows[slot] for slot in slots)), weights / weights.max()]
        return slots, [torch.tensor(np.array(column), dtype=torch.float32) for column in columns]


def update(online, target, optimizer, replay):
    slots, (obs, action, reward, reached, discount, weights) = replay.sample()
    with torch.no_grad():
        best = online(reached).argmax(1, keepdim=True)
        future = target(reached).gather(1, best).squeeze(1)
    goal = reward + discount * future
    q = online(obs).gather(1, action.long()[:, None]).squeeze(1)
    loss = (weights * F.smooth_l1_loss(q, goal, reduction="none")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    replay.priorities[slots] = ((goal - q).detach().abs().numpy() + 1e-4) ** ALPHA


def main():
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(SEED)
    env, online, replay = gym.make("Acrobot-v1"), Dueling(), Replay()
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), lr=1e-3)
    obs, window = env.reset()[0], []
    for step in range(1, 4001):
        if step < WARM_UP or random.random() < EPSILON:
            action = random.randrange(3)
        else:
            action = online(torch.from_numpy(obs)).argmax().item()
        reached, reward, terminated, truncated, _ = env.step(action)
        ended = terminated or truncated
        window.append((obs, action, reward, reached, terminated))
        while len(window) == N or (ended and window):
            replay.add(window)
            window.pop(0)
        obs = env.reset()[0] if ended else reached
        if step >= WARM_UP and step % TRAIN_EVERY == 0:
            update(online, target, optimizer, replay)
        if step % PERIOD == 0:
            target.load_state_dict(online.state_dict())


if __name__ == "__main__":
    main()
