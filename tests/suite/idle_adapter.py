"""Trainers that never learn, but offer the views that checks of learning need."""

import pickle
import zlib

import numpy as np
from gymnasium import spaces

from minirl.testing import Snapshot
from minirl.testing.protocol import EXTRAS, MORE_EXTRAS


class Zero:
    """Values of zero, and a uniform policy, whose greedy action is the first."""

    level = 0.0

    def __init__(self, task, share):
        self.task, self.share = task, share
        self.space, self.rng = task.make_env().action_space, np.random.default_rng(task.seed)
        self.space.seed(task.seed)
        self.steps, self.scores = 0, []

    def numbers(self, history, count):
        return np.full(count, self.level)

    def value(self, history):
        return self.numbers(history, 1)[0]

    def q_values(self, history):
        return self.numbers(history, self.space.n)

    def probabilities(self, history):
        weights = np.exp(self.q_values(history)) * self.legal(history)
        return weights / weights.sum()

    def legal(self, history):
        return history[-1]["action_mask"] if self.task.case.masked else 1

    def act(self, history, greedy):
        if isinstance(self.space, spaces.Discrete):
            chances = self.probabilities(history)
            drawn = chances.cumsum().searchsorted(self.rng.random())
            return self.space.start + (chances.argmax() if greedy else drawn)
        is_masked = self.task.case.masked  # and so each part's last choice is illegal
        action = self.rng.integers(self.space.nvec - 1) if is_masked else self.space.sample()
        return self.first_action() if greedy else action

    def first_action(self):
        low = getattr(self.space, "low", np.zeros(self.space.shape))
        return low.astype(self.space.dtype)

    def play(self, env, steps, copy, greedy=False):
        """-> the finished episodes' scores."""
        seen, scores = env.reset(seed=self.task.seed + copy)[0], [0]
        for _ in range(max(1, int(self.share * steps))):
            seen, reward, terminated, truncated, _ = env.step(self.act([seen], greedy))
            scores[-1] += reward
            if terminated or truncated:
                seen, scores = env.reset()[0], [*scores[-20:], 0]
        env.close()
        return scores[:-1]

    def reported_return(self):
        return np.mean(self.scores or 0)

    def evaluate(self, make_env, episodes):
        return np.mean(self.play(make_env(), 5 * episodes, 0, True) or 0)

    def snapshots(self):
        outputs = [[self.value(history)] for history in self.task.watch]
        return [[Snapshot(n, outputs, outputs) for n in range(1, 41)]] * self.task.case.learners

    def save(self, folder):
        (folder / "agent").write_bytes(pickle.dumps(self))


class Random(Zero):
    """Even its greedy action is random."""

    def act(self, history, greedy):
        return super().act(history, greedy=False)


class Constant(Zero):
    """One action, and one value, which is the right answer of several probes."""

    level = 1.0

    def act(self, history, greedy):
        return super().act(history, greedy=True)


class Frozen(Zero):
    """A network that keeps its first weights: its outputs depend on the seed and the input."""

    def numbers(self, history, count):
        seen = history[-1]["observation"] if self.task.case.masked else history[-1]
        code = zlib.crc32(seen.tobytes() if isinstance(seen, np.ndarray) else pickle.dumps(seen))
        return np.sin(np.arange(1, count + 1) * float(code % 1000) + self.task.seed)


class Idle:
    extras = EXTRAS + MORE_EXTRAS

    def __init__(self, kind, share=1):
        """It plays this share of the steps that it is asked for, but at least one."""
        self.kind, self.share = kind, share

    def unsupported(self, case):
        return None

    def train(self, task):
        return self.play(self.kind(task, self.share), task)

    def load(self, task, folder):
        return pickle.loads((folder / "agent").read_bytes())

    def resume(self, task, folder):
        return self.play(self.load(task, folder), task)

    def play(self, agent, task):
        for copy in range(2):  # more would only take longer
            agent.scores = agent.play(task.make_env(), (task.steps - agent.steps) // 2, copy)
        agent.steps = task.steps
        return agent


adapter = Idle(Random)
