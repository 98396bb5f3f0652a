"""What the losses read, and what they must not."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st

import minirl
from minirl import appo, dqn, ppo
from minirl.dqn import update_target
from tests.helpers import ALGORITHMS, Wander, experience, gradient, learner_for, small, weights


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=5)
@given(seed=st.integers(0, 1000))
def test_an_invalid_rows_action_and_reward_change_no_gradient(algorithm, recurrent, seed):
    config = small(algorithm, recurrent=recurrent)
    with learner_for(config, partial(Wander, masked=True), seed=seed) as learner:
        data = experience(learner)
        before = gradient(learner, data)
        rows, rng = getattr(data, "rows", data), np.random.default_rng(seed)
        invalid = ~rows["valid"]
        rows["reward"][invalid] = rng.normal(0, 100, invalid.sum())
        rows["action"][invalid] = rng.integers(4, size=invalid.sum())  # illegal ones too
        assert torch.equal(gradient(learner, data), before)
        rows["reward"][~invalid] += 5
        assert not torch.equal(gradient(learner, data), before)


@pytest.mark.parametrize("memory", [None, "lstm", "gru"])
@pytest.mark.parametrize(
    "env",
    [
        partial(Wander, masked=True, pixels=True),
        partial(Wander, action_space=MultiDiscrete([2, 3], start=[-1, 4])),
        partial(Wander, action_space=Box(-0.3, 0.3, (2,))),  # most draws are clipped
    ],
)
def test_the_learner_sees_what_the_actor_saw(env, memory):
    """The same log-probabilities and states, in a rollout that starts in the middle of episodes."""
    recurrence = {"recurrent": True, "recurrent_cell": memory} if memory else {}
    with learner_for(small("ppo", **recurrence), env) as learner:
        learner.network.policy_head.weight.data *= 100  # so that the state matters
        learner.run.collect()
        batch = learner.run.batch(learner.run.collect())
        policy, _ = learner.network(batch[:-1], batch.state[0])
        _, state = learner.network.advance(batch[:-1], batch.state[0])
    torch.testing.assert_close(policy.log_prob(batch.action[:-1]), batch.log_prob[:-1])
    torch.testing.assert_close(state, batch.state[-1])


def test_ppo_clips_gains_but_not_losses():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2, 2, -2])
    assert ppo.clipped_objective(ratios, advantages, 0.2).tolist() == pytest.approx(
        [2.4, -3, 1, -1.6]
    )
    values, old, returns = torch.tensor([3.0, -3]), torch.zeros(2), torch.full((2,), 4.0)
    assert ppo.value_error(values, old, returns, None).tolist() == [1, 49]
    assert ppo.value_error(values, old, returns, 1.0).tolist() == [9, 49]


def test_the_impact_ratio_is_to_the_target_unless_it_has_dropped_the_action():
    online, target, behaviour = torch.tensor([[0.3, 0.3], [0.5, 0.1], [0.6, 0.8]]).log()
    ratios = appo.impact_ratio(online, target, behaviour, 2.0)
    assert ratios.tolist() == pytest.approx([0.3 / 0.5, 0.3 / 0.4])


@pytest.mark.parametrize(
    ("kl", "expected"), [(0.021, 3.0), (0.019, 2.0), (0.006, 2.0), (0.004, 1.0)]
)
def test_the_kl_penalty_adapts(kl, expected):
    assert appo.adapt_kl_coef(torch.tensor(2.0), torch.tensor(kl), 0.01) == expected


def naive_td_errors(network, target, window, state, config):
    """Row by row, as the papers state it."""
    with torch.no_grad():
        q, target_q = network(window, state).double(), target(window, state).double()
    h, inverse = (dqn.rescale, dqn.unrescale) if config.value_rescaling else (lambda x: x,) * 2
    errors = {}
    for t, b in window.valid[: -config.n_step].nonzero().tolist():
        total, row = torch.zeros((), dtype=torch.float64), t
        while True:
            total += config.gamma ** (row - t) * window.reward[row, b]
            row += 1
            if row - t == config.n_step or not window.valid[row, b]:
                break
        if not window.terminated[row - 1, b]:
            chooser = (q if config.double_q else target_q)[row, b]
            best = max(window.mask[row, b].nonzero()[:, 0].tolist(), key=lambda a: chooser[a])
            total += config.gamma ** (row - t) * inverse(target_q[row, b, best])
        if t >= config.burn_in:
            errors[t - config.burn_in, b] = float(h(total) - q[t, b, window.action[t, b]])
    return errors


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize(("double_q", "value_rescaling"), [(True, False), (False, True)])
def test_dqn_errors_match_a_naive_loop(recurrent, n_step, double_q, value_rescaling):
    config = small(
        "dqn",
        recurrent=recurrent,
        n_step=n_step,
        double_q=double_q,
        value_rescaling=value_rescaling,
        loss="huber" if double_q else "squared",
    )
    with learner_for(config, partial(Wander, masked=True)) as learner:
        for parameter in learner.target.parameters():
            parameter.data += torch.randn_like(parameter)
        sample = experience(learner)
        window, state = learner.run.batch(sample.rows), torch.from_numpy(sample.state)
    weights = torch.linspace(0.1, 1, len(state))
    losses = dqn.loss(learner.network, learner.target, window, state, weights, config)
    errors = losses["td_bias"].detach()
    expected = naive_td_errors(learner.network, learner.target, window, state, config)
    assert len(expected) >= 12
    assert {index: float(errors[index]) for index in expected} == pytest.approx(expected, abs=1e-4)
    is_cut = (errors.abs() > 1) & (config.loss == "huber")
    penalties = torch.where(is_cut, errors.abs() - 0.5, errors.square() / 2)
    torch.testing.assert_close(losses["loss"], weights * penalties)


def test_no_gradient_reaches_burn_in_rows_or_the_target():
    with learner_for(small("dqn", recurrent=True), Wander) as learner:
        sample = experience(learner)
        window, state = learner.run.batch(sample.rows), torch.from_numpy(sample.state)
    obs = window.obs["obs"].requires_grad_()
    arguments = window, state, torch.ones(len(state)), learner.config
    dqn.loss(learner.network, learner.target, *arguments)["loss"].sum().backward()
    assert (obs.grad.abs().sum((1, 2)) > 0).tolist() == [False] * 2 + [True] * 4 + [False] * 3
    assert all(parameter.grad is None for parameter in learner.target.parameters())


def test_a_priority_mixes_the_largest_valid_error_with_the_mean():
    errors, valid = torch.tensor([[0.5], [-3.0], [100.0]]), torch.tensor([[True], [True], [False]])
    assert dqn.priorities(errors, valid, 0.9).item() == pytest.approx(0.9 * 3 + 0.1 * 1.75)


def test_illegal_advantages_do_not_move_legal_q_values():
    with learner_for(small("dqn", dueling=True), partial(Wander, masked=True)) as learner:
        policy = minirl.Policy(learner.network)
    obs = {"x": np.ones(3), "action_mask": [1, 0, 1, 0]}
    before, _ = policy.inspect(obs, policy.initial_state())
    learner.network.head.bias.data[2] += 1000  # the second action's advantage
    after, _ = policy.inspect(obs, policy.initial_state())
    assert after.q_values[1] > 900
    np.testing.assert_array_equal(after.q_values[::2], before.q_values[::2])


def test_polyak_averaging_moves_weights_part_way_and_copies_statistics():
    with learner_for(small("dqn", normalize_observations=True), Wander) as learner:
        online, target = learner.network, learner.target
    old = target.head.weight.clone()
    for tensor in online.state_dict().values():
        tensor += 1
    update_target(target, online, tau=0.25)
    torch.testing.assert_close(target.head.weight, old + 0.25)
    assert torch.equal(weights(target.preprocess), weights(online.preprocess))


def test_the_optimizer_is_torchs_adam_with_clipping_on_the_mean_of_valid_rows():
    with learner_for(small("ppo", lr=0.01), partial(Wander, pixels=True)) as learner:
        batch, twin = learner.run.batch(learner.run.collect()), copy.deepcopy(learner.network)
    adam = torch.optim.Adam(twin.parameters(), lr=0.01, eps=1e-5)

    def losses(network):
        policy, values = network(batch, batch.state[0])
        return (values - batch.reward).square() - policy.log_prob(batch.action)

    for _ in range(3):
        learner.optimizer.step({"loss": losses(learner.network)}, batch.valid)
        adam.zero_grad()
        losses(twin)[batch.valid].mean().backward()
        assert math.isfinite(torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5))
        adam.step()
    torch.testing.assert_close(weights(learner), weights(twin), atol=1e-5, rtol=0)
