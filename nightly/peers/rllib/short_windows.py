"""A 3-step window that starts at the last step of a terminated episode."""

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer

episode = SingleAgentEpisode(
    observations=[0, 1], actions=[0], rewards=[1.0], terminated=True, len_lookback_buffer=0
)
buffer = EpisodeReplayBuffer(100)
buffer.add(episode.to_numpy())
window = buffer.sample(num_items=1, n_step=3, lookback=0, sample_episodes=True)[0]
print("expected a terminated window, got is_terminated =", window.is_terminated)
print(
    "expected a discount of gamma^1, got gamma^",
    window.get_extra_model_outputs("n_step", 0),
    sep="",
)
