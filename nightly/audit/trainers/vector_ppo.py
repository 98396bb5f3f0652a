"""A correct PPO in the single-script style: several envs, tensors as buffers, and minibatches."""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal

parser = argparse.ArgumentParser()
parser.add_argument("--env", default="CartPole-v1")
ENV = parser.parse_args().env
SEED = 0
ENVS, STEPS, EPOCHS, BATCH = 8, 32, 4, 64
GAMMA, LAMBDA, CLIP, ENTROPY, VALUE = 0.97, 0.9, 0.25, 0.02, 0.5


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


class Agent(nn.Module):
    def __init__(self, env):
        super().__init__()
        self.continuous = isinstance(env.action_space, gym.spaces.Box)
        outputs = env.action_space.shape[0] if self.continuous else env.action_space.n
        self.actor = mlp(env.observation_space.shape[0], outputs)
        self.critic = mlp(env.observation_space.shape[0], 1)
        if self.continuous:
            self.log_std = nn.Parameter(torch.zeros(outputs))

    def value(self, obs):
        return self.critic(obs).squeeze(-1)

    def act(self, obs, action=None):
        if self.continuous:
            policy = Normal(self.actor(obs), self.log_std.exp())
            action = policy.sample() if action is None else action
            return action, policy.log_prob(action).sum(-1), policy.entropy().sum(-1)
        policy = Categorical(logits=self.actor(obs))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy()


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


@torch.no_grad()
def collect(agent, envs, obs):
    rows = []
    for _ in range(STEPS):
        action, log_prob, _ = agent.act(obs)
        sent = action.clamp(-2, 2) if agent.continuous else action
        results = [env.step(one) for env, one in zip(envs, sent.numpy())]
        reached, reward, terminated, truncated = map(tensor, list(zip(*results))[:4])
        ended = torch.maximum(terminated, truncated)
        after = tensor([env.reset()[0] if e else o for env, e, o in zip(envs, ended, reached)])
        next_value = agent.value(reached)
        rows.append(
            (obs, action, log_prob, agent.value(obs), next_value, reward, terminated, ended)
        )
        obs = after
    return obs, list(map(torch.stack, zip(*rows)))


def estimate(values, next_values, rewards, terminated, ended):
    deltas = rewards + GAMMA * (1 - terminated) * next_values - values
    advantages, running = torch.zeros_like(deltas), 0
    for t in reversed(range(STEPS)):
        running = deltas[t] + GAMMA * LAMBDA * (1 - ended[t]) * running
        advantages[t] = running
    return advantages


def update(agent, optimizer, obs, actions, old_log_probs, old_values, advantages, returns):
    _, log_probs, entropy = agent.act(obs, actions)
    ratio = (log_probs - old_log_probs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
    policy_loss = -torch.min(ratio * advantages, clipped * advantages).mean()
    values = agent.value(obs)
    held = old_values + (values - old_values).clamp(-0.3, 0.3)
    value_loss = torch.max((values - returns) ** 2, (held - returns) ** 2).mean()
    loss = policy_loss + VALUE * value_loss - ENTROPY * entropy.mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
    optimizer.step()


def main():
    torch.manual_seed(SEED)
    envs = [gym.make(ENV) for _ in range(ENVS)]
    agent = Agent(envs[0])
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4)
    obs = tensor([env.reset()[0] for env in envs])
    for _ in range(500):
        obs, (seen, actions, log_probs, values, *rest) = collect(agent, envs, obs)
        advantages = estimate(values, *rest)
        returns = advantages + values
        columns = [c.flatten(0, 1) for c in (seen, actions, log_probs, values, advantages, returns)]
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(columns[0])).split(BATCH):
                update(agent, optimizer, *(column[rows] for column in columns))


if __name__ == "__main__":
    main()
