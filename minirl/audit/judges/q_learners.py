"""DQN's judges, in the order in which they build on each other."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Finding, Result
from minirl.audit.judges import masks, obstacles, q_head, values
from minirl.audit.judges.bellman import read_bellman
from minirl.audit.judges.judgement import Judgement, features, unknown
from minirl.audit.judges.memory import Memory, unread_memory
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.padding import judge_padding
from minirl.audit.judges.priorities import judge_priorities
from minirl.audit.judges.q_targets import bootstrapped, judge_q_targets, td_errors
from minirl.audit.judges.real_rows import judge_real_rows
from minirl.audit.judges.replay import judge_buffer
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.table.errors import Errors, read_errors
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.roles import Roles
from minirl.rules import faults


def judge_q_learner(roles: Roles) -> Judgement:
    if {(width,) for width in roles.widths} != {roles.recording.actions.sizes}:
        return unknown(obstacles.NO_Q_VALUES)
    errors, world = read_errors(roles), roles.recording.world
    replayed = Replayed(roles, errors)
    if not replayed.target_layers and not errors[errors.trained].replays():
        return unknown(obstacles.NO_REPLAY)
    present = features(masks=world.steps.has_masks, memory=world.has_memory)
    return Judgement("dqn", list(_judge_dqn(roles, errors, replayed)), present)


def _judge_dqn(roles: Roles, errors: Errors, replayed: Replayed) -> Iterator[Finding]:
    recording, world = roles.recording, roles.recording.world
    yield from judge_optimizer(recording, replayed.layers)
    yield from judge_refresh(
        recording, replayed.layers, replayed.target_layers, faults.NO_TARGET_NETWORK
    )
    yield from q_head.judge_dueling(replayed)
    yield from q_head.judge_exploration(replayed)
    if world.steps.has_masks:
        yield masks.judge_legal_actions(recording, replayed.acting_answers[0].output.site)
        yield masks.judge_even_exploration(replayed)
    memory = Memory(recording) if world.has_memory and not world.lost_memories else None
    if world.lost_memories:
        yield from unread_memory(recording)
    if memory:
        yield memory.judge_acting(replayed.acting_answers)

    yield (detached := values.judge_detached(roles, errors))
    if detached.verdict != "pass":
        return
    yield judge_real_rows(recording, [errors])
    if world.has_memory:
        yield judge_padding(recording)
    if memory:
        yield from memory.judge_trained([errors])
    yield from values.judge_value_loss(roles, errors)
    yield from judge_buffer(replayed)
    yield (action := q_head.judge_trained_action(replayed))
    if action.verdict != "pass":
        return

    bellman = read_bellman(replayed)
    yield from (targets := list(judge_q_targets(replayed, bellman)))
    failed = {f.rule: f.diagnosis for f in targets if isinstance(f, Result) and f.verdict == "fail"}
    if faults.BROADCAST_TARGETS.name not in failed.values():
        yield from judge_priorities(replayed, td_errors(replayed, bellman))
    if memory and bellman:
        reached = bootstrapped(replayed, bellman)
        reached = np.where(world.steps.final[reached] & ("time_limit" in failed), -1, reached)
        networks = [
            [answer for answer in replayed.answers if answer.output.layers == layers]
            for layers in (replayed.target_layers, replayed.layers)
        ]
        chooses = "online" in bellman.bootstrap
        yield memory.judge_bootstraps(
            replayed.visits, reached, replayed.visits.time, networks[: 1 + chooses]
        )
