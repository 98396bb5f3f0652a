"""Hands each learner to the judges of its kind of algorithm, and puts their findings together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minirl.audit.engine.model import PaperError
from minirl.audit.findings import UNKNOWN, Check, Finding, Judgement, Result, Setting, failed
from minirl.audit.judges import learners, obstacles
from minirl.audit.judges.actor_critics import judge_actor_critic
from minirl.audit.judges.holding import Claim
from minirl.audit.judges.lines import point_at_line
from minirl.audit.judges.networks import find_softmax_of_values, judge_networks
from minirl.audit.judges.off_policy import judge_off_policy
from minirl.audit.judges.own_paper import mistake, own_functions
from minirl.audit.judges.progress import judge_episodes
from minirl.audit.judges.q_learners import judge_q_learner
from minirl.audit.judges.real_rows import find_stuck_observation
from minirl.audit.judges.weights import judge_silence
from minirl.audit.recorder.records import Remark
from minirl.audit.table.heads import Heads
from minirl.audit.table.recording import Recording
from minirl.audit.table.roles import Roles
from minirl.audit.table.statistics import share
from minirl.audit.table.world import World
from minirl.rules import Fault, faults
from minirl.rules.catalogue import group

SEVERITY = {"pass": 0, "unread": 1, "fail": 2}


def judge(world: World, stated: str | None = None, paper: Any = None) -> Judgement:
    """`stated` is the algorithm that the user says it is, and `paper` one of the user's own."""
    for *_, remark in world.entries(Remark):
        if remark.topic == "obstacle":
            return _unknown(Fault(remark.text, remark.fix))
    found = _judge_world(world, stated, paper)
    if "limit" not in world.remarks or not found.names(faults.TRUNCATION_AS_TERMINATION):
        return found
    # A script that counts its own steps rightly takes a short episode for a terminated one.
    limit = world.remarks["limit"].text
    counting = _judge_world(World(world.in_order, world.finished, int(limit)), stated, paper)
    if (
        failed(counting.findings)
        & {"time_limit", "gae", "vtrace_advantage"}
        & failed(found.findings)
    ):
        return found
    return counting._replace(findings=[_at_limit(one, limit) for one in counting.findings])


def _at_limit(finding: Finding, limit: str) -> Finding:
    if finding.name != "time_limit" or not finding.wants_more:
        return finding
    obstacle = obstacles.COUNTED_LIMIT._replace(name=obstacles.COUNTED_LIMIT.name.format(limit))
    return replace(Check("time_limit").unread(obstacle), wants_more=True, wants_whole_episodes=True)


def _judge_world(world: World, stated: str | None, paper: Any) -> Judgement:
    with np.errstate(all="ignore"):  # NaN stands for what is unknown
        roles = [Roles(Recording(world, learner)) for learner in world.learners]
        try:
            found = _worst([_judge_learner(one, stated, paper) for one in roles])
        except PaperError as error:
            if paper is None:
                raise
            own = ", ".join(f"`{name}`" for name in own_functions(paper))
            hint = "" if error.__cause__ else f". Check the shapes in {own}"
            raise mistake(paper.__module__, f"{error}{hint}", error.__cause__) from None
        if found.algorithm != UNKNOWN and learners.are_one_group(roles):
            findings = [*found.findings, *learners.judge_learners(roles)]
            found = Judgement(found.algorithm, findings, found.features | {"learners"})
    if stated and found.algorithm not in (stated, UNKNOWN):
        text = f"the script trains {found.algorithm.upper()}, and not {stated.upper()}"
        return _unknown(Fault(text, "Leave --algorithm out, or check the script's arguments."))
    return found


def _unknown(obstacle: Fault) -> Judgement:
    return Judgement(UNKNOWN, [Check("algorithm").unread(obstacle)])


