"""Tells PPO, A2C, APPO and IMPALA apart, and calls their judges in the order that they need."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges import (
    masks,
    obstacles,
    policy,
    ratios,
    regularizers,
    values,
    vtrace,
)
from minirl.audit.judges.advantages import Advantages, find_swapped_actions, read_advantages
from minirl.audit.judges.clips import judge_clip
from minirl.audit.judges.critic import Returns, judge_critic, read_returns
from minirl.audit.judges.estimates import gae_estimates
from minirl.audit.judges.judgement import UNKNOWN, Judgement, features, unknown
from minirl.audit.judges.memory import Memory, unread_memory
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.padding import judge_padding
from minirl.audit.judges.played import Played
from minirl.audit.judges.real_rows import judge_real_rows
from minirl.audit.judges.row_use import judge_row_use, read_kl_stop
from minirl.audit.judges.surrogate import ANOTHER, Surrogate, read_surrogate
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.judges.vtrace import VTrace
from minirl.audit.judges.vtrace_policy import ADVANTAGE, target_ratios, vtrace_estimates
from minirl.audit.table.critic import Critic
from minirl.audit.table.errors import Errors, read_errors
from minirl.audit.table.roles import Roles
from minirl.audit.table.scores import Policy, Scores
from minirl.audit.table.steps import NEVER
from minirl.rules import faults


def judge_actor_critic(roles: Roles, stated: str | None) -> Judgement:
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
        return unknown(obstacles.OFF_POLICY) if scores.replays() else Judgement(UNKNOWN, [too_few])

    errors = read_errors(roles) if roles.value else None
    corrected = _find_vtrace(roles, errors, played, stated) if errors else None
    if errors and corrected:
        played = Played(acting, _in_value_loss(scores, errors))
    surrogate = read_surrogate(played)
    has_ratio = surrogate.power != 0 and surrogate.is_read
    if corrected:
        algorithm = "appo" if has_ratio or stated == "appo" else "impala"
    elif scores.replays() and not has_ratio and not stated:
        return unknown(obstacles.OFF_POLICY)
    else:
        has_epochs = played.scores.earlier_in_round().mean() > 0.25
        is_ppo = has_ratio or stated == "ppo" or (has_epochs and stated != "a2c")
        algorithm = "ppo" if is_ppo else "a2c"
    world = roles.recording.world
    present = features(masks=world.steps.has_masks or acting.shows_masks, memory=world.has_memory)
    judge = _Judge(algorithm, present, roles, played, surrogate, corrected)
    return Judgement(algorithm, list(judge.findings(errors)), present)


def _find_vtrace(roles: Roles, errors: Errors, played: Played, stated: str | None) -> VTrace | None:
    """A script uses V-trace if its targets show weights, and should if its actors lag."""
    if not errors.weight.any():
        return None
    found = vtrace.read_vtrace(roles, errors, played)
    should = stated in ("appo", "impala") or (stated is None and vtrace.is_lagging(played))
    if found or not should:
        return found
    plain = vtrace.unweighted(roles, errors)
    return plain if stated or plain.returns or not played.all.replays() else None


def _in_value_loss(scores: Scores, errors: Errors) -> Scores:
    """Without the extra row of each fragment, which may be another one's first step too."""
    keys, trained = scores.time * NEVER + scores.observation, errors[errors.trained]
    is_extra = ~scores.trained & np.isin(keys, keys[scores.trained])
    has_value = np.isin(keys, trained.time * NEVER + trained.observation)
    return scores[scores.trained | (has_value & ~is_extra)] if has_value.any() else scores


