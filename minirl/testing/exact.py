"""The audit's rules as checks. A case's cells share one audit of the adapter's `train`."""

import re
from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Box, Discrete, Space

from minirl.audit import findings
from minirl.audit.envs import EnvFactory
from minirl.audit.expectations import Expectation, parse_expectation
from minirl.audit.report import Report, where
from minirl.audit.rules import RULES, rules_of
from minirl.audit.script import Request
from minirl.audit.session import listen
from minirl.testing.checks import Check, Test, as_test
from minirl.testing.faults import Fault
from minirl.testing.host.messages import pack
from minirl.testing.lab import Lab
from minirl.testing.protocol import Case, Task, Unsupported
from minirl.testing.verdicts import Crash

STEPS = 200_000  # the audit ends the training long before
MAX_WARM_UP = 3000
# None is a usual default, so a setting that is ignored shows.
SETTINGS: dict[str, dict[str, Any]] = {
    "ppo": dict(rollout_length=32, minibatch_size=128, epochs=6, gae_lambda=0.8),
    "appo": dict(num_envs=16, rollout_length=16, epochs=2, target_period=6),
    "dqn": dict(minibatch_size=192, warmup_steps=256, target_period=8, sequence_length=6),
}
SHARED = dict(gamma=0.9, lr=1e-3, clip=0.25, entropy_coef=0.02, epsilon=0.8)
SHARED |= dict(priority_alpha=0.7, priority_beta=0.5)
# A value clip hides targets from the other rules, so its rule audits the quick cases again.
VALUE_CLIP = 0.04  # which values reach within a few updates


def rule_check(rule: str, cases: Sequence[Case], quick: Sequence[Case]) -> Test:
    """The check `audit_RULE`, on those of the cases that the rule applies to."""

    def applying(among: Sequence[Case]) -> list[Case]:
        return [case for case in among if rule in rules_of(case.algorithm, _features(case))]

    def body(lab: Lab) -> None:
        is_clipped = rule == "value_clipping" and lab.case in quick
        is_clipped &= "value_clip" in lab.bench.extras()
        report = _report(lab, VALUE_CLIP if is_clipped else None)
        rules = {rule, "expect_value_clip"} if is_clipped else {rule}
        _judge(lab, [result for result in report.results if result.rule in rules])

    name, statement = f"audit_{rule}", RULES[rule].statement
    return as_test(
        Check(name, "audit", statement, "", applying(cases), applying(quick), (), body, exact=True)
    )


def settings_check(cases: Sequence[Case], quick: Sequence[Case]) -> Test:
    def body(lab: Lab) -> None:
        _judge(lab, [result for result in _report(lab).results if result.rule not in RULES])

    statement = "The library computes with the settings that the task gives it."
    return as_test(
        Check("audit_settings", "audit", statement, "", cases, quick, (), body, exact=True)
    )


def _features(case: Case) -> list[str]:
    present = {"masks": case.masked, "memory": case.recurrent, "learners": case.learners > 1}
    return [name for name, is_present in present.items() if is_present]


def _judge(lab: Lab, results: list[findings.Result]) -> None:
    """What the audit cannot read is left to the other checks."""
    read = [result for result in results if result.verdict != "unread"]
    if not read:
        why = results[0].diagnosis if results else "it saw nothing that this rule is about"
        raise Unsupported(f"unread by the audit: {why}")
    if failed := [result for result in read if result.verdict == "fail"]:
        fault = Fault(", and ".join(r.diagnosis for r in failed), " ".join(r.fix for r in failed))
        place = f"At {where(failed[0].site)}." if failed[0].site else ""
        observed = filter(None, [", ".join(r.observed for r in failed), failed[0].example, place])
        lab.require(False, ", ".join(r.expected for r in failed), "\n".join(observed), fault)
    lab.require(
        True, ", ".join(r.expected for r in read), ", ".join(r.observed for r in read), None
    )


