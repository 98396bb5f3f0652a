"""Symptom: a user's channel-first Nature CNN is handed raw, channel-last Atari frames.

The network divides by 255 itself, so the quiet form of the same fault is to scale pixels twice.
"""

import pytest
import torch
from torch import nn

import minirl

pytest.importorskip("ale_py", reason="needs the atari extra")

PONG_BALL_GREY = 236  # the brightest thing on Pong's screen


def test_it_gets_stacked_frames_and_they_are_scaled_once():
    shapes, brightest = set(), []

    class NatureCNN(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.Sequential(
                *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
                *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
                *(nn.Conv2d(64, 64, 3, stride=1), nn.ReLU()),
            )
            self.linear = nn.Linear(64 * 7 * 7, 512)

        def forward(self, frames):
            scaled = frames / 255
            shapes.add(tuple(frames.shape))
            brightest.append(float(scaled.max()))
            return torch.relu(self.linear(self.convolutions(scaled).view(len(frames), -1)))

    config = minirl.PPO(
        num_envs=8,
        rollout_length=128,
        minibatch_size=256,
        epochs=4,
        clip=0.1,
        value_clip=0.1,
        lr=minirl.Linear(2.5e-4, 0),
        adam_eps=1e-5,
        max_grad_norm=0.5,
    )
    minirl.train(config, "PongNoFrameskip-v4", steps=1024, encoder=NatureCNN)

    assert {shape[1:] for shape in shapes} == {(4, 84, 84)}
    assert {8, 256} <= {shape[0] for shape in shapes}  # while acting, and while learning
    assert max(brightest) == pytest.approx(PONG_BALL_GREY / 255)
