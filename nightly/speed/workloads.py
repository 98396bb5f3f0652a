"""What the benchmark times: each workload's sizes, and minirl's side of it.

The peers' sides are in the files beside this one. Every side is a function
`(workload, folder, tick)` that trains from scratch, logs into `folder`, and calls
`tick(env steps, gradient steps)` after each round of updates.
"""

from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np

import minirl  # loads torch only when it is used, so the peers' processes can import this file


@dataclass(frozen=True)
class Workload:
    name: str
    peer: str  # names its file here
    aim: float  # minirl's steps a second, over the peer's
    steps: int  # in one timed run of the peer; minirl takes `aim` times as many
    threads: int = 1
    device: str = "cpu"
    compile: bool = False  # of minirl's side


WORKLOADS = [
    Workload("ppo", "sb3", 2.3, 10_240),
    Workload("ppo-recurrent", "sb3", 5, 3_072),
    Workload("ppo-masked", "sb3", 3, 5_120),
    Workload("dqn", "sb3", 1.7, 4_000),
    Workload("dqn-prioritized", "sb3", 1.3, 4_000),
    Workload("appo", "rllib", 4, 10_000),
    Workload("ppo-pong", "sb3", 1.5, 2_048, threads=2),
    Workload("replay", "tianshou", 1, 2_000),  # a step is one draw of 256 and its update
]
BY_NAME = {workload.name: workload for workload in WORKLOADS}
REPLAY_ITEMS, REPLAY_BATCH = 1_000_000, 256
LOG_EVERY_STEPS = 1_000


class MaskedCartPole(gymnasium.Wrapper):
    """80 actions, a changing half of them legal. Even ones push left and odd ones right."""

    MASKS = np.random.default_rng(0).random((16, 80)) < 0.5

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.action_space, self.time = gymnasium.spaces.Discrete(80), 0

    def step(self, action):
        self.time += 1
        return self.env.step(action % 2)

    def action_masks(self):
        return self.MASKS[self.time % len(self.MASKS)]


def config_and_env(name, **changes):
    shared = {"lr": 3e-4, "normalize_rewards": False, "log_every_steps": LOG_EVERY_STEPS}
    ppo = partial(minirl.PPO, num_envs=8, rollout_length=128, epochs=4, minibatch_size=256)
    plain = {"double_q": False, "dueling": False, "loss": "huber"}  # as SB3's is
    dqn = partial(minirl.DQN, steps_per_update=4, learning_starts=100, **plain)
    appo = partial(minirl.APPO, actors=1, num_envs=10, rollout_length=50, minibatch_size=500)
    make_config, env = {
        "ppo": (ppo, "CartPole-v1"),
        "ppo-recurrent": (partial(ppo, recurrent=True), "CartPole-v1"),
        "ppo-masked": (ppo, MaskedCartPole),
        "ppo-pong": (ppo, "PongNoFrameskip-v4"),
        "dqn": (partial(dqn, prioritized=False, n_step=1), "CartPole-v1"),
        "dqn-prioritized": (partial(dqn, prioritized=True, n_step=3), "CartPole-v1"),
        "appo": (partial(appo, epochs=2), "CartPole-v1"),
    }[name]
    return make_config(**shared | changes), env


def run(workload, folder, tick):
    if workload.name == "replay":
        return run_replay(workload, tick)
    config, env = config_and_env(workload.name, threads=workload.threads, compile=workload.compile)
    minirl.train(
        config,
        env,
        round(workload.steps * workload.aim),
        device=workload.device,
        out=folder,
        progress=False,
        callback=lambda run: tick(run.steps, run.optimizer.updates),
    )
    return None


def full_replay(items):
    from minirl.core.batch import row_dtype
    from minirl.core.spaces import Spec
    from minirl.replay import Replay

    env = gymnasium.make("CartPole-v1")
    rows = np.zeros((1_250, 8), row_dtype(Spec(env.observation_space, env.action_space)))
    rows["valid"] = True
    replay = Replay(rows.dtype, 8, capacity=items, alpha=0.6)
    for _ in range(items // rows.size):
        replay.add(rows)
    return replay


def run_replay(workload, tick):
    import torch

    from minirl.core.learners import Learners
    from minirl.replay import importance_weights

    replay, rng = full_replay(REPLAY_ITEMS), np.random.default_rng(0)
    alone = Learners(torch.device("cpu"))
    for draws in range(1, workload.steps + 1):
        sample = replay.sample(REPLAY_BATCH, rng)
        importance_weights(sample.probabilities, 0.4, alone)
        replay.update_priorities(sample.keys, rng.random(REPLAY_BATCH))
        tick(draws, draws)
