"""Two algorithms with one seed draw different batches from their replay buffers."""

from ray.rllib.algorithms.dqn import DQNConfig

config = DQNConfig().environment("CartPole-v1").debugging(seed=0)
first, second = (config.build_algo().local_replay_buffer.rng.random() for _ in range(2))
print("expected the same random numbers, got", "the same" if first == second else "different ones")
