"""Tells a recording's answers apart: which are a policy's, and which are values."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

from minirl.audit.table import Array
from minirl.audit.table.answers import Answer
from minirl.audit.table.recording import Recording

Network = frozenset[int]  # its heads


class Roles:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.answers = recording, list(recording.answers.values())
        self.trained = [answer for update in recording.updates for answer, _ in update.derivatives]
        self.choices = sum(recording.actions.sizes)
        # The answers of critics that read an action, as SAC's do.
        self.critiques = [answer for answer in self.answers if answer.output.action is not None]
        self.policies = self._policies()
        self.policy_kinds = {answer.kind for answer in self.policies}
        self.trains_policy = any(answer.kind in self.policy_kinds for answer in self.trained)
        self.policy_sources = {
            source.kind
            for answer in (self.policies if self.trains_policy or self.critiques else ())
            for source in (answer, *recording.ancestors(answer))
        }
        others = [answer for answer in self.trained if answer.kind not in self.policy_sources]
        others = [a for a in others if a.output.action is not None] or others
        counts = Counter(answer.kind for answer in others)
        # One answer of the main kind of value.
        self.value = max(
            others, key=lambda a: (recording.is_optimized(a), counts[a.kind]), default=None
        )
        self.width = self.value.width if self.value else 1
        softmaxes = {answer.width for answer in self.answers if answer.output.stage == "logits"}
        self.is_categorical = self.width > self.choices and self.width in softmaxes  # as in C51
        self.has_twins = bool(self.critiques) or (self.trains_policy and self.width > 1)
        pairs = (pair for update in recording.updates for pair in update.derivatives)
        twins = [a for a, d in pairs if self.has_twins and d.gradient.any() and not a.output.source]
        twins = [a for a in twins if a.kind in counts and a.width == self.width]
        twins = list(filter(recording.is_optimized, twins))
        self.critics = sorted(
            {a.output.layers for a in twins or filter(None, [self.value])}, key=min
        )

    @property
    def value_layers(self) -> Network:
        """Of the trained value heads, or else of one that should have been trained."""
        return frozenset[int]().union(*self.critics or (a.output.layers for a in self.values()[:1]))

    def values(self) -> list[Answer]:
        """The answers of the trained value heads, and of their copies."""
        path = self.value.output.path if self.value else "head1"
        heads = len(self.value.output.layers) if self.value else 1
        alike = (a for a in self.answers if (a.output.path, len(a.output.layers)) == (path, heads))
        return self.critiques or [a for a in alike if a.kind not in self.policy_sources]

    def by_action(self, values: Array) -> Array:
        """[..., width] -> [..., actions, atoms]. A value that is no distribution has one atom."""
        actions, rows = self.choices if self.width > 1 else 1, values.shape[:-1]
        if self.width > actions and self._actions_come_last:
            return values.reshape(*rows, -1, actions).swapaxes(-1, -2)
        return values.reshape(*rows, actions, -1)

    def copies_among(self, answers: Sequence[Answer]) -> list[Network]:
        """Target networks: untrained ones that look back on steps already taken. Busiest first."""
        optimized = (a.output.layers for a in self.trained if self.recording.is_optimized(a))
        trained, rows = frozenset[int]().union(*optimized), Counter[Network]()
        for answer in answers:
            if not answer.remote and trained.isdisjoint(answer.output.layers):
                is_past = self.recording.steps.stepped_at[answer.observations] < answer.time
                rows[answer.output.layers] += int(is_past.sum())
        return [network for network, _ in (+rows).most_common()]

    def copy_among(self, answers: Sequence[Answer]) -> Network:
        return next(iter(self.copies_among(answers)), frozenset())

    @cached_property
    def _actions_come_last(self) -> bool:
        """A row's gradient lies in the atoms of one action."""
        pairs = (pair for update in self.recording.updates for pair in update.derivatives)
        moved = next(d.gradient != 0 for a, d in pairs if self.value and a.kind == self.value.kind)
        if_last = moved.reshape(len(moved), -1, self.choices).any(1)
        return bool(if_last.sum() < moved.reshape(len(moved), self.choices, -1).any(2).sum())

    def _policies(self) -> list[Answer]:
        staged = [a for a in self.answers if a.output.stage == "parameter"]
        if self.choices:  # a softmax over more than the actions is one over atoms
            logits = (answer for answer in self.answers if answer.output.stage == "logits")
            return staged or [answer for answer in logits if answer.width <= self.choices]
        staged = staged or [a for a in self.answers if a.output.stage in ("mean", "std")]
        stages = {answer.output.stage for answer in self.trained}
        if self.critiques and not stages & {"mean", "std"}:  # a deterministic policy
            sources = (self.recording.answers.get(a.output.source) for a in self.critiques)
            chains = ([one, *self.recording.ancestors(one)] for one in sources if one)
            paths = {
                next((a.output.path for a in chain if a.output.stage not in ("draw", "mean")), "")
                for chain in chains
            }
            return [a for a in self.answers if a.output.path in paths and a.output.action is None]
        if staged:
            return staged
        # A Gaussian that is written by hand. A copy that never draws has had the same weights.
        draws = (answer for answer in self.answers if answer.output.stage == "draw")
        means = [mean for draw in draws for mean in islice(self.recording.ancestors(draw), 1)]
        weights = {(mean.output.version, mean.output.path) for mean in means}
        kinds = {a.kind for a in self.answers if (a.output.version, a.output.path) in weights}
        return [answer for answer in self.answers if answer.kind in kinds]
