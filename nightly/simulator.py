"""An env with a simulator in a process of its own, and with trouble at a chosen moment."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium

STEPS_BEFORE_TROUBLE = 20


def wait_for_the_signal(folder):
    while not (folder / "signalled").exists():
        time.sleep(0.05)


TROUBLES = {
    "wait": wait_for_the_signal,
    "stall": lambda folder: time.sleep(600),
    "stall-in-c": lambda folder: ctypes.PyDLL(None).sleep(600),  # with the interpreter's lock
    "raise": lambda folder: 1 / 0,
}


class Simulated(gymnasium.Wrapper):
    """The first copy is minirl's probe of the spaces. `folder` gets a note of each simulator."""

    def __init__(self, folder, phase, trouble):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.folder, self.phase, self.trouble, self.steps = Path(folder), phase, trouble, 0
        self.is_probe = not any(self.folder.glob("*.simulator"))
        self.meet("probe" if self.is_probe else "build")
        command = [sys.executable, "-Sc", "import time; time.sleep(600)"]
        self.simulator = subprocess.Popen(command, stderr=subprocess.DEVNULL)  # it gets Ctrl-C too
        (self.folder / f"{self.simulator.pid}.simulator").write_text(str(os.getpid()))

    def meet(self, phase):
        if phase == self.phase:
            (self.folder / "reached").touch()
            TROUBLES[self.trouble](self.folder)

    def step(self, action):
        self.steps += 1
        if self.steps == STEPS_BEFORE_TROUBLE:
            self.meet("step")
        return self.env.step(action)

    def close(self):
        self.simulator.terminate()
        self.simulator.wait()
        if not self.is_probe:
            self.meet("close")
