"""Each quick way must give what the plain way does."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from minirl.core import encoders
from minirl.core.batch import row_dtype
from minirl.core.distributions import Categorical
from minirl.core.spaces import Spec
from minirl.replay import Replay
from minirl.runner.sampling import ActionSampler
from tests.helpers import Wander, learner_for, small


def assert_frequencies(counts, probabilities):
    """Within four standard errors, and never an outcome that cannot happen."""
    total, probabilities = sum(counts), np.array(probabilities)
    errors = np.sqrt(total * probabilities * (1 - probabilities))
    assert (abs(np.array(counts) - total * probabilities) <= 4 * errors).all()


def test_noise_that_was_sampled_beforehand_is_fresh_at_each_step():
    torch.manual_seed(0)
    probabilities, legal = torch.tensor([0.1, 0.2, 0.7, 1]), torch.arange(4) < 3
    policy = Categorical(probabilities.log().expand(1, 4), legal[None])
    sampler = ActionSampler(3_000, greedy=False, keeps_log_probs=True)
    actions = torch.cat([sampler.sample(policy) for _ in range(3_000)])
    assert_frequencies(actions.bincount(minlength=4).tolist(), [0.1, 0.2, 0.7, 0])
    log_probs = sampler.log_probs(actions[:, None].numpy())
    torch.testing.assert_close(log_probs[:, 0], probabilities[actions].log())


def test_the_unluckiest_noise_leaves_the_only_legal_action(monkeypatch):
    monkeypatch.setattr(torch, "rand_like", lambda like, **_: torch.eye(1, 2)[None] * 0.999)
    policy = Categorical(torch.zeros(1, 2), torch.tensor([[False, True]]))
    assert ActionSampler(1, greedy=False, keeps_log_probs=False).sample(policy) == 1


def resetting_in_the_same_step():
    envs = SyncVectorEnv([Wander] * 4, autoreset_mode=AutoresetMode.SAME_STEP)
    return gymnasium.vector.VectorWrapper(envs)


@pytest.mark.parametrize(
    "env",
    [
        partial(Wander, masked=True),
        partial(Wander, action_space=MultiDiscrete([2, 3])),
        partial(Wander, action_space=Box(-1, 1, (2,))),
        resetting_in_the_same_step,
    ],
)
def test_every_row_gets_the_log_probability_of_its_own_action(env):
    with learner_for(small("ppo"), env) as learner, torch.no_grad():
        learner.network.policy_head.weight.normal_()
        for _ in range(4):  # a backlog carries rows over
            batch = learner.run.batch(learner.run.collect()[:-1])
            right = learner.network.policy(batch, batch.state[0]).log_prob(batch.action)
            torch.testing.assert_close(batch.log_prob[batch.valid], right[batch.valid])


def test_images_in_chunks_give_the_same_features_and_gradients(monkeypatch):
    spec = Spec(Box(0, 255, (2, 6, 6), np.uint8), Discrete(2))
    encoder = encoders.DefaultEncoder(spec, None, torch.relu, scaled=False)
    (convolution,) = encoder.convolutions["0"]
    images = torch.randint(256, (7, 2, 6, 6), dtype=torch.uint8)
    monkeypatch.setattr(encoders, "CPU_CHUNK_PIXELS", 3 * images[0].numel())
    results = [encoder([images]), convolution(images / 255).relu().flatten(1)]
    torch.testing.assert_close(*results)
    gradients = [torch.autograd.grad(x.square().mean(), convolution.weight) for x in results]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("period", [1, 2, 10])  # at 10, trying gives up and the tree samples
def test_uniform_replay_samples_every_trainable_item_alike(period):
    rows = np.zeros((70, 1), row_dtype(Spec(Box(0, 1, (1,)), Discrete(2))))
    rows["valid"][::period] = True
    replay, rng = Replay(rows.dtype, 1, capacity=40), np.random.default_rng(0)
    replay.add(rows)
    keys = np.concatenate([replay.sample(50, rng).keys for _ in range(100)])
    times = np.arange(70)
    trainable = (times >= 30) & (times < 69) & (times % period == 0)
    assert_frequencies(np.bincount(keys, minlength=70), trainable / trainable.sum())