@dataclass(frozen=True)
class _Judge:
    algorithm: str
    features: frozenset[str]
    roles: Roles
    played: Played
    surrogate: Surrogate
    corrected: VTrace | None

    @property
    def clips(self) -> bool:
        return self.algorithm in ("ppo", "appo")

    def findings(self, errors: Errors | None) -> Iterator[Finding]:
        roles, played, recording = self.roles, self.played, self.roles.recording
        yield from judge_optimizer(recording, played.policy.trained_layers | roles.value_layers)
        yield policy.judge_softmax(recording)
        if self.algorithm == "appo":
            layers = played.policy.trained_layers, played.policy.target_layers
            yield from judge_refresh(recording, *layers, faults.NO_TARGET_POLICY)
        if not self.corrected:
            yield from judge_row_use(played)

        # A wrong mask or memory changes every ratio, which is then no fault of its own.
        inputs = list(self._judge_inputs(errors))
        yield from inputs
        failed = {f.rule for f in inputs if isinstance(f, Result) and f.verdict == "fail"}
        if self.algorithm == "ppo":
            yield read_kl_stop(played)
            is_lost = recording.world.lost_memories
            if not (is_lost or failed & {"loss_mask", "memory_history", "acting_memory"}):
                yield ratios.judge_first_ratio(played)
        if errors is None:
            return
        yield (detached := values.judge_detached(roles, errors))
        if detached.verdict != "pass":
            return
        yield judge_real_rows(recording, [errors, played.all])
        yield from values.judge_value_loss(roles, errors)

        critic = self.corrected.critic if self.corrected else Critic(roles, errors)
        returns = self.corrected.returns if self.corrected else read_returns(critic)
        if self.corrected:
            yield from vtrace.judge_weights(self.corrected, played)
            if self.corrected.fault and returns and returns.weights:
                return
        yield from (targets := list(judge_critic(critic, returns)))
        if returns and "memory" in self.features and not recording.world.lost_memories:
            yield self._judge_bootstraps(critic, targets)
        if self.algorithm == "ppo":
            yield from values.judge_value_clipping(critic)
        if "loss_mask" not in failed:
            yield from self._judge_policy_loss(critic, returns)

    def _judge_inputs(self, errors: Errors | None) -> Iterator[Finding]:
        played, recording = self.played, self.roles.recording
        if "masks" in self.features:
            yield masks.judge_legal_actions(recording, played.policy.acting_answers[0].output.site)
            yield masks.judge_loss_mask(played)
        if "memory" not in self.features:
            return
        yield judge_padding(recording)
        if recording.world.lost_memories:
            yield from unread_memory(recording)
            return
        memory = Memory(recording)
        yield memory.judge_acting(played.policy.acting_answers)
        yield from memory.judge_trained([errors, played.all] if errors else [played.all])

    def _judge_bootstraps(self, critic: Critic, targets: Sequence[Finding]) -> Result:
        """An ending whose target is wrong may take no value at all."""
        steps, visits, here = critic.steps, critic.visits, critic.visits.observation
        passed = {f.rule for f in targets if isinstance(f, Result) and f.verdict == "pass"}
        takes_value = critic.ordinary | (steps.truncated[here] & ("time_limit" in passed))
        takes_value |= critic.ends_rollout & ~steps.ended[here] & ("rollout_end" in passed)
        reached = np.where(takes_value & visits.trained, steps.next[here], -1)
        when = visits.time if critic.targets_move else visits.round_began
        return Memory(critic.recording).judge_bootstraps(visits, reached, when, [critic.answers])

    def _judge_policy_loss(self, critic: Critic, returns: Returns | None) -> Iterator[Finding]:
        played, surrogate = self.played, self.surrogate
        swapped = None if self.corrected else find_swapped_actions(played, surrogate, critic)
        if swapped is not None:
            other = np.where(swapped[:, None], 1 - surrogate.actions, surrogate.actions)
            surrogate = replace(surrogate, scored=ANOTHER, actions=other)
        yield policy.judge_action(played, surrogate)
        if not surrogate.is_read or swapped is not None or (self.corrected and not returns):
            return
        advantages = self._read_advantages(critic, returns)
        formula = ADVANTAGE if self.corrected else policy.GAE
        if not advantages.is_read:
            yield policy.judge_unread_advantages(played, surrogate, advantages, formula)
            return
        yield from policy.judge_advantages(played, surrogate, advantages, formula)
        if returns and not self.corrected:
            own = advantages.estimate.lam
            yield Setting("gae_lambda", returns.lam if own is None else own)
        weights = policy.row_weights(played, advantages)
        yield from regularizers.judge_entropy(played, surrogate, weights)
        yield from regularizers.read_value_weight(played, critic.errors, weights)
        if self.clips:
            yield ratios.judge_ratio(played, surrogate, advantages)
            if limit := advantages.ratio.limit:
                hidden = (1, limit) if limit == math.inf else None  # only a few limits are tried
                yield Setting("target_ratio_max", None if hidden else limit, hidden=hidden)
            yield from regularizers.judge_kl_penalty(played, surrogate, weights)
            if surrogate.power == 1 and advantages.ratio.is_right:
                yield from judge_clip(played, surrogate, advantages)

    def _read_advantages(self, critic: Critic, returns: Returns | None) -> Advantages:
        played, surrogate = self.played, self.surrogate
        if not (self.corrected and returns):
            return read_advantages(
                played, surrogate, partial(gae_estimates, played.scores, critic, returns)
            )
        estimates = vtrace_estimates(played, self.corrected, returns, self.clips)
        to_target = list(target_ratios(played, surrogate))
        return read_advantages(played, surrogate, lambda *_: estimates, to_target)
