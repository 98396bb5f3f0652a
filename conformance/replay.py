"""Replay: what comes out is what went in, as often as it should, and in one piece.

Every step's observation is a tag, 100 * episode + step, so a draw shows where it came from. Only
frequencies are judged, never which random number leads to which item.
"""

from collections import Counter
from itertools import pairwise

import numpy as np

from minirl.rules import faults
from minirl.testing import ReplaySpec, Step
from minirl.testing.cases import DQN, PRIORITIZED, RECURRENT, having, only
from minirl.testing.checks import check
from minirl.testing.verdicts import Crash

PLAIN_SEQUENCES = only(RECURRENT, "dqn")
SEQUENCES = PLAIN_SEQUENCES + having(PRIORITIZED, recurrent=True)


def episode(number, length):
    """Even episodes terminate, and odd ones are truncated."""
    return [
        Step(
            observation=100.0 * number + t,
            action=(number + t) % 4,
            reward=number + t / 16,
            next_observation=100.0 * number + t + 1,
            terminated=t == length - 1 and number % 2 == 0,
            truncated=t == length - 1 and number % 2 == 1,
            first=t == 0,
            state=float(t),  # that of a recurrent cell which counts its steps
        )
        for t in range(length)
    ]


class Buffer:
    """The library's buffer, and a record of all that was put into it."""

    def __init__(self, lab, lengths, **spec):
        spec = {"capacity": 256, "seed": lab.seed, "prioritized": lab.case.prioritized} | spec
        self.remote = lab.adapter.make("replay", ReplaySpec(**spec))
        self.added = {}  # by tag, oldest first
        self.episodes = 0
        for length in lengths:
            self.add(length)

    def add(self, length):
        self.episodes += 1
        steps = episode(self.episodes, length)
        self.remote.call("add", steps)
        self.added |= {step.observation: step for step in steps}

    def draws(self, count, batch=50):
        batches = [self.remote.call("sample", batch) for _ in range(count // batch)]
        if not all(drawn and all(draw.steps for draw in drawn) for drawn in batches):
            raise Crash("The adapter is at fault: sample() gave no steps, from a buffer with some.")
        return [draw for drawn in batches for draw in drawn]

    def shares(self, count=3000):
        """How often each step is drawn, in the order of adding."""
        counts = Counter(map(tag, self.draws(count)))
        return {f"step {i}": counts[added] / count for i, added in enumerate(self.added)}

    def prioritize(self, priorities):
        found = {tag(draw): draw for draw in self.draws(200)}
        wanted = {t: p for t, p in zip(self.added, priorities, strict=True) if t in found}
        self.remote.call("set_priorities", [found[t] for t in wanted], list(wanted.values()))


def tag(draw):
    return draw.steps[0].observation


def in_proportion(amounts):
    return {f"step {i}": amount / sum(amounts) for i, amount in enumerate(amounts)}


def content(step):
    return step.observation, step.action, step.reward, step.next_observation, step.terminated


WRAPPING = [3, 1, 7, 2, 12, 5] * 5  # 150 steps, for a buffer of 64


def require_intact(lab, buffer, draws):
    for step in (step for draw in draws for step in draw.steps):
        stored = buffer.added.get(step.observation)
        expected = f"(observation, action, reward, next, terminated) = {stored and content(stored)}"
        holds = stored is not None and content(step) == content(stored)
        only_flag = stored and stored.truncated and content(step)[:4] == content(stored)[:4]
        lab.require(
            holds,
            expected,
            f"{content(step)}",
            faults.CUT_STORED_AS_END if only_flag else faults.ALTERED_STEP,
        )


@check(DQN + PRIORITIZED, quick=DQN + PRIORITIZED)
def replay_contents(lab):
    buffer = Buffer(lab, [], capacity=64)
    for length in WRAPPING:
        buffer.add(length)
        require_intact(lab, buffer, buffer.draws(50))


@check(DQN + PRIORITIZED, quick=DQN)
def replay_eviction(lab):
    """It may spend slots on final observations, and may drop whole episodes at once."""
    buffer = Buffer(lab, WRAPPING, capacity=64)
    age = {added: i for i, added in enumerate(reversed(buffer.added))}
    ages = {age.get(tag(draw), np.inf) for draw in buffer.draws(2000)}
    missing = sorted(set(range(32)) - ages)
    holds = not missing and max(ages) < 64 + max(WRAPPING)
    observed = f"the oldest drawn was {max(ages)} steps old; never drawn, by age: {missing}"
    lab.require(
        holds, "the newest 32 steps at least, and about 64 at most", observed, faults.WRONG_EVICTION
    )


@check(DQN + PRIORITIZED, quick=DQN + PRIORITIZED)
def replay_frequencies(lab):
    shares = Buffer(lab, [1, 3, 1]).shares()
    never = [name for name, share in shares.items() if share == 0]
    lab.require(not never, "every step drawn", f"never drawn: {never}", faults.NEVER_SAMPLED)
    lab.expect(shares, in_proportion([1] * 5), 0.03)


PRIORITIES = np.array([1.0, 4.0, 16.0])


@check(PRIORITIZED, quick=PRIORITIZED)
def priority_frequencies(lab):
    buffer = Buffer(lab, [3], alpha=0.5)
    buffer.prioritize(PRIORITIES)
    powers = {faults.IGNORED_PRIORITIES: 0, faults.ALPHA_IGNORED: 1, faults.ALPHA_TWICE: 0.25}
    wrong = {fault: in_proportion(PRIORITIES**power) for fault, power in powers.items()}
    lab.expect(buffer.shares(), in_proportion(PRIORITIES**0.5), 0.03, wrong)


@check(PRIORITIZED, quick=PRIORITIZED)
def new_step_priority(lab):
    buffer = Buffer(lab, [1], alpha=0.5)
    buffer.prioritize([16.0])
    buffer.add(1)
    wrong = {faults.NEW_ITEMS_LOW: in_proportion([4, 1]), faults.ALPHA_TWICE: in_proportion([4, 2])}
    lab.expect(buffer.shares(), in_proportion([4, 4]), 0.03, wrong)


@check(PRIORITIZED, rule="replay_weights", quick=PRIORITIZED)
def importance_weights(lab):
    """A draw's weight is its probability to the power -beta, over the largest such weight."""
    buffer = Buffer(lab, [3], alpha=0.5, beta=0.8)
    buffer.prioritize(PRIORITIES)
    raw = dict(zip(buffer.added, (PRIORITIES**0.5) ** -0.8, strict=True))
    scale = buffer.remote.call("weight_scale")
    for _ in range(30):
        draws = buffer.draws(3, batch=3)  # small, so that some batches lack the rarest step
        unscaled = np.array([raw[tag(draw)] for draw in draws])
        expected = unscaled / max(unscaled if scale == "batch" else raw.values())
        weights = np.array([draw.weight for draw in draws])
        in_ratio = np.allclose(weights / weights[0], expected / expected[0], atol=1e-3)
        holds = np.allclose(weights, expected, atol=1e-3)
        fault = faults.WRONG_SCALE if in_ratio else faults.WRONG_WEIGHTS
        lab.require(holds, f"weights {expected.round(3)}", f"{weights.round(3)}", fault)


@check(PRIORITIZED)
def late_priority_update(lab):
    buffer = Buffer(lab, [4] * 4, capacity=32)
    stale = buffer.draws(2, batch=2)
    for _ in range(16):
        buffer.add(4)

    def require_even(fault):
        top = max(buffer.shares().values())
        lab.require(top < 0.15, "equal shares of about 4%", f"one step takes {top:.0%}", fault)

    require_even(None)
    buffer.remote.call("set_priorities", stale, [1000.0] * len(stale))
    require_even(faults.LATE_UPDATE)


@check(SEQUENCES, quick=PLAIN_SEQUENCES)
def sequence_boundaries(lab):
    """That holds for the burn-in too, and as the buffer wraps around."""
    buffer = Buffer(lab, [12], capacity=64, sequence_length=4, burn_in=2)
    for length in WRAPPING:
        buffer.add(length)
        draws = buffer.draws(50)
        require_intact(lab, buffer, draws)
        follower = dict(pairwise(buffer.added))
        for draw in draws:
            holds = all(
                follower.get(step.observation) == then.observation
                and then.first == buffer.added[then.observation].first
                for step, then in pairwise(draw.steps)
            )
            observed = " ".join(f"{'reset ' * s.first}{s.observation:g}" for s in draw.steps)
            lab.require(
                holds, "successive tags, with a reset at each x00", observed, faults.SPLICED
            )


@check(SEQUENCES, quick=PLAIN_SEQUENCES)
def sequence_coverage(lab):
    """The oldest and newest episodes are exempt: a buffer may wait for more steps around them."""
    buffer = Buffer(lab, [8, *range(1, 13), 12], sequence_length=4, burn_in=2)
    trained = {s.observation for draw in buffer.draws(3000) for s in draw.steps[draw.burn_in :]}
    missing = [added for added in list(buffer.added)[8:-12] if added not in trained]
    lab.require(
        not missing, "every step", f"never trained on: {missing}", faults.STEPS_IN_NO_SEQUENCE
    )


@check(SEQUENCES, quick=PLAIN_SEQUENCES)
def sequence_state(lab):
    """The stored state counts the steps of its episode, so it must equal the first step's index."""
    buffer = Buffer(lab, [12, 7, 9, 12], sequence_length=4, burn_in=2)
    for draw in buffer.draws(500):
        state = 0.0 if draw.steps[0].first else draw.state
        expected = f"state {tag(draw) % 100:g} before step {tag(draw):g}"
        lab.require(state == tag(draw) % 100, expected, f"state {state:g}", faults.WRONG_STATE)
