"""Replay against a list of everything that was ever added."""

from itertools import islice

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from minirl.core.batch import row_dtype
from minirl.core.learners import Learners
from minirl.core.spaces import Spec
from minirl.errors import SettingsError
from minirl.replay import Replay, SumTree, importance_weights

ATARI_ROW = row_dtype(Spec(Box(0, 255, (4, 84, 84), np.uint8), Discrete(18)), state_size=1024)


def play(columns, stack, rng):
    """Endless rows [B] of short episodes. The reward is a tag, and the frames are stacked."""
    dtype = row_dtype(Spec(Box(0, 255, (stack, 5, 5), np.uint8), Discrete(2)), state_size=2)
    previous = np.zeros(columns, dtype)
    for time in range(10**6):
        row = np.zeros(columns, dtype)
        row["first"] = ~previous["valid"]
        row["valid"] = ~(previous["terminated"] | previous["truncated"])
        for flag in ("terminated", "truncated"):
            row[flag] = row["valid"] & (rng.random(columns) < 0.15)
        row["obs"][~row["first"], :-1] = previous["obs"][~row["first"], 1:]
        row["obs"][:, -1] = rng.integers(1, 256, (columns, 5, 5))
        row["reward"] = 1 + time * columns + np.arange(columns)
        row["state"] = rng.normal(size=(columns, 2))
        yield (previous := row)


class ReplayAgainstAList(RuleBasedStateMachine):
    @initialize(
        columns=st.integers(1, 3),
        stack=st.sampled_from([1, 3]),
        n_step=st.integers(1, 3),
        length=st.integers(1, 4),
        stride=st.integers(1, 4),
        burn_in=st.integers(0, 3),
        alpha=st.sampled_from([0.0, 0.5, 1.0]),
    )
    def build(self, columns, stack, stride, **shape):
        self.rng = np.random.default_rng(0)
        self.source, self.columns, self.stack = play(columns, stack, self.rng), columns, stack
        self.shape = shape | {"stride": min(stride, shape["length"])}
        dtype = next(play(columns, stack, self.rng)).dtype
        self.replay = Replay(dtype, columns, capacity=36 * columns, frame_stack=stack, **self.shape)
        self.rows, self.priorities, self.highest = [], {}, 1.0  # priorities by (time, column)
        self.drawn = []

    @rule(count=st.sampled_from([1, 2, 5, 11, 50]))
    def add(self, count):
        new = [next(self.source) for _ in range(count)]
        self.replay.add(np.stack(new))
        self.rows += new
        length, n_step, burn_in = (self.shape[name] for name in ("length", "n_step", "burn_in"))
        self.priorities = {
            (time, column): self.priorities.get((time, column), self.highest)
            for time in range(0, len(self.rows) - length - n_step + 1, self.shape["stride"])
            for column in range(self.columns)
            if time - burn_in - (self.stack - 1) >= len(self.rows) - 36
            and any(row["valid"][column] for row in self.rows[time : time + length])
        }

    @precondition(lambda self: self.priorities)
    @rule()
    def sample(self):
        sample, burn_in = self.replay.sample(6, self.rng), self.shape["burn_in"]
        assert len(sample.rows) == burn_in + self.shape["length"] + self.shape["n_step"]
        total = sum(priority ** self.shape["alpha"] for priority in self.priorities.values())
        for i, key in enumerate(sample.keys):
            time, column = item = divmod(int(sample.rows["reward"][burn_in, i]) - 1, self.columns)
            share = self.priorities[item] ** self.shape["alpha"] / total
            assert sample.probabilities[i] == pytest.approx(share)
            for t, row in enumerate(sample.rows[:, i], time - burn_in):
                assert t >= 0 or not row["valid"]
                for name in set(row.dtype.names) - {"state"} if t >= 0 else ():
                    assert np.array_equal(row[name], self.rows[t][name][column]), name
            if time >= burn_in:
                assert np.array_equal(sample.state[i], self.rows[time - burn_in]["state"][column])
            self.drawn.append((key, item))

    @precondition(lambda self: self.drawn)
    @rule(priority=st.floats(0.01, 50), which=st.integers(0, 100))
    def update_perhaps_late(self, priority, which):
        key, item = self.drawn[which % len(self.drawn)]
        self.replay.update_priorities(np.array([key]), np.array([priority]))
        if item in self.priorities:
            self.priorities[item], self.highest = priority, max(self.highest, priority)

    @invariant()
    def holds_exactly_the_models_items(self):
        expected = sorted(priority ** self.shape["alpha"] for priority in self.priorities.values())
        weights = self.replay.tree.weights
        assert sorted(weights[weights > 0]) == pytest.approx(expected)
        assert self.replay.tree.total == pytest.approx(sum(expected))


