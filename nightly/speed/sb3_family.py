"""What the sides of Stable-Baselines3 and of SBX, its JAX version, have in common."""

from stable_baselines3.common.callbacks import BaseCallback

PPO_SETTINGS = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01}
DQN_SETTINGS = {
    "buffer_size": 100_000,
    "learning_starts": 100,
    "batch_size": 64,
    "train_freq": 4,
    "gradient_steps": 8,
    "target_update_interval": 1_000,
}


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


def time_rounds(model, workload, tick):
    is_dqn = workload.name.startswith("dqn")
    steps_per_count = 1 if is_dqn else 4  # PPO counts epochs, of four minibatches each
    rounds = Rounds(lambda model: tick(model.num_timesteps, model._n_updates * steps_per_count))
    model.learn(workload.steps, rounds, log_interval=40 if is_dqn else 1)  # DQN counts episodes
