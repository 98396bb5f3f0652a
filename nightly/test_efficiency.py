"""Speed must cost neither samples nor, in the long run, memory. Nothing here is timed."""

from contextlib import suppress
from itertools import product
from statistics import fmean, median

import psutil
import pytest

import minirl
from nightly.speed.workloads import config_and_env

SOLVED, EPISODES, MAX_STEPS = 475, 20, 300_000


class Stop(Exception):
    """SB3's hook between two rollouts has no other way to end training."""


pytestmark = pytest.mark.profile("weekly")


def is_solved(returns):
    return len(returns) >= EPISODES and fmean(returns[-EPISODES:]) >= SOLVED


def steps_in_minirl(seed, limit):
    steps = []

    def watch(run):
        steps.append(run.steps)
        if is_solved([episode[0] for episode in run.metrics.recent]):
            run.stop()

    config, env = config_and_env("ppo", log_every_steps=1)
    minirl.train(config, env, limit, seed=seed, device="cpu", callback=watch, progress=False)
    return steps[-1]


def steps_in_sb3(seed, limit, folder):
    sb3 = pytest.importorskip("nightly.speed.with_sb3", reason="needs the sb3 and atari extras")
    from nightly.speed.sb3_family import Rounds

    def watch(model):
        if is_solved([episode["r"] for episode in model.ep_info_buffer]):
            raise Stop

    model = sb3.build("ppo", folder, seed)
    with suppress(Stop):
        model.learn(limit, Rounds(watch))
    return model.num_timesteps


def test_cartpole_takes_no_more_steps_than_in_sb3(smoke, note, tmp_path):
    seeds, limit = (range(1), 1) if smoke else (range(10), MAX_STEPS)
    theirs = [steps_in_sb3(seed, limit, tmp_path) for seed in seeds]
    ours = [steps_in_minirl(seed, limit) for seed in seeds]
    note(minirl=ours, sb3=theirs, medians=[median(ours), median(theirs)])
    # Mann and Whitney: between equals, 73 or more of the 100 pairs come up less than 1 time in 20.
    assert sum(mine > other for mine, other in product(ours, theirs)) < 73


@pytest.mark.parametrize(
    "config",
    [
        minirl.PPO(num_envs=64, epochs=1),
        minirl.APPO(num_envs=64, minibatch_size=1_600),
        minirl.DQN(num_envs=64, steps_per_update=256, capacity=50_000),
    ],
    ids=lambda config: type(config).__name__,
)
def test_memory_stays_flat_over_a_million_steps(config, smoke, note, tmp_path):
    me, megabytes = psutil.Process(), {}

    def watch(run):
        megabytes[run.steps // 200_000] = round(me.memory_info().rss / 1e6, 1)

    steps = 1 if smoke else 1_000_000
    minirl.train(config, "CartPole-v1", steps, device="cpu", out=tmp_path, callback=watch)
    note(megabytes_after_each_fifth=list(megabytes.values()))
    assert max(megabytes.values()) < megabytes[0] + 10
