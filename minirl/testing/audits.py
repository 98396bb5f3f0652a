"""The audit of an adapter's `train`, with each choice that the adapter offers on and off."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gymnasium.spaces import Box, Discrete, Space

from minirl.audit.envs import EnvFactory
from minirl.audit.expectations import Expectation, parse_expectation
from minirl.audit.report import results_of
from minirl.audit.script import Request
from minirl.audit.session import Outcome, listen
from minirl.rules import RULES, Result, Rule
from minirl.testing import cases
from minirl.testing.host.messages import pack
from minirl.testing.lab import PLAINEST, Lab
from minirl.testing.protocol import Case, Task, Unsupported
from minirl.testing.verdicts import Crash, Unread

CASES = cases.EACH_FEATURE + cases.MASKED_RECURRENT + cases.N_STEP + cases.PRIORITIZED
CASES += cases.having(cases.PRIORITIZED, recurrent=True) + cases.TWO_LEARNERS + cases.ACTORS
PPO_FEATURES = cases.only(cases.MASKED + cases.RECURRENT, "ppo")
QUICK = cases.PLAIN + PPO_FEATURES + cases.only(cases.MASKED_RECURRENT, "dqn")

STEPS = 200_000  # the audit ends the training long before
DQN_STEPS = 20_000  # unless it waits for a target's refresh. Our own period is then long past.
MAX_WARM_UP = 3000
# None is a usual default, so a setting that is ignored shows.
SETTINGS: dict[str, dict[str, Any]] = {
    "ppo": dict(rollout_length=32, minibatch_size=128, epochs=6, gae_lambda=0.8),
    "appo": dict(num_envs=16, rollout_length=16, epochs=2, target_period=6),
    "dqn": dict(minibatch_size=192, warmup_steps=256, target_period=8, sequence_length=6),
}
SHARED = dict(gamma=0.9, lr=1e-3, clip=0.25, entropy_coef=0.02, epsilon=0.8)
SHARED |= dict(priority_alpha=0.7, priority_beta=0.5)


class Choice(NamedTuple):
    """One of a task's extras."""

    on: Any
    off: Any
    cases: str  # a regular expression, which their names start with
    obscures: bool = False  # whether it hides other rules or settings, and so is audited apart

    def applies_to(self, case: Case) -> bool:
        return bool(re.match(self.cases, str(case)))


CHOICES = {
    "value_coef": Choice(0.7, 0.7, "a?ppo"),
    "max_grad_norm": Choice(0.02, None, ""),
    "normalize_advantages": Choice(True, False, "ppo"),
    "kl_penalty": Choice(True, False, "appo"),
    "double_q": Choice(True, False, "dqn"),
    "dueling": Choice(True, False, "dqn"),
    "huber": Choice(True, False, "dqn"),
    "burn_in": Choice(2, 0, "dqn.*recurrent"),
    "stored_state": Choice(True, False, "dqn.*recurrent"),
    "priority_mix": Choice(0.6, 0.6, "dqn.*recurrent-prioritized"),
    "normalize_observations": Choice(True, False, "", obscures=True),
    "normalize_rewards": Choice(True, False, "", obscures=True),
    "frame_stack": Choice(2, None, "(ppo|dqn)$", obscures=True),
    "separate_encoders": Choice(True, False, "a?ppo", obscures=True),
    "recurrent_layers": Choice(2, None, ".*recurrent", obscures=True),
    "value_clip": Choice(0.04, None, "ppo", obscures=True),  # which values reach in a few updates
    "target_kl": Choice(1.0, None, "ppo", obscures=True),
    "policy_lag": Choice(2, None, "appo", obscures=True),
    "target_tau": Choice(0.25, None, "dqn", obscures=True),
    "final_epsilon": Choice(0.5, None, "dqn", obscures=True),
}


