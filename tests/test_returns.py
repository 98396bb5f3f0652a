"""The three target functions against naive float64 sums, one episode at a time."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minirl.appo import vtrace
from minirl.dqn import n_step_targets, rescale, unrescale
from minirl.ppo import gae

unit = st.floats(0, 1)


@st.composite
def trajectories(draw):
    """Columns [T, B], in which an episode's next value is the next row's value."""
    shape = draw(st.integers(1, 12)), draw(st.integers(1, 3))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    terminated, truncated = rng.random((2, *shape)) < draw(st.sampled_from([0, 0.15, 0.6]))
    rewards, values, next_values, log_rhos = rng.normal(size=(4, *shape))
    next_values[:-1] = np.where((terminated | truncated)[:-1], next_values[:-1], values[1:])
    return dict(
        log_rhos=log_rhos,
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )


def episodes(data):
    """(column, rows, rewards, values) of each episode. Values has one more entry: the bootstrap."""
    length, columns = data["rewards"].shape
    for b in range(columns):
        start = 0
        for t in range(length):
            if data["terminated"][t, b] or data["truncated"][t, b] or t == length - 1:
                rows = slice(start, t + 1)
                last = 0.0 if data["terminated"][t, b] else data["next_values"][t, b]
                yield b, rows, data["rewards"][rows, b], [*data["values"][rows, b], last]
                start = t + 1


def call(function, data, names, *args, **kwargs):
    return function(*(torch.tensor(data[name]) for name in names.split()), *args, **kwargs)


@given(trajectories(), unit, unit)
def test_gae_is_the_discounted_sum_of_td_errors(data, gamma, lam):
    result = call(gae, data, "rewards values next_values terminated truncated", gamma, lam)
    for b, rows, r, v in episodes(data):
        deltas = [r[t] + gamma * v[t + 1] - v[t] for t in range(len(r))]
        expected = [
            sum((gamma * lam) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(r))
        ]
        np.testing.assert_allclose(result[rows, b], expected, atol=1e-12)


@given(trajectories(), unit, st.sampled_from([1.0, 0.7]), st.sampled_from([1.0, 3.0]))
def test_vtrace_is_equation_1_of_impala(data, gamma, lam, rho_max):
    names = "log_rhos rewards values next_values terminated truncated"
    targets, advantages = call(vtrace, data, names, gamma, lam=lam, rho_max=rho_max)
    for b, rows, r, v in episodes(data):
        ratios, n = np.exp(data["log_rhos"][rows, b]), len(r)
        rho, c = np.minimum(ratios, rho_max), lam * np.minimum(ratios, 1)
        deltas = [rho[t] * (r[t] + gamma * v[t + 1] - v[t]) for t in range(n)]
        vs = [
            v[s] + sum(gamma ** (t - s) * math.prod(c[s:t]) * deltas[t] for t in range(s, n))
            for s in range(n + 1)
        ]
        np.testing.assert_allclose(targets[rows, b], vs[:n], atol=1e-12)
        expected = [rho[s] * (r[s] + gamma * vs[s + 1] - v[s]) for s in range(n)]
        np.testing.assert_allclose(advantages[rows, b], expected, atol=1e-12)


@given(trajectories(), unit, st.integers(1, 15))
def test_n_step_targets_stop_at_the_end_of_the_episode(data, gamma, n):
    result = call(n_step_targets, data, "rewards next_values terminated truncated", gamma, n)
    for b, rows, r, v in episodes(data):
        expected = []
        for t in range(len(r)):
            steps = min(n, len(r) - t)
            expected.append(
                sum(gamma**k * r[t + k] for k in range(steps)) + gamma**steps * v[t + steps]
            )
        np.testing.assert_allclose(result[rows, b], expected, atol=1e-12)


@given(trajectories())
def test_one_column_and_float_flags_give_the_same_and_change_no_input(data):
    columns = [torch.tensor(values) for values in data.values()]
    alone = [column[:, 0].double() for column in columns]
    copies = [tensor.clone() for tensor in alone]
    for function in (
        lambda _, r, v, nv, term, trunc: gae(r, v, nv, term, trunc, 0.9, 0.8),
        lambda *tensors: vtrace(*tensors, 0.9)[1],
        lambda _, r, v, nv, term, trunc: n_step_targets(r, nv, term, trunc, 0.9, 3),
    ):
        torch.testing.assert_close(function(*alone), function(*columns)[:, 0])
    torch.testing.assert_close(alone, copies)


def test_shapes_that_would_broadcast_are_refused():
    row, flags = torch.zeros(4), torch.zeros(4, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"\[4\], \[4, 1\]"):
        gae(row, row[:, None], row, flags, flags, 0.9, 0.9)


def test_vtrace_passes_no_gradient():
    x, flags = torch.ones(3, requires_grad=True), torch.zeros(3, dtype=torch.bool)
    assert not any(result.requires_grad for result in vtrace(x, x, x, x, flags, flags, 0.9))


def test_rescaling_is_r2d2s_and_inverts_in_float32():
    assert rescale(torch.tensor([-8.0, 0.0, 3.0])).tolist() == pytest.approx([-2.008, 0, 1.003])
    x = torch.linspace(-2, 2, 1001)
    torch.testing.assert_close(unrescale(rescale(x)), x, atol=5e-6, rtol=0)