def _report(lab: Lab, value_clip: float | None = None) -> Report:
    bench, case = lab.bench, lab.case
    if (key := (case, value_clip)) not in bench.audits:
        bench.audits[key] = _audit(lab, Discrete(4), value_clip)
        if not bench.audits[key].outcome.steps and lab.takes_only_box():
            bench.audits[key] = _audit(lab, Box(-1, 1, (2,)), value_clip)
    report = bench.audits[key]
    outcome = report.outcome
    lab.device = " and ".join(outcome.devices)
    if refusal := re.search(r"\bUnsupported: (.*)", outcome.output):
        raise Unsupported(refusal[1])
    if outcome.trouble and outcome.steps and not outcome.updates and not outcome.exit_code:
        raise Unsupported("unread by the audit: the library does not train with torch's backward")
    if outcome.trouble and not report.causes:
        raise Crash(f"In the audit: {outcome.trouble}", outcome.output)
    if report.algorithm != case.algorithm:
        _judge(lab, [result for result in report.results if result.rule == "algorithm"])
    return report


def _audit(lab: Lab, actions: Space[Any], value_clip: float | None) -> Report:
    """Of the adapter's `train`, in a host of its own."""
    bench, case = lab.bench, lab.case
    settings: dict[str, Any] = SHARED | SETTINGS[case.algorithm] | {"value_clip": value_clip}
    settings |= _extras(case, bench.extras()) | bench.fixed()
    settings |= dict(case=case, steps=STEPS, seed=lab.seed, device=bench.device, model=bench.model)
    task = Task(make_env=EnvFactory(Box(-1, 1, (8,)), actions, case.masked), **settings)
    (file := bench.new_folder() / "task.pickle").write_bytes(pack(task))
    command = [*bench.host, bench.adapter_name, str(file)]
    request = Request(command, seed=lab.seed, gpu=bench.device != "cpu")
    outcome = listen(request, case.algorithm, bench.timeout, MAX_WARM_UP)
    expected = [parse_expectation(f"{name}={x}") for name, x in _expectations(task).items()]
    if task.normalize_advantages:
        expected.append(Expectation("advantage_normalization", True))
    return Report.of(["train"], outcome, expected)


def _extras(case: Case, offered: set[str]) -> dict[str, Any]:
    """The plain case has most choices switched off, and every other has them on."""
    is_on = case != Case(case.algorithm)
    by_algorithm: dict[str, dict[str, Any]] = {
        "ppo": dict(value_coef=0.7, normalize_advantages=True),
        "appo": dict(value_coef=0.7, kl_penalty=is_on),
        "dqn": dict(double_q=is_on, dueling=is_on, huber=is_on),
    }
    wanted = by_algorithm[case.algorithm]
    if case.algorithm == "dqn" and case.recurrent:
        wanted |= dict(burn_in=2, stored_state=True, priority_mix=0.6 if case.prioritized else None)
    return {name: value for name, value in wanted.items() if name in offered}


def _expectations(task: Task) -> dict[str, object]:
    case = task.case
    expected: dict[str, object] = dict(gamma=task.gamma, reward_scale=1, burn_in=task.burn_in)
    expected |= dict(double_q=task.double_q, kl_term=task.kl_penalty)
    expected |= dict(value_coef=task.value_coef, priority_mix=task.priority_mix)
    expected |= dict(value_clip=task.value_clip)
    words = {
        "dueling": (task.dueling, "mean", "none"),
        "loss": (task.huber, "huber", "squared"),
        "initial_state": (task.stored_state, "stored", "zero"),
    }
    expected |= {k: on if x else off for k, (x, on, off) in words.items() if x is not None}
    if case.learners > 1:
        expected["learners"] = case.learners
    if case.algorithm == "ppo":
        expected["gae_lambda"] = task.gae_lambda
    else:
        expected["target_period_updates"] = task.target_period
    if case.algorithm == "dqn":
        expected |= dict(n_step=case.n_step, prioritized=case.prioritized, epsilon=task.epsilon)
    else:
        expected |= dict(clip=task.clip, entropy_coef=task.entropy_coef)
    if case.prioritized:
        exponent = task.priority_alpha * task.priority_beta
        expected |= dict(priority_alpha=task.priority_alpha, importance_exponent=exponent)
    return {name: value for name, value in expected.items() if value is not None}
