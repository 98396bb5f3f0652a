"""From what the judges found to a report: a result for every rule, and the settings."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

from minirl.audit.expectations import Expectation, judge_expectation
from minirl.audit.findings import UNKNOWN, Check, Judgement, Result, Setting
from minirl.audit.guards import GUARDS
from minirl.audit.judges import obstacles
from minirl.audit.session import Outcome
from minirl.errors import SettingsError
from minirl.rules import RULES, Fault, rules_of
from minirl.rules.causes import trace
from minirl.rules.known import accepted
from minirl.rules.options import Options
from minirl.rules.report import Report
from minirl.rules.settings import SETTINGS, Reading

# Where one of these does not pass, the judges cannot go on to those that come after it.
JUDGED_FIRST = ["twins", "own_loss", "next_action", "detached_targets", "softmax", "loss_mask"]
JUDGED_FIRST += ["scored_action", "ordinary_target", "policy_loss", "gae", "vtrace_advantage"]
JUDGED_FIRST += [
    "advantage_axis",
    "returns",
    "ratio",
    "loss_terms",
    "critic_action",
    "parameters_move",
]
CASE_WORDS = {"masks": "masked", "memory": "recurrent", "learners": "2learners"}


def results_of(judgement: Judgement, expectations: Sequence[Expectation] = ()) -> list[Result]:
    algorithm, findings, features = judgement
    judged = {finding.rule: finding for finding in findings if isinstance(finding, Result)}
    due = rules_of(algorithm, features) if "own_paper" not in features else ()
    names = [name for name in RULES if name in judged or name in due]
    results = [
        replace(judged.get(name) or _blocked(name, judged), core=RULES[name].audit == "core")
        for name in names
    ]
    read = _settings(judgement)
    return results + [replace(judge_expectation(each, read), core=True) for each in expectations]


def report_of(
    command: Sequence[str],
    outcome: Outcome,
    options: Options,
    expectations: Sequence[Expectation] = (),
) -> Report:
    algorithm, _, features = judgement = outcome.judgement
    case = "-".join([algorithm, *(word for name, word in CASE_WORDS.items() if name in features)])
    always = {"algorithm", *(expectation.rule for expectation in expectations)}
    results = [
        accepted(result, options.accepted, algorithm, case)
        for result in results_of(judgement, expectations)
        if result.rule in always or options.selects(result.rule, case)
    ]
    read = _settings(judgement)
    facts = "steps", "updates", "devices", "guard", "switched_off"
    return Report(
        f"Audit of {shlex.join(command)}",
        trace(results),
        [
            _reading(read[name])
            for name in dict.fromkeys([*SETTINGS, *sorted(read)])
            if name in read
        ],
        _heading(outcome),
        outcome.trouble,
        outcome.output,
        options.require,
        {"command": shlex.join(command), "algorithm": algorithm}
        | {name: getattr(outcome, name) for name in facts},
    )


def require_guard(name: str | None) -> None:
    if name not in (None, *GUARDS):
        raise SettingsError(f"--guard must be one of {', '.join(GUARDS)}, not {name!r}")


def _settings(judgement: Judgement) -> dict[str, Setting]:
    return {each.name: each for each in judgement.findings if isinstance(each, Setting)}


def _blocked(rule: str, judged: dict[str, Result]) -> Result:
    reasons = [*RULES[rule].rests_on, *JUDGED_FIRST]
    blocker = next((r for r in reasons if r in judged and judged[r].verdict != "pass"), None)
    if blocker is None:
        return Check(rule).unread(obstacles.IDLE_CRITIC)
    text = f"it builds on {blocker}, which did not pass"
    unread = Check(rule).unread(Fault(text, "Deal with that first, and run the audit again."))
    return replace(unread, follows_from=blocker)


def _reading(setting: Setting) -> Reading:
    low, high = setting.bounds or (0, math.inf)
    interval = f"between {low:.4g} and {high:.4g}" if high < math.inf else ""
    return Reading(setting.name, setting.value, ", ".join(filter(None, [setting.note, interval])))


def _heading(outcome: Outcome) -> list[str]:
    algorithm, findings, _ = outcome.judgement
    name = "No known algorithm" if algorithm == UNKNOWN else algorithm.upper()
    work = f"{name}, in {outcome.steps:,} env steps and {outcome.updates:,} updates"
    place = f", on {' and '.join(outcome.devices)}" if outcome.devices else ""
    lines = [work + place] if findings else []
    if outcome.guard:
        lines.append(f"Your files were guarded by {GUARDS[outcome.guard]}.")
    if outcome.switched_off:
        lines.append(f"It was read in float32, without {' or '.join(outcome.switched_off)}.")
    return [*lines, *outcome.notes]