class Audits(NamedTuple):
    """All audits of one case."""

    results: Sequence[Result]  # of rules and expectations, from each audit in turn
    is_complete: bool  # whether the first read every core rule

    def result(self, rule: Rule) -> Result:
        """A failure with any choice is one. Otherwise the rule has passed if it was ever read."""
        if rule.name == "settings":
            return self._settings()
        own = [r for r in self.results if r.rule in (rule.name, f"expect_{rule.setting}")]
        for verdict in "fail", "pass":
            if found := [result for result in own if result.verdict == verdict]:
                return replace(found[0], rule=rule.name)
        why = own[0].diagnosis if own else "it saw nothing that this rule is about"
        return Result(rule.name, "unread", diagnosis=f"by the audit: {why}")

    def _settings(self) -> Result:
        """Every expectation, and every choice that could not be audited. All must have passed."""
        own = [r for r in self.results if r.rule not in RULES or r.rule == "settings"]
        failed = [result for result in own if result.verdict == "fail"]
        # A setting that has a rule of its own is a cause there, and must not hide another here.
        claimed = {f"expect_{rule.setting}" for rule in RULES.values()}
        failed = [result for result in failed if result.rule not in claimed] or failed
        crashed = [result for result in own if result.verdict == "crash"]
        unread = [result for result in own if result.verdict == "unread"]
        shown = list({r.rule: r for r in failed or crashed or unread or own}.values())
        return replace(
            shown[0],
            rule="settings",
            core=shown[0].verdict != "unread",
            expected=", ".join(str(result.expected) for result in shown if result.expected),
            observed=", ".join(str(result.observed) for result in shown if result.observed),
            diagnosis=", and ".join(result.diagnosis for result in shown if result.diagnosis),
            faults=[name for result in shown for name in result.faults],
        )

    def settles(self, rule: Rule) -> bool:
        """Whether a probe for a rule that has passed would add nothing."""

        def verdicts(name: str) -> set[str]:
            return {result.verdict for result in self.results if result.rule == name}

        has_rule = not rule.audit or "pass" in verdicts(rule.name)
        has_setting = not rule.setting or verdicts(f"expect_{rule.setting}") == {"pass"}
        return self.is_complete and has_rule and has_setting


def audit_case(lab: Lab, guard: str | None) -> Audits:
    """Raises if the first audit reads nothing."""
    first, *others = choices_of(lab)
    refused: set[str] = set()
    try:
        results = _audit(lab, first, guard)
    except Unread:
        raise
    except Unsupported:  # an extra may be offered for one algorithm, and refused for another
        refused = {name for name, value in first.items() if _is_refused(lab, name, value)}
        if not refused:
            raise
        results = _audit(lab, _without(first, refused), guard)
    is_complete = not any(result.is_obstacle for result in results if result.rule in RULES)
    for choices in others:
        if (taken := _without(choices, refused)) != _without(first, refused):
            results += _audit_further(lab, taken, guard)
    return Audits(results, is_complete)


def _is_refused(lab: Lab, name: str, value: Any) -> bool:
    try:
        lab.train(PLAINEST, steps=64, **{name: value})
    except Unsupported:
        return True
    return False


def _without(choices: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in choices.items() if name not in names}


def _audit_further(lab: Lab, choices: dict[str, Any], guard: str | None) -> list[Result]:
    """Where several choices cannot be audited together, each is audited alone."""
    obscuring = [name for name in choices if CHOICES[name].obscures]
    try:
        return _audit(lab, choices, guard)
    except (Unsupported, Crash) as error:
        if len(obscuring) > 1:
            clear = _without(choices, obscuring)
            alone = (_audit_further(lab, clear | {k: choices[k]}, guard) for k in obscuring)
            return [result for results in alone for result in results]
        diagnosis = f"with {_described(choices)}: {error}"
        if isinstance(error, Crash):
            return [Result("settings", "crash", diagnosis=diagnosis, details=error.details)]
        # A choice that the library refuses for this case has nothing to be audited.
        return [Result("settings", "unread", diagnosis=diagnosis)] * isinstance(error, Unread)


def choices_of(lab: Lab) -> Iterator[dict[str, Any]]:
    """Each case has the choices on. The plainest that has a choice is audited without it too."""
    offered = {name: CHOICES[name] for name in CHOICES if name in lab.bench.extras()}
    own = {name: choice for name, choice in offered.items() if choice.applies_to(lab.case)}
    plainer = [
        case
        for case in cases.only(CASES[: CASES.index(lab.case)], lab.case.algorithm)
        if not lab.adapter.call("unsupported", case)
    ]
    new = [
        choice
        for choice in own.values()
        if choice.on != choice.off and not any(choice.applies_to(case) for case in plainer)
    ]
    clear = {name: choice for name, choice in own.items() if not choice.obscures}
    yield {name: choice.on for name, choice in clear.items()}
    if any(not choice.obscures for choice in new):
        yield {name: choice.off for name, choice in clear.items()}
    # Libraries tend to keep a copy of PPO's loss for each feature.
    if any(choice.obscures for choice in new) or (lab.case in PPO_FEATURES and own != clear):
        yield {name: choice.on for name, choice in own.items()}


