"""What a memory holds when a row is played, trained on, or bootstrapped from."""

from collections.abc import Iterator, Sequence

import numpy as np

from minirl.audit.findings import Check, Finding, Result
from minirl.audit.judges import obstacles
from minirl.audit.judges.sequences import read_sequences
from minirl.audit.table import Array
from minirl.audit.table.answers import Answer, Lookup
from minirl.audit.table.errors import Errors
from minirl.audit.table.histories import EMPTY, MIXED, UNKNOWN
from minirl.audit.table.recording import Recording
from minirl.audit.table.scores import Scores
from minirl.audit.table.statistics import share
from minirl.audit.table.steps import NEVER
from minirl.audit.table.visits import Visits
from minirl.rules import Fault, faults

RIGHT = "the state holds the steps before this one, of its own episode, in order"
RULES = "memory_history", "bootstrap_memory", "acting_memory"


def unread_memory(recording: Recording) -> Iterator[Result]:
    _, what, site, _ = recording.world.lost_memories[0]
    text = f"the audit cannot follow the memory in {what}, at {site}"
    return (Check(rule).unread(Fault(text, obstacles.OWN_MEMORY)) for rule in RULES)


class Memory:
    """The judge of one learner's histories. A *break* is a moment with the wrong parent."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.steps = recording, recording.steps
        self.histories = histories = recording.world.histories
        self.misnamed = 0 if recording.names.exact else 0.05
        parent, here = histories.parent.clip(-1), histories.observation
        before, steps = here[parent], self.steps
        named = (here >= 0) & (before >= 0)
        learns = np.isin(histories.layer, list(recording.applied))
        handed_over = named & learns & (histories.layer != histories.layer[parent])
        self.breaks = {
            faults.MIXED_STATE: histories.parent == MIXED,
            faults.OTHER_ENV: named & (steps.env[before] != steps.env[here]),
            faults.OTHER_EPISODE: named & (steps.episode[before] != steps.episode[here]),
            faults.OUT_OF_ORDER: named & (before != steps.previous[here]),
            faults.OTHER_LAYER: handed_over & learns[parent],
            faults.STRAY_STATE: handed_over & self._is_left_behind(learns)[parent],
            faults.BURN_IN_LOST: self._drops_its_burn_in(),
        }
        self.last_break = histories.latest(np.any(list(self.breaks.values()), 0))
        self.is_unknown = histories.latest(histories.parent == UNKNOWN) >= 0
        self.place = np.append(steps.index[:-1] + 1, 0)  # in its episode, counted from 1

    def judge_trained(self, tables: Sequence[Errors | Scores]) -> Iterator[Finding]:
        found = [
            self.histories.find(t.moment[t.trained & self.steps.real[t.observation]])
            for t in tables
        ]
        moments = np.concatenate(found)
        moments = moments[moments >= 0]
        check = self._check("memory_history", moments)
        result = self._judge(check, moments)
        later = moments[self.place[self.histories.observation[moments]] > 1]
        if result.verdict == "pass" and share(self.histories.parent[later] == EMPTY) > 0.95:
            result = self._forgets(check, later, "every trained row")
        yield result
        if result.verdict == "pass":
            table = next(t for t, own in zip(tables, found, strict=True) if (own >= 0).any())
            yield from read_sequences(self.recording, table)

    def judge_acting(self, answers: Sequence[Answer]) -> Result:
        here = np.flatnonzero(self.recording.playing)
        by_moment = [a.with_values(self.histories.find(a.output.moments)[:, None]) for a in answers]
        found = Lookup(by_moment, 1).latest(here, self.steps.stepped_at[here])[:, 0]
        moments = found[found >= 0].astype(int)
        check = self._check("acting_memory", moments)
        if not len(moments) and (found < 0).any():
            return check.passed("the policy has no memory")
        if (result := self._judge(check, moments)).verdict != "pass":
            return result
        # An actor may read only its last few observations, anew at each step.
        moments = moments[~self.is_unknown[moments]]
        depth = self.histories.depth[moments]
        place = self.place[self.histories.observation[moments]]
        short = depth < np.minimum(place, max(depth.max(), 2))
        if share(short) > self.misnamed:
            return self._forgets(check, moments[short], f"{short.sum()} of {len(short)} steps")
        return result

    def judge_bootstraps(
        self, visits: Visits, reached: Array, when: Array, networks: Sequence[Sequence[Answer]]
    ) -> Result:
        """Each visit's target holds a value of `reached`, if that is not -1, from before `when`."""
        own = self.histories.find(visits.moment)
        found = np.concatenate([self._best(answers, reached, when) for answers in networks])
        own, moments = np.tile(own, len(networks))[found >= 0], found[found >= 0]
        check = self._check("bootstrap_memory", moments)
        if (visits.moment == 0).all():
            return check.passed("the critic has no memory")
        if (result := self._judge(check, moments)).verdict != "pass":
            return result
        depth, sound = self.histories.depth, ~self.is_unknown[moments] & (self.last_break[own] < 0)
        short = sound & (depth[moments] < depth[own])
        if share(short) <= self.misnamed / 5:
            return result
        row = int(np.argmax((depth[own] - depth[moments]) * short))
        found_text = f"{short.sum()} of {len(short)} bootstraps remember less than their own step"
        example = f"{self._step(own[row])} had read {self._tell(own[row])}"
        example += f", and its bootstrap only {self._tell(moments[row])}."
        return check.failed(faults.FORGETFUL_BOOTSTRAP, found_text, example)

    def _drops_its_burn_in(self) -> Array:
        """For each moment, whether it starts empty right after the step before it has been read,
        in a trainer that mostly goes on from there."""
        here, parent = self.histories.observation, self.histories.parent
        drops, continued = np.zeros(len(here), bool), []
        for lasts, firsts in self.histories.handovers():
            inside = firsts[self.steps.previous[here[firsts]] >= 0]
            was_read = np.isin(self.steps.previous[here[inside]], here[lasts])
            drops[inside] = was_read & (parent[inside] == EMPTY)
            continued += np.isin(parent[inside], lasts).tolist()
        return drops & (share(np.array(continued, bool)) > 0.5)

    def _is_left_behind(self, learns: Array) -> Array:
        """For each moment, whether its layer is a copy that the learner's weights never reach."""
        layer, version, parents = (
            self.histories.layer,
            self.histories.version,
            self.histories.parent,
        )
        layers, counts = np.unique(
            np.unique(np.c_[layer, version], axis=0)[:, 0], return_counts=True
        )
        is_frozen = np.isin(layer, layers[counts == 1])
        hands_over = np.isin(layer, layer[parents[learns & (parents >= 0)]]) & ~learns
        others_are_refreshed = (hands_over & ~is_frozen).any()
        return np.asarray(is_frozen & (others_are_refreshed | ~np.isin(version, version[learns])))

    def _best(self, answers: Sequence[Answer], observations: Array, before: Array) -> Array:
        """The puppet does not show which evaluation of a row was used, so the soundest is taken
        among those that came after the same update."""
        moments = self.histories.find(
            np.concatenate([[0], *(a.output.moments.astype(int) for a in answers)])
        )
        moments = moments[moments >= 0]
        if not len(moments):
            return np.full(len(observations), -1)
        histories, update = self.histories, self.recording.update_times.searchsorted
        keys = histories.observation[moments] * NEVER + update(histories.time[moments])
        order = np.lexsort((histories.depth[moments], self.last_break[moments] < 0, keys))
        places = np.searchsorted(keys[order], observations * NEVER + update(before), "right") - 1
        best = moments[order][places]
        is_found = (observations >= 0) & (histories.observation[best] == observations)
        return np.where(is_found, best, -1)

    def _judge(self, check: Check, moments: Array) -> Result:
        if len(moments) < 50:
            return check.too_few("rows with a memory")
        breaks = self.last_break[moments]
        if share(breaks >= 0) > self.misnamed:
            breaks = breaks[breaks >= 0]
            kinds = np.array(list(self.breaks.values()))[:, breaks].argmax(0)
            kind = np.bincount(kinds).argmax()
            fault, moment = list(self.breaks)[kind], breaks[kinds == kind][0]
            count = f"{len(breaks)} of {len(moments)}"
            found = f"{count} histories are broken, as in: {self._tell(moment)}"
            example = f"{self._step(moment)} {self._went_on(moment)}."
            return check.failed(fault, found, example)
        if share(self.is_unknown[moments]) > 0.2:
            text = f"the layer at {check.site} is given states that no call of it returned"
            return check.unread(Fault(text, obstacles.CHANGED_STATE))
        return check.passed()

    def _forgets(self, check: Check, moments: Array, where: str) -> Result:
        lost = self.place[self.histories.observation[moments]] - self.histories.depth[moments]
        moment = moments[lost.argmax()]
        example = f"{self._step(moment)} had read only {self._tell(moment)}."
        found = f"the state was emptied within the episode, for {where}"
        return check.failed(faults.FORGETS, found, example)

    def _check(self, rule: str, moments: Array) -> Check:
        call = self.histories.call[moments[0] if len(moments) else 0]
        return Check(rule, RIGHT, self.histories.calls[call].site)

    def _went_on(self, moment: int) -> str:
        parent = self.histories.parent[moment]
        if parent == MIXED:
            return "was given a state whose parts come from different places, or only some are zero"
        if parent == EMPTY:
            return "began with an empty state, though the step before it had just been read"
        is_own = self.histories.layer[parent] == self.histories.layer[moment]
        whose = "the layer's" if is_own else "another layer's"
        return f"went on from {whose} state after {self._step(parent)}"

    def _step(self, moment: int) -> str:
        observation = self.histories.observation[moment]
        if self.steps.final[observation]:
            last = self.steps.previous[observation]
            return f"the final observation after {self.steps.describe(last)}"
        return self.steps.describe(observation)

    def _tell(self, moment: int) -> str:
        """Each episode gets a letter, and each observation its place in it: `a7 a8 b1 b2`."""
        chain = self.histories.chain(moment)
        observations = self.histories.observation[chain[-6:]]
        episodes = list(dict.fromkeys(self.steps.episode[observations[observations >= 0]].tolist()))
        words = [
            f"{'abcdef'[episodes.index(self.steps.episode[o])]}{self.place[o]}" if o >= 0 else "?"
            for o in observations
        ]
        roots = {MIXED: "(mixed)", UNKNOWN: "?"}
        opening = "..." if len(chain) > 6 else roots.get(self.histories.parent[chain[0]])
        return " ".join(filter(None, [opening, *words]))
