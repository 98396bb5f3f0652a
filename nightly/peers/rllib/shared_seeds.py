"""Two samplers with four envs each."""

from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

config = APPOConfig().environment("CartPole-v1").env_runners(num_envs_per_env_runner=4)
config.debugging(seed=0)
samplers = [SingleAgentEnvRunner(config=config, worker_index=index) for index in (1, 2)]
episodes = [episode for sampler in samplers for episode in sampler.sample(num_timesteps=4)]
starts = {episode.get_observations(0).tobytes() for episode in episodes}
print(f"expected {len(episodes)} different first observations, got {len(starts)}")
