"""One side of a comparison, in a process of its own: `python -m nightly.speed.sides SIDE JSON`.

It runs the workload once for each line that it is sent, and answers with a line of JSON.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from nightly.speed.workloads import Workload

ROOT = Path(__file__).parents[2]
OWN_ENVIRONMENT = ("rllib", "tianshou", "sbx")  # these need other libraries, or other versions


class Side:
    def __init__(self, name, workload):
        self.name, self.workload, self.runs = name, workload, []
        self.scratch = tempfile.TemporaryDirectory()

    @cached_property
    def process(self):  # starts with the first run, so that two start-ups never overlap
        python = sys.executable
        if self.name in OWN_ENVIRONMENT:
            python = Path(os.environ.get("MINIRL_PEERS", ".venv-peers"), self.name, "bin", "python")
            assert python.exists(), f"{python} is missing: `make bench` builds it"
        changes = {"OMP_NUM_THREADS": str(self.workload.threads), "PYTHONPATH": str(ROOT)}
        if self.workload.compile:  # so that start-up is that of a first run, with nothing cached
            changes |= dict.fromkeys(["TMPDIR", "TORCHINDUCTOR_CACHE_DIR"], self.scratch.name)
        return subprocess.Popen(
            [python, "-m", "nightly.speed.sides", self.name, json.dumps(asdict(self.workload))],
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
        self.scratch.cleanup()


def by_turns(sides, rounds):
    """Run them one after the other, so that a slow spell of the machine meets them all."""
    with ExitStack() as cleanup:
        for side in sides:
            cleanup.enter_context(closing(side))
        for _ in range(rounds):
            for side in sides:
                side.run()


def ratios(ours, theirs):
    """Of the speeds in each round. It is fair only if our side does at least as much work."""
    assert median(ours.each("updates_per_step")) >= 0.98 * median(theirs.each("updates_per_step"))
    speeds = zip(ours.each("steps_per_second"), theirs.each("steps_per_second"), strict=True)
    return [round(mine / other, 2) for mine, other in speeds]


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


def serve(side, fields):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    module = "workloads" if side == "minirl" else f"with_{side}"
    run = importlib.import_module(f"nightly.speed.{module}").run
    workload = Workload(**json.loads(fields))
    for _ in sys.stdin:
        print(json.dumps(measure(run, workload)), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
