"""Sound variants that would only clutter the papers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from minirl.audit.engine.fit import Fit, evaluate, refit
from minirl.audit.engine.model import Part
from minirl.audit.engine.settings import Either, Variant, number
from minirl.audit.engine.step import Step, tensor
from minirl.audit.table.statistics import close, consensus, share
from minirl.audit.variants.normalizer import RUNNING, STANDARDIZED

SATURATED = 4  # beyond this, float32 cannot undo a tanh


def habits(part: Part) -> Iterator[Variant]:
    if not part.is_loss:
        running: dict[str, Any] = {"step.reward": lambda _, r: r.masked_fill(r != 0, torch.nan)}
        running |= {"reward_scale": 1.0}  # which is then unknown
        yield Variant("running", running, holds=partial(_scale_runs, part))
        yield from (STANDARDIZED, RUNNING)
    yield from _shaped_rewards(part)
    for n in range(2, 11):  # as at a buffer's newest step, or at the end of a sequence
        yield Variant(
            "n_step", {"n_step": Either(tuple(range(n, 0, -1)))}, when=partial(_is_near, n)
        )
    for low, high in (-100, 100), (0, 200), (-200, 0), (0, 10), (-1, 1):  # other places to start
        yield Variant("support", {"v_min": number(low), "v_max": number(high)})
    if part.heads.data != "replay" and part.heads.roles.value:
        yield from map(_values_from, part.heads.critic.lookups)
        yield Variant("values", {"step.q": _as_played})
    if part.heads.data == "fragments":
        yield from map(_fragments_of, range(3, 257))
    if part.function != "policy_loss":
        return
    yield Variant("old policy", {"step.old_policy": _before_round}, needs=("ratio",))
    yield Variant("entropy", {"entropy": lambda _, step, __: -step.log_prob}, needs=("box",))
    unsquashed = {"step.action": lambda _, x: x.masked_fill(x.abs() > SATURATED, torch.nan)}
    yield Variant(
        "atanh", unsquashed, needs=("box", "centre"), holds=lambda fit: not fit.wrong.any()
    )
    # One weight for all episodes of a length, or any one number for each episode would fit.
    whole = {"rewards_to_go": False, "weights_per": "size", "centre": 0.0}
    yield Variant("weights_per", whole)


def _shaped_rewards(part: Part) -> Iterator[Variant]:
    """One of the script's variables, unless it holds another step's reward or a running sum."""
    steps = part.heads.steps
    for name, values in part.heads.recording.world.variables.items():
        before = steps.previous
        others = steps.reward[before], steps.reward + values[before], -steps.reward
        rows = steps.real & (before >= 0) & np.isfinite(values)
        if all(share(close(values, other, 1e-4)[rows]) < 0.95 for other in others):
            changes = {"step.reward": lambda step, _, own=values: tensor(own[step.here])}
            yield Variant("shaped", changes, found=name, needs=("reward",))


def _is_near(n_step: int, fit: Fit) -> bool:
    return fit.share_wrong < 0.85 and 0 <= n_step - fit.n_step <= 2


def _values_from(source: str) -> Variant:
    def q(step: Step, _: Any) -> Any:
        return step.computed(step.heads.critic.lookups[source].latest(step.here, step.visits.time))

    return Variant("values", {"step.q": q})


def _as_played(step: Step, _: Any) -> Any:
    """An actor that runs ahead values an observation twice: to end one rollout, and in the next."""
    critic, is_own = step.heads.critic, step.here == step.visits.observation
    first = critic.lookups["latest"].earliest(step.here)
    return step.computed(np.where(is_own[:, None], critic.value_when_played(step.here), first))


def _fragments_of(length: int) -> Variant:
    """They lie end to end, so that the next row of the batch may be the next step by chance."""

    def ends(step: Step, right: Any) -> Any:
        return right | torch.from_numpy((step.visits.position + 1) % length == 0)

    def ends_differ(fit: Fit) -> bool:
        at_end = (fit.part.visits.position + 1) % length == 0
        return (fit.wrong & at_end).sum() > max(fit.wrong.sum() / 6, (fit.known & at_end).sum() / 2)

    return Variant("fragments", {"step.ends_rollout": ends}, when=ends_differ)


def _before_round(step: Step, _: Any) -> Any:
    """A script may compute the old log-probabilities after the rollout."""
    policy = step.heads.policy
    return step.distribution(
        tensor(policy.masked(policy.acting, step.here, step.visits.round_began))
    )


def _scale_runs(part: Part, found: Fit) -> bool:
    """Whether what the targets hold of each reward is positive, drifts slowly, and is not fixed."""
    if found.wrong.sum() > found.fits.sum() / 3:
        return False
    others = {k: v for k, v in found.variants.items() if k not in ("running", "reward_transform")}
    numbers = found.numbers
    if any(map(np.shape, numbers.values())):  # they were fitted to other rows
        numbers = refit(evaluate(part, found.variants, numbers)).numbers
    bare, full = (
        evaluate(replace(part, fixed={"reward_scale": scale}), others, numbers).terms[0, :, 0, 0]
        for scale in (0.0, 1.0)
    )
    here, paid = part.visits.observation, part.observed[:, 0] - bare
    last = Step(part.heads, part.visits).last(found.n_step)  # an ending may have a fault
    rows = np.flatnonzero((np.abs(full - bare) > 0.05) & ~part.heads.steps.ended[last.here])
    rows = rows[np.unique(here[rows], return_index=True)[1]]
    if len(rows) < 10:
        return False
    scales = paid[rows] / (full - bare)[rows]
    window = Step(part.heads, part.visits[rows]).onwards(found.n_step)
    rewards = np.stack([step.reward for step in window], 1)
    is_fixed = share(consensus(paid[rows], np.c_[(full - bare)[rows], rewards])[1]) > 0.8
    drift = np.median(np.abs(np.diff(np.log(np.abs(scales) + 1e-9))))
    return bool(share(scales > 1e-6) > 0.95 and drift < 0.2 and not is_fixed)