def _judge_learner(roles: Roles, stated: str | None, paper: Any) -> Judgement:
    if stop := _find_obstacle(roles):
        found = Check("algorithm").unread(stop) if isinstance(stop, Fault) else stop
        return Judgement(UNKNOWN, [found])
    world, has_masks = roles.recording.world, roles.recording.steps.has_masks
    judge_kind, trains, family = judge_q_learner, "Q-values and no policy", "Q_LEARNERS"
    if roles.has_twins:
        judge_kind, trains, family = judge_off_policy, "a policy by its critic", "CLIMBERS"
    elif roles.trains_policy:
        judge_kind, trains, family = (
            judge_actor_critic,
            "a distribution over actions",
            "POLICY_GRADIENTS",
        )
    lacks_head = hasattr(paper, "policy_loss") and judge_kind is judge_q_learner
    if paper and (lacks_head or paper.algorithm not in ("", *group(family))):
        text = f"the script trains {trains}, and {paper.__name__} is a paper of another kind"
        return _unknown(Fault(text, obstacles.OTHER_KIND))
    if judge_kind is judge_actor_critic and len(Heads(roles, "rollouts").played) < 20:
        what = "steps that the policy both played and learned from"
        return Judgement(UNKNOWN, [Check("algorithm").too_few(what)])
    algorithm, findings, _ = judge_kind(roles, Claim(stated, paper))
    findings += [*judge_networks(roles), judge_episodes(roles.recording)]
    findings = [point_at_line(roles, finding) for finding in findings]
    findings += [Setting("paper", paper.__name__, "that it was held against")] if paper else []
    has_masks |= any(finding.name == "loss_mask" for finding in findings)
    present = dict(masks=has_masks, memory=world.has_memory, own_paper=paper is not None)
    return Judgement(algorithm, findings, frozenset(name for name in present if present[name]))


def _worst(judgements: Sequence[Judgement]) -> Judgement:
    """Each rule at its worst, in any learner or loss, and each setting as it was first read."""
    first = judgements[0]
    findings: dict[tuple[type, str], Finding] = {}
    for judgement in judgements:
        if judgement.algorithm == UNKNOWN:
            return judgement
        if judgement.algorithm != first.algorithm:
            return _unknown(obstacles.UNLIKE_LEARNERS)
        for finding in judgement.findings:
            key = type(finding), finding.name
            findings[key] = max(findings.get(key, finding), finding, key=_severity)
    return first._replace(findings=list(findings.values()))


def _severity(finding: Finding) -> int:
    return SEVERITY[finding.verdict] if isinstance(finding, Result) else 0


def _find_obstacle(roles: Roles) -> Fault | Result | None:
    """What keeps the script from being read, or a failure that leaves nothing to read."""
    if not roles.trained:
        return obstacles.NO_HEAD
    trained = np.concatenate([answer.observations[~answer.padding] for answer in roles.trained])
    world = roles.recording.world
    if world.recurs and not world.looks.are_all_known:
        return Check("algorithm").too_few("greedy actions to tell the observations apart")
    needs_steps = roles.trains_policy or world.has_memory  # and not only their looks
    if needs_steps and not all(answer.is_certain for answer in roles.trained):
        return obstacles.RECURRING_STEPS
    if share(trained >= 0) < 0.3:
        return obstacles.UNNAMED_ROWS
    if stuck := find_stuck_observation(roles.recording, trained):
        return stuck
    if roles.trains_policy and (bounded := find_softmax_of_values(roles)):
        return bounded
    pairs = (pair for update in roles.recording.updates for pair in update.derivatives)
    own = (d for a, d in pairs if a.kind not in roles.policy_sources and not a.output.source)
    if roles.value and not any(derivative.gradient.any() for derivative in own):
        return judge_silence(["value_loss"], Check("loss_terms", site=roles.recording.site(())))
    steps = roles.recording.steps
    here = np.unique(trained[steps.real[trained] & ~steps.ended[trained]])
    repeated = (steps.action[steps.next[here]] == steps.action[here]).all(1)
    if share(repeated) > 0.9 and share(np.isin(steps.next[here], trained)) < 0.3:
        return obstacles.SKIPPED_FRAMES
    has_q_values = (
        roles.recording.actions.sizes == (roles.choices,) and roles.width % roles.choices == 0
    )
    if roles.critiques:
        return None if roles.value and roles.policies else obstacles.NO_PAPER
    if not roles.trains_policy:
        return None if has_q_values else obstacles.NO_PAPER
    scores = Heads(roles, "rollouts").policy.scores()
    if scores is None or roles.width not in (1, roles.choices):
        return obstacles.NO_PAPER
    return obstacles.HANDWRITTEN_GAUSSIAN if np.isnan(scores.outputs).any(1).all() else None
