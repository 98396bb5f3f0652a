"""Signals and stalls. nightly/test_stops.py runs the whole matrix."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import minirl
from minirl.system import processes
from nightly import stops
from nightly.kills import is_running, saved_steps, wait_until
from tests.helpers import MINIRL, Wander, same_weights, small, train

posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
SAMPLE = [
    "alone/close/stall-in-c",
    "alone/step/two-signals",
    "learners/step/sigterm",
]


@posix
@pytest.mark.parametrize("cell", SAMPLE)
def test_the_run_ends_and_leaves_a_checkpoint_and_no_process(cell, tmp_path):
    assert cell in stops.MATRIX
    stops.check(cell, tmp_path)


def test_a_python_caller_is_told_of_a_stall_and_goes_on(capsys):
    def hang_once(run):
        env = run.collector.envs.envs[0]

        def hanging_step(action):
            del env.step
            time.sleep(2)
            return env.step(action)

        if run.iteration == 1:
            env.step = hanging_step

    train(small("ppo", timeout_seconds=1), Wander, 60, callback=hang_once)
    said = capsys.readouterr().err
    assert said.count("stalled for longer than timeout_seconds") == 1
    assert "in hanging_step" in said


def test_slow_progress_is_no_stall(capsys):
    class Slow(Wander):
        def step(self, action):
            time.sleep(0.1)
            return super().step(action)

    train(small("ppo", timeout_seconds=1), Slow, 1)
    assert capsys.readouterr().err == ""


def test_a_slow_callback_is_no_stall_even_on_one_learner_alone(tmp_path):
    def dawdle(run):
        time.sleep(8 * (run.learners.rank == 1))

    train(small("ppo", timeout_seconds=3), Wander, 1, learners=2, callback=dawdle, out=tmp_path)
    assert saved_steps(tmp_path) > 0


@posix
def test_a_forked_simulator_can_be_terminated_without_stopping_the_run():
    codes = []

    def simulate(run):
        simulator = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        simulator.start()
        time.sleep(0.5)
        simulator.terminate()
        simulator.join()
        codes.append(simulator.exitcode)

    train(small("ppo"), Wander, 1, callback=simulate)
    assert codes == [-signal.SIGTERM]


def test_ctrl_c_saves_even_if_it_has_ended_the_simulator(tmp_path):
    def press_ctrl_c(action):
        signal.raise_signal(signal.SIGINT)
        raise BrokenPipeError

    def arrange(run):
        run.collector.envs.envs[0].step = press_ctrl_c

    with pytest.raises(minirl.Interrupted) as caught:
        train(small("ppo"), Wander, out=tmp_path, callback=arrange)
    assert saved_steps(tmp_path) > 0
    assert same_weights(caught.value.policy, minirl.load(tmp_path))


def test_a_wait_outlasts_the_error_that_ctrl_c_gives_on_windows(monkeypatch):
    def interrupted_once(handles, timeout):
        monkeypatch.undo()
        raise InterruptedError

    ours, theirs = multiprocessing.Pipe()
    theirs.send(1)
    monkeypatch.setattr(processes, "wait", interrupted_once)
    assert processes.wait_for([ours]) == [ours]


@pytest.mark.nightly
@posix
def test_nightly_takes_its_trainer_with_it(tmp_path):
    def trainers():
        with suppress(psutil.NoSuchProcess):
            return [child for child in run.children() if "train" in child.cmdline()]

    command = [*MINIRL, "nightly", "-k", "test_kills[ppo]", f"--out={tmp_path}"]
    run = psutil.Popen(command, stdout=subprocess.DEVNULL)
    wait_until(trainers)
    [trainer] = trainers()
    os.kill(run.pid, signal.SIGTERM)
    try:
        assert run.wait(60) == 128 + signal.SIGTERM
        wait_until(lambda: not is_running(trainer), seconds=10)
    finally:
        for process in filter(is_running, [run, trainer]):
            process.kill()
