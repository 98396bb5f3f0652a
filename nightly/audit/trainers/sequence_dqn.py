"""A correct DQN with masks, a GRU cell, and prioritized sequences that start with a burn-in."""

import copy
import random

import gymnasium as gym
import numpy as np
import torch
from torch import nn

SEED = 0
GAMMA, EPSILON, ALPHA, BETA, MIX = 0.9, 0.6, 0.8, 0.5, 0.7
BURN_IN, LENGTH, BATCH, SIZE, ACTIONS = 2, 4, 96, 12, 5


class Maze(gym.Env):
    action_space = gym.spaces.Discrete(ACTIONS)
    observation_space = gym.spaces.Dict(
        view=gym.spaces.Box(-1, 1, (6,)), action_mask=gym.spaces.MultiBinary(ACTIONS)
    )


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(6, SIZE), nn.Linear(SIZE, ACTIONS)

    def forward(self, obs, first, state):
        """obs [B, T, 6], first [B, T], state [B, SIZE]."""
        features = []
        for t in range(obs.shape[1]):
            state = self.cell(obs[:, t], state * (1 - first[:, t, None]))
            features.append(state)
        return self.head(torch.stack(features, 1)), state


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


def update(online, target, optimizer, sequences, priorities):
    chances = np.array(priorities) ** ALPHA / (np.array(priorities) ** ALPHA).sum()
    drawn = np.random.choice(len(sequences), BATCH, p=chances)
    weights = tensor(chances[drawn] ** -BETA)
    columns = map(torch.stack, zip(*(sequences[index] for index in drawn)))
    obs, legal, first, state, action, reward, terminated, valid = columns
    with torch.no_grad():
        _, warm = online(obs[:, :BURN_IN], first[:, :BURN_IN], state[:, 0])
        future, _ = target(obs, first, state[:, 0])
        future = future.masked_fill(legal == 0, -torch.inf)[:, BURN_IN + 1 :].amax(2)
    trained = slice(BURN_IN, -1)
    q, _ = online(obs[:, trained], first[:, trained], warm)
    goal = reward[:, trained] + GAMMA * (1 - terminated[:, trained]) * future
    errors = (q.gather(2, action[:, trained, None].long())[..., 0] - goal) * valid[:, trained]
    optimizer.zero_grad()
    (errors**2 * weights[:, None] / weights.max()).mean().backward()
    optimizer.step()
    sizes, counts = errors.detach().abs(), valid[:, trained].sum(1)
    for index, new in zip(drawn, MIX * sizes.amax(1) + (1 - MIX) * sizes.sum(1) / counts):
        priorities[index] = float(new) + 1e-5


def main():
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(SEED)
    gym.register("Maze-v0", Maze)
    env, online = gym.make("Maze-v0"), Network()
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), lr=1e-3)
    rows, sequences, priorities = [], [], []
    obs, first, ended, state = env.reset()[0], True, False, torch.zeros(1, SIZE)
    for step in range(1, 6001):
        view, legal = obs["view"], obs["action_mask"]
        with torch.no_grad():
            q, after = online(tensor([[view]]), tensor([[first]]), state)
        action = int(q[0, 0].masked_fill(tensor(legal) == 0, -torch.inf).argmax())
        if random.random() < EPSILON:
            action = int(random.choice(np.flatnonzero(legal)))
        seen = view, legal, first, state[0].numpy(), action
        if ended:  # the final observation is a row that is only bootstrapped from
            rows.append((*seen, 0, False, False))
            obs, first, ended = env.reset()[0], True, False
        else:
            obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((*seen, reward, terminated, True))
            first, ended = False, terminated or truncated
        state = after
        if step % LENGTH == 0 and step > BURN_IN + LENGTH:
            sequences.append(list(map(tensor, zip(*rows[-BURN_IN - LENGTH - 1 :]))))
            priorities.append(max(priorities, default=1.0))
        if step >= 400 and step % 16 == 0:
            update(online, target, optimizer, sequences, priorities)
        if step % 128 == 0:
            target.load_state_dict(online.state_dict())


if __name__ == "__main__":
    main()
