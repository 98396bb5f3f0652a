"""The judges of any critic, and of any memory, in the order in which they build on each other."""

from collections.abc import Iterator, Sequence

import numpy as np

from minirl.audit.engine.fit import Fit
from minirl.audit.engine.step import Step
from minirl.audit.findings import Check, Finding, Result, failed, passed
from minirl.audit.judges import obstacles, q_head, values
from minirl.audit.judges.holding import Held
from minirl.audit.judges.memory import Memory, unread_memory
from minirl.audit.judges.padding import judge_padding
from minirl.audit.judges.real_rows import judge_real_rows
from minirl.audit.judges.targets import judge_targets
from minirl.audit.judges.weights import judge_weights
from minirl.audit.table.answers import Answer
from minirl.audit.table.heads import Heads


def judge_critic(heads: Heads, held: Held | None) -> Iterator[Finding]:
    roles, errors = heads.roles, heads.errors
    yield (detached := values.judge_detached(roles, errors))
    if detached.verdict != "pass":
        return
    yield judge_real_rows(heads.recording, heads.visits)
    if errors.weight.any():
        yield from values.judge_value_loss(roles, errors)
    if roles.width > 1:
        yield (action := q_head.judge_trained_action(heads.replayed))
        if action.verdict != "pass":
            return
    if held is None:
        check = Check("ordinary_target")
        is_flat = errors.outputs.shape[1] == 1 and not errors.weight.any()
        yield check.unread(obstacles.FLAT_LOSS) if is_flat else check.too_few("targets")
        return
    yield from (targets := list(judge_targets(held)))
    if "ordinary_target" in passed(targets):
        whole, world = held.fit, heads.recording.world
        if whole.part.is_loss:
            yield from judge_weights(whole)
        if world.has_memory and not world.lost_memories:
            yield _judge_bootstraps(whole, failed(targets))


def judge_memory(heads: Heads, acting: Sequence[Answer]) -> Iterator[Finding]:
    recording = heads.recording
    if not recording.world.has_memory:
        return
    yield judge_padding(recording)
    if recording.world.lost_memories:
        yield from unread_memory(recording)
        return
    memory = Memory(recording)
    yield memory.judge_acting(acting)
    yield from memory.judge_trained(heads.visits)


def _judge_bootstraps(fit: Fit, wrong: set[str]) -> Result:
    """An ending whose target is wrong may take no value at all."""
    heads, errors = fit.part.heads, fit.part.heads.errors
    visits = errors[errors.trained & heads.steps.real[errors.observation]]
    last, when = Step(heads, visits).last(fit.n_step), visits.time
    takes_none = last.terminated | (last.truncated & ("time_limit" in wrong))
    takes_none |= last.ends_rollout & ~last.truncated & ("rollout_end" in wrong)
    if heads.data == "replay":
        copies, answers = heads.replayed.copies, heads.replayed.answers
        layers = copies + heads.roles.critics * ("double_q" in fit.variants or not copies)
        networks = [[answer for answer in answers if answer.output.layers == one] for one in layers]
    else:
        networks = [heads.critic.answers]
        when = when if heads.critic.targets_move else visits.round_began
    reached = np.where(takes_none, -1, last.next.here)
    return Memory(heads.recording).judge_bootstraps(visits, reached, when, networks)
