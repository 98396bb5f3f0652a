"""With a burn-in of 2, which steps of an episode get a loss?"""

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer

episode = SingleAgentEpisode(
    observations=list(range(7)), actions=[0] * 6, rewards=[0.0] * 6, len_lookback_buffer=0
)
buffer = EpisodeReplayBuffer(100)
buffer.add(episode.to_numpy())
sequences = buffer.sample(
    1000, n_step=1, batch_length_T=4, min_batch_length_T=2, sample_episodes=True
)
# DQN's loss masks the first burn_in_len steps of every sequence.
trained = {int(step) for sequence in sequences for step in sequence.get_observations()[2:-1]}
print("expected steps [0, 1, 2, 3, 4, 5], got", sorted(trained))
