"""A DQN with eight envs is saved and loaded."""

import tempfile

from sbx import DQN
from stable_baselines3.common.env_util import make_vec_env

model = DQN("MlpPolicy", make_vec_env("CartPole-v1", 8), target_update_interval=640)
with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/model")
    loaded = DQN.load(f"{folder}/model", make_vec_env("CartPole-v1", 8))
before, after = (8 * each.target_update_interval for each in (model, loaded))
print(f"expected a refresh every {before} steps, got one every {after}")
