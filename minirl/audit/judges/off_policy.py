"""SAC, TD3 and DDPG: which it is, their twins, and their judges in the order they need."""

from collections.abc import Iterator

import numpy as np

from minirl.audit import papers
from minirl.audit.findings import Check, Finding, Result, Setting, failed, passed
from minirl.audit.judges import masks, obstacles, proposals
from minirl.audit.judges.critics import judge_critic, judge_memory
from minirl.audit.judges.holding import hold, policy_part, value_part
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.policy import judge_policy, judge_softmax
from minirl.audit.judges.replay import judge_buffer
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.judges.temperature import judge_temperature
from minirl.audit.judges.weights import judge_silence
from minirl.audit.table.heads import Heads
from minirl.audit.table.roles import Roles
from minirl.rules import faults


def judge_off_policy(
    roles: Roles, stated: str | None, own: type[papers.Paper] | None
) -> tuple[str, list[Finding]]:
    heads = Heads(roles, "replay")
    has_twins = max(len(roles.critics), len(heads.replayed.copies)) > 1 or stated == "td3"
    paper: type[papers.Paper] = papers.TD3 if has_twins else papers.DDPG
    if heads.policy.family:
        paper = papers.SAC if roles.critiques else papers.DiscreteSAC
    algorithm = (own and own.algorithm) or paper.algorithm
    findings = list(_judge_networks(heads, algorithm))
    if not failed(findings) & {"twins", "own_loss", "next_action"}:
        findings += _judge_losses(heads, own or paper)
    return algorithm, findings


def _judge_networks(heads: Heads, algorithm: str) -> Iterator[Finding]:
    roles, recording, replayed, policy = heads.roles, heads.recording, heads.replayed, heads.policy
    yield from judge_optimizer(recording, roles.value_layers | policy.trained_layers)
    yield from judge_buffer(replayed)
    yield from judge_memory(recording, policy.acting_answers, [heads.errors])
    if heads.steps.has_masks:
        yield masks.judge_legal_actions(recording, policy.acting_answers[0].output.site)
    if algorithm != "ddpg":
        yield _judge_twins(heads)
    if len(replayed.copies) in (0, len(roles.critics)):
        for critic, copy in _paired(heads):
            yield from judge_refresh(recording, critic, copy, faults.NO_TARGET_NETWORK)
    if not policy.family and policy.trained_layers:
        layers = policy.trained_layers, policy.target_layers
        yield from judge_refresh(recording, *layers, faults.NO_TARGET_ACTOR)
    yield _judge_own_loss(heads)
    if algorithm == "sac":
        yield judge_softmax(recording)
    if roles.critiques:
        yield from proposals.judge_proposals(heads)
    else:
        yield from (
            Check(rule).passed("the actions are discrete") for rule in proposals.ONLY_OF_A_BOX
        )


def _judge_losses(heads: Heads, paper: type[papers.Paper]) -> Iterator[Finding]:
    roles, site = heads.roles, heads.recording.site(())
    has_values = hasattr(paper, "target") or hasattr(paper, "value_loss")
    critic = hold([value_part(paper, heads)]) if has_values else None
    yield from (found := list(judge_critic(heads, critic) if has_values else ()))
    if not hasattr(paper, "policy_loss"):
        return
    if not roles.trains_policy or (roles.critiques and not heads.proposals.climbed):
        yield judge_silence(["value"], Check("loss_terms", site=site))
        return
    if roles.critiques and np.isnan(heads.proposals.line).any():
        yield Check("policy_loss").unread(obstacles.UNKNOWN_SQUASH)
        return
    updates = len(np.unique(heads.errors.time[heads.errors.twin == 0])) / len(
        np.unique(heads.scores.time)
    )
    yield Setting(
        "policy_delay",
        max(round(updates), round(updates, 1) * (updates < 0.7)),
        "critic's updates for each of the actor's",
    )
    actor = hold([policy_part(paper, heads, critic)])
    if actor is None:
        yield Check("policy_loss").too_few("rows of the policy's loss")
        return
    yield from (found := [*judge_policy(actor), *found])
    is_read = passed(found) - failed(found) >= {"policy_loss", "ordinary_target", "loss_terms"}
    if critic and is_read and "temperature" in critic.fit.numbers:
        yield from judge_temperature(critic.fit, actor.fit)


def _paired(heads: Heads) -> list[tuple[frozenset[int], frozenset[int]]]:
    """A copy starts with its critic's weights. Where that does not show, their order counts."""
    first = {a.output.layers: a.output.version for a in heads.replayed.answers[::-1]}
    critics, copies = heads.roles.critics, heads.replayed.copies or [frozenset[int]()]
    by_weights = {first.get(copy): copy for copy in copies}
    if len(by_weights) == len(critics) and all(first[critic] in by_weights for critic in critics):
        copies = [by_weights[first[critic]] for critic in critics]
    return list(zip(critics, copies, strict=False))


def _judge_twins(heads: Heads) -> Result:
    critics, copies, answers = heads.roles.critics, heads.replayed.copies, heads.replayed.answers
    check = Check(
        "twins",
        "two critics that start apart, each trained, and each with a target",
        answers[0].output.site,
    )
    if len(critics) < 2 or len(copies) not in (0, len(critics)):
        found = f"{len(critics)} trained, and {len(copies)} that are only evaluated"
        return check.failed(
            faults.LONE_CRITIC, found, f"that was so in all {len(heads.recording.updates)} updates."
        )
    first, second = (
        {a.output.version for a in answers if a.output.layers == one} for one in critics[:2]
    )
    if first & second:
        shown = (
            f"their last layers were equal in {len(first & second)} of their {len(first)} versions."
        )
        return check.failed(faults.IDENTICAL_TWINS, "the two critics have the same weights", shown)
    return check.passed()


def _judge_own_loss(heads: Heads) -> Result:
    roles, recording = heads.roles, heads.recording
    right = "the actor's loss moves only the actor, and the critics' only the critics"
    for update in recording.updates:
        moved = [
            (a, d)
            for a, d in update.derivatives
            if update.applied & a.output.layers and d.gradient.any()
        ]
        policies = [answer for answer, _ in moved if answer.kind in roles.policy_kinds]
        critics = [(a, d) for a, d in moved if a.output.layers in roles.critics]
        climbed = [
            a
            for a, d in critics
            if a.output.source or (policies and (d.gradient != 0).sum(1).max() > 1)
        ]
        check = Check("own_loss", right, update.backward.site)
        shown = "the gradient from this `backward` was still there at that network's next step."
        if climbed:
            return check.failed(
                faults.ACTOR_MOVES_CRITIC, "the actor's loss reaches a critic's optimizer", shown
            )
        here = heads.errors.observation[heads.errors.time == update.time]
        at_next = (
            np.array_equal(a.observations, heads.steps.next[here[: len(a.observations)]])
            for a in policies
        )
        is_alone = (
            policies
            and roles.critiques
            and heads.proposals.climbed
            and not any(a.output.source for a, _ in update.derivatives)
        )
        if any(at_next) or (
            is_alone and any(len(value) == 1 for value, _ in update.backward.bare.values())
        ):
            return check.failed(
                faults.OTHERS_MOVE_ACTOR, "another loss reaches the actor's optimizer", shown
            )
    return Check("own_loss", right).passed()
