"""PPO, APPO and DQN as scripts that need nothing of minirl. `minirl copy` copies one out."""
