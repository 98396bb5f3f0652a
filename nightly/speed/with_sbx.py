"""The CartPole workloads in SBX. JAX compiles both its acting and its updates."""

from sbx import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

from nightly.speed.sb3_family import DQN_SETTINGS, PPO_SETTINGS, time_rounds


def run(workload, folder, tick):
    kind, settings = (PPO, PPO_SETTINGS) if workload.name == "ppo" else (DQN, DQN_SETTINGS)
    shared = {"learning_rate": 3e-4, "seed": 0, "policy_kwargs": {"net_arch": [64, 64]}}
    model = kind("MlpPolicy", make_vec_env("CartPole-v1", 8), **settings, **shared)
    model.set_logger(configure(str(folder), ["json", "tensorboard"]))
    time_rounds(model, workload, tick)
