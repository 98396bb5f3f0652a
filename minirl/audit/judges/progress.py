"""Whether a run moves on: its episodes differ, and its agent comes to use what it learns."""

from collections import Counter

import numpy as np

from minirl.audit.findings import Check, Result
from minirl.audit.judges import obstacles
from minirl.audit.recorder.records import Seeded
from minirl.audit.table import Array
from minirl.audit.table.recording import Recording
from minirl.audit.table.replayed import Replayed
from minirl.rules import faults

FEWEST_RESETS = 10
GREEDY_SIGMAS = 3
# In steps after the first update. DQN's own schedule has 11 greedy actions in the first 5,000.
SHORTEST_RUN, PATIENCE = 5000, 25_000


def judge_episodes(recording: Recording) -> Result:
    """An env that is only evaluated on may well have one seed."""
    steps, check = recording.steps, Check("fresh_episodes", "only an env's first reset is seeded")
    trained = np.unique(steps.env[recording.playing])
    episodes = Counter(steps.env[recording.playing & (steps.index == 0)].tolist())
    seeds = Counter(seeded for *_, seeded in recording.world.entries(Seeded))
    for (env, seed, site), count in seeds.most_common():
        if env in trained and count >= max(FEWEST_RESETS, 0.8 * episodes[env]):
            found = f"every reset is given the seed {seed}"
            shown = f"{count} episodes of env {env} began alike."
            return check._replace(site=site).failed(faults.RESEEDED, found, shown)
    repeats = max((count for (env, *_), count in seeds.items() if env in trained), default=0)
    is_shown = max(episodes.values(), default=0) > 1.25 * repeats + 1
    return check.passed() if is_shown else check.too_few("episodes")


def judge_greed(replayed: Replayed, chances: Array, best: Array) -> Result:
    """Of each step at which the network was asked: a random action's chance to be its best, and
    whether the action was."""
    recording, steps = replayed.recording, replayed.steps
    right = "some actions are greedy, once learning has begun"
    check = Check("exploration_falls", right, recording.world.step_site)
    if (best - chances).sum() > GREEDY_SIGMAS * np.sqrt((chances * (1 - chances)).sum()):
        return check.passed()
    since = np.count_nonzero(recording.playing & (steps.stepped_at > recording.update_times[0]))
    if len(best) or since < 200:
        waiting = check.unread(obstacles.STILL_RANDOM)
        return check.too_few("greedy actions") if since < SHORTEST_RUN / 2 else waiting
    is_shared = len(recording.world.learners) > 1  # another learner may have played these steps
    if "asked" in recording.world.remarks or since > PATIENCE or is_shared:
        return check.unread(obstacles.STILL_RANDOM)
    if since < SHORTEST_RUN or not recording.finished:
        return check.too_few("greedy actions")
    shown = f"from its first update to its end, {since:,} steps later, it never asked its network."
    return check.failed(faults.ALWAYS_RANDOM, "every action is a random one", shown)
