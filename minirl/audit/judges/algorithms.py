"""Works out which algorithm a recording is of, and calls the judges of that one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Check, Diagnosis, Finding, Result
from minirl.audit.judges import faults, obstacles, policy, q_head, ratios, regularizers, values
from minirl.audit.judges.advantages import RIGHT_RATIO, find_swapped_actions, read_advantages
from minirl.audit.judges.bellman import read_bellman
from minirl.audit.judges.clips import judge_clip
from minirl.audit.judges.critic import Returns, judge_critic, read_returns
from minirl.audit.judges.fitting import share
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.played import Played
from minirl.audit.judges.q_targets import judge_q_targets, td_errors
from minirl.audit.judges.real_rows import judge_real_rows
from minirl.audit.judges.replay import judge_buffer, judge_priorities
from minirl.audit.judges.row_use import judge_row_use, read_kl_stop
from minirl.audit.judges.surrogate import ANOTHER, Surrogate, read_surrogate
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.recorder.records import Remark
from minirl.audit.table.critic import Critic
from minirl.audit.table.errors import Errors, read_errors
from minirl.audit.table.recording import Recording
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.roles import Roles
from minirl.audit.table.scores import Policy
from minirl.audit.table.visits import Visits

UNKNOWN = "unknown"


class Judgement(NamedTuple):
    algorithm: str
    findings: list[Finding]


def unknown(obstacle: Diagnosis) -> Judgement:
    return Judgement(UNKNOWN, [Check("algorithm").unread(obstacle)])


def judge(recording: Recording, stated: str | None = None) -> Judgement:
    """`stated` is the algorithm that the user says it is."""
    for remark in recording.all(Remark):
        if remark.topic == "obstacle":
            return unknown(Diagnosis(remark.text, remark.fix))
    roles = Roles(recording)
    if obstacle := _find_obstacle(roles):
        return unknown(obstacle)
    with np.errstate(all="ignore"):  # NaN stands for what is unknown
        found = _actor_critic(roles, stated) if roles.trains_policy else _q_learner(roles)
    if stated and found.algorithm not in (stated, UNKNOWN):
        text = f"the script trains {found.algorithm.upper()}, and not {stated.upper()}"
        return unknown(Diagnosis(text, "Leave --algorithm out, or check the script's arguments."))
    return found


def _find_obstacle(roles: Roles) -> Diagnosis | None:
    if not roles.trained:
        return obstacles.NO_HEAD
    if not roles.recording.actions.sizes and not roles.trains_policy:
        is_drawn_from = any(answer.kind in roles.draw_sources for answer in roles.trained)
        return obstacles.HANDWRITTEN_GAUSSIAN if is_drawn_from else obstacles.NO_GAUSSIAN
    trained = np.concatenate([answer.observations for answer in roles.trained])
    if share(trained >= 0) < 0.3:
        return obstacles.UNNAMED_ROWS
    steps = roles.recording.steps
    here = np.unique(trained[steps.real[trained] & ~steps.ended[trained]])
    repeated = (steps.action[steps.next[here]] == steps.action[here]).all(1)
    if share(repeated) > 0.9 and share(np.isin(steps.next[here], trained)) < 0.3:
        return obstacles.SKIPPED_FRAMES
    return None


def _replays(visits: Visits) -> bool:
    """Whether steps come back in later rounds."""
    named = visits[visits.observation >= 0]
    _, first, step = np.unique(named.observation, return_index=True, return_inverse=True)
    return share(named.round > named.round[first][step]) > 0.1


def _q_learner(roles: Roles) -> Judgement:
    if {(width,) for width in roles.widths} != {roles.recording.actions.sizes}:
        return unknown(obstacles.NO_Q_VALUES)
    errors = read_errors(roles)
    replayed = Replayed(roles, errors)
    if not replayed.target_layers and not _replays(errors[errors.trained]):
        return unknown(obstacles.NO_REPLAY)
    return Judgement("dqn", list(_judge_dqn(roles, errors, replayed)))


def _judge_dqn(roles: Roles, errors: Errors, replayed: Replayed) -> Iterator[Finding]:
    yield from judge_optimizer(roles.recording, replayed.layers)
    yield from judge_refresh(replayed)
    yield from q_head.judge_dueling(replayed)
    yield from q_head.judge_exploration(replayed)
    yield (detached := values.judge_detached(roles, errors))
    if detached.verdict != "pass":
        return
    yield judge_real_rows(roles.recording, [errors])
    yield from values.judge_value_loss(roles, errors)
    yield from judge_buffer(replayed)
    yield (action := q_head.judge_trained_action(replayed))
    if action.verdict != "pass":
        return
    bellman = read_bellman(replayed)
    yield from (targets := list(judge_q_targets(replayed, bellman)))
    if faults.BROADCAST_TARGETS.name not in [f.diagnosis for f in targets if isinstance(f, Result)]:
        yield from judge_priorities(replayed, td_errors(replayed, bellman))


def _actor_critic(roles: Roles, stated: str | None) -> Judgement:
    acting = Policy(roles)
    scores = acting.scores()
    if scores is None:
        return unknown(obstacles.DISTRIBUTIONAL)
    if roles.widths - {1}:
        return unknown(obstacles.POLICY_AND_Q)
    if not roles.values():
        return unknown(obstacles.NO_CRITIC)
    if np.isnan(scores.parameters).any(1).all():
        return unknown(obstacles.HANDWRITTEN_GAUSSIAN)
    played = Played(acting, scores)
    if len(played.scores) < 20:
        too_few = Check("algorithm").too_few("steps that the policy both played and learned from")
        return unknown(obstacles.OFF_POLICY) if _replays(scores) else Judgement(UNKNOWN, [too_few])
    surrogate = read_surrogate(played)
    has_ratio = surrogate.power != 0 and surrogate.is_read
    if _replays(scores) and not has_ratio and not stated:
        return unknown(obstacles.OFF_POLICY)
    has_epochs = played.scores.earlier_in_round().mean() > 0.25
    is_ppo = has_ratio or stated == "ppo" or (has_epochs and stated != "a2c")
    findings = list(_judge_actor_critic(roles, played, surrogate, is_ppo))
    return Judgement("ppo" if is_ppo else "a2c", findings)


def _judge_actor_critic(
    roles: Roles, played: Played, surrogate: Surrogate, is_ppo: bool
) -> Iterator[Finding]:
    trained = {layer for answer in roles.trained for layer in answer.output.layers}
    yield from judge_optimizer(
        roles.recording, (played.policy.layers & trained) | roles.value_layers
    )
    yield policy.judge_softmax(roles.recording)
    yield from judge_row_use(played)
    if is_ppo:
        yield read_kl_stop(played)
        yield ratios.judge_first_ratio(played)
    if roles.value is None:
        return
    errors = read_errors(roles)
    yield (detached := values.judge_detached(roles, errors))
    if detached.verdict != "pass":
        return
    yield judge_real_rows(roles.recording, [errors, played.all])
    yield from values.judge_value_loss(roles, errors)
    critic = Critic(roles, errors)
    returns = read_returns(critic)
    yield from judge_critic(critic, returns)
    if is_ppo:
        yield from values.judge_value_clipping(critic)
    yield from _judge_policy_loss(played, surrogate, critic, returns, is_ppo)


def _judge_policy_loss(
    played: Played, surrogate: Surrogate, critic: Critic, returns: Returns | None, is_ppo: bool
) -> Iterator[Finding]:
    swapped = find_swapped_actions(played, surrogate, critic)
    if swapped is not None:
        other = np.where(swapped[:, None], 1 - surrogate.actions, surrogate.actions)
        surrogate = replace(surrogate, scored=ANOTHER, actions=other)
    yield policy.judge_action(played, surrogate)
    if not surrogate.is_read or swapped is not None:
        return
    advantages = read_advantages(played, surrogate, critic, returns)
    if not advantages.is_read:
        yield policy.judge_unread_advantages(played, surrogate, advantages)
        return
    yield from policy.judge_advantages(played, surrogate, advantages, returns)
    weights = policy.row_weights(played, advantages)
    yield from regularizers.judge_entropy(played, surrogate, weights)
    yield from regularizers.read_value_weight(played, critic.errors, weights)
    if is_ppo:
        yield ratios.judge_ratio(played, surrogate, advantages)
        yield from regularizers.judge_kl_penalty(played, surrogate, weights)
        if surrogate.power == 1 and advantages.ratio_formula == RIGHT_RATIO:
            yield from judge_clip(played, surrogate, advantages)
