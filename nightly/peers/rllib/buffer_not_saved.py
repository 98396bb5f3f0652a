"""`store_buffer_in_checkpoints=True` is accepted, and the buffer is not stored."""

import tempfile

from ray.rllib.algorithms.dqn import DQNConfig

config = DQNConfig().environment("CartPole-v1").training(store_buffer_in_checkpoints=True)
config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=100)
trained, restored = config.build_algo(), config.build_algo()
trained.train()
with tempfile.TemporaryDirectory() as folder:
    restored.restore_from_path(trained.save_to_path(folder))
expected, got = (each.local_replay_buffer.get_num_timesteps() for each in (trained, restored))
print(f"expected {expected} steps in the restored buffer, got {got}")
