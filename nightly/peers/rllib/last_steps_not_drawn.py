"""With 3-step targets, the prioritized buffer never draws an episode's last two steps."""

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

episode = SingleAgentEpisode(
    observations=[0, 1, 2, 3, 4],
    actions=[0] * 4,
    rewards=[1.0] * 4,
    terminated=True,
    len_lookback_buffer=0,
)
buffer = PrioritizedEpisodeReplayBuffer(100)
buffer.add(episode.to_numpy())
drawn = {int(window.get_observations(0)) for window in buffer.sample(500, n_step=3)}
print("expected windows from steps [0, 1, 2, 3], got", sorted(drawn))
