"""The judges' own mathematics, against torch's autograd and numbers worked out by hand."""

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal, kl_divergence

from minirl.audit.judges import vtrace
from minirl.audit.judges.critic import Returns
from minirl.audit.judges.distributions import Categoricals, Gaussians
from minirl.audit.judges.fitting import PRECISION, bracket, consensus, roundest
from minirl.audit.judges.formulas import Term, explain, write
from minirl.audit.judges.rewards import Rewards, read_rewards

RANDOM = np.random.default_rng(0)
FAMILIES = {
    "categoricals": (
        Categoricals((3, 1)),
        lambda at: [Categorical(logits=part) for part in at.split((3, 1), 1)],
        np.c_[RANDOM.integers(3, size=6), np.zeros(6)],
    ),
    "gaussians": (
        Gaussians(),
        lambda at: [Normal(at[:, 0], at[:, 2]), Normal(at[:, 1], at[:, 3])],
        RANDOM.normal(size=(6, 2)),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_agree_with_autograd(name):
    family, build, actions = FAMILIES[name]
    now, old = np.random.default_rng(1).uniform(0.3, 2, (2, 6, 4))
    leaf = torch.tensor(now, requires_grad=True)
    news, olds = build(leaf), build(torch.tensor(old))
    log_prob = sum(part.log_prob(a) for part, a in zip(news, torch.tensor(actions).T, strict=True))
    assert family.log_prob(now, actions) == pytest.approx(log_prob.detach().numpy())
    for term, found in [
        (log_prob, family.score(now, actions)),
        (sum(part.entropy() for part in news), family.entropy_gradient(now)),
        (sum(map(kl_divergence, olds, news)), family.kl_gradient(now, old)),
        (sum(map(kl_divergence, news, olds)), family.reverse_kl_gradient(now, old)),
    ]:
        assert found == pytest.approx(
            torch.autograd.grad(term.sum(), leaf, retain_graph=True)[0].numpy()
        )


@pytest.mark.parametrize(
    ("low", "high", "number"),
    [
        (0.1993, 0.2004, 0.2),
        (0.241, 0.262, 0.25),
        (984, 1021, 1000),
        (-0.0201, -0.0199, -0.02),
        (-1, 2, 0),
    ],
)
def test_roundest(low, high, number):
    assert roundest(low, high) == number


def test_a_consensus_ignores_a_wrong_minority():
    columns = np.random.default_rng(2).normal(size=(100, 2))
    y = columns @ [0.9, -2] + (np.arange(100) >= 70)
    factors, fits = consensus(y, columns)
    assert factors == pytest.approx([0.9, -2])
    assert fits.tolist() == [True] * 70 + [False] * 30


def test_a_formula_that_nobody_listed_is_found_and_noise_is_not():
    a, b, c, noise = np.random.default_rng(3).normal(size=(4, 60))
    terms = {"a": Term(a, 1), "b": Term(b, 0.99), "c": Term(c, 1), "1": Term(np.ones(60), 0)}
    assert write(explain(a - 0.37 * c + 2, terms, 1e-5)[0]) == "a - 0.37 c + 2"
    assert explain(noise, terms, 1e-5) is None


def test_a_reward_scale_is_fixed_only_if_it_fits_as_exactly_as_targets_must():
    rewards = np.random.default_rng(4).uniform(-2, 2, 200) * (np.arange(200) % 2)

    def read(scale):
        return read_rewards(scale * rewards, rewards[:, None], np.ones(1), 0, PRECISION)

    assert read(0.01) == Rewards(0.01)
    assert read(2 / 3).scale == pytest.approx(2 / 3, abs=PRECISION / 4)
    assert read(np.repeat([1.22, 1.2202], [120, 80])).transform == "running"


def test_a_bracket_keeps_the_first_value_of_a_threshold_that_shrinks():
    times = np.array([0, 1, 2])
    found = bracket(np.array([0.18, 0.19, 0.05]), np.array([0.23, 0.21, 0.1]), (times, times))
    assert found == pytest.approx((0.19, 0.21), abs=2e-5)


@pytest.mark.parametrize("levels", [(1.2, 1.0), (1.0, 0.9), (5.0, 1.05), (1.0, 1.0)])
def test_vtraces_levels_are_found_when_neither_fits_a_row_alone(levels, monkeypatch):
    w = np.array([0.5, 6.0])

    def share_fitting(critic, returns):
        rho, c = returns.weights
        return np.mean((rho == w.clip(max=levels[0])) & (c == w.clip(max=levels[1])))

    monkeypatch.setattr(vtrace, "share_fitting", share_fitting)
    returns = Returns._make([None] * len(Returns._fields))
    found = vtrace._with_levels(vtrace.VTrace(None, returns, "", w=w), returns, "behaviour")
    assert found.levels == levels
