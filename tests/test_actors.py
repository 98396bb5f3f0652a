"""Actor processes and env workers: their lag, and how their failures end a run."""

import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest

from minirl.errors import TrainingError
from minirl.store.runfiles import read_metrics
from nightly.kills import is_running, wait_until
from tests.helpers import (
    NormedEncoder,
    Wander,
    learner_for,
    small,
    train,
)


@pytest.mark.parametrize(("count", "max_lag"), [(0, 0), (0, 3), (2, 2)])
def test_each_fragment_is_played_by_weights_exactly_max_lag_old(count, max_lag, tmp_path):
    """The weights of each version give action 0 a probability that reveals the version."""
    journal = str(tmp_path)

    class Journaled(Wander):
        def step(self, action):
            with open(f"{journal}/{os.getpid()}", "a") as file:
                file.write(".")
            return super().step(action)

    with learner_for(small("appo"), Journaled) as learner:
        actors, head = learner.run.start_actors(count, 32, max_lag), learner.network.policy_head
        head.weight.data[:] = 0
        first_observations = []
        for version in range(8):
            head.bias.data[0] = version / 10
            [rows] = learner.run.collect_from(actors)
            others = rows[:-1][rows["action"][:-1] > 0]
            played_by = 10 * np.log(np.exp(-others["log_prob"]) - 3)
            np.testing.assert_allclose(played_by, max(0, version - max_lag), atol=1e-3)
            first_observations += rows["obs"][0, :, 0].tolist()
        assert learner.run.metrics.numbers["policy_lag"] == [min(v, max_lag) for v in range(8)]
        assert len(set(first_observations)) == 8 * 4  # no two envs share a seed
        # The actors go on playing while the learner does something else.
        wait_until(
            lambda: (
                sum(p.stat().st_size for p in tmp_path.iterdir())
                > learner.run.steps - (not max_lag)
            )
        )
    assert len(list(tmp_path.iterdir())) == max(1, count)


def test_actors_work_with_every_feature_at_once(tmp_path):
    config = small("appo", actors=1, env_workers=1, recurrent=True, normalize_observations=True)
    env = partial(Wander, masked=True, pixels=True)
    train(config, env, encoder=NormedEncoder, out=tmp_path)
    assert 0 < read_metrics(tmp_path)[-1]["policy_lag"] <= 1


def failing(how):
    class Failing(Wander):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 20:
                the_guilty_line()
            return super().step(action)

    def the_guilty_line():
        if how == "raises":
            raise ZeroDivisionError
        if how == "dies":
            os._exit(7)
        time.sleep(600)

    return Failing


@pytest.mark.parametrize(
    ("algorithm", "processes", "how", "message"),
    [
        ("appo", "actors", "raises", "actor 0 failed.*the_guilty_line.*ZeroDivisionError"),
        ("appo", "actors", "dies", "actor 0 died with exit code 7"),
        ("appo", "actors", "stalls", "actor 0 stalled.*timeout_seconds.*the_guilty_line"),
        ("ppo", "env_workers", "stalls", "env worker 0 stalled.*the_guilty_line"),
    ],
)
def test_a_failing_process_ends_the_run_and_none_is_left(algorithm, processes, how, message):
    started = set()

    def note_processes(run):
        started.update(psutil.Process(child.pid) for child in multiprocessing.active_children())

    config = small(algorithm, timeout_seconds=3, **{processes: 1})
    with pytest.raises(TrainingError, match=f"(?s){message}"):
        train(config, failing(how), steps=10**6, callback=note_processes)
    assert not any(map(is_running, started))
    assert started or how == "dies"  # it may be gone before the first iteration is over


NOTEBOOK = """
import functools, gymnasium, minirl, torch

print("the script ran", flush=True)

class MyEnv(gymnasium.Wrapper):
    def __init__(self, name):
        super().__init__(gymnasium.make(self.cached(name)))

    @functools.cache
    def cached(self, name):
        return name

class MyEncoder(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 8)

config = minirl.APPO(actors=1, env_workers=1)
minirl.train(config, lambda: MyEnv("CartPole-v1"), 300, encoder=MyEncoder)
"""


def test_classes_and_lambdas_from_an_unguarded_main_script_reach_the_actors(tmp_path):
    (tmp_path / "script.py").write_text(NOTEBOOK)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output == "the script ran\n"


def test_a_thousand_small_orders_do_not_jam_an_actor():
    sizes = {"num_envs": 1, "rollout_length": 2, "minibatch_size": 1024}
    steps = []
    train(small("appo", actors=1, **sizes), Wander, 1, callback=lambda run: steps.append(run.steps))
    assert 512 < steps[0] <= 1024  # some of the rows are final observations
