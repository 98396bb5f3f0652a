"""Symptom: a user's channel-first Nature CNN is handed raw, channel-last Atari frames.

The model has its own heads and initialisation, and divides by 255 itself. So the quiet forms of the
same fault are to scale pixels twice, and to initialise the model again.
"""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import minirl

pytest.importorskip("ale_py", reason="needs the atari extra")

PONG_BALL_GREY = 236  # the brightest thing on Pong's screen


def orthogonal(layer, gain=2**0.5):
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class NatureCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(orthogonal(nn.Conv2d(4, 32, 8, stride=4)), nn.ReLU()),
            *(orthogonal(nn.Conv2d(32, 64, 4, stride=2)), nn.ReLU()),
            *(orthogonal(nn.Conv2d(64, 64, 3, stride=1)), nn.ReLU()),
            *(nn.Flatten(), orthogonal(nn.Linear(64 * 7 * 7, 512)), nn.ReLU()),
        )
        self.actor = orthogonal(nn.Linear(512, 6), 0.01)
        self.critic = orthogonal(nn.Linear(512, 1), 1)

    def forward(self, frames):
        features = self.body(frames / 255)
        return self.actor(features), self.critic(features)


def test_training_starts_from_its_weights_with_stacked_frames_that_are_scaled_once():
    model, shapes, brightest, first_update = NatureCNN(), set(), [], []

    def note_frames(layer, inputs):
        shapes.add(tuple(inputs[0].shape))
        brightest.append(float(inputs[0].detach().max()))

    def note_weights(trained, inputs):
        if len(inputs[0]) == 256 and torch.is_grad_enabled() and not first_update:
            first_update.append(parameters_to_vector(trained.parameters()))

    model.body.register_forward_pre_hook(note_frames)
    model.register_forward_pre_hook(note_weights)
    config = minirl.PPO(
        num_envs=8,
        rollout_length=128,
        minibatch_size=256,
        epochs=1,
        clip=0.1,
        value_clip=0.1,
        lr=minirl.Linear(2.5e-4, 0),
        adam_eps=1e-5,
        max_grad_norm=0.5,
    )
    policy = minirl.train(config, "PongNoFrameskip-v4", steps=1024, model=model)

    assert {shape[1:] for shape in shapes} == {(4, 84, 84)}
    assert {8, 256} <= {shape[0] for shape in shapes}  # while acting, and while learning
    assert max(brightest) == pytest.approx(PONG_BALL_GREY / 255)
    assert torch.equal(first_update[0], parameters_to_vector(model.parameters()))
    for given, trained in zip(model.parameters(), policy.network.parameters(), strict=True):
        assert not torch.equal(given, trained)
