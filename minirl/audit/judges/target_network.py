"""When and how far a target network follows the online one, from their weights."""

from collections.abc import Collection, Iterator

import numpy as np

from minirl.audit.findings import NOT_READ, Check, Finding, Setting
from minirl.audit.judges import obstacles
from minirl.audit.table import Array
from minirl.audit.table.recording import Recording
from minirl.audit.table.statistics import rounded, roundest
from minirl.audit.table.steps import NEVER
from minirl.rules import Fault, faults

RIGHT = "target = (1 - tau) target + tau online, every so often"
# The longest period in common use is 10,000 updates. A script that ends sooner is judged then.
PATIENCE, SHORTEST_RUN = 10_500, 200


def judge_refresh(
    recording: Recording,
    layers: Collection[int],
    target_layers: Collection[int],
    missing: Fault,
) -> Iterator[Finding]:
    """`missing` is what it means for the algorithm to have no target network."""
    updates = len(recording.updates)
    own, copies = recording.feeding(layers), recording.feeding(target_layers)
    if len(copies) > len(own):  # a stored state leads from the online network into the target
        copies = [parameter for parameter in copies if parameter not in own]
    writes = (recording.world.remarks.get(f"write {one.address}") for one in copies)
    site = next((remark.site for remark in writes if remark), (copies or own)[-1].site)
    check = Check("target_refresh", RIGHT, site)
    if not copies:
        example = "only one network was evaluated in the updates."
        yield check.failed(missing, "there is no target network", example)
        return
    if len(own) != len(copies):
        yield check.unread(obstacles.UNLIKE_NETWORKS)
        return

    if shared := [p for p in copies if p.address and p.address in {one.address for one in own}]:
        found = f"{len(shared)} of its {len(copies)} parameters are the online network's own"
        example = f"{shared[0].name} is one tensor in both networks."
        yield check.failed(faults.SHARED_TARGET, found, example)
        return

    times, sketches = recording.sketches(own + copies)
    online, target = np.split(sketches, 2, axis=1)  # [times, parameters]
    moved = target[1:] != target[:-1]
    refreshes = np.flatnonzero(moved.any(1))
    stale = np.flatnonzero((np.ptp(online, axis=0) > 0) & ~moved.any(0))
    # A script that counts episodes ends early here, since the scripted ones are short.
    is_whole = recording.finished and not _at_episode_ends(recording, np.array([NEVER]))
    if not np.ptp(online, axis=0).any():
        yield check.unread(obstacles.NO_OPTIMIZER)
    elif not len(refreshes) and updates < (SHORTEST_RUN if is_whole else PATIENCE):
        yield check.too_few("updates to reach a refresh of the target network")
    elif not len(refreshes):
        example = f"after {updates} updates, none of its weights had changed."
        yield check.failed(faults.NEVER_REFRESHED, "target = what it was at the start", example)
    elif len(stale):
        found = f"{len(stale)} of its {len(copies)} parameters are never refreshed"
        example = f"{copies[stale[0]].name} stayed as it was through {len(refreshes)} refreshes."
        yield check.failed(faults.PARTLY_REFRESHED, found, example)
    elif (tau := _read_tau(online, target, refreshes)) is None:
        example = f"it changed {len(refreshes)} times in {updates} updates, in other directions."
        yield check.failed(faults.STRAY_TARGET, "target = something else", example)
    elif 0.9 <= tau < 1:
        example = f"each refresh took it {tau:.1%} of the way, so it hardly lags."
        yield check.failed(faults.SWAPPED_POLYAK, _formula(tau), example)
    else:
        yield check.passed(_formula(tau))
        yield Setting("target_tau", tau)
        yield from _read_period(recording, layers, times[refreshes + 1])


def _formula(tau: float) -> str:
    return "target = online" if tau == 1 else f"target = {1 - tau:.4g} target + {tau:g} online"


def _read_tau(online: Array, target: Array, refreshes: Array) -> float | None:
    """The online weights may have been those before or after an update that came in between."""
    old, change = target[refreshes], target[refreshes + 1] - target[refreshes]
    gaps = np.stack([online[refreshes] - old, online[refreshes + 1] - old])
    rates = (gaps * change).sum(2) / ((gaps**2).sum(2) + 1e-300)  # [2, refreshes]
    misses = np.linalg.norm(change - rates[..., None] * gaps, axis=2)
    better = misses.argmin(0), np.arange(len(refreshes))
    tau = float(np.median(rates[better]))
    if np.median(misses[better] / np.linalg.norm(change, axis=1)) > 0.05 or tau <= 0:
        return None
    return rounded(tau, 5e-3) if tau < 0.5 else round(tau, 5)


def _read_period(
    recording: Recording, layers: Collection[int], refreshed: Array
) -> Iterator[Setting]:
    if len(refreshed) < 2:
        yield Setting("target_period", NOT_READ, "only one refresh was seen", wants_more=True)
        return
    steps, trained = recording.steps, np.flatnonzero(recording.seen)
    # Other networks' updates do not count. Once only weights are recorded, they look alike.
    is_own = np.array([not update.applied.isdisjoint(layers) for update in recording.updates])
    is_blank = np.array([not update.backward.carried for update in recording.updates])
    is_countable = not is_blank.any() or is_own[~is_blank].mean() > 0.8
    update_times = recording.update_times[is_own | is_blank]
    # A refresh may wait for a round, so where rounds are uneven, each gap is a little off.
    strides = np.diff(np.unique(steps.taken_before(update_times, trained)))
    slack = strides.max() if np.ptp(strides) else 0
    by_episode = _at_episode_ends(recording, refreshed)
    if by_episode and len(refreshed) <= 3:  # which may be chance
        yield Setting("target_period", NOT_READ, "it may be counted in episodes", wants_more=True)
        return
    for setting in (
        _period("target_period", steps.taken_before(refreshed, trained), slack, "env steps"),
        _period("target_period_updates", np.searchsorted(update_times, refreshed)),
    )[: 1 + is_countable]:
        unread = Setting(setting.name, NOT_READ, "it depends on the length of the episodes")
        yield unread if by_episode and setting.bounds else setting


def _at_episode_ends(recording: Recording, times: Array) -> bool:
    """Whether the script has one env, whose last step before each time ended an episode."""
    steps, played = recording.steps, np.flatnonzero(recording.playing)
    if len(np.unique(steps.env[played])) != 1:
        return False
    return bool(steps.ended[played[np.searchsorted(steps.stepped_at[played], times) - 1]].all())


def _period(name: str, counts: Array, slack: float = 0, note: str = "") -> Setting:
    gaps = np.diff(counts)
    margin = min(max(slack, np.ptp(gaps)), 0.2 * gaps.sum()) / len(gaps)
    bounds = float(gaps.mean() - margin), float(gaps.mean() + margin)
    return Setting(name, roundest(*bounds), note, bounds if margin else None)
