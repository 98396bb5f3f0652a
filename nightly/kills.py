"""Killing a training run at a random moment. The nightly job does it 50 times, and CI a few."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

import minirl
from minirl.store import checkpoint

# Saving after every iteration makes it likely that a kill lands in the middle of a write.
SETTINGS = (
    "--env CartPole-v1 --steps 1e9 --checkpoint-every-steps 1 --log-every-steps 1 --device cpu"
)
SHAPES = {
    "ppo": "ppo --rollout-length 4",
    "dqn": "dqn --save-replay --learning-starts 100",
    "appo": "appo --actors 2 --epochs 1",
    "dqn-2-learners": "dqn --save-replay --learning-starts 100 --learners 2",
}


def saved_steps(out):
    path = out / "checkpoint.pt"
    return checkpoint.read(path)["training"]["steps"] if path.exists() else -1


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def interrupt_a_run(shape, out, interrupt):
    """Start or resume a run, let it make progress, and call `interrupt(process)`.

    Checks that it leaves no process and a loadable run. Returns its exit code and what it printed.
    """
    before = saved_steps(out)
    words = [*SHAPES[shape].split(), *SETTINGS.split(), f"--out={out}"] + ["--resume"] * (
        before >= 0
    )
    with open(out.with_suffix(".log"), "w+") as log:
        run = psutil.Popen(
            [sys.executable, "-m", "minirl", "train", *words], stderr=log, stdout=subprocess.DEVNULL
        )
        family = [run]
        try:
            wait_until(lambda: run.poll() is not None or saved_steps(out) > max(before, 0))
            assert run.poll() is None, out.with_suffix(".log").read_text()
            family += run.children(recursive=True)
            interrupt(run)
            code = run.wait(60)
            wait_until(lambda: not any(map(is_running, family)), seconds=30)
        finally:
            for process in filter(is_running, family):
                process.kill()
    assert minirl.Player(minirl.load(out)).act([0, 0, 0, 0]) in (0, 1)
    printed = out.with_suffix(".log").read_text()
    assert "empty buffer" not in printed  # the checkpoint's own replay shards were there
    return code, printed


def kill_at_random(shape, out, rng):
    def kill(run):
        time.sleep(rng.uniform(0, 0.5))
        run.kill()

    interrupt_a_run(shape, out, kill)
