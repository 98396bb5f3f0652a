"""DQN, C51, QR-DQN and PQN: which it is, and their judges."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from minirl.audit.engine.fit import Fit, evaluate
from minirl.audit.findings import Finding, Judgement, Setting, passed
from minirl.audit.judges import masks, q_head
from minirl.audit.judges.critics import judge_critic, judge_memory
from minirl.audit.judges.holding import Claim, Held, hold, value_parts
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.priorities import judge_loss_weights, judge_priorities
from minirl.audit.judges.replay import judge_buffer, judge_even_draws
from minirl.audit.judges.row_use import judge_row_use
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.papers import C51, DQN, PQN, QRDQN, Paper
from minirl.audit.table.heads import Heads
from minirl.audit.table.roles import Roles
from minirl.rules import faults


def judge_q_learner(roles: Roles, claim: Claim) -> Judgement:
    heads = Heads(roles, "replay")
    replays = heads.replayed.copies or heads.errors[heads.errors.trained].replays()
    nearest: type[Paper] = DQN if replays or claim.algorithm == "dqn" else PQN
    if roles.width > roles.choices:
        nearest = C51 if roles.is_categorical else QRDQN
    paper = claim.paper or nearest
    if (data := paper.data or nearest.data) != heads.data:
        heads = Heads(roles, data)
    findings = _judge(heads, hold(value_parts(paper, heads)))
    return Judgement(paper.algorithm or nearest.algorithm, list(findings))


def _judge(heads: Heads, held: Held | None) -> Iterator[Finding]:
    recording, replayed = heads.recording, heads.replayed
    yield from judge_optimizer(recording, replayed.layers)
    yield from q_head.judge_dueling(replayed)
    yield from q_head.judge_exploration(replayed)
    if heads.steps.has_masks:
        yield masks.judge_legal_actions(recording, replayed.acting_answers[0].output.site)
        yield masks.judge_even_exploration(replayed)
    yield from judge_memory(heads, replayed.acting_answers)
    yield from (found := list(judge_critic(heads, held)))
    if heads.data != "replay":
        yield from judge_row_use(recording, heads.errors)
        return
    copy = next(iter(replayed.copies), ())
    yield from judge_refresh(recording, replayed.layers, copy, faults.NO_TARGET_NETWORK)
    yield from judge_buffer(replayed)
    if (atoms := heads.errors.outputs.shape[1]) > 1:
        yield Setting("atoms" if heads.roles.is_categorical else "quantiles", atoms)
    is_broadcast = any(faults.BROADCAST_TARGETS.name in getattr(f, "faults", ()) for f in found)
    if recording.world.recurs:
        yield from judge_even_draws(replayed)
    elif held and "scored_action" in passed(found) and not is_broadcast:
        yield from _judge_priorities(held.fit, "ordinary_target" in passed(found))


def _judge_priorities(fit: Fit, is_right: bool) -> Iterator[Finding]:
    replayed, visits = fit.part.heads.replayed, fit.part.heads.replayed.visits
    if fit.part.is_loss and not (is_right and replayed.roles.is_categorical):
        return
    fit = evaluate(replace(fit.part, visits=visits), fit.variants, fit.numbers)
    if fit.part.is_loss:
        losses = sum(term.detach().numpy() for term in fit.model.terms(fit.numbers).values())
        yield from judge_loss_weights(replayed, np.asarray(losses), fit.solution.coefficients[:, 0])
    else:  # a Huber loss hides some targets, and the paper gives them
        targets = np.where(np.isnan(visits.target) & is_right, fit.predicted[:, 0], visits.target)
        yield from judge_priorities(replayed, targets - visits.value, visits.weight)
