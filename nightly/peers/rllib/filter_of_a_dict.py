"""`MeanStdFilter` on a Dict observation, such as one with an action mask."""

import gymnasium as gym
from ray.rllib.connectors.env_to_module import MeanStdFilter

part = gym.spaces.Box(0, 1, (4,))
space = gym.spaces.Dict(observations=part, action_mask=part)
connector = MeanStdFilter()
connector.input_observation_space = space
try:
    connector.get_state()
    print("expected a filter, got one")
except TypeError as error:
    print("expected a filter, got:", " ".join(str(error).split()))
