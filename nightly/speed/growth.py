"""Time and memory as one size grows. Each function wants a fresh process."""

import time

import numpy as np

import minirl
from nightly.speed.sides import peak_bytes
from nightly.speed.workloads import REPLAY_BATCH, REPLAY_ITEMS, full_replay


def envs(factor):
    return _one_iteration(num_envs=128 * factor, rollout_length=128)


def rollout(factor):
    return _one_iteration(num_envs=16, rollout_length=1024 * factor)


def _one_iteration(**sizes):
    def train(**sizes):
        minirl.train(minirl.PPO(**sizes), "CartPole-v1", steps=1, device="cpu", progress=False)

    train(num_envs=2)  # loads whatever torch loads on first use
    return _cost(lambda: train(**sizes))[0]


def capacity(factor):
    """The memory of a full buffer, the time to write it all over again, and that of one draw.

    The first filling would mostly time the system, which hands out the pages.
    """
    full_replay(10_000)
    memory, replay = _cost(lambda: full_replay(factor * REPLAY_ITEMS))
    rows, rng = replay.ring[:1_250].copy(), np.random.default_rng(0)
    lap, _ = _cost(lambda: [replay.add(rows) for _ in range(replay.size // len(rows))])
    draws, _ = _cost(lambda: [len(replay.sample(REPLAY_BATCH, rng).keys) for _ in range(1_000)])
    return memory | {"seconds": lap["seconds"], "milliseconds_a_draw": draws["seconds"]}


def _cost(function):
    memory, start = peak_bytes(), time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "megabytes": (peak_bytes() - memory) / 1e6}, result
