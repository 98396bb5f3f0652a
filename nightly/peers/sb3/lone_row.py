import gymnasium as gym
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker

for algorithm, policy in (MaskablePPO, "MlpPolicy"), (RecurrentPPO, "MlpLstmPolicy"):
    env = ActionMasker(gym.make("CartPole-v1"), lambda _: [True, True])
    model = algorithm(policy, env, n_steps=65, batch_size=64, n_epochs=1, seed=0).learn(65)
    lost = sum(weight.isnan().any().item() for weight in model.policy.parameters())
    print(f"expected finite weights, got NaN in {lost} tensors of {algorithm.__name__}")
