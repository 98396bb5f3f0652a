"""The audit's answer: a result for every rule, the causes behind the failures, and the settings."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from minirl.audit.expectations import Expectation, judge_expectation, show
from minirl.audit.findings import Check, Diagnosis, Result, Setting
from minirl.audit.guards import GUARDS
from minirl.audit.judges import obstacles
from minirl.audit.judges.judgement import UNKNOWN
from minirl.audit.known import Known, reason_for
from minirl.audit.recorder.records import Site
from minirl.audit.rules import RULES, SETTINGS, rules_of
from minirl.audit.session import Outcome

# Where one of these does not pass, the judges cannot go on to the rules that build on it.
FOUNDATIONS = ["detached_targets", "softmax", "loss_mask", "vtrace_weights", "scored_action"]
FOUNDATIONS += ["ordinary_target", "gae", "vtrace_advantage", "ratio"]
SPECIAL_FOUNDATIONS = {
    "first_ratio": ("loss_mask", "memory_history", "acting_memory"),
    "row_weights": ("learners_agree",),
    "vtrace_weights": ("detached_targets", "ordinary_target"),
}
# What these rules judge is made outside the autograd graph, which shows only where it is used.
MADE_ELSEWHERE = {"ordinary_target", "termination", "time_limit", "rollout_end", "bootstrap", "gae"}
MADE_ELSEWHERE |= {"bootstrap_mask", "vtrace_weights", "vtrace_advantage"}


class Cause(NamedTuple):
    """One fault, or one obstacle, and the other rules that it shows in."""

    result: Result
    also: list[str]

    def lines(self) -> dict[str, str]:
        result = self.result
        used = ", where it enters the loss" if result.rule in MADE_ELSEWHERE else ""
        lines = {
            "rule": RULES[result.rule].statement if result.rule in RULES else "",
            "found": result.observed,
            "right": result.expected,
            "example": result.example,
            "fix": result.fix,
            "where": f"{where(result.site)}{used}" if result.site else "",
            "also in": ", ".join(self.also),
        }
        return {label: text for label, text in lines.items() if text}


@dataclass(frozen=True)
class Report:
    command: str
    algorithm: str
    results: list[Result]
    settings: list[Setting]
    outcome: Outcome

    @classmethod
    def of(
        cls,
        command: Sequence[str],
        outcome: Outcome,
        expectations: Sequence[Expectation] = (),
        known: Sequence[Known] = (),
    ) -> "Report":
        algorithm, findings, features = outcome.judgement
        read = {finding.name: finding for finding in findings if isinstance(finding, Setting)}
        judged = {finding.rule: finding for finding in findings if isinstance(finding, Result)}
        names = [name for name in RULES if name in judged or name in rules_of(algorithm, features)]
        results = [judged.get(name) or _blocked(name, judged) for name in names]
        results += [judge_expectation(expectation, read) for expectation in expectations]
        results = [replace(r, known=reason_for(known, r.rule, algorithm)) for r in results]
        settings = [read[name] for name in SETTINGS if name in read]
        return cls(shlex.join(command), algorithm, results, settings, outcome)

    @property
    def causes(self) -> list[Cause]:
        return _merged([r for r in self.results if r.verdict == "fail" and not r.known])

    @property
    def obstacles(self) -> list[Cause]:
        return _merged([result for result in self.results if result.verdict == "unread"])

    @property
    def exit_code(self) -> int:
        if self.causes:
            return 1
        unread_core = any(r.verdict == "unread" and is_core(r.rule) for r in self.results)
        return 3 if unread_core or self.outcome.trouble else 0

    @property
    def heading(self) -> str:
        name = "No known algorithm" if self.algorithm == UNKNOWN else self.algorithm.upper()
        work = f"{self.outcome.steps:,} env steps and {self.outcome.updates:,} updates"
        place = f", on {' and '.join(self.outcome.devices)}" if self.outcome.devices else ""
        return f"{name}, in {work}{place}"

    @property
    def conditions(self) -> str:
        """What the audit did around the script."""
        guard, switched_off = self.outcome.guard, self.outcome.switched_off
        sentences = [f"Your files were guarded by {GUARDS[guard]}."] if guard else []
        if switched_off:
            sentences.append(f"It was read in float32, without {' or '.join(switched_off)}.")
        return " ".join(sentences)

    @property
    def tally(self) -> str:
        counts = Counter(
            "known" if r.known and r.verdict == "fail" else r.verdict for r in self.results
        )
        return ", ".join(
            f"{counts[word]} {word}" for word in ("fail", "known", "unread", "pass") if counts[word]
        )

    def notes(self) -> list[str]:
        """On the rules that the user's file of known failures lists."""
        return [
            f"known: {result.rule}, {result.diagnosis} ({result.known})"
            if result.verdict == "fail"
            else f"listed as known, but passes: {result.rule}"
            for result in self.results
            if result.known and result.verdict != "unread"
        ]

    def setting_rows(self) -> list[tuple[str, str, str]]:
        return [(setting.name, show(setting.value), _note(setting)) for setting in self.settings]

    def as_json(self) -> dict[str, Any]:
        return {
            "command": self.command,
            "algorithm": self.algorithm,
            "exit_code": self.exit_code,
            "trouble": self.outcome.trouble,
            "steps": self.outcome.steps,
            "updates": self.outcome.updates,
            "devices": self.outcome.devices,
            "guard": self.outcome.guard,
            "switched_off": self.outcome.switched_off,
            "settings": {setting.name: setting.value for setting in self.settings},
            "results": [_as_json(result) for result in self.results],
            "causes": [
                _as_json(result) | {"rules": [result.rule, *also]} for result, also in self.causes
            ],
        }


def is_core(rule: str) -> bool:
    """Every expectation is."""
    return rule not in RULES or RULES[rule].core


def where(site: Site | None) -> str | None:
    if site is None:
        return None
    file = Path(site.file)
    return (
        f"{file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}:{site.line}"
    )


def _blocked(rule: str, judged: dict[str, Result]) -> Result:
    reasons = [*SPECIAL_FOUNDATIONS.get(rule, FOUNDATIONS), "parameters_move"]
    blockers = [name for name in reasons if name in judged and judged[name].verdict != "pass"]
    if not blockers:
        return Check(rule).unread(obstacles.IDLE_CRITIC)
    text = f"it builds on {blockers[0]}, which did not pass"
    return Check(rule).unread(Diagnosis(text, "Deal with that first, and run the audit again."))


def _merged(results: list[Result]) -> list[Cause]:
    causes: dict[str, Cause] = {}
    for result in results:
        if result.diagnosis in causes:
            causes[result.diagnosis].also.append(result.rule)
        causes.setdefault(result.diagnosis, Cause(result, []))
    return list(causes.values())


def _note(setting: Setting) -> str:
    low, high = setting.bounds or (0, float("inf"))
    interval = f"between {low:.4g} and {high:.4g}" if high < float("inf") else ""
    return ", ".join(filter(None, [setting.note, interval]))


def _as_json(result: Result) -> dict[str, Any]:
    fields = "rule", "verdict", "expected", "observed", "diagnosis", "example", "fix", "known"
    return {name: getattr(result, name) for name in fields} | {
        "core": is_core(result.rule),
        "where": where(result.site),
    }
