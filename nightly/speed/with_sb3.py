"""The workloads in Stable-Baselines3 and sb3-contrib, with minirl's networks and settings."""

import ale_py
import gymnasium
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn

from nightly.speed.sb3_family import DQN_SETTINGS, PPO_SETTINGS, time_rounds
from nightly.speed.workloads import MaskedCartPole


class TwoLayers(BaseFeaturesExtractor):
    """Puts the hidden layers before the LSTM, where minirl has them."""

    def __init__(self, space):
        super().__init__(space, 64)
        self.layers = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


def build(name, folder, seed=0, device="cpu"):
    model = _model(name, seed, device)
    model.set_logger(configure(str(folder), ["json", "tensorboard"]))
    return model


def _model(name, seed, device):
    shared = {"learning_rate": 3e-4, "device": device, "seed": seed}
    if name == "ppo-pong":
        gymnasium.register_envs(ale_py)
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8), 4)
        return PPO("CnnPolicy", env, **PPO_SETTINGS, **shared)
    if name == "ppo-masked":
        return MaskablePPO("MlpPolicy", make_vec_env(MaskedCartPole, 8), **PPO_SETTINGS, **shared)
    env = make_vec_env("CartPole-v1", 8)
    if name == "ppo":
        return PPO("MlpPolicy", env, **PPO_SETTINGS, **shared)
    if name == "ppo-recurrent":
        network = {"features_extractor_class": TwoLayers, "share_features_extractor": False}
        network |= {"lstm_hidden_size": 64, "net_arch": []}
        return RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, **PPO_SETTINGS, **shared)
    return DQN("MlpPolicy", env, **DQN_SETTINGS, **shared)


def run(workload, folder, tick):
    time_rounds(build(workload.name, folder, device=workload.device), workload, tick)
