"""The APPO workload in RLlib: one sampler process, and a learner in the main one."""

from minirl.adapters.rllib.local import start_ray

# isort: split

from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

BATCH, REUSE = 500, 2


def run(workload, folder, tick):
    start_ray()
    algorithm = (
        APPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=1, num_envs_per_env_runner=10, rollout_fragment_length=50)
        .learners(num_learners=0)
        .training(
            lr=3e-4,
            train_batch_size_per_learner=BATCH,
            circular_buffer_num_batches=4,
            circular_buffer_iterations_per_batch=REUSE,
        )
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .reporting(min_time_s_per_iteration=0.5)
        .build_algo()
    )
    try:
        steps = 0
        while steps < workload.steps:
            steps = algorithm.train()["num_env_steps_sampled_lifetime"]
            tick(steps, algorithm.learner_group.foreach_learner(_updates).result_or_errors[0].get())
    finally:
        algorithm.stop()


def _updates(learner):
    return max((int(state["step"]) for state in learner.get_optimizer().state.values()), default=0)
