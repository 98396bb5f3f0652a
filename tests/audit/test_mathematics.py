"""The engine's and the papers' mathematics, against torch and numbers worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributions import Independent, Normal, TanhTransform, TransformedDistribution

from minirl.audit.engine.regression import Rows, regress
from minirl.audit.engine.step import tensor
from minirl.audit.judges.formulas import explain, write
from minirl.audit.papers import C51, DQN, QRDQN, SAC
from minirl.audit.table.statistics import bracket, consensus, roundest


def with_settings(kind, **settings):
    vars(paper := kind()).update(settings)
    return paper


def test_c51_shares_an_atom_between_its_neighbours_and_loses_none():
    atoms, chances = tensor([[-0.25, 1, 7]]), tensor([[0.4, 0.5, 0.1]])
    found = with_settings(C51, v_min=-1, v_max=1).projected(atoms, chances)
    assert found[0].tolist() == pytest.approx([0.1, 0.3, 0.6])


def test_the_quantile_loss_weighs_each_side_by_its_fraction():
    errors = tensor([[[0.5, -3], [0.5, -3]]])  # their Huber losses are 0.125 and 2.5
    found = with_settings(QRDQN, huber_delta=1).quantile_loss(errors)
    assert found.ravel().tolist() == [0.125 / 4, 2.5 * 3 / 4, 0.125 * 3 / 4, 2.5 / 4]


@pytest.mark.parametrize("epsilon", [0, 1e-6])
def test_sacs_log_probability_is_that_of_torchs_squashed_gaussian(epsilon):
    mean, std, draw = tensor(np.random.default_rng(0).uniform(0.3, 1.5, (3, 6, 2)))
    policy = Independent(Normal(mean, std), 1)
    step = SimpleNamespace(policy=policy, rsample=draw, action_scale=torch.ones(2))
    found = with_settings(SAC, scaled_correction=False, correction_epsilon=epsilon).log_prob(step)
    expected = TransformedDistribution(policy, TanhTransform()).log_prob(draw.tanh())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_rescaling_is_undone_by_its_inverse():
    paper, x = with_settings(DQN, value_rescaling=True, rescaling_epsilon=1e-3), tensor([-8, 0, 99])
    assert paper.h(x).tolist() == pytest.approx([-2.008, 0, 9.099])
    torch.testing.assert_close(paper.h_inverse(paper.h(x)), x)


def test_a_regression_finds_each_groups_weight_and_each_rows_form_and_the_wrong_rows():
    x, index = np.random.default_rng(1).normal(size=(2, 120, 3, 2)), np.arange(120)
    group, form, is_wrong = index // 40, (index % 4 == 0).astype(int), index % 10 == 3
    x[1, index % 4 > 1] = x[0, index % 4 > 1]
    weights = np.c_[np.array([1, -2, 30])[group], np.full(120, 0.5)]  # the second is shared
    y = np.einsum("nwc,nc->nw", x[form, index], weights) + is_wrong[:, None]
    found = regress(x, np.stack([y, y]), 1, Rows(group, np.ones(120), np.full(120, 1e-4)))
    assert found.coefficients == pytest.approx(weights)
    assert (found.misses[form, index] > 1e-4).tolist() == is_wrong.tolist()


def test_coefficients_that_cannot_be_told_apart_have_no_finite_error():
    a, b = np.random.default_rng(2).normal(size=(2, 1, 50, 1))
    rows = Rows(np.zeros(50, int), np.ones(50), np.full(50, 1e-4))
    found = regress(np.stack([a, 2 * a, b], 3), a + b, 0, rows)
    assert np.isfinite(found.errors).tolist() == [False, False, True]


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
    terms = {"a": a, "b": b, "c": c, "1": np.ones(60)}
    assert write(explain(a - 0.37 * c + 2, terms)) == "a - 0.37 c + 2"
    assert explain(noise, terms) is None


def test_a_bracket_keeps_the_first_value_of_a_threshold_that_shrinks():
    times = np.array([0, 1, 2])
    found = bracket(np.array([0.18, 0.19, 0.05]), np.array([0.23, 0.21, 0.1]), (times, times))
    assert found == pytest.approx((0.19, 0.21), abs=2e-5)
