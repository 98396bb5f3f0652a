"""A correct REINFORCE that learns after each episode, and with --baseline has a critic."""

import sys

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

SEED = 0
GAMMA, BASELINE = 0.9, "--baseline" in sys.argv


def mlp(outputs):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, outputs))


def play(env, actor):
    obs, over, rows = env.reset()[0], False, []
    while not over:
        seen = torch.from_numpy(obs)
        policy = Categorical(logits=actor(seen))
        action = policy.sample()
        obs, reward, terminated, truncated, _ = env.step(action.item())
        rows.append((seen, policy.log_prob(action), reward))
        over = terminated or truncated
    return zip(*rows)


def rewards_to_go(rewards):
    returns, total = [], 0.0
    for reward in reversed(rewards):
        total = reward + GAMMA * total
        returns.insert(0, total)
    return torch.tensor(returns)


def update(critic, optimizer, seen, log_probs, rewards):
    returns, loss = rewards_to_go(rewards), 0
    if BASELINE:
        errors = returns - critic(torch.stack(seen))[:, 0]
        advantages, loss = errors.detach(), (errors**2).sum()
    else:
        advantages = (returns - returns.mean()) / (returns.std(correction=0) + 1e-8)
    loss = loss - (torch.stack(log_probs) * advantages).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main():
    torch.manual_seed(SEED)
    env, actor, critic = gym.make("Acrobot-v1"), mlp(3), mlp(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    for _ in range(2000):
        update(critic, optimizer, *play(env, actor))


if __name__ == "__main__":
    main()
