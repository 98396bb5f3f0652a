"""A correct PQN: Q(lambda) on rollouts of several envs, with layer norm."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

SEED = 0
ENVS, STEPS, EPOCHS, BATCH, GAMMA, LAMBDA, EPSILON = 8, 32, 4, 128, 0.95, 0.65, 0.3


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


@torch.no_grad()
def collect(network, envs, obs):
    rows = []
    for _ in range(STEPS):
        explores = torch.rand(ENVS) < EPSILON
        action = torch.where(explores, torch.randint(3, (ENVS,)), network(obs).argmax(1))
        results = [env.step(one) for env, one in zip(envs, action.tolist())]
        reached, reward, terminated, truncated = map(tensor, list(zip(*results))[:4])
        ended = torch.maximum(terminated, truncated)
        rows.append((obs, action, reward, network(reached).amax(1), terminated, ended))
        obs = tensor([env.reset()[0] if e else o for env, e, o in zip(envs, ended, reached)])
    return obs, list(map(torch.stack, zip(*rows)))


def lambda_returns(rewards, next_values, terminated, ended):
    returns, later = torch.zeros_like(rewards), next_values[-1]
    for t in reversed(range(STEPS)):
        mixed = next_values[t] + LAMBDA * (1 - ended[t]) * (later - next_values[t])
        returns[t] = later = rewards[t] + GAMMA * (1 - terminated[t]) * mixed
    return returns


def update(network, optimizer, obs, action, returns):
    q = network(obs).gather(1, action[:, None])[:, 0]
    optimizer.zero_grad()
    ((q - returns) ** 2).mean().backward()
    optimizer.step()


def main():
    torch.manual_seed(SEED)
    envs = [gym.make("Acrobot-v1") for _ in range(ENVS)]
    network = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.RAdam(network.parameters(), lr=1e-3)
    obs = tensor([env.reset()[0] for env in envs])
    for _ in range(200):
        obs, (seen, actions, *rest) = collect(network, envs, obs)
        columns = [column.flatten(0, 1) for column in (seen, actions, lambda_returns(*rest))]
        for _ in range(EPOCHS):
            for rows in torch.randperm(ENVS * STEPS).split(BATCH):
                update(network, optimizer, *(column[rows] for column in columns))


if __name__ == "__main__":
    main()