def _described(choices: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in choices.items())


def _audit(lab: Lab, choices: dict[str, Any], guard: str | None) -> list[Result]:
    task, outcome = _listen(lab, choices, Discrete(4), guard)
    if not outcome.steps and lab.takes_only_box():
        task, outcome = _listen(lab, choices, Box(-1, 1, (2,)), guard)
    if refusal := re.search(r"\bUnsupported: (.*)", outcome.output):
        raise Unsupported(refusal[1])
    if outcome.trouble and outcome.steps and not outcome.updates and not outcome.exit_code:
        raise Unread("the audit reads only a library that trains with torch's backward")

    is_obscured = any(CHOICES[name].obscures for name in choices)
    stated = dict(value_clip=task.value_clip, target_tau=task.target_tau)
    expected = _parsed(stated) if is_obscured else _expectations(task)
    results = results_of(outcome.judgement, expected)
    if outcome.trouble and not any(result.verdict == "fail" for result in results):
        raise Crash(f"In the audit: {outcome.trouble}", outcome.output)
    if unknown := next((result for result in results if result.rule == "algorithm"), None):
        raise Unread(f"the audit cannot read it, since {unknown.diagnosis}")
    method = f"the audit, with {_described(choices)}" if choices else "the audit"
    device = " and ".join(outcome.devices)
    return [replace(result, method=method, device=device) for result in results]


def _listen(
    lab: Lab, choices: dict[str, Any], actions: Space[Any], guard: str | None
) -> tuple[Task, Outcome]:
    """To the adapter's `train`, in a host of its own."""
    bench, case = lab.bench, lab.case
    settings: dict[str, Any] = SHARED | SETTINGS[case.algorithm] | choices | bench.fixed()
    steps = DQN_STEPS if case.algorithm == "dqn" and not bench.fixed() else STEPS
    settings |= dict(case=case, steps=steps, seed=lab.seed, device=bench.device, model=bench.model)
    task = Task(make_env=EnvFactory(Box(-1, 1, (8,)), actions, case.masked), **settings)
    (file := bench.new_folder() / "task.pickle").write_bytes(pack(task))
    command = [*bench.host, bench.adapter_name, str(file)]
    request = Request(command, seed=lab.seed, gpu=bench.device != "cpu", guard=guard)
    return task, listen(request, case.algorithm, bench.timeout, MAX_WARM_UP)


def _expectations(task: Task) -> list[Expectation]:
    case = task.case
    expected: dict[str, object] = dict(gamma=task.gamma, reward_scale=1, burn_in=task.burn_in)
    expected |= dict(double_q=task.double_q, kl_term=task.kl_penalty)
    expected |= dict(value_coef=task.value_coef, priority_mix=task.priority_mix)
    expected |= dict(max_grad_norm=task.max_grad_norm)
    words = {
        "dueling": (task.dueling, "mean", "none"),
        "loss": (task.huber, "huber", "squared"),
        "initial_state": (task.stored_state, "stored", "zero"),
    }
    expected |= {k: on if x else off for k, (x, on, off) in words.items() if x is not None}
    if case.recurrent and task.stored_state is None:
        expected["initial_state"] = "stored"
    if case.learners > 1:
        expected["learners"] = case.learners
    if case.algorithm == "ppo":
        expected["gae_lambda"] = task.gae_lambda
    else:
        expected |= dict(target_period_updates=task.target_period, target_tau=1)
    if case.algorithm == "dqn":
        expected |= dict(n_step=case.n_step, prioritized=case.prioritized, epsilon=task.epsilon)
    else:
        expected |= dict(clip=task.clip, entropy_coef=task.entropy_coef)
    if case.prioritized:
        exponent = task.priority_alpha * task.priority_beta
        expected |= dict(priority_alpha=task.priority_alpha, importance_exponent=exponent)
    if task.normalize_advantages is None:
        return _parsed(expected)
    is_normalized = task.normalize_advantages or None  # True stands for any of its kinds
    return [*_parsed(expected), Expectation("advantage_normalization", is_normalized)]


def _parsed(settings: Mapping[str, object]) -> list[Expectation]:
    return [parse_expectation(f"{name}={x}") for name, x in settings.items() if x is not None]
