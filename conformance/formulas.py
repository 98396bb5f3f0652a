"""Pure functions, against sums written straight from their definitions.

These come second to learned values: the worst faults sit between two correct parts.
"""

from dataclasses import dataclass, replace

import numpy as np

from minirl.rules import faults
from minirl.testing.cases import APPO, DQN, PPO
from minirl.testing.checks import check
from minirl.testing.host.remote import as_array

GAMMA, LAMBDA, N, LENGTH = 0.9, 0.7, 3, 8


@dataclass(frozen=True)
class Rollout:
    """Arrays of shape [LENGTH], from one env."""

    rewards: np.ndarray
    values: np.ndarray
    next_values: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @classmethod
    def random(cls, rng, terminated_at, truncated_at=None):
        rewards, values, next_values = rng.normal(size=(3, LENGTH))
        terminated, truncated = (
            np.arange(LENGTH) == terminated_at,
            np.arange(LENGTH) == truncated_at,
        )
        goes_on = ~(terminated | truncated)[:-1]
        next_values[:-1][goes_on] = values[1:][goes_on]
        return cls(rewards, values, next_values, terminated, truncated)

    def rest_of_episode(self, start):
        ends = np.flatnonzero((self.terminated | self.truncated)[start:])
        return range(start, start + ends[0] + 1 if len(ends) else LENGTH)

    def future(self, t):
        return 0.0 if self.terminated[t] else self.next_values[t]

    def td_error(self, t):
        return self.rewards[t] + GAMMA * self.future(t) - self.values[t]

    def misread(self):
        """The rollout as each fault in handling a truncation makes it appear."""
        ended, never = self.terminated | self.truncated, np.zeros(LENGTH, bool)
        return {
            faults.TRUNCATION_AS_TERMINATION: replace(self, terminated=ended),
            faults.SUM_RUNS_ON: replace(self, truncated=never),
        }


def gae(rollout, lam=LAMBDA):
    return [
        sum((GAMMA * lam) ** (k - t) * rollout.td_error(k) for k in rollout.rest_of_episode(t))
        for t in range(LENGTH)
    ]


def vtrace(rollout, weights):
    """Targets followed by advantages, from importance weights that are already clipped."""

    def target(t):
        return rollout.values[t] + sum(
            GAMMA ** (k - t) * np.prod(weights[t : k + 1]) * rollout.td_error(k)
            for k in rollout.rest_of_episode(t)
        )

    def advantage(t):
        future = target(t + 1) if t + 1 in rollout.rest_of_episode(t) else rollout.future(t)
        return weights[t] * (rollout.rewards[t] + GAMMA * future - rollout.values[t])

    return [*map(target, range(LENGTH)), *map(advantage, range(LENGTH))]


def n_step_targets(rollout, n=N):
    def target(t):
        window = rollout.rest_of_episode(t)[:n]
        rewards = sum(GAMMA ** (k - t) * rollout.rewards[k] for k in window)
        return rewards + GAMMA ** len(window) * rollout.future(window[-1])

    return [target(t) for t in range(LENGTH)]


def expect(lab, symbols, observed, expected, wrong):
    names = [f"{symbol}[{t}]" for symbol in symbols for t in range(LENGTH)]

    def named(numbers):
        return dict(zip(names, numbers, strict=True))

    known = {fault: named(numbers) for fault, numbers in wrong.items()}
    lab.expect(named(observed), named(expected), 1e-4, known, final=True)


def library_gae(lab, rollout):
    return lab.adapter.numbers("gae", *vars(rollout).values(), GAMMA, LAMBDA, shape=[LENGTH])


@check(PPO, quick=PPO)
def gae_formula(lab):
    rollout = Rollout.random(lab.rng, terminated_at=3)
    wrong = {
        faults.FULL_TRACE: gae(rollout, 1),
        faults.ONE_STEP_TARGETS: gae(rollout, 0),
        faults.TRACE_UNDISCOUNTED: gae(rollout, LAMBDA / GAMMA),
    }
    expect(lab, "A", library_gae(lab, rollout), gae(rollout), wrong)


@check(PPO, quick=PPO)
def gae_formula_truncated(lab):
    rollout = Rollout.random(lab.rng, terminated_at=5, truncated_at=2)
    wrong = {fault: gae(misread) for fault, misread in rollout.misread().items()}
    expect(lab, "A", library_gae(lab, rollout), gae(rollout), wrong)


@check(APPO, quick=APPO)
def vtrace_formula(lab):
    rollout = Rollout.random(lab.rng, terminated_at=5, truncated_at=2)
    log_rhos = np.linspace(-0.9, 0.6, LENGTH)[[0, 7, 2, 5, 1, 6, 3, 4]]
    weights = np.minimum(1, np.exp(log_rhos))
    wrong = {fault: vtrace(misread, weights) for fault, misread in rollout.misread().items()}
    wrong[faults.UNCLIPPED_VTRACE] = vtrace(rollout, np.exp(log_rhos))
    wrong[faults.INVERTED_VTRACE] = vtrace(rollout, np.minimum(1, np.exp(-log_rhos)))
    answer = lab.adapter.call("vtrace", log_rhos, *vars(rollout).values(), GAMMA)
    observed = as_array(answer, [2, LENGTH], "vtrace").ravel()
    expect(lab, "vA", observed, vtrace(rollout, weights), wrong)


@check(DQN, quick=DQN)
def n_step_formula(lab):
    rollout = Rollout.random(lab.rng, terminated_at=5, truncated_at=3)
    wrong = {fault: n_step_targets(misread) for fault, misread in rollout.misread().items()}
    wrong[faults.WINDOW_TOO_SHORT] = n_step_targets(rollout, N - 1)
    wrong[faults.WINDOW_TOO_LONG] = n_step_targets(rollout, N + 1)
    arrays = rollout.rewards, rollout.next_values, rollout.terminated, rollout.truncated
    observed = lab.adapter.numbers("n_step_targets", *arrays, GAMMA, N, shape=[LENGTH])
    expect(lab, "y", observed, n_step_targets(rollout), wrong)
