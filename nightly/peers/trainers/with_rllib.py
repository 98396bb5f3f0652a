"""Trains one of RLlib's other algorithms in this process: `with_rllib.py ALGORITHM`."""

import sys

from minirl.adapters.rllib.local import start_ray

# isort: split
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.sac import SACConfig

NAME = sys.argv[1]
OFF_POLICY = dict(
    train_batch_size_per_learner=64,
    num_steps_sampled_before_learning_starts=200,
    replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 20_000},
)

if NAME == "impala":
    config = IMPALAConfig().training(train_batch_size_per_learner=64)
elif NAME == "c51":
    config = DQNConfig().training(num_atoms=51, epsilon=0.3, **OFF_POLICY)
else:
    config = SACConfig().training(**OFF_POLICY)
config.environment("Pendulum-v1" if NAME == "sac" else "CartPole-v1")
config.env_runners(num_env_runners=0, num_envs_per_env_runner=4, rollout_fragment_length=16)
config.learners(num_learners=0).reporting(min_time_s_per_iteration=0)
config.rl_module(model_config={"fcnet_hiddens": [32]})
if NAME != "impala":
    config.env_runners(rollout_fragment_length=2)

start_ray()
algorithm = config.build_algo()
while True:
    algorithm.train()
