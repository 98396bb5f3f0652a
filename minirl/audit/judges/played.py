"""The real steps that a policy was trained on, beside how each was played."""

import numpy as np

from minirl.audit.judges.distributions import Categoricals, Gaussians
from minirl.audit.recorder.records import HIDDEN, Site
from minirl.audit.table import Array
from minirl.audit.table.scores import Policy, Scores
from minirl.audit.table.visits import groups

MIN_BATCH = 4  # rows that a fit of an update's own needs


class Played:
    """A *row* indexes `scores`, `acted`, `targeted` and `group`. `all` has the other visits too."""

    def __init__(self, policy: Policy, scores: Scores) -> None:
        self.policy, self.recording, self.steps = policy, policy.recording, policy.recording.steps
        self.all, actions = scores, self.recording.actions
        self.family = Gaussians() if policy.is_gaussian else Categoricals(actions.sizes)
        self.received = self.steps.action - (0 if policy.is_gaussian else actions.low)
        acted, sizes = policy.acted(scores.observation), scores.batch_size()
        known = self.steps.real[scores.observation] & ~np.isnan(acted + scores.parameters).any(1)
        known &= self.steps.stepped_at[scores.observation] < scores.time  # or it only bootstraps
        if not policy.is_gaussian:  # where there is no choice, there is no gradient
            known &= (scores.parameters > HIDDEN).sum(1) > len(actions.sizes)
        large = known & (sizes >= MIN_BATCH)
        kept = large if large.sum() > known.sum() / 2 else known
        self.scores, self.acted = scores[kept], acted[kept]
        self.targeted = policy.masked(policy.target, self.scores.observation, self.scores.time)
        # Each update is fitted alone, and those that are too small for it with all of their size.
        self.group = groups(np.where(sizes >= MIN_BATCH, scores.time, -sizes)[kept])

    def drawn(self, observations: Array) -> Array:
        """The actions, before any clipping or squashing on their way to the env."""
        draws = self.policy.draws.latest(observations, self.steps.stepped_at[observations])
        received = self.received[observations]
        return np.where(np.isnan(draws), received, draws) if self.policy.is_gaussian else received

    def log_ratios(self) -> Array:
        """The true ones, whatever the script computes."""
        drawn, log_prob = self.drawn(self.scores.observation), self.family.log_prob
        return np.asarray(log_prob(self.scores.parameters, drawn) - log_prob(self.acted, drawn))

    def rows_in_loss(self) -> Array:
        """For each row, how many its update has, without the final ones if those are masked."""
        here = self.all.observation
        final = self.steps.final[here] | (
            (self.steps.stepped_at[here] > self.all.time) & (here >= 0)
        )
        times, update = np.unique(self.all.time, return_inverse=True)
        counts = np.bincount(update, ~final | self.all.trained[final].any())
        return np.asarray(counts[np.searchsorted(times, self.scores.time)])

    def describe(self, row: int) -> str:
        return self.steps.describe(self.scores.observation[row])

    def site(self, *operations: str) -> Site:
        return self.recording.site(self.policy.layers, *operations)
