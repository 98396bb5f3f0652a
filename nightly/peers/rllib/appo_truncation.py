"""An env pays 1 a step and is cut after 4. With gamma 0.9 and V = 10, each target should be 10."""

from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.appo.torch import appo_torch_learner
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

spaces = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(1)
config = APPOConfig().training(gamma=0.9).env_runners(rollout_fragment_length=5)
learner = config.build_learner(spaces={"default_policy": spaces, "__env_single__": spaces})
*_, weight, bias = learner.module["default_policy"].vf.parameters()
with torch.no_grad():
    weight.zero_(), bias.fill_(10)

episode = SingleAgentEpisode(
    observations=[np.ones(1, np.float32)] * 5,
    actions=[0] * 4,
    rewards=[1.0] * 4,
    extra_model_outputs={"action_logp": [0.0] * 4},
    truncated=True,
    len_lookback_buffer=0,
)
batch = learner._make_batch_if_necessary(TrainingData(episodes=[episode.to_numpy()])).policy_batches
vtrace = appo_torch_learner.vtrace_torch
with mock.patch.object(appo_torch_learner, "vtrace_torch", wraps=vtrace) as spy:
    learner.compute_losses(fwd_out=learner.module.forward_train(batch), batch=batch)
targets, _ = vtrace(**spy.call_args.kwargs)
print("expected targets [10, 10, 10, 10], got", targets[:4, 0].double().numpy().round(2).tolist())
