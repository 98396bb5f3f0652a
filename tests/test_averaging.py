"""`average_steps`: the policy is a running average of the weights, and training is unchanged."""

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import minirl
from minirl.store.runfiles import read_metrics
from tests.helpers import ALGORITHMS, Wander, same_weights, small, train, weights

SPAN = 70


def parameters(network):
    return parameters_to_vector(network.parameters()).detach().double()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_policy_is_the_exponential_average_across_a_resume(algorithm, tmp_path):
    seen, last = {}, {}

    def note(run):
        seen[run.steps], last["network"] = parameters(run.network), run.network

    scaled = dict(normalize_observations=True, normalize_rewards=True)
    config = small(algorithm, average_steps=SPAN, recurrent=True, lr=0.01, **scaled)
    train(config, Wander, 150, out=tmp_path, callback=note)
    policy = minirl.resume(tmp_path, env=Wander, steps=300, callback=note)

    # Each step counts with the weights at the end of its iteration.
    steps = np.arange(1, max(seen) + 1)
    rows = torch.stack(list(seen.values()))[np.searchsorted(list(seen), steps)]
    expected = torch.from_numpy(steps / SPAN).softmax(0) @ rows
    assert torch.allclose(parameters(policy.network), expected, atol=1e-6)
    assert not torch.allclose(rows[-1], expected, atol=1e-3)
    assert same_weights(minirl.load(tmp_path), policy)

    saved, online = policy.network, last["network"]
    assert same_weights(saved.preprocess, online.preprocess)
    assert saved.reward_scale == online.reward_scale != 1
    assert getattr(saved, "epsilon", None) == getattr(online, "epsilon", None)


@pytest.mark.filterwarnings("ignore:as asked")
@pytest.mark.parametrize("spans", [(SPAN, SPAN), (SPAN, None), (None, SPAN)])
def test_training_is_the_same_with_and_without_it(spans, tmp_path):
    def trained(out, first, second):
        seen = []
        train(small("ppo", average_steps=first), Wander, 100, out=out)
        note = lambda run: seen.append(weights(run))  # noqa: E731
        train(small("ppo", average_steps=second), Wander, out=out, resume=True, callback=note)
        return seen[-1]

    assert trained(tmp_path / "averaged", *spans).equal(trained(tmp_path / "plain", None, None))


def test_evaluations_play_the_average(tmp_path):
    def spoil(run):  # after this iteration's weights have been averaged
        run.network.policy_head.bias.data[:] = torch.tensor([1e6, 0])

    scores = []
    for name, callback in {"spoilt": spoil, "plain": None}.items():
        config = small("ppo", average_steps=SPAN, eval_every_steps=1, eval_greedy=False)
        train(config, "CartPole-v1", 1, out=tmp_path / name, callback=callback)
        scores.append(read_metrics(tmp_path / name)[-1]["eval_return"])
    assert scores[0] == scores[1]
