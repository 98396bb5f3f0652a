"""Where minirl's time goes in each workload: `python -m nightly.speed.shares [WORKLOAD...]`.

It times a few whole calls. A profiler would slow the many small ones, and so overstate them.
"""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch

import minirl
from minirl.core import optimizer
from minirl.envs import single, vector
from minirl.replay import Replay
from minirl.runner import rollout
from nightly.speed.workloads import WORKLOADS, config_and_env

PARTS = [
    ("env", single, "step_env"),
    ("env", vector, "step_env"),
    ("collect", rollout.Collector, "collect"),
    *(("replay", Replay, name) for name in ("add", "sample", "update_priorities")),
    ("backward", torch.Tensor, "backward"),
    ("step", optimizer.Optimizer, "step"),
]


def shares(workload):
    seconds, marks = Counter(), []

    def timed(part, function):
        def wrapper(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            seconds[part] += time.perf_counter() - start
            return result

        return wrapper

    def mark(run):
        if run.optimizer.updates:
            marks.append(seconds + Counter(all=time.perf_counter()))

    config, env = config_and_env(workload.name, threads=workload.threads)
    with ExitStack() as patches:
        for part, owner, name in PARTS:
            patches.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        steps = round(workload.steps * workload.aim)
        minirl.train(config, env, steps, device="cpu", callback=mark, progress=False)
    spent = marks[-1] - marks[0]
    parts = {
        "the env": spent["env"],
        "acting": spent["collect"] - spent["env"],
        "replay": spent["replay"],
        "forward, loss and the rest": spent["all"]
        - spent["collect"]
        - spent["replay"]
        - spent["step"],
        "backward": spent["backward"],
        "clipping and Adam": spent["step"] - spent["backward"],
    }
    return {part: f"{share / spent['all']:.0%}" for part, share in parts.items()}


if __name__ == "__main__":
    for workload in WORKLOADS:
        # APPO samples in another process, and the replay workload is one part already.
        if workload.name in (sys.argv[1:] or {w.name for w in WORKLOADS} - {"appo", "replay"}):
            print(workload.name, shares(workload), flush=True)
