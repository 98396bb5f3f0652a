"""How the env's reward becomes the one in a target."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Check, Finding, Setting
from minirl.audit.judges.fitting import close, consensus, rounded, share
from minirl.audit.recorder.records import Site
from minirl.audit.table import Array
from minirl.rules import faults

TRANSFORMS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda rewards: rewards,
    "clip": lambda rewards: rewards.clip(-1, 1),
    "sign": np.sign,
}


class Rewards(NamedTuple):
    scale: float = 1.0
    shift: float = 0.0
    transform: str | None = None  # one of TRANSFORMS, or "running"

    def shaped(self, rewards: Array) -> Array:
        """Before the scale and the shift. Under a running scale, only a zero is known."""
        if self.transform == "running":
            return np.where(rewards == 0, 0.0, np.nan)
        return TRANSFORMS[self.transform](rewards)


def read_rewards(
    paid: Array, rewards: Array, discounts: Array, shift: float, precision: float
) -> Rewards | None:
    """`paid` [N] is what targets hold beyond their bootstrap, of rewards [N, n] in time's order.

    A fixed scale must fit to the `precision` that the targets will then be judged with.
    """
    single = np.count_nonzero(rewards, axis=1) == 1
    if single.sum() < 5:
        return None
    paying, matches = rewards.any(1), {}
    for name, transform in TRANSFORMS.items():
        sums = transform(rewards) @ discounts
        scale = float(np.median(paid[single] / sums[single]))
        scale = rounded(scale, min(1e-4, precision / 4 / np.clip(abs(scale), 1e-9, 1)))
        fits = close(paid, scale * sums, min(precision, 2e-4, 2e-3 * abs(scale)))
        if scale and share(fits[single]) > 0.5 and share(fits[paying]) > 0.5:
            matches[Rewards(scale, shift, name)] = share(fits[paying])
    fixed = max(matches, key=matches.__getitem__, default=None)
    # A fault elsewhere in the target spoils rows that pay and rows that do not alike.
    if fixed and matches[fixed] >= share(close(paid[~paying], 0, 1e-3)) ** 3 - 0.005:
        return fixed
    if not fixed and share(consensus(paid[single], rewards[single])[1]) > 0.8:
        return None  # each place in the window has a fixed factor, which is not its discount
    # A running scale keeps each reward's sign, and changes little from one step to the next.
    scales = paid[single] / (rewards @ discounts)[single]
    if share(scales > 1e-6) > 0.95 and np.median(np.abs(np.diff(np.log(np.abs(scales))))) < 0.2:
        return Rewards(1.0, shift, "running")
    return fixed


def judge_rewards(rewards: Rewards, site: Site) -> Iterator[Finding]:
    running = rewards.transform == "running"
    note = "so targets are read where the reward is 0" if running else ""
    yield Setting("reward_transform", rewards.transform, note)
    if not running:
        yield Setting("reward_scale", rewards.scale)
    if rewards.shift:
        yield Setting("reward_shift", rewards.shift)
    check = Check("reward_scaling", f"{abs(rewards.scale):g} r", site)
    if rewards.scale > 0:
        yield check.passed("r times a running scale" if running else "")
    else:
        example = f"a reward of 1 enters the target as {rewards.scale:g}."
        yield check.failed(faults.NEGATED_REWARD, f"{rewards.scale:g} r", example)
