"""Ms. Pac-Man, played without touching the joystick, scores 60."""

import gymnasium as gym
from tianshou.env.atari.atari_wrapper import wrap_deepmind

env = wrap_deepmind(gym.make("ale_py:MsPacmanNoFrameskip-v4"))  # as for the training collector
env.reset(seed=0)
score, ended = 0, False
while not ended:
    _, reward, ended, _, _ = env.step(0)
    score += reward
print(f"expected an episode's return to be the game's 60, got {score:g}")
