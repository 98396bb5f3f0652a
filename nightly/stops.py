"""Every way in which a run can end: the shape of its processes, by its phase, by what happens."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil

import minirl
from nightly.kills import is_running, saved_steps, wait_until

SHAPES = {
    "alone": "ppo",
    "worker": "ppo --env-workers 1",
    "actor": "appo --minibatch-size 8",
    "learners": "dqn --learners 2 --learning-starts 8 --save-replay",
}
PHASES = "probe", "spawn", "build", "step", "evaluation", "close"
# What the env does in that phase, and the signals that the run then gets.
EVENTS = {
    "sigterm": ("wait", [signal.SIGTERM]),
    "ctrl-c": ("wait", [signal.SIGINT]),  # which a terminal sends to every process
    "two-signals": ("stall", [signal.SIGINT, signal.SIGTERM]),
    "kill-9": ("stall", [getattr(signal, "SIGKILL", None)]),
    "stall": ("stall", []),
    "stall-in-c": ("stall-in-c", []),
    "raise": ("raise", []),
}
TIMEOUT_SECONDS, SECONDS_TO_END = 4, 90  # a stall that nothing ends would last 600


def applies(shape, phase, event):
    if phase == "spawn":  # no env exists yet that could make trouble
        return shape != "alone" and event in ("sigterm", "ctrl-c", "kill-9")
    if phase == "probe":  # it comes before any other process
        return shape == "alone" and event != "two-signals"
    return True


MATRIX = ["/".join(cell) for cell in product(SHAPES, PHASES, EVENTS) if applies(*cell)]


def start(shape, phase, event, folder):
    trouble, signals = EVENTS[event]
    in_training = "never" if phase == "evaluation" else phase
    words = [*SHAPES[shape].split(), "--num-envs=1", "--rollout-length=8", "--device=cpu"]
    words += [f"--env={Path(__file__).with_name('simulator.py')}:Simulated", "--out=run"]
    words += ["--env-kwargs", f"folder={folder}", f"phase={in_training}", f"trouble={trouble}"]
    words += [f"--steps={100 if phase == 'close' else 10**9}"]
    words += [f"--timeout-seconds={600 if signals else TIMEOUT_SECONDS}"]
    if phase == "evaluation":
        words += ["--eval-every-steps=1", "--eval-episodes=2", "--eval-env-kwargs", "phase=step"]
    with open(folder / "log", "w") as log:
        command = [sys.executable, "-m", "minirl", "train", *words]
        return psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)


def is_spawning(run):
    with suppress(psutil.Error):
        return any("--multiprocessing-fork" in child.cmdline() for child in run.children())


def simulators(folder, but_for_those_of=None):
    for note in folder.glob("*.simulator"):
        with suppress(psutil.NoSuchProcess):
            if note.read_text() != str(but_for_those_of):
                yield psutil.Process(int(note.stem))


def expected_code(shape, phase, event):
    if signals := EVENTS[event][1]:
        return -signals[-1] if event == "kill-9" else 128 + signals[-1]
    # A helper that cannot close its envs has done its work, and gets a warning.
    return 0 if phase == "close" and shape in ("worker", "actor") else 1


def check(cell, folder):
    """The run ends in time, with the right exit code, a checkpoint that opens, and no process."""
    shape, phase, event = cell.split("/")
    run = start(shape, phase, event, folder)
    family = {run}
    try:
        reached = (lambda: is_spawning(run)) if phase == "spawn" else (folder / "reached").exists
        wait_until(lambda: reached() or run.poll() is not None)
        with suppress(psutil.NoSuchProcess):
            family.update(run.children(recursive=True))
        for number in EVENTS[event][1]:
            for process in family if event == "ctrl-c" else [run]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            time.sleep(0.3)
        (folder / "signalled").touch()
        code = run.wait(SECONDS_TO_END)
        # A process that cannot run any more code cannot end its own simulators.
        helpless = run.pid if event in ("kill-9", "stall-in-c") else None
        owed = (family - set(simulators(folder))) | set(simulators(folder, helpless))
        wait_until(lambda: not any(map(is_running, owed)), seconds=30)
    finally:
        for process in filter(is_running, {*family, *simulators(folder)}):
            process.kill()

    printed = (folder / "log").read_text()
    assert code == expected_code(shape, phase, event), printed
    if code == 0:
        assert "while closing its envs" in printed
    elif not EVENTS[event][1]:
        assert "in meet" in printed, printed  # which says where
    else:
        assert "Traceback" not in printed, printed
    if event in ("sigterm", "ctrl-c") and phase != "probe":
        assert saved_steps(folder / "run") > 0, printed
    if phase in ("step", "evaluation", "close") or saved_steps(folder / "run") >= 0:
        assert minirl.load(folder / "run").act([0, 0, 0, 0])[0] in (0, 1)
