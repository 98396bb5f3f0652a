"""SAC, TD3 and DDPG: which it is, their twins, and their judges in the order they need."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from minirl.audit.findings import Check, Finding, Judgement, Result, Setting, failed, passed
from minirl.audit.judges import masks, obstacles, proposals
from minirl.audit.judges.critics import judge_critic, judge_memory
from minirl.audit.judges.holding import Claim, hold, policy_part, value_parts
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.policy import judge_policy, judge_softmax
from minirl.audit.judges.replay import judge_buffer
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.judges.temperature import judge_temperature
from minirl.audit.judges.weights import judge_silence
from minirl.audit.papers import DDPG, SAC, TD3, DiscreteSAC, Paper
from minirl.audit.table.heads import Heads
from minirl.audit.table.roles import Roles
from minirl.rules import faults


def judge_off_policy(roles: Roles, claim: Claim) -> Judgement:
    heads = Heads(roles, "replay")
    has_twins = max(len(roles.critics), len(heads.replayed.copies)) > 1 or claim.algorithm == "td3"
    nearest: type[Paper] = TD3 if has_twins or _asks_twice(heads) else DDPG
    if heads.policy.family:
        nearest = SAC if roles.critiques else DiscreteSAC
    paper = claim.paper or nearest
    findings = list(_judge_networks(heads, paper.algorithm or nearest.algorithm))
    if "own_loss" in passed(findings) and not failed(findings) & {"twins", "next_action"}:
        findings += _judge_losses(heads, paper)
    return Judgement(paper.algorithm or nearest.algorithm, findings)


def _judge_networks(heads: Heads, algorithm: str) -> Iterator[Finding]:
    roles, recording, replayed, policy = heads.roles, heads.recording, heads.replayed, heads.policy
    yield from (found := [*judge_optimizer(recording, roles.value_layers | policy.trained_layers)])
    is_lost = any(getattr(one, "diagnosis", "") == obstacles.PUPPETS_NAN.name for one in found)
    if "parameters_move" in failed(found) or is_lost:  # it then passes for a target network
        return
    yield from judge_buffer(replayed)
    yield from judge_memory(heads, policy.acting_answers)
    if heads.steps.has_masks:
        yield masks.judge_legal_actions(recording, policy.acting_answers[0].output.site)
    if algorithm != "ddpg":
        yield _judge_twins(heads)
    if len(replayed.copies) in (0, len(roles.critics)):
        for critic, copy in _paired(heads):
            yield from judge_refresh(recording, critic, copy, faults.NO_TARGET_NETWORK)
    if not policy.family and policy.trained_layers:
        yield Setting("target_actor", bool(policy.target_layers))  # DrQ-v2 has none
    if not policy.family and policy.trained_layers and policy.target_layers:
        layers = policy.trained_layers, policy.target_layers
        yield from judge_refresh(recording, *layers, faults.NO_TARGET_NETWORK)
    yield _judge_own_loss(heads)
    if algorithm == "sac":
        yield judge_softmax(recording)
    if roles.critiques:
        yield from proposals.judge_proposals(heads)
    else:
        for rule in proposals.ONLY_OF_A_BOX:
            yield Check(rule).passed("the actions are discrete")


def _judge_losses(heads: Heads, paper: type[Paper]) -> Iterator[Finding]:
    roles, actor, found = heads.roles, None, list[Finding]()
    if not roles.trains_policy or (roles.critiques and not heads.proposals.climbed):
        yield judge_silence(["value"], Check("loss_terms", site=heads.recording.site(())))
    elif roles.critiques and np.isnan(heads.proposals.line).any():
        yield Check("policy_loss").unread(obstacles.UNKNOWN_SQUASH)
    elif hasattr(paper, "policy_loss"):
        found += judge_policy(actor := hold([policy_part(paper, heads)]))
        times = heads.errors.time[heads.errors.twin == 0], heads.scores.time
        delay = len(np.unique(times[0])) / len(np.unique(times[1]))
        note = "updates of a critic for each of the actor"
        yield Setting("policy_delay", round(delay) if delay > 0.7 else round(delay, 1), note)
    # The actor's loss has fewer unknowns, so it is the better place to find the form of log p.
    critic = hold(value_parts(paper, heads), actor if actor and actor.fit.is_clean else None)
    yield from (found := [*found, *judge_critic(heads, critic)])
    is_read = passed(found) - failed(found) >= {"policy_loss", "ordinary_target", "loss_terms"}
    if actor and critic and is_read and "temperature" in critic.fit.numbers:
        yield from judge_temperature(critic.fit, actor.fit)


def _asks_twice(heads: Heads) -> bool:
    """As a script does whose twins are one network."""
    asked = [a for a in heads.roles.critiques if a.output.layers in heads.replayed.copies]
    repeats = [np.array_equal(*two) for two in pairwise(np.array(a.output.action) for a in asked)]
    return sum(repeats) > len(repeats) / 3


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
    right = "two critics that start apart, each trained, and each with a target"
    check = Check("twins", right, answers[0].output.site)
    if len(critics) < 2 or len(copies) not in (0, len(critics)):
        found = f"{len(critics)} trained, and {len(copies)} that are only evaluated"
        shown = f"that was so in all {len(heads.recording.updates)} updates."
        return check.failed(faults.LONE_CRITIC, found, shown)
    first, second, *_ = ({a.output.version for a in answers if a.kind[0] == one} for one in critics)
    if same := first & second:
        shown = f"their last layers were equal in {len(same)} of their {len(first)} versions."
        return check.failed(faults.IDENTICAL_TWINS, "the two critics have the same weights", shown)
    return check.passed()


def _judge_own_loss(heads: Heads) -> Result:
    roles, errors = heads.roles, heads.errors
    critiques = {answer.output.number for answer in roles.critiques}
    right = "the actor's loss moves only the actor, and the critics' only the critics"
    shown = "the gradient from this `backward` was still there at that network's next step."
    for update in heads.recording.updates:
        check = Check("own_loss", right, update.backward.site)
        moved = [pair for pair in update.derivatives if update.applied & pair[0].output.layers]
        policies = [a for a, d in moved if a.kind in roles.policy_kinds and d.gradient.any()]
        for answer, derivative in (pair for pair in moved if pair[0].kind[0] in roles.critics):
            # The actor's loss asks about its own action, or about all Discrete ones.
            actions = np.count_nonzero(derivative.gradient, axis=1).max()
            if actions > (0 if answer.output.source else 1) and (policies or roles.critiques):
                found = "the actor's loss reaches a critic's optimizer"
                return check.failed(faults.ACTOR_MOVES_CRITIC, found, shown)
        ahead = heads.steps.next[
            errors.observation[(errors.time == update.time) & (errors.twin == 0)]
        ]
        in_target = any(np.array_equal(answer.observations, ahead) for answer in policies)
        has_temperature = any(len(value) == 1 for value, _ in update.backward.bare.values())
        in_loss = {derivative.output for derivative in update.backward.derivatives}
        has_critic = not roles.critiques or not in_loss.isdisjoint(critiques)
        if in_target or (policies and has_temperature and not has_critic):
            found = "another loss reaches the actor's optimizer"
            return check.failed(faults.OTHERS_MOVE_ACTOR, found, shown)
    return Check("own_loss", right).passed()
