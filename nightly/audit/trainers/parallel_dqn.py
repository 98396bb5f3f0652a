"""A correct DQN on two forked learners, whose minibatches differ in size."""

import copy
import multiprocessing
import os
import random
import sys
import tempfile

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

SEED = 0
ENVS, GAMMA, BATCHES = 2, 0.9, (160, 240)


def tensor(values):
    return torch.as_tensor(np.array(values), dtype=torch.float32)


def update(online, target, optimizer, rows):
    obs, action, reward, reached, terminated = map(tensor, zip(*rows))
    with torch.no_grad():
        goal = reward + GAMMA * (1 - terminated) * target(reached).amax(1)
    errors = online(obs).gather(1, action.long()[:, None])[:, 0] - goal
    optimizer.zero_grad()
    (errors**2).mean().backward()
    for parameter in online.parameters():
        parameter.grad *= len(rows) / sum(BATCHES)
        dist.all_reduce(parameter.grad)
    optimizer.step()


def learn(rank, meeting_point):
    dist.init_process_group("gloo", store=dist.FileStore(meeting_point, 2), rank=rank, world_size=2)
    random.seed(SEED + rank)
    torch.manual_seed(SEED + rank)
    online = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    for parameter in online.parameters():
        dist.broadcast(parameter.data, 0)
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), lr=1e-3)
    envs, buffer = [gym.make("CartPole-v1") for _ in range(ENVS)], []
    seen = [env.reset(seed=SEED + rank * ENVS + index)[0] for index, env in enumerate(envs)]
    for step in range(1, 3001):
        best = online(tensor(seen)).argmax(1).tolist()
        for index, env in enumerate(envs):
            action = random.randrange(2) if random.random() < 0.5 else best[index]
            reached, reward, terminated, truncated, _ = env.step(action)
            buffer.append((seen[index], action, reward, reached, terminated))
            seen[index] = env.reset()[0] if terminated or truncated else reached
        if step >= 200 and step % 4 == 0:
            update(online, target, optimizer, random.choices(buffer, k=BATCHES[rank]))
        if step % 40 == 0:
            target.load_state_dict(online.state_dict())


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store")
        multiprocessing.get_context("fork").Process(target=learn, args=(1, store)).start()
        learn(0, store)
