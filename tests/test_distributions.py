"""Distributions and masks, against torch.distributions and by their frequencies."""

import math

import pytest
import torch
import torch.distributions as reference

from minirl.core.distributions import Categorical, Gaussian, MultiCategorical
from minirl.dqn import EpsilonGreedy
from minirl.recurrent import RecurrentCore

MASK = torch.tensor([True, False, True, True, False])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(ours, other, theirs, their_other, action, their_action):
    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(their_action))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    torch.testing.assert_close(ours.kl(other), reference.kl_divergence(theirs, their_other))


def test_a_masked_categorical_is_the_categorical_of_the_legal_actions():
    logits = torch.randn(2, 7, 5)
    ours = [Categorical(x, MASK.expand(7, 5)) for x in logits]
    theirs = [reference.Categorical(logits=x[:, MASK]) for x in logits]
    index = theirs[0].sample()
    assert_same(*ours, *theirs, MASK.nonzero()[index, 0], index)


def test_a_multi_categorical_is_a_product():
    logits = torch.randn(2, 7, 6)
    ours = [MultiCategorical(x, None, (3, 3)) for x in logits]
    theirs = [
        reference.Independent(reference.Categorical(logits=x.view(7, 2, 3)), 1) for x in logits
    ]
    action = ours[0].sample()
    assert_same(*ours, *theirs, action, action)


def test_a_gaussian_is_torchs():
    pairs = [(torch.randn(5000, 3), torch.randn(3)) for _ in range(2)]
    ours = [Gaussian(mean, log_std) for mean, log_std in pairs]
    theirs = [reference.Independent(reference.Normal(m, s.exp()), 1) for m, s in pairs]
    action = ours[0].sample()
    assert_same(*ours, *theirs, action, action)
    torch.testing.assert_close((action - pairs[0][0]).std(0), pairs[0][1].exp(), rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x, mask: Categorical(x.log(), mask), [1 / 8, 0, 2 / 8, 5 / 8, 0]),
        (lambda x, mask: EpsilonGreedy(x, mask, 0.3), [0.1, 0, 0.1, 0.8, 0]),
        (lambda x, mask: EpsilonGreedy(x, mask, 0.0), [0, 0, 0, 1, 0]),
        (lambda x, mask: EpsilonGreedy(x, None, 0.5), [0.1, 0.6, 0.1, 0.1, 0.1]),
    ],
)
def test_draws_have_the_right_frequencies(build, expected):
    draws = 40_000
    distribution = build(torch.tensor([1.0, 90, 2, 5, 70]).expand(draws, 5), MASK.expand(draws, 5))
    for count, p in zip(distribution.sample().bincount(minlength=5), expected, strict=True):
        assert abs(count / draws - p) <= 4 * math.sqrt(p * (1 - p) / draws)
    assert distribution.mode()[0] == expected.index(max(expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_masked_entropy_has_finite_gradients_under_any_weight(dtype):
    logits = torch.tensor([30.0, 0, 30, 30, 0], dtype=dtype, requires_grad=True)
    policy = Categorical(logits, MASK)
    (100 * (policy.entropy() + policy.kl(Categorical(logits * 2, MASK)))).backward()
    assert policy.entropy().item() == pytest.approx(math.log(3), abs=2e-3)
    assert logits.grad.isfinite().all()
    assert not logits.grad[~MASK].any()


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("chances", [[0] * 4, [0.2] * 4, [1] * 4, [0, 1, 1, 0.5]], ids=str)
def test_the_core_runs_each_episode_as_torch_would_alone(cell, chances):
    """`chances` of a start, for each column. The last mix is run in groups."""
    torch.manual_seed(0)
    core, inputs = RecurrentCore(cell, 3, 5), torch.randn(12, 4, 3, requires_grad=True)
    first, state = torch.rand(12, 4) < torch.tensor(chances), torch.randn(4, core.state_size)
    outputs = core(inputs.flatten(0, 1), first, state).view(12, 4, 5)
    expected, stepped, final = torch.zeros_like(outputs), torch.zeros_like(outputs), state
    for t in range(12):
        stepped[t], final = core.step(inputs[t], first[t], final)
    for b in range(4):
        hidden = state[None, b].chunk(2, -1) if cell == "lstm" else state[None, b]
        for t in range(12):
            expected[t, b], hidden = core.rnn(inputs[t, None, b], None if first[t, b] else hidden)
        torch.testing.assert_close(final[b], torch.cat(tuple(hidden), -1).flatten())
    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close(stepped, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in (outputs, expected)))
