"""A DQN whose learning rate is 0 from its first step on."""

import numpy as np
from sbx import DQN

model = DQN("MlpPolicy", "CartPole-v1", lambda left: 0.01 if left == 1 else 0.0, seed=0)
state, seen = model.policy.qf_state, np.ones((1, 4), np.float32)
before = state.apply_fn(state.params, seen)
after = state.apply_fn(model.learn(200).policy.qf_state.params, seen)
print(f"expected Q-values that do not move, got a move of {np.abs(after - before).max():.1f}")
