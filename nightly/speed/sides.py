"""One side of a comparison, in a process of its own: `python -m nightly.speed.sides SIDE WORKLOAD`.

It runs the workload once for each line that it is sent, and answers with a line of JSON.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from nightly.speed.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
OWN_ENVIRONMENT = ("rllib", "tianshou")  # these need other versions of the shared libraries


class Side:
    def __init__(self, name, workload):
        self.name, self.workload, self.runs = name, workload, []

    @cached_property
    def process(self):  # starts with the first run, so that two start-ups never overlap
        python = sys.executable
        if self.name in OWN_ENVIRONMENT:
            python = Path(os.environ.get("MINIRL_PEERS", ".venv-peers"), self.name, "bin", "python")
            assert python.exists(), f"{python} is missing: `make bench` builds it"
        changes = {"OMP_NUM_THREADS": str(self.workload.threads), "PYTHONPATH": str(ROOT)}
        return subprocess.Popen(
            [python, "-m", "nightly.speed.sides", self.name, self.workload.name],
            env=os.environ | changes,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self):
        print(file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the {self.name} side ended with exit code {self.process.wait()}"
        self.runs.append(json.loads(answer))

    def each(self, name):
        return [run[name] for run in self.runs]

    def summary(self):
        return {
            "steps_per_second": round(median(self.each("steps_per_second"))),
            "updates_per_1000_steps": round(1000 * median(self.each("updates_per_step")), 1),
            "startup_seconds": round(self.runs[0]["startup_seconds"], 1),
            "peak_megabytes": round(max(self.each("peak_bytes")) / 1e6),
        }

    def close(self):
        if "process" in vars(self):
            self.process.communicate()


def measure(run, workload):
    """Speed counts from the first round of updates on. All before it is start-up."""
    me, ticks, children_bytes = psutil.Process(), [], []

    def tick(steps, updates):
        if updates and not ticks:  # reading this takes time, so only before the clock starts
            children_bytes.extend(c.memory_full_info().uss for c in me.children(recursive=True))
        if updates:
            ticks.append((time.time(), steps, updates))

    with tempfile.TemporaryDirectory() as folder:
        run(workload, Path(folder), tick)
    seconds, steps, updates = np.subtract(ticks[-1], ticks[0]).tolist()
    return {
        "steps_per_second": steps / seconds,
        "updates_per_step": updates / steps,
        "startup_seconds": ticks[0][0] - me.create_time(),  # means something on the first run only
        "peak_bytes": peak_bytes() + sum(children_bytes),
    }


def peak_bytes():
    """Of this process. `getrusage` would include the peak of the one that started it."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)


def serve(side, name):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    module = "workloads" if side == "minirl" else f"with_{side}"
    run = importlib.import_module(f"nightly.speed.{module}").run
    workload = next(workload for workload in WORKLOADS if workload.name == name)
    for _ in sys.stdin:
        print(json.dumps(measure(run, workload)), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
