"""All the tables of one learner's heads. Which of them there are tells the kind of algorithm."""

from functools import cached_property
from typing import Any

import numpy as np

from minirl.audit.recorder.records import HIDDEN
from minirl.audit.table import Array
from minirl.audit.table.critic import Critic, UpdateCritic
from minirl.audit.table.errors import Errors, read_errors
from minirl.audit.table.proposals import Proposals
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.roles import Roles
from minirl.audit.table.scores import Policy, Scores
from minirl.audit.table.steps import NEVER
from minirl.audit.table.visits import Visits

MIN_BATCH = 4  # rows that a fit of an update's own needs


class Heads:
    """`data` is where a paper's batches come from: "rollouts", "fragments" or "replay"."""

    def __init__(self, roles: Roles, data: str) -> None:
        self.roles, self.data = roles, data
        self.recording, self.steps = roles.recording, roles.recording.steps

    @cached_property
    def errors(self) -> Errors:
        return read_errors(self.roles)

    @cached_property
    def critic(self) -> Critic:
        return (UpdateCritic if self.data == "fragments" else Critic)(self.roles, self.errors)

    @cached_property
    def replayed(self) -> Replayed:
        return Replayed(self.roles, self.errors)

    @cached_property
    def policy(self) -> Policy:
        return Policy(self.roles)

    @cached_property
    def proposals(self) -> Proposals:
        return Proposals(self.policy)

    @cached_property
    def scores(self) -> Scores:
        """Without the extra row of each fragment, which may be another one's first step too."""
        scores = self.policy.scores()
        assert scores is not None
        if self.data != "fragments":
            return scores
        keys, trained = scores.time * NEVER + scores.observation, self.errors[self.errors.trained]
        is_extra = ~scores.trained & np.isin(keys, keys[scores.trained])
        has_value = np.isin(keys, trained.time * NEVER + trained.observation)
        return scores[scores.trained | (has_value & ~is_extra)] if has_value.any() else scores

    @property
    def visits(self) -> list[Errors | Scores]:
        """Of each head that is trained."""
        tables: list[Errors | Scores] = [self.errors] if self.roles.value else []
        return [*tables, self.scores] if self.roles.trains_policy else tables

    @cached_property
    def played(self) -> Scores:
        """The policy's visits of real steps, in which there is something to judge."""
        scores, here = self.scores, self.scores.observation
        known = self.steps.real[here] & ~np.isnan(scores.outputs).any(1)
        known &= self.steps.stepped_at[here] < scores.time  # or it only bootstraps
        if self.data != "replay":
            known &= ~np.isnan(self.policy.acted(here)).any(1)
        if self.policy.is_categorical:  # where there is no choice, there is no gradient
            known &= (scores.outputs > HIDDEN).sum(1) > len(self.recording.actions.sizes)
        large = known & (scores.size >= MIN_BATCH)
        return scores[large if large.sum() > known.sum() / 2 else known]

    @cached_property
    def features(self) -> set[str]:
        """What a variant of a paper may need."""
        roles = self.roles
        uses = {operation.name for operation in self.recording.operations} & {"exp", "div"}
        present = {
            "masks": self.steps.has_masks,
            "discrete": len(self.recording.actions.sizes) == 1,
            "box": not roles.choices,
            "divides": bool(uses),
            "critic": bool(roles.value),
            "target policy": roles.trains_policy and bool(self.policy.target_layers),
        }
        return {self.data, *(name for name, is_present in present.items() if is_present)}

    def steady(self, visits: Visits) -> Array:
        """Without the visits that rest on real answers, if dropout or noise changes those."""
        seen: dict[Any, float] = {}
        for answer in (a for a in self.roles.values() if a.output.real and self.data != "replay"):
            for row, value in zip(
                answer.output.rows.tolist(), answer.output.values[:, 0], strict=True
            ):
                if abs(seen.setdefault((row, answer.kind), value) - value) > 1e-5:
                    return np.asarray(visits.round > 0)
        return np.asarray(~visits.real | visits.real.all())

    def rows_in_loss(self, times: Array) -> Array:
        """How many the policy's updates have, without the final ones if those are masked."""
        scores, here = self.scores, self.scores.observation
        final = self.steps.final[here] | ((self.steps.stepped_at[here] > scores.time) & (here >= 0))
        all_times, update = np.unique(scores.time, return_inverse=True)
        counts = np.bincount(update, ~final | scores.trained[final].any())
        return np.asarray(counts[np.searchsorted(all_times, times)])
