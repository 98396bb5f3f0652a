"""Tells a recording's answers apart: which are a policy's, and which are values."""

from collections import Counter
from itertools import islice

from minirl.audit.table.answers import Answer
from minirl.audit.table.recording import Recording


class Roles:
    def __init__(self, recording: Recording) -> None:
        self.recording, answers = recording, recording.answers.values()
        self.trained = [answer for update in recording.updates for answer, _ in update.slopes]
        stages = ("logits",) if recording.actions.sizes else ("mean", "std")
        self.policies = [answer for answer in answers if answer.output.stage in stages]
        draws = [answer for answer in answers if answer.output.stage == "draw"]
        self.draw_sources = {source.kind for draw in draws for source in recording.ancestors(draw)}
        if not self.policies and not recording.actions.sizes:  # a Gaussian that is written by hand
            self.policies = [
                mean for draw in draws for mean in islice(recording.ancestors(draw), 1)
            ]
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

    def values(self) -> list[Answer]:
        """The answers of the trained value head, and of its copies."""
        path = self.value.output.path if self.value else "head1"
        return [
            answer
            for answer in self.recording.answers.values()
            if answer.output.path == path and answer.kind not in self.policy_sources
        ]
