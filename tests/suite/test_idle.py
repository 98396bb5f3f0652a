"""A trainer that never learns passes no check but the contracts, however lucky it is."""

from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from minirl.testing.checks import all_checks, run
from minirl.testing.host.bench import Bench
from minirl.testing.host.messages import ADAPTER
from minirl.testing.host.process import Host
from minirl.testing.host.remote import Remote
from tests.suite import idle_adapter
from tests.suite.idle_adapter import Constant, Frozen, Idle, Random, Zero

CHECKS = {check.name: check for check in all_checks()}
# Why no weight has a part in each contract's evidence.
CONTRACTS = {
    "the env counts its copies, steps and resets": "envs_made step_budget env_is_reset "
    "resume_counts_on",
    "the env notes its own random numbers": "episodes_differ seed_matters",
    "random actions differ between envs under any policy that explores": "envs_explore_apart",
    "a space or a mask binds every policy": "action_in_space box_bounds mask_in_training "
    "mask_in_evaluation masked_probabilities",
    "the probe pays the same for every action": "reported_return return_after_early_reset "
    "evaluated_return evaluation_waits reported_return_when_normalized "
    "evaluated_return_when_normalized",
    "it reads an input, before any weight": "input_untouched image_layout image_scale "
    "image_left_raw dict_image",
}
CONTRACT_NAMES = set(" ".join(CONTRACTS.values()).split())


@pytest.fixture
def bench_of(tmp_path, monkeypatch):
    """Hosts an adapter in this process. Naming a miss would take most of the time."""
    monkeypatch.setattr("minirl.testing.lab.signatures", lambda *_: {})

    def bench_of(adapter):
        host = Host("idle")
        host.objects[ADAPTER] = adapter
        worker = SimpleNamespace(alive=True, ask=host.answer)
        monkeypatch.setattr(Bench, "adapter", Remote(worker))
        return Bench(idle_adapter.__file__, tmp_path, "cpu", 60)

    return bench_of


def test_every_contract_has_a_reason():
    assert {name for name, check in CHECKS.items() if check.contract} == CONTRACT_NAMES


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # such agents' statistics are 0 / 0
@pytest.mark.parametrize(
    ("seed", "kind", "share"), [(0, Random, 1), (1, Constant, 0.1), (2, Frozen, 0.1), (3, Zero, 0)]
)
def test_no_check_of_learning_passes(seed, kind, share, bench_of, monkeypatch):
    """The agents take turns among a check's cases."""
    if share:  # short runs save time, and must not be what stops these agents
        monkeypatch.setattr("minirl.testing.lab.STEPS", 64 / share)
        monkeypatch.setattr("minirl.testing.fidelity.is_cut_short", lambda *_: False)
    checks = list(CHECKS.values())
    with closing(bench_of(Idle(kind, share))) as bench:
        results = [run(c, c.cases[seed * len(c.cases) // 4], bench, seed) for c in checks]
    passed = {c.name for c, result in zip(checks, results, strict=True) if result.verdict == "pass"}
    if share:
        assert {"env_is_reset", "mask_in_training"} <= passed <= CONTRACT_NAMES
        assert share < 1 or "crash" not in {result.verdict for result in results}
    else:  # a contract needs evidence too
        assert not passed


@pytest.mark.parametrize(
    "name",
    [
        "delayed_reward",
        "shifted_discrete_actions",
        "mask_in_inference",
        "actor_samples_policy",
        "last_episode_forgotten",
    ],
)
def test_a_critic_that_learns_does_not_vouch_for_a_policy_of_chance(name, bench_of, monkeypatch):
    monkeypatch.setattr("minirl.testing.lab.STEPS", 256)
    monkeypatch.setattr("minirl.testing.checks.learns", Mock(return_value=True))
    check, bench = CHECKS[name], bench_of(Idle(Random))
    assert "pass" not in {run(check, check.cases[0], bench, seed).verdict for seed in range(6)}


def test_an_evaluation_of_one_step_is_no_evidence(bench_of):
    class Hasty(Zero):
        def evaluate(self, make_env, episodes):
            self.play(make_env(), 1, 0)

    check = CHECKS["mask_in_evaluation"]
    assert "no evidence" in run(check, check.cases[0], bench_of(Idle(Hasty)), 0).diagnosis
