"""With an LSTM of its own, the critic's stored states come from weights that are never updated."""

import gymnasium as gym
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

model = DefaultModelConfig(use_lstm=True, vf_share_layers=False)
spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
spec = (
    PPOConfig().rl_module(model_config=model).get_rl_module_spec(spaces={"default_policy": spaces})
)
learners, samplers = spec.build(), spec.build()
samplers.set_state(learners.get_state(inference_only=True))  # as after every update

state = {
    part: {"h": torch.zeros(1, 1, 256), "c": torch.zeros(1, 1, 256)} for part in ("actor", "critic")
}
batch = {"obs": torch.ones(1, 1, 1), "state_in": state}
expected, got = (module.forward_exploration(batch)["state_out"] for module in (learners, samplers))
for part in state:
    same = torch.equal(expected[part]["h"], got[part]["h"])
    print(f"{part}: expected the learner's state, got {'that' if same else 'another'}")
