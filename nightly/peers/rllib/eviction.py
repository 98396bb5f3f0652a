"""Two envs play long episodes, which reach the buffer in pieces, until it is full."""

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer

buffer = EpisodeReplayBuffer(capacity=16)
try:
    for start in range(0, 40, 4):
        for name in "ab":
            piece = {"observations": [0] * 5, "actions": [0] * 4, "rewards": [0.0] * 4}
            buffer.add(SingleAgentEpisode(name, **piece, t_started=start, len_lookback_buffer=0))
    print("expected room to be made, and it was")
except IndexError as error:
    print("expected room to be made, got", repr(error))