TestReplayAgainstAList = ReplayAgainstAList.TestCase
TestReplayAgainstAList.settings = settings(max_examples=80, stateful_step_count=20)


@given(size=st.sampled_from([1, 3, 4096, 4097, 70_000]), seed=st.integers(0, 100))
def test_the_tree_draws_in_proportion_and_never_an_empty_leaf(size, seed):
    rng, tree, draws = np.random.default_rng(seed), SumTree(size), 5_000
    leaves = np.unique([0, size - 1, *rng.integers(size, size=4)])
    tree.set(np.arange(size), 1e12)  # a tree that adds differences would not forget this
    weights = np.zeros(size)
    weights[leaves] = rng.uniform(1e-6, 1e-5, len(leaves))
    tree.set(np.arange(size), weights)
    shares = np.bincount(tree.sample(draws, rng), minlength=size) / draws
    p = weights / weights.sum()
    assert (abs(shares - p) <= 5 * np.sqrt(p * (1 - p) / draws)).all()


def test_importance_weights_are_scaled_by_the_batchs_largest():
    weights = importance_weights(np.array([4, 16]) / 21, 0.5, Learners(torch.device("cpu")))
    assert weights.tolist() == pytest.approx([1, 0.5])


def test_a_restored_buffer_does_not_join_old_episodes_to_new_ones():
    rng = np.random.default_rng(0)
    old, new = (np.stack(list(islice(play(8, 1, rng), 20))) for _ in range(2))
    before, after = (Replay(old.dtype, 8, capacity=800, n_step=3) for _ in range(2))
    before.add(old)
    after.load_state_dict(before.state_dict())
    after.add(new)
    rows = after.sample(3_000, rng).rows
    goes_on = rows["valid"] & ~rows["terminated"] & ~rows["truncated"]
    assert rows["valid"][0].all()
    assert (np.diff(rows["reward"], axis=0)[goes_on[:-1]] == 8).all()
    assert rows["valid"][1:][goes_on[:-1]].all()


def test_a_million_atari_steps_take_under_8_gb(monkeypatch):
    monkeypatch.setattr("minirl.system.memory.available_memory", lambda: 8e9)
    allocated = []

    def zeros(shape, dtype=float):  # counts, without needing a machine that has 8 GB
        allocated.append(np.prod(shape) * np.dtype(dtype).itemsize)
        return np.broadcast_to(np.empty((), dtype), shape)

    monkeypatch.setattr(np, "zeros", zeros)
    Replay(ATARI_ROW, 8, capacity=10**6, frame_stack=4, length=80, stride=40, burn_in=40)
    assert 84 * 84 * 10**6 < sum(allocated) < 8e9


def test_sizes_that_cannot_work_are_refused_with_the_size_needed():
    with pytest.raises(SettingsError, match=r"replay buffer would need 7,\d\d\d\.\d GB"):
        Replay(ATARI_ROW, 8, capacity=10**9, frame_stack=4, length=80, stride=40)
    with pytest.raises(SettingsError, match="make it at least 88"):
        Replay(ATARI_ROW, 8, capacity=50, n_step=3)
    assert Replay(ATARI_ROW, 8, capacity=88, n_step=3).size == 11
