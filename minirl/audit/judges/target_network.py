"""When and how far a DQN's target network follows the online one, from their weights."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, too_few, unread
from minirl.audit.judges.bootstraps import NO_TARGET
from minirl.audit.judges.fitting import rounded, roundest
from minirl.audit.recorder.records import Weights
from minirl.audit.table import Array
from minirl.audit.table.replayed import Replayed

RULE, EXPECTED = "target_refresh", "target = (1 - tau) target + tau online, every so often"
# The longest period in common use is 10,000 updates. A script that ends sooner is judged then.
PATIENCE, SHORTEST_RUN = 10_500, 200


def judge_refresh(replayed: Replayed) -> Iterator[Finding]:
    recording = replayed.recording

    def fail(observed: str, diagnosis: str, example: str, fix: str) -> Result:
        site = recording.parameters[min(replayed.target_layers or replayed.layers)].site
        return Result(RULE, "fail", EXPECTED, observed, diagnosis, example, fix, site)

    if not replayed.target_layers:
        example = "only one network was evaluated in the updates."
        yield fail("there is no target network", NO_TARGET[0], example, NO_TARGET[1])
        return
    own, copies = (
        [p for _, p in sorted(recording.parameters.items()) if not p.feeds.isdisjoint(layers)]
        for layers in (replayed.layers, replayed.target_layers)
    )
    if len(own) != len(copies):
        yield unread(
            RULE, "the two networks have different layers", "Make one a copy of the other."
        )
        return
    records = [
        (t, w.sketches)
        for t, w in recording.timed(Weights)
        if {p.number for p in own + copies} <= set(w.sketches)
    ]
    times = np.array([time for time, _ in records])
    online, target = (
        np.array([[s[p.number] for p in group] for _, s in records]) for group in (own, copies)
    )
    moved = target[1:] != target[:-1]  # [records - 1, parameters]
    refreshes, updates = np.flatnonzero(moved.any(1)), len(recording.updates)
    if not len(refreshes):
        if updates < (SHORTEST_RUN if recording.finished else PATIENCE):
            yield too_few(RULE, "updates to reach a refresh of the target network")
            return
        yield fail(
            "target = what it was at the start",
            "the target network is never refreshed",
            f"after {updates} updates, none of its weights had changed.",
            "Copy the online weights into the target, not the other way, and check that the "
            "condition for it is ever true.",
        )
        return
    stale = [
        p
        for p, moves, learns in zip(copies, moved.any(0), np.ptp(online, axis=0), strict=True)
        if learns and not moves
    ]
    tau = _rate(online, target, refreshes)
    if stale:
        example = f"{stale[0].name} stayed as it was through {len(refreshes)} refreshes."
        observed = f"{len(stale)} of its {len(copies)} parameters are never refreshed"
        yield fail(
            observed, "only part of the target network is refreshed", example, "Copy all of it."
        )
    elif tau is None:
        example = f"it changed {len(refreshes)} times in {updates} updates, in other directions."
        fix = (
            "Keep the target out of the optimizer, and make the two factors of an average sum to 1."
        )
        yield fail(
            "target = something else", "the target does not follow the online network", example, fix
        )
    elif 0.9 <= tau < 1:
        observed = f"target = {1 - tau:.4g} target + {tau:g} online"
        example = f"each refresh took it {tau:.1%} of the way, so it hardly lags."
        yield fail(
            observed,
            "Polyak's two factors are swapped",
            example,
            "Give the online weights the small one.",
        )
    else:
        formula = "target = online" if tau == 1 else f"target = {1 - tau:g} target + {tau:g} online"
        yield passed(RULE, formula, EXPECTED)
        yield Setting("target_tau", tau)
        yield from _read_period(replayed, times[refreshes + 1])


def _rate(online: Array, target: Array, refreshes: Array) -> float | None:
    """The online weights may have been those before or after an update that came in between."""
    old, change = target[refreshes], target[refreshes + 1] - target[refreshes]
    gaps = np.stack([online[refreshes] - old, online[refreshes + 1] - old])
    rates = (gaps * change).sum(2) / ((gaps**2).sum(2) + 1e-300)
    misses = np.linalg.norm(change - rates[..., None] * gaps, axis=2) / np.linalg.norm(
        change, axis=1
    )
    best = misses.argmin(0), np.arange(len(refreshes))
    if np.median(misses[best]) > 0.05 or np.median(rates[best]) <= 0:
        return None
    tau = float(np.median(rates[best]))
    return rounded(tau, 5e-3) if tau < 0.5 else round(tau, 5)


def _read_period(replayed: Replayed, refreshed: Array) -> Iterator[Setting]:
    if len(refreshed) < 2:
        yield Setting("target_period", None, "only one refresh was seen", wants_more=True)
        return
    update_times = np.array([update.time for update in replayed.recording.updates])
    steps = replayed.steps.taken_before(refreshed, replayed.visits.observation)
    rounds = np.unique(replayed.steps.taken_before(update_times, replayed.visits.observation))
    strides = np.diff(rounds)
    for name, counts, slack, note in (
        ("target_period", steps, np.ptp(strides) and strides.max(), "env steps"),
        ("target_period_updates", np.searchsorted(update_times, refreshed), 0, ""),
    ):
        # A refresh waits for a round, so with uneven rounds each gap is a little off.
        gaps = np.diff(counts)
        margin = min(max(slack, np.ptp(gaps)), 0.2 * gaps.sum()) / len(gaps)
        bounds = float(gaps.mean() - margin), float(gaps.mean() + margin)
        yield Setting(name, roundest(*bounds), note, bounds if margin else None)
