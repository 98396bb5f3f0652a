"""Hands each learner to the judges of its kind of algorithm, and puts their findings together."""

from collections.abc import Sequence

import numpy as np

from minirl.audit.findings import Finding, Result
from minirl.audit.judges import learners, obstacles
from minirl.audit.judges.actor_critics import judge_actor_critic
from minirl.audit.judges.fitting import share
from minirl.audit.judges.judgement import UNKNOWN, Judgement, unknown
from minirl.audit.judges.q_learners import judge_q_learner
from minirl.audit.recorder.records import Remark
from minirl.audit.table.recording import Recording
from minirl.audit.table.roles import Roles
from minirl.audit.table.world import World
from minirl.rules import Fault

SEVERITY = {"pass": 0, "unread": 1, "fail": 2}


def judge(world: World, stated: str | None = None) -> Judgement:
    """`stated` is the algorithm that the user says it is."""
    for *_, remark in world.entries(Remark):
        if remark.topic == "obstacle":
            return unknown(Fault(remark.text, remark.fix))
    with np.errstate(all="ignore"):  # NaN stands for what is unknown
        roles = [Roles(Recording(world, learner)) for learner in world.learners]
        found = _worst([_judge_learner(one, stated) for one in roles])
        if found.algorithm != UNKNOWN and learners.are_one_group(roles):
            findings = [*found.findings, *learners.judge_learners(roles)]
            found = Judgement(found.algorithm, findings, found.features | {"learners"})
    if stated and found.algorithm not in (stated, UNKNOWN):
        text = f"the script trains {found.algorithm.upper()}, and not {stated.upper()}"
        return unknown(Fault(text, "Leave --algorithm out, or check the script's arguments."))
    return found


def _judge_learner(roles: Roles, stated: str | None) -> Judgement:
    if obstacle := _find_obstacle(roles):
        return unknown(obstacle)
    return judge_actor_critic(roles, stated) if roles.trains_policy else judge_q_learner(roles)


def _worst(judgements: Sequence[Judgement]) -> Judgement:
    """Each rule as the worst learner keeps it, and each setting as the first has it."""
    first = judgements[0]
    findings: dict[tuple[type, str], Finding] = {}
    for judgement in judgements:
        if judgement.algorithm == UNKNOWN:
            return judgement
        if judgement.algorithm != first.algorithm:
            return unknown(obstacles.UNLIKE_LEARNERS)
        for finding in judgement.findings:
            key = type(finding), finding.name
            findings[key] = max(findings.get(key, finding), finding, key=_severity)
    return first._replace(findings=list(findings.values()))


def _severity(finding: Finding) -> int:
    return SEVERITY[finding.verdict] if isinstance(finding, Result) else 0


def _find_obstacle(roles: Roles) -> Fault | None:
    if not roles.trained:
        return obstacles.NO_HEAD
    if not roles.recording.actions.sizes and not roles.trains_policy:
        is_drawn_from = any(answer.kind in roles.draw_sources for answer in roles.trained)
        return obstacles.HANDWRITTEN_GAUSSIAN if is_drawn_from else obstacles.NO_GAUSSIAN
    trained = np.concatenate([answer.observations[~answer.padding] for answer in roles.trained])
    if share(trained >= 0) < 0.3:
        return obstacles.UNNAMED_ROWS
    steps = roles.recording.steps
    here = np.unique(trained[steps.real[trained] & ~steps.ended[trained]])
    repeated = (steps.action[steps.next[here]] == steps.action[here]).all(1)
    if share(repeated) > 0.9 and share(np.isin(steps.next[here], trained)) < 0.3:
        return obstacles.SKIPPED_FRAMES
    return None
