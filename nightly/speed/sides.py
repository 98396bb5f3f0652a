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
from pathlib import Path

import psutil

from nightly.speed.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
OWN_ENVIRONMENT = ("rllib", "tianshou")  # these need other versions of the shared libraries


class Side:
    def __init__(self, side, workload):
        python = sys.executable
        if side in OWN_ENVIRONMENT:
            python = Path(os.environ.get("MINIRL_PEERS", ".venv-peers"), side, "bin", "python")
            assert python.exists(), f"{python} is missing: `make bench` builds it"
        threads = {"OMP_NUM_THREADS": str(workload.threads), "PYTHONPATH": str(ROOT)}
        self.process = subprocess.Popen(
            [python, "-m", __name__, side, workload.name],
            env=os.environ | threads,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.name, self.runs = side, []

    def run(self):
        print(file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"the {self.name} side ended with exit code {self.process.wait()}"
        self.runs.append(json.loads(answer))

    def close(self):
        self.process.communicate()


def measure(run, workload):
    """Speed counts from the first round of updates on. All before it is start-up."""
    ticks, me = [], psutil.Process()
    others = [0]

    def tick(steps, updates):
        if updates and len(ticks) == 0:
            others[0] = sum(child.memory_full_info().uss for child in me.children(recursive=True))
        if updates:
            ticks.append((time.time(), steps, updates))

    with tempfile.TemporaryDirectory() as folder:
        run(workload, Path(folder), tick)
    seconds, steps, updates = (
        last - first for first, last in zip(ticks[0], ticks[-1], strict=True)
    )
    return {
        "steps_per_second": steps / seconds,
        "updates_per_step": updates / steps,
        "startup_seconds": ticks[0][0] - me.create_time(),  # means something on the first run only
        "peak_bytes": peak_bytes() + others[0],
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
