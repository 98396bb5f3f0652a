"""What the judges of both losses share: which rows differ, and how one of them is shown."""

import inspect
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from minirl.audit.engine.fit import Fit, evaluate
from minirl.audit.engine.settings import Variant
from minirl.audit.engine.step import Step, tensor
from minirl.audit.table import Array

EARNED = 3  # steps that a fault's variant must explain, for it to be named


def count_steps(fit: Fit, rows: Array) -> int:
    return len(np.unique(fit.part.visits.observation[rows]))


def without(fit: Fit, variants: Iterable[Variant]) -> Fit:
    slots = {variant.slot for variant in variants}
    kept = {slot: variant for slot, variant in fit.variants.items() if slot not in slots}
    return evaluate(fit.part, kept, fit.numbers) if slots else fit


def statement(fit: Fit, function: str) -> str:
    """The formula that a paper's function has as its docstring."""
    member = getattr(fit.part.paper, function)
    return inspect.cleandoc(member.__doc__ or f"{member.__qualname__}").splitlines()[0]


def counted(fit: Fit, wrong: Array, among: Array) -> str:
    """How many rows differ from which paper, at which head, and what they have in common."""
    part = fit.part
    steps, here, times = (
        part.heads.steps,
        part.visits.observation,
        part.heads.recording.update_times,
    )
    places = {
        "each at a termination": steps.terminated[here],
        "each at a time limit": steps.truncated[here],
        "each the first of an episode": steps.previous[here] < 0,
        "each just before an episode's last": steps.ended[steps.next[here]],
        "each the last of a rollout": np.diff(
            times.searchsorted(steps.stepped_at[[here, steps.following[here]]]), axis=0
        )[0]
        > 0,
        "each with a reward": steps.reward[here] != 0,
        "each with a forbidden action": ~steps.legal[here].all(1),
    }
    common = [text for text, rows in places.items() if rows[wrong].all() and not rows[among].all()]
    head = "policy" if part.function == "policy_loss" else "value"
    known = (among & (fit.fits | fit.wrong)).sum()
    text = f"{wrong.sum()} of {known} rows at the {head}'s head differ from {part.paper.__name__}"
    return ", ".join([text, *common[: count_steps(fit, wrong) >= EARNED]])


def example(right: Fit, rows: Array) -> str:
    """A row with a large miss, and with a reward if any has one."""
    part, paper = right.part, right.paper
    without_noise = type("Step", (type(right.model.step),), {"computed": staticmethod(tensor)})
    step: Step = without_noise(part.heads, part.visits)
    misses = np.nan_to_num(right.solution.misses.min(0) / right.rows.size).clip(max=1)
    row = int(np.argmax(rows * (1 + misses + (step.reward.numpy() != 0))))
    last = step.last(getattr(paper, "n_step", 1))
    quantities = {
        "r": lambda: paper.rewards(step) if hasattr(paper, "rewards") else paper.reward(step),
        f"{value_letter(right)}(next)": lambda: paper.next_value(last.next),
    }
    if part.function == "policy_loss":
        quantities = {
            "advantage": lambda: paper.advantage(step),
            "ratio": lambda: paper.ratio(step),
        }
        quantities["log p"] = lambda: paper.log_prob(step)
    given = []
    for name, compute in quantities.items():
        with suppress(Exception):  # this paper has no such number
            value = float(compute()[row].detach())
            given.append(
                f"{name} was never computed" if np.isnan(value) else f"{name} = {value:.4g}"
            )
    was, should = part.observed[row], right.predicted[row]
    if part.is_loss and part.heads.roles.is_categorical:
        was, should = np.diff([was, should], prepend=0)
    first = max(0, min(int(np.nan_to_num(np.abs(was - should)).argmax()), len(was) - 4))
    was, should = (
        ", ".join(f"{x + 0:.4g}" for x in one[first : first + 4].round(9)) for one in (was, should)
    )
    what = f"The gradient at its outputs {first} onwards" if first else "The gradient"
    where = part.heads.steps.describe(part.visits.observation[row])
    text = f"{where}{': ' * bool(given)}{', '.join(given)}. {what if part.is_loss else 'The target'} was {was}"
    is_known = "nan" not in should and not any(
        "never" in one for one in given if not last.terminated[row]
    )
    return f"{text}, and should be {should}." if is_known else f"{text}."


def value_letter(fit: Fit) -> str:
    return "Q" if fit.part.heads.data == "replay" else "V"


def written(fit: Fit, text: str) -> str:
    """A variant's formula, with the numbers that were fitted."""
    paper, letter = fit.paper, value_letter(fit)
    gamma, scale = float(paper.gamma), f"{float(paper.reward_scale):.4g} ".removeprefix("1 ")
    words = dict(r=f"{scale}r", next=f"{gamma:.4g} {letter}", later="G")
    if getattr(paper, "n_step", 1) > 1:
        words |= dict(r=f"{scale}rewards(m steps)", next="gamma^m Q")
    elif hasattr(paper, "critic_lambda"):
        lam = fit.numbers.get("gae_lambda", paper.critic_lambda)
        words["later"] = f"{gamma * float(lam):.4g} A"
    if text.endswith(" ...") and "later_errors" in fit.model.used:
        text = text.replace("...", "+ {later}(t+1)")
    text = text.removesuffix(" ...")
    if fit.part.function == "policy_loss":
        return f"advantage made of {text.format(**words)}"
    form = "V(t) + rho ({} - V(t))" if fit.part.heads.data == "fragments" else "{}"
    return f"target = {form.format(text.format(**words))}"
