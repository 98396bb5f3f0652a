"""A correct PPO in the textbook style: one env, lists, probabilities, and a one-step critic."""

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
HORIZON, EPOCHS, GAMMA, LAMBDA, CLIP = 40, 3, 0.9, 0.8, 0.15


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.policy_head, self.value_head = (
            nn.Linear(4, 32),
            nn.Linear(32, 2),
            nn.Linear(32, 1),
        )

    def probs(self, state):
        return F.softmax(self.policy_head(self.body(state).relu()), dim=-1)

    def value(self, state):
        return self.value_head(self.body(state).relu())


def learn(net, optimizer, memory):
    columns = (torch.tensor(np.array(column), dtype=torch.float32) for column in zip(*memory))
    state, action, reward, reached, old_prob, dead, over = (
        c.reshape(len(memory), -1) for c in columns
    )
    for _ in range(EPOCHS):
        target = (reward + GAMMA * net.value(reached) * (1 - dead)).detach()
        deltas = (target - net.value(state)).detach()
        advantage, running = torch.zeros_like(deltas), 0
        for t in reversed(range(len(memory))):
            advantage[t] = running = deltas[t] + GAMMA * LAMBDA * (1 - over[t]) * running
        ratio = net.probs(state).gather(1, action.long()) / old_prob
        objective = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        loss = F.smooth_l1_loss(net.value(state), target) - objective.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main():
    torch.manual_seed(SEED)
    env, net, memory = gym.make("CartPole-v1"), Net(), []
    optimizer = torch.optim.RMSprop(net.parameters(), lr=1e-3)
    for _ in range(5000):
        state, over = env.reset()[0], False
        while not over:
            probs = net.probs(torch.from_numpy(state))
            action = torch.multinomial(probs, 1).item()
            reached, reward, dead, late, _ = env.step(action)
            over = dead or late
            memory.append((state, action, reward / 10, reached, probs[action].item(), dead, over))
            state = reached
            if len(memory) == HORIZON:
                learn(net, optimizer, memory)
                memory.clear()


if __name__ == "__main__":
    main()
