"""Tells a recording's answers apart: which are a policy's, and which are values."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from minirl.audit.table.answers import Answer
from minirl.audit.table.recording import Recording


class Roles:
    def __init__(self, recording: Recording) -> None:
        self.recording, answers = recording, recording.answers.values()
        self.trained = [answer for update in recording.updates for answer, _ in update.derivatives]
        stages = ("logits",) if recording.actions.sizes else ("mean", "std")
        self.policies = [answer for answer in answers if answer.output.stage in stages]
        draws = [answer for answer in answers if answer.output.stage == "draw"]
        self.draw_sources = {source.kind for draw in draws for source in recording.ancestors(draw)}
        if not self.policies and not recording.actions.sizes:  # a Gaussian that is written by hand
            means = [mean for draw in draws for mean in islice(recording.ancestors(draw), 1)]
            # A copy of the head may never draw. It is known by having had the same weights.
            weights = {(mean.output.version, mean.output.path) for mean in means}
            kinds = {a.kind for a in answers if (a.output.version, a.output.path) in weights}
            self.policies = [answer for answer in answers if answer.kind in kinds]
        self.policy_kinds = {answer.kind for answer in self.policies}
        self.trains_policy = any(answer.kind in self.policy_kinds for answer in self.trained)
        self.policy_sources = {
            source.kind
            for answer in (self.policies if self.trains_policy else ())
            for source in (answer, *recording.ancestors(answer))
        }
        others = [answer for answer in self.trained if answer.kind not in self.policy_sources]
        # The trained values' widths, and one answer of the main kind.
        self.widths = {answer.width for answer in others}
        counts = Counter(answer.kind for answer in others)
        self.value = max(
            others, key=lambda a: (recording.is_optimized(a), counts[a.kind]), default=None
        )

    @property
    def value_layers(self) -> frozenset[int]:
        """Of the trained value head, or else of one that should have been trained."""
        return (self.value or self.values()[0]).output.layers

    def copy_among(self, answers: Sequence[Answer]) -> frozenset[int]:
        """The layers of a target network: untrained ones that look back on steps already taken."""
        trained = {
            layer
            for a in self.trained
            if self.recording.is_optimized(a)
            for layer in a.output.layers
        }
        rows, stepped_at = Counter[frozenset[int]](), self.recording.steps.stepped_at
        for answer in answers:
            if not answer.remote and trained.isdisjoint(answer.output.layers):
                rows[answer.output.layers] += int(
                    (stepped_at[answer.observations] < answer.time).sum()
                )
        return max(+rows, key=rows.__getitem__, default=frozenset[int]())

    def values(self) -> list[Answer]:
        """The answers of the trained value head, and of its copies."""
        path = self.value.output.path if self.value else "head1"
        return [
            answer
            for answer in self.recording.answers.values()
            if answer.output.path == path and answer.kind not in self.policy_sources
        ]
