"""Symptom: DQN with an LSTM and prioritized sequence replay crashes on a single-agent env, because
the buffer and the batch disagree about their types."""

import json
import math

import pytest

import minirl


def test_it_runs_from_one_flat_config(tmp_path):
    config = minirl.DQN(
        recurrent=True,
        recurrent_cell="lstm",
        recurrent_size=64,
        hidden_sizes=(30,),
        prioritized=True,
        sequence_length=20,
        stored_state=False,
        capacity=1_000,
        alpha=0.5,
        minibatch_size=100,
        learning_starts=100,
        target_every_steps=15,
        loss="squared",
        dueling=False,
        lr=minirl.Piecewise((0, 1e-3), (500, 5e-4), (1_000, 1e-4)),
        epsilon=minirl.Piecewise((0, 1.0), (400, 0.2), (1_000, 0.05)),
        eval_every_steps=400,
        eval_episodes=2,
        steps_per_update=32,
        log_every_steps=100,
    )
    minirl.train(config, "CartPole-v1", steps=1_300, out=tmp_path)  # the buffer wraps around

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert sum("eval_return" in line for line in lines) == 3
    assert lines[-1]["updates"] > 30
    assert math.isfinite(lines[-1]["loss"])
    assert (lines[-1]["lr"], lines[-1]["epsilon"]) == pytest.approx((1e-4, 0.05))
    assert minirl.Player(minirl.load(tmp_path)).act([0, 0, 0, 0]) in (0, 1)
