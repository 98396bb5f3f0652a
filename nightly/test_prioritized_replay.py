"""Prioritized replay pays on a sparse reward: the blind cliffwalk of Schaul et al. (2016)."""

from functools import partial
from statistics import median

import numpy as np

import minirl
from minirl.envs.tasks import SparseChain

LENGTH, RANDOM_STEPS, MAX_UPDATES = 9, 16_000, 4_000


def updates_needed(prioritized, seed, max_updates):
    """Play stays random, so both kinds of replay hold the same steps, and some 15 rewards."""
    config = minirl.DQN(
        prioritized=prioritized,
        epsilon=1.0,
        learning_starts=RANDOM_STEPS,
        steps_per_update=1,
        num_envs=32,
        rollout_length=1,
        minibatch_size=128,
        n_step=1,
        gamma=0.9,
        # Nearly the paper's plain SGD. Adam would itself amplify the rare gradients of a table.
        lr=1.0,
        adam_eps=1.0,
        hidden_sizes=(),
        dueling=False,
        target_every_steps=10,
        **({"beta": 0} if prioritized else {}),  # no importance weights, as in that experiment
    )
    states = np.arange(LENGTH)
    true_values = config.gamma ** (LENGTH - 1 - states)  # of the action that leads on
    updates = []

    def stop_when_learned(run):
        if not run.optimizer.updates:
            return
        policy = minirl.Policy(run.network)
        outputs = [policy.inspect(obs, policy.initial_state())[0] for obs in np.eye(LENGTH)]
        values = np.array([output.q_values for output in outputs])[states, states % 2]
        updates.append(run.optimizer.updates)
        if np.abs(values - true_values).max() < 0.1:
            run.stop()

    env, steps = partial(SparseChain, LENGTH), RANDOM_STEPS + max_updates
    minirl.train(config, env, steps, seed=seed, callback=stop_when_learned, progress=False)
    return updates[-1]


def test_prioritized_replay_needs_at_most_half_the_updates(smoke, note):
    seeds, limit = (range(1), 10) if smoke else (range(10), MAX_UPDATES)
    prioritized = [updates_needed(True, seed, limit) for seed in seeds]
    uniform = [updates_needed(False, seed, limit) for seed in seeds]  # at most `limit`
    note(prioritized_updates=prioritized, uniform_updates=uniform)
    assert min(prioritized + uniform) > 0
    assert smoke or median(prioritized) <= median(uniform) / 2
