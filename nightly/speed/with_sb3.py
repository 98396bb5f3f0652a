"""The workloads in Stable-Baselines3 and sb3-contrib, with minirl's networks and settings."""

import ale_py
import gymnasium
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn

from nightly.speed.workloads import MaskedCartPole

PPO_SETTINGS = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01}


class TwoLayers(BaseFeaturesExtractor):
    """Puts the hidden layers before the LSTM, where minirl has them."""

    def __init__(self, space):
        super().__init__(space, 64)
        self.layers = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


class Rounds(BaseCallback):
    """Calls `function(model)` after each round of updates."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        self.function(self.model)

    _on_training_end = _on_rollout_start


def build(name, folder, seed=0):
    model = _model(name, seed)
    model.set_logger(configure(str(folder), ["json", "tensorboard"]))
    return model


def _model(name, seed):
    shared = {"learning_rate": 3e-4, "device": "cpu", "seed": seed}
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
    return DQN(
        "MlpPolicy",
        env,
        buffer_size=100_000,
        learning_starts=100,
        batch_size=64,
        train_freq=4,
        gradient_steps=8,
        target_update_interval=1_000,
        **shared,
    )


def run(workload, folder, tick):
    model = build(workload.name, folder)
    is_dqn = isinstance(model, DQN)
    steps_per_count = 1 if is_dqn else 4  # PPO counts epochs, of four minibatches each
    rounds = Rounds(lambda model: tick(model.num_timesteps, model._n_updates * steps_per_count))
    model.learn(workload.steps, rounds, log_interval=40 if is_dqn else 1)  # DQN counts episodes
