"""Puts into words how a script differs from its paper: the formula, the rows, and one of them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step, tensor
from minirl.audit.findings import Check, Result
from minirl.audit.judges.own_paper import own_functions
from minirl.audit.table import Array
from minirl.audit.variants import ADVANTAGE, ORDINARY

EARNED = 3  # steps that a fault's variant must explain, for it to be named
SHOWN_OUTPUTS = 4
AT = {ORDINARY: "", "termination": " at a termination", "time_limit": " at a time limit"}
AT |= {"rollout_end": " at a rollout's end"}
SUBJECTS = {"bootstrap": "Q(next) = ", "bootstrap_mask": "Q(next) = ", "ratio": "ratio = "}
SUBJECTS |= {ADVANTAGE: "advantage = "}


def judge_variants(check: Check, fit: Fit, own: list[Variant]) -> Result:
    """`own` are the faults of this rule that the fit needs."""
    if not (own and own[0].fault):
        return check.passed()
    right = fit.without(own)
    found = written(fit, own[0].rules, own[0].found)
    return check.failed(own[0].fault, found, example(right, fit.fits & ~right.fits))


def statement(fit: Fit, function: str) -> str:
    """The formula that a paper's function has as its docstring, or those of a user's own."""
    own = [name for name in own_functions(fit.part.paper) if name in fit.model.used]
    members = [getattr(fit.part.paper, name) for name in own or [function]]
    formulas = [inspect.cleandoc(one.__doc__).partition("\n")[0] for one in members if one.__doc__]
    return "; ".join(formulas) or f"as in {members[0].__qualname__}"


def written(fit: Fit, rule: str, text: str) -> str:
    """A variant's formula, with the numbers that were fitted."""
    if rule not in AT:
        return SUBJECTS.get(rule, "") + text
    paper, is_summed = fit.paper, "later_errors" in fit.model.used
    gamma, scale = float(paper.gamma), f"{float(paper.reward_scale):.4g} ".removeprefix("1 ")
    words = dict(r=f"{scale}r", next=f"{gamma:.4g} {value_letter(fit)}", later="G")
    if fit.n_step > 1:
        words |= dict(r=f"{scale}rewards(m steps)", next="gamma^m Q")
    elif hasattr(paper, "critic_lambda"):
        words["later"] = (
            f"{gamma * float(fit.numbers.get('gae_lambda', paper.critic_lambda)):.4g} A"
        )
    text = text.replace(" ...", " + {later}(t+1)" * is_summed).format(**words)
    if fit.part.function == "policy_loss":
        return f"advantage made of {text}{AT[rule]}"
    is_weighted = fit.part.heads.data == "fragments"
    return f"target = V(t) + rho ({text} - V(t))" if is_weighted else f"target = {text}"


def value_letter(fit: Fit) -> str:
    return "Q" if fit.part.heads.data == "replay" else "V"


def count_steps(fit: Fit, rows: Array) -> int:
    return len(np.unique(fit.part.visits.observation[rows]))


def counted(fit: Fit, wrong: Array, among: Array) -> str:
    """How many rows differ from which paper, at which head, and what they have in common."""
    part, steps, here = fit.part, fit.part.heads.steps, fit.part.visits.observation
    places = {
        "each at a termination": steps.terminated[here],
        "each at a time limit": steps.truncated[here],
        "each the first of an episode": steps.previous[here] < 0,
        "each just before an episode's last": steps.ended[steps.next[here]],
        "each the last of a rollout": Step(part.heads, part.visits).ends_rollout.numpy(),
        "each with a reward": steps.reward[here] != 0,
        "each with a forbidden action": ~steps.legal[here].all(1),
    }
    common = [text for text, rows in places.items() if rows[wrong].all() and not rows[among].all()]
    head = "policy" if part.function == "policy_loss" else "value"
    text = f"{wrong.sum()} of {(among & fit.known).sum()} rows at the {head}'s head differ from "
    return ", ".join([text + part.paper.__name__, *common[: count_steps(fit, wrong) >= EARNED]])


def example(right: Fit, rows: Array) -> str:
    """A row with a large miss, and with a reward if any has one."""
    part, steps, here = right.part, right.part.heads.steps, right.part.visits.observation
    misses = np.nan_to_num(right.solution.misses.min(0) / right.rows.size).clip(max=1)
    row = int(np.argmax(rows * (1 + misses + (steps.reward[here] != 0))))
    given = ", ".join(_quantities(right, row))
    was, should, what = part.observed[row], right.predicted[row], "The target"
    if part.is_loss:
        if part.heads.roles.is_categorical:  # it was compared summed up
            was, should = np.diff([was, should], prepend=0)
        first = max(0, min(int(np.abs(was - should).argmax()), len(was) - SHOWN_OUTPUTS))
        was, should = (one[first : first + SHOWN_OUTPUTS] for one in (was, should))
        what = f"The gradient, from output {first} on," if first else "The gradient"
    text = f"{steps.describe(here[row])}{given and ': '}{given}. {what} was {numbers(was)}"
    is_known = "never" not in given or steps.terminated[right.last.here[row]]
    return f"{text}, and should be {numbers(should)}." if is_known else f"{text}."


def nearest_settings(fit: Fit) -> str:
    """Where many rows differ, no setting is reported. But an example cannot be checked without."""
    chosen = {name: fit.model.settings.get(name) for name in fit.variants}
    words = [f"{name} = {float(x):.4g}" for name, x in fit.numbers.items() if not np.shape(x)]
    words += [f"{name} = {x}" for name, x in chosen.items() if isinstance(x, str | int | float)]
    return f" That is at the nearest {', '.join(words)}." if words and fit.share_wrong > 0.2 else ""


def numbers(values: Array) -> str:
    text = ", ".join(f"{number:.4g}" for number in values.round(9) + 0)
    return f"[{text}]" if len(values) > 1 else text


def _quantities(fit: Fit, row: int) -> Iterator[str]:
    without_noise = type("Step", (type(fit.model.step),), {"computed": staticmethod(tensor)})
    paper, step = fit.paper, without_noise(fit.part.heads, fit.part.visits)
    quantities: dict[str, Callable[[], Any]] = {
        "r": lambda: paper.rewards(step) if fit.n_step > 1 else paper.reward(step),
        f"{value_letter(fit)}(next)": lambda: paper.next_value(step.last(fit.n_step).next),
    }
    if fit.part.function == "policy_loss":
        quantities = {"log p": lambda: paper.log_prob(step), "ratio": lambda: paper.ratio(step)}
        quantities["advantage"] = lambda: paper.advantage(step)
    if fit.part.function == "policy_loss" and fit.part.heads.roles.critiques:
        quantities |= {"action": lambda: step.action[:, 0], "policy": lambda: step.outputs[:, 0]}
    for name, compute in quantities.items():
        with suppress(Exception):  # this paper has no such number
            value = compute()[row].item()
            yield f"{name} was never computed" if np.isnan(value) else f"{name} = {value:.4g}"
