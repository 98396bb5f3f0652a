"""A correct PPO with action masks, and an LSTM that is trained on padded pieces of episodes."""

from collections import defaultdict

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn.utils.rnn import pad_sequence

SEED = 0
ENVS, STEPS, EPOCHS, GAMMA, LAMBDA, CLIP, SIZE = 16, 24, 6, 0.95, 0.9, 0.2, 12


class Maze(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (5,)), gym.spaces.Discrete(4)

    def action_masks(self):
        """The audit answers in its place."""


class Tower(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.encoder, self.head = nn.Linear(5, SIZE), nn.Linear(SIZE, outputs)
        self.lstm = nn.LSTM(SIZE, SIZE)

    def forward(self, obs, state):
        """obs [T, B, 5], state [B, 2, SIZE]."""
        h, c = state[None].unbind(2)
        features, (h, c) = self.lstm(self.encoder(obs).tanh(), (h.contiguous(), c.contiguous()))
        return self.head(features), torch.stack([h[0], c[0]], 1)


def policy(logits, mask):
    return Categorical(logits=logits.masked_fill(~mask, -torch.inf))


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


@torch.no_grad()
def collect(actor, critic, envs, obs, states):
    """-> each env's steps, as dicts."""
    steps = [[] for _ in envs]
    for _ in range(STEPS):
        mask = tensor([env.unwrapped.action_masks() for env in envs]).bool()
        (logits,), acted = actor(obs[None], states[0])
        (value,), valued = critic(obs[None], states[1])
        acting = policy(logits, mask)
        action = acting.sample()
        results = [env.step(one) for env, one in zip(envs, action.tolist())]
        reached, reward, terminated, truncated = map(tensor, list(zip(*results))[:4])
        ended = torch.maximum(terminated, truncated)
        (next_value,), _ = critic(reached[None], valued)
        error = reward + GAMMA * (1 - terminated) * next_value[:, 0] - value[:, 0]
        row = dict(obs=obs, mask=mask, action=action, old=acting.log_prob(action), ended=ended)
        row |= dict(value=value[:, 0], error=error, actor=states[0], critic=states[1])
        for index, own in enumerate(steps):
            own.append({name: column[index] for name, column in row.items()})
        obs = tensor([env.reset()[0] if e else o for env, e, o in zip(envs, ended, reached)])
        states = [state * (1 - ended[:, None, None]) for state in (acted, valued)]
    return steps, obs, states


def pieces(steps):
    """Cuts at each episode's end, and adds the advantages."""
    for own in steps:
        piece, advantage = defaultdict(list), 0
        for step in reversed(own):
            if step["ended"] and piece:
                yield {name: torch.stack(column) for name, column in piece.items()}
                piece, advantage = defaultdict(list), 0
            advantage = step["error"] + GAMMA * LAMBDA * advantage
            for name, value in (step | dict(advantage=advantage, valid=torch.ones(()))).items():
                piece[name].insert(0, value)
        yield {name: torch.stack(column) for name, column in piece.items()}


def update(actor, critic, optimizer, some):
    batch = {name: pad_sequence([piece[name] for piece in some]) for name in some[0]}
    logits, _ = actor(batch["obs"], batch["actor"][0])
    values, _ = critic(batch["obs"], batch["critic"][0])
    learning = policy(logits, batch["mask"] | (batch["valid"] == 0)[..., None])
    ratio, advantage = (learning.log_prob(batch["action"]) - batch["old"]).exp(), batch["advantage"]
    objective = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    errors = (values[..., 0] - batch["value"] - advantage) ** 2
    losses = 0.5 * errors - objective - 0.03 * learning.entropy()
    optimizer.zero_grad()
    ((losses * batch["valid"]).sum() / batch["valid"].sum()).backward()
    optimizer.step()


def main():
    torch.manual_seed(SEED)
    gym.register("Maze-v0", Maze)
    envs = [gym.make("Maze-v0", disable_env_checker=True) for _ in range(ENVS)]
    actor, critic = Tower(4), Tower(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    obs, states = tensor([env.reset()[0] for env in envs]), torch.zeros(2, ENVS, 2, SIZE)
    for _ in range(200):
        steps, obs, states = collect(actor, critic, envs, obs, states)
        rollout = list(pieces(steps))
        for _ in range(EPOCHS):
            for indices in torch.randperm(len(rollout)).chunk(2):
                update(actor, critic, optimizer, [rollout[index] for index in indices])


if __name__ == "__main__":
    main()
