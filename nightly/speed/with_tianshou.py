"""The replay workload in Tianshou."""

import numpy as np
from tianshou.data import Batch, PrioritizedReplayBuffer

from nightly.speed.workloads import REPLAY_BATCH, REPLAY_ITEMS


def run(workload, folder, tick):
    rng, flags = np.random.default_rng(0), np.zeros(REPLAY_ITEMS, bool)
    observations = rng.random((REPLAY_ITEMS, 4), np.float32)
    buffer = PrioritizedReplayBuffer(REPLAY_ITEMS, alpha=0.6, beta=0.4)
    # Filled in one go, as ReplayBuffer.from_data does. A million add() calls take minutes.
    buffer.set_batch(
        Batch(
            obs=observations,
            obs_next=observations.copy(),
            act=np.zeros(REPLAY_ITEMS, int),
            rew=np.zeros(REPLAY_ITEMS),
            terminated=flags,
            truncated=flags,
            done=flags,
        )
    )
    buffer._size = REPLAY_ITEMS
    buffer.init_weight(np.arange(REPLAY_ITEMS))
    for draws in range(1, workload.steps + 1):
        _, indices = buffer.sample(REPLAY_BATCH)
        buffer.update_weight(indices, rng.random(REPLAY_BATCH))
        tick(draws, draws)
