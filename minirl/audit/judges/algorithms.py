"""Works out which algorithm a recording is of, and calls the judges of that one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minirl.audit.findings import Finding, Result, passed, too_few, unread
from minirl.audit.judges import policy, q_head, ratios, regularizers, replay, rows, values
from minirl.audit.judges.advantages import (
    ENOUGH,
    RIGHT_RATIO,
    find_swapped_actions,
    read_advantages,
)
from minirl.audit.judges.critic import judge_critic, read_returns
from minirl.audit.judges.fitting import share
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.q_targets import Bellman, judge_q_targets, read_bellman, td_errors
from minirl.audit.judges.surrogate import ANOTHER, Played, Surrogate, read_surrogate
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.judges.targets import BROADCAST
from minirl.audit.recorder.records import Remark
from minirl.audit.table import Array
from minirl.audit.table.critic import Critic
from minirl.audit.table.errors import read_errors
from minirl.audit.table.recording import Recording
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.roles import Roles
from minirl.audit.table.scores import Policy
from minirl.audit.table.steps import Steps
from minirl.audit.table.visits import Visits

UNKNOWN = "unknown"
TRY_THE_SUITE = (
    "The audit reads PPO, A2C and DQN. For others, `minirl check` has an adapter protocol."
)


class Judgement(NamedTuple):
    algorithm: str
    findings: list[Finding]


def judge(recording: Recording, stated: str | None = None) -> Judgement:
    """`stated` is the algorithm that the user says it is."""
    for remark in recording.all(Remark):
        if remark.topic == "obstacle":
            obstacle, _, fix = remark.text.rpartition(". ")
            return _unknown(obstacle, f"{fix}.")
    roles = Roles(recording)
    trained = [answer for update in recording.updates for answer, _ in update.slopes]
    if not trained:
        return _unknown(
            "no loss was seen to come from a network's last linear layer",
            "Networks must be made of torch's layers, and must run in the script's main thread.",
        )
    if not recording.actions.sizes and not roles.trains_policy:
        return _unknown(
            "it trains no Gaussian policy by its log-probabilities. It may train through its "
            "critic, as SAC, TD3 and DDPG do, or have another distribution"
        )
    if share(np.concatenate([answer.observations for answer in trained]) >= 0) < 0.3:
        return _unknown(
            "the rows that the network learns from could not be matched to the env's observations",
            "Switch off frame skipping, and whatever changes an observation's numbers other than by "
            "a scale and a shift.",
        )
    if _skips_frames(recording.steps, np.concatenate([answer.observations for answer in trained])):
        return _unknown(
            "a wrapper repeats each action, so the trainer's steps are not the env's",
            "Run the script without frame skipping.",
        )
    with np.errstate(all="ignore"):  # NaN stands for what is unknown
        found = _actor_critic(roles, stated) if roles.trains_policy else _q_learner(roles)
    if stated and found.algorithm not in (stated, UNKNOWN):
        obstacle = f"the script trains {found.algorithm.upper()}, and not {stated.upper()}"
        return _unknown(obstacle, "Leave --algorithm out, or check the script's arguments.")
    return found


def _unknown(why: str, fix: str = TRY_THE_SUITE) -> Judgement:
    return Judgement(UNKNOWN, [unread("algorithm", why, fix)])


def _skips_frames(steps: Steps, trained: Array) -> bool:
    here = np.unique(trained[steps.real[trained] & ~steps.ended[trained]])
    repeated = (steps.action[steps.next[here]] == steps.action[here]).all(1)
    return share(repeated) > 0.9 and share(np.isin(steps.next[here], trained)) < 0.3


def _replays(visits: Visits) -> bool:
    """Whether steps come back in later rounds."""
    named = visits[visits.observation >= 0]
    first = np.unique(named.observation, return_index=True, return_inverse=True)
    return share(named.round > named.round[first[1]][first[2]]) > 0.1


def _q_learner(roles: Roles) -> Judgement:
    recording = roles.recording
    if (
        roles.value is None
        or recording.actions.sizes != (roles.value.width,)
        or len(roles.widths) > 1
    ):
        return _unknown(
            "it trains neither a Categorical or Gaussian policy by `backward`, nor one Q-value for "
            "each Discrete action"
        )
    errors = read_errors(recording, roles.value)
    replayed = Replayed(roles, errors)
    if not replayed.target_layers and not _replays(errors[errors.trained]):
        return _unknown("it learns Q-values with neither a replay buffer nor a target network")

    def findings() -> Iterator[Finding]:
        yield from judge_optimizer(recording, replayed.layers)
        yield from judge_refresh(replayed)
        yield from q_head.judge_dueling(replayed)
        yield from q_head.judge_exploration(replayed)
        yield (detached := values.judge_detached(roles, errors))
        if detached.verdict != "pass":
            return
        yield rows.judge_real_rows(recording, [errors])
        yield from values.judge_value_loss(roles, errors)
        yield from replay.judge_buffer(replayed)
        yield (action := q_head.judge_trained_action(replayed))
        if action.verdict == "pass":
            bellman = read_bellman(replayed)
            yield from (targets := list(judge_q_targets(replayed, bellman)))
            if not any(isinstance(f, Result) and f.diagnosis == BROADCAST for f in targets):
                yield from replay.judge_priorities(
                    replayed, td_errors(replayed, bellman or Bellman())
                )

    return Judgement("dqn", list(findings()))


def _actor_critic(roles: Roles, stated: str | None) -> Judgement:
    acting = Policy(roles)
    scores = acting.scores()
    if scores is None:
        return _unknown(
            "its softmax is not over the env's actions, as a distributional DQN's is not"
        )
    if roles.widths - {1}:
        return _unknown("it trains a policy beside Q-values, as discrete SAC and ACER do")
    if not roles.values():
        return _unknown("it trains a policy without a critic, as REINFORCE does")
    played = Played(acting, scores)
    if _replays(scores) and (not len(played.scores) or (len({a.kind for a in roles.values()}) > 2)):
        return _unknown("it trains a policy on replayed steps with several critics, as SAC does")
    if len(played.scores) < 20:
        return Judgement(
            UNKNOWN, [too_few("algorithm", "steps that the policy both played and learned from")]
        )
    surrogate = read_surrogate(played)
    has_ratio = surrogate.power != 0 and share(surrogate.fits) >= ENOUGH
    if _replays(scores) and not has_ratio and not stated:
        return _unknown("it trains a policy on replayed steps without a ratio, as SAC and AWR do")
    reuses = scores[scores.observation >= 0].earlier_in_round().mean() > 0.25
    name = "ppo" if has_ratio or reuses or stated == "ppo" else "a2c"
    if stated == "a2c" and not has_ratio:
        name = stated
    return Judgement(name, list(_judge_actor_critic(roles, played, surrogate, name == "ppo")))


def _judge_actor_critic(
    roles: Roles, played: Played, surrogate: Surrogate, is_ppo: bool
) -> Iterator[Finding]:
    recording = roles.recording
    critic_layers = (roles.value or roles.values()[0]).output.layers
    trained = {n for update in recording.updates for a, _ in update.slopes for n in a.output.layers}
    yield from judge_optimizer(recording, (played.policy.layers & trained) | critic_layers)
    yield _judge_softmax(recording)
    yield from rows.judge_row_use(played)
    if is_ppo:
        yield ratios.judge_first_ratio(played)
    if roles.value is None:
        return
    errors = read_errors(recording, roles.value)
    yield (detached := values.judge_detached(roles, errors))
    if detached.verdict != "pass":
        return
    yield rows.judge_real_rows(recording, [errors, played.all])
    yield from values.judge_value_loss(roles, errors)
    critic = Critic(roles, errors)
    returns = read_returns(critic)
    yield from judge_critic(critic, returns)
    if is_ppo:
        yield from values.judge_value_clipping(critic)
    swapped = find_swapped_actions(played, surrogate, critic)
    if swapped is not None:
        other = np.where(swapped[:, None], 1 - surrogate.actions, surrogate.actions)
        surrogate = replace(surrogate, scored=ANOTHER, actions=other)
    yield policy.judge_action(played, surrogate)
    if share(surrogate.fits) < ENOUGH or swapped is not None:
        return
    found = read_advantages(played, surrogate, critic, returns)
    findings = list(policy.judge_advantages(played, surrogate, found, returns))
    yield from findings
    if not any(isinstance(f, Result) and f.rule == "advantage_sign" for f in findings):
        return
    weights = policy.row_weights(played, found)
    yield from regularizers.judge_entropy(played, surrogate, weights)
    yield from regularizers.read_value_weight(played, errors, weights)
    if is_ppo:
        yield ratios.judge_ratio(played, surrogate, found)
        yield from regularizers.judge_kl_penalty(played, surrogate, weights)
        if surrogate.power == 1 and found.ratio_formula == RIGHT_RATIO:
            yield from ratios.judge_clip(played, surrogate, found)


def _judge_softmax(recording: Recording) -> Result:
    expected = "p = softmax(logits), over the actions"
    for remark in recording.all(Remark):
        if remark.topic == "softmax":
            return Result(
                "softmax",
                "fail",
                expected,
                f"p = {remark.text}",
                "the policy is not a softmax of its logits",
                "logits of 5 and -5 should give the probabilities 1.00 and 0.00. A second softmax "
                "makes them 0.73 and 0.27, and one over the batch makes them depend on other rows.",
                "Take one softmax, with `dim=-1`. Give `Categorical` probabilities as `probs=`.",
                remark.site,
            )
    return passed("softmax", expected, expected)
