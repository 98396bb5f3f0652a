"""Runs a trainer on a seeded random env, and tells the weights that it reaches."""

import hashlib
import io
import os
import signal
import sys

import gymnasium as gym
import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS, UPDATES = 700, 80  # it ends once it has taken both


def train(source, arguments, answer):
    """In a process of its own, which then waits to be killed."""
    random, make, digest = np.random.default_rng(0), gym.make, hashlib.sha256()
    counts = dict(steps=0, updates=0)

    def finish(found):
        answer.send(found)
        signal.pause()

    class Random(gym.Wrapper):
        def reset(self, **_):
            self.length = 0
            return self.show(), {}

        def step(self, action):
            counts["steps"], self.length = counts["steps"] + 1, self.length + 1
            if counts["steps"] > 10 * STEPS and not counts["updates"] and os.getpid() == learner:
                finish("never trained")
            reward = float(random.normal(scale=0.5) + 0.1 * np.sum(action))
            return self.show(), reward, random.random() < 0.05, self.length >= 12, {}

        def show(self):
            self.legal = random.random(getattr(self.action_space, "n", 1)) < 0.7
            self.legal[random.integers(len(self.legal))] = True
            self.unwrapped.action_masks = self.legal.copy
            space = self.observation_space
            is_dict = isinstance(space, gym.spaces.Dict)
            view = random.uniform(-1, 1, (space["view"] if is_dict else space).shape).astype("f")
            return dict(view=view, action_mask=self.legal.astype("b")) if is_dict else view

    def after_step(optimizer, *_):
        weights = torch.cat(
            [p.detach().ravel() for g in optimizer.param_groups for p in g["params"]]
        )
        digest.update(weights.numpy().tobytes())
        counts["updates"] += 1
        if not weights.isfinite().all():
            finish(None)
        if counts["updates"] >= UPDATES and not 0 < counts["steps"] < STEPS:
            finish(digest.hexdigest())

    learner, sys.argv, sys.stderr = os.getpid(), ["train.py", *arguments], io.StringIO()
    gym.make = lambda *given, **named: Random(make(*given, **named).unwrapped)
    register_optimizer_step_post_hook(after_step)
    torch.set_num_threads(1)
    try:
        exec(compile(source, "train.py", "exec"), {"__name__": "__main__"})
    except Exception:
        finish(None)
    finish(digest.hexdigest())
