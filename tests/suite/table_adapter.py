"""Tabular Q-learning behind the adapter protocol: it starts at once, for tests of the kit."""

from collections import defaultdict

import numpy as np

from minirl.testing import Case


def unsupported(case):
    return None if case == Case("dqn") else "a table does plain Q-learning"


def is_over(terminated, truncated):
    return terminated


def train(task):
    env, rng = task.make_env(), np.random.default_rng(task.seed)
    table = defaultdict(lambda: np.zeros(env.action_space.n))
    observation, _ = env.reset(seed=task.seed)
    for _ in range(task.steps):
        action = rng.integers(env.action_space.n)
        following, reward, terminated, truncated, _ = env.step(action)
        future = 0 if is_over(terminated, truncated) else table[following.tobytes()].max()
        values = table[observation.tobytes()]
        values[action] += 0.2 * (reward + task.gamma * future - values[action])
        observation = env.reset()[0] if terminated or truncated else following
    return Agent(table)


class Agent:
    def __init__(self, table):
        self.table = table

    def q_values(self, history):
        return self.table[history[-1].tobytes()]

    def act(self, history, greedy):
        return self.q_values(history).argmax()
