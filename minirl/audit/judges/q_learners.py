"""DQN, C51, QR-DQN and PQN: which it is, and their judges."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from minirl.audit import papers
from minirl.audit.engine.fit import evaluate
from minirl.audit.findings import Finding, Setting, passed
from minirl.audit.judges import masks, q_head
from minirl.audit.judges.critics import judge_critic, judge_memory
from minirl.audit.judges.holding import Held, hold, value_part
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.priorities import judge_loss_weights, judge_priorities
from minirl.audit.judges.replay import judge_buffer
from minirl.audit.judges.row_use import judge_row_use
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.table.heads import Heads
from minirl.audit.table.roles import Roles
from minirl.rules import faults


def judge_q_learner(
    roles: Roles, stated: str | None, own: type[papers.Paper] | None
) -> tuple[str, list[Finding]]:
    heads, paper = Heads(roles, "replay"), papers.DQN
    if roles.width > roles.choices:
        paper = papers.C51 if roles.is_categorical else papers.QRDQN
    elif (
        stated != "dqn"
        and not heads.replayed.copies
        and not heads.errors[heads.errors.trained].replays()
    ):
        paper = papers.PQN
    heads = heads if (data := (own and own.data) or paper.data) == "replay" else Heads(roles, data)
    return (own and own.algorithm) or paper.algorithm, list(
        _judge(heads, hold([value_part(own or paper, heads)]))
    )


def _judge(heads: Heads, held: Held | None) -> Iterator[Finding]:
    recording, replayed = heads.recording, heads.replayed
    yield from judge_optimizer(recording, replayed.layers)
    yield from q_head.judge_dueling(replayed)
    yield from q_head.judge_exploration(replayed)
    if heads.steps.has_masks:
        yield masks.judge_legal_actions(recording, replayed.acting_answers[0].output.site)
        yield masks.judge_even_exploration(replayed)
    yield from judge_memory(recording, replayed.acting_answers, [heads.errors])
    yield from (found := list(judge_critic(heads, held)))
    if heads.data != "replay":
        yield from judge_row_use(recording, heads.errors)
        return
    copy = next(iter(replayed.copies), ())
    yield from judge_refresh(recording, replayed.layers, copy, faults.NO_TARGET_NETWORK)
    yield from judge_buffer(replayed)
    if (atoms := heads.errors.outputs.shape[1]) > 1:
        yield Setting("atoms" if heads.roles.is_categorical else "quantiles", atoms)
    is_right = "ordinary_target" in passed(found)
    is_broadcast = any(
        getattr(one, "diagnosis", "") == faults.BROADCAST_TARGETS.name for one in found
    )
    if held and is_right and (atoms == 1 or heads.roles.is_categorical):
        yield from _judge_priorities(held)
    elif held and atoms == 1 and "scored_action" in passed(found) and not is_broadcast:
        visits = replayed.visits
        yield from judge_priorities(replayed, visits.target - visits.value, visits.weight)


def _judge_priorities(held: Held) -> Iterator[Finding]:
    """A Huber loss hides some targets, and the paper gives them."""
    whole, replayed = held.fit, held.fit.part.heads.replayed
    visits = replayed.visits
    fit = evaluate(replace(whole.part, visits=visits), whole.variants, whole.numbers)
    if fit.part.is_loss:
        loss, *_ = fit.model.terms(fit.numbers).values()
        return judge_loss_weights(replayed, loss.detach().numpy(), fit.solution.coefficients[:, 0])
    targets = np.where(np.isnan(visits.target), fit.terms[0, :, 0, 0], visits.target)
    return judge_priorities(replayed, targets - visits.value, visits.weight)
