"""DQN with an LSTM, on two envs at once, and with sequences of one step."""

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

for envs, length in (2, 4), (1, 1):
    config = (
        DQNConfig()
        .environment("CartPole-v1")
        .env_runners(num_envs_per_env_runner=envs)
        .rl_module(model_config=DefaultModelConfig(use_lstm=True, max_seq_len=length))
        .training(replay_buffer_config={"type": "EpisodeReplayBuffer"})
        .training(num_steps_sampled_before_learning_starts=10)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=20)
    )
    try:
        config.build_algo().train()
        outcome = "training"
    except (IndexError, ValueError) as error:
        outcome = type(error).__name__
    print(f"{envs} env(s), max_seq_len {length}: expected training, got {outcome}")
