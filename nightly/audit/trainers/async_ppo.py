"""A correct APPO, whose actor plays in a forked process with weights that are two batches old."""

import copy
import multiprocessing

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

SEED = 0
ENVS, STEPS, EPOCHS, PERIOD = 16, 20, 3, 5
GAMMA, LAMBDA, RHO_MAX, C_MAX, CLIP = 0.95, 0.9, 1.5, 1.0, 0.3


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
        self.policy, self.value = nn.Linear(16, 3), nn.Linear(16, 1)

    def forward(self, obs):
        features = self.body(obs)
        return Categorical(logits=self.policy(features)), self.value(features).squeeze(-1)


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


@torch.no_grad()
def act(network, orders, fragments):
    envs = [gym.make("Acrobot-v1") for _ in range(ENVS)]
    obs = tensor([env.reset()[0] for env in envs])
    while True:
        network.load_state_dict({name: tensor(array) for name, array in orders.get().items()})
        rows = []
        for _ in range(STEPS):
            policy, _ = network(obs)
            action = policy.sample()
            results = [env.step(one) for env, one in zip(envs, action.tolist())]
            reached, reward, terminated, truncated = map(tensor, list(zip(*results))[:4])
            ended = torch.maximum(terminated, truncated)
            rows.append((obs, action, policy.log_prob(action), reward, reached, terminated, ended))
            obs = tensor([env.reset()[0] if e else o for env, e, o in zip(envs, ended, reached)])
        fragments.put([torch.stack(column).numpy() for column in zip(*rows)])


def update(online, target, optimizer, fragment):
    obs, action, behaviour, reward, reached, terminated, ended = map(torch.from_numpy, fragment)
    policy, values = online(obs)
    with torch.no_grad():
        centre = target(obs)[0].log_prob(action)
        w = (centre - behaviour).exp()
        rho, c = w.clamp(max=RHO_MAX), w.clamp(max=C_MAX)
        errors = reward + GAMMA * (1 - terminated) * online(reached)[1] - values
        ahead = torch.zeros(STEPS + 1, ENVS)  # target minus value
        for t in reversed(range(STEPS)):
            ahead[t] = rho[t] * errors[t] + GAMMA * LAMBDA * c[t] * (1 - ended[t]) * ahead[t + 1]
        targets = values + ahead[:-1]
        advantages = rho * (errors + GAMMA * (1 - ended) * ahead[1:])
    ratio = (policy.log_prob(action) - torch.maximum(centre, behaviour - np.log(2))).exp()
    objective = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    optimizer.zero_grad()
    (0.5 * (values - targets) ** 2 - objective - 0.02 * policy.entropy()).mean().backward()
    optimizer.step()


def main():
    torch.manual_seed(SEED)
    online, context = Network(), multiprocessing.get_context("fork")
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), lr=1e-3)
    orders, fragments = context.Queue(), context.Queue()
    context.Process(target=act, args=(online, orders, fragments), daemon=True).start()
    for batch in range(300):
        orders.put({name: weight.numpy().copy() for name, weight in online.state_dict().items()})
        if batch < 2:
            continue
        fragment = fragments.get()
        for epoch in range(EPOCHS):
            update(online, target, optimizer, fragment)
            if (batch * EPOCHS + epoch) % PERIOD == 0:
                target.load_state_dict(online.state_dict())


if __name__ == "__main__":
    main()
