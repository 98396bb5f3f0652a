"""REINFORCE, A2C, PPO, IMPALA and APPO: which it is, and their judges in the order they need."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from minirl.audit.engine.step import Step
from minirl.audit.findings import Check, Finding, Judgement, Setting, failed, passed
from minirl.audit.judges import masks, ratios, values
from minirl.audit.judges.critics import judge_critic, judge_memory
from minirl.audit.judges.holding import Claim, Held, hold, policy_part, value_parts
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.policy import judge_policy, judge_softmax
from minirl.audit.judges.real_rows import judge_real_rows
from minirl.audit.judges.row_use import judge_row_use, read_kl_stop
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.papers import A2C, APPO, IMPALA, PPO, REINFORCE, Paper, REINFORCEWithBaseline
from minirl.audit.table.heads import Heads
from minirl.audit.table.roles import Roles
from minirl.audit.variants.steps import situations
from minirl.rules import faults

VTRACE = "appo", "impala"


def judge_actor_critic(roles: Roles, claim: Claim) -> Judgement:
    tables = {data: Heads(roles, data) for data in ("rollouts", "fragments")}
    heads, stated = tables["rollouts"], claim.algorithm
    lags = stated in VTRACE or (stated is None and ratios.is_lagging(heads.recording, heads.played))
    families = [[claim.paper]] if claim.paper else _papers(heads, stated, lags)
    critic = actor = None
    if roles.value and values.judge_detached(roles, heads.errors).verdict == "pass":
        parts = [value_parts(one, tables.get(one.data, heads)) for one, *_ in families]
        no = None if lags and len(families) == 1 else faults.NO_VTRACE
        critic = hold([part for some in parts for part in some], no=no)
    family = next(some for some in families if not critic or some[0] is critic.fit.part.paper)
    heads = tables.get(family[0].data, heads)

    findings = list(_judge_inputs(heads))
    findings += judge_critic(heads, critic) if roles.value else []
    is_sound = not failed(findings) & {"loss_mask", "softmax"}
    if is_sound and "detached_targets" in passed(findings) and hasattr(family[0], "policy_loss"):
        actor = hold([policy_part(paper, heads, critic) for paper in family], critic)
        findings += _judge_actor(actor, findings)
    algorithm = (actor.fit.part.paper if actor else family[0]).algorithm or "a2c"
    return Judgement(algorithm, [*findings, *_judge_updates(algorithm, stated, heads, findings)])


def _papers(heads: Heads, stated: str | None, lags: bool) -> list[Sequence[type[Paper]]]:
    """For each way to make a critic's targets, the papers that share it. Likely ones are first."""
    if not heads.roles.values():
        return [[REINFORCE]]
    has_epochs, order = heads.played.epoch.mean() > 0.25, -1 if "divides" in heads.features else 1
    ratios_move = (np.abs(ratios.true_log_ratios(heads)) > 1e-3).any()
    on_policy: Sequence[type[Paper]] = [A2C, PPO][:: order if ratios_move else 1]
    if stated == "ppo" or (has_epochs and stated != "a2c"):
        on_policy = [PPO]
    order = order if "target policy" in heads.features else 1
    corrected: Sequence[type[Paper]] = [APPO] if stated == "appo" else [IMPALA, APPO][::order]
    if lags and not stated and heads.features & {"divides", "target policy"} == {"divides"}:
        return [[PPO], corrected]  # its ratio is all the correction that a lagging PPO needs
    if lags or stated == "reinforce":
        return [corrected] if lags else [[REINFORCEWithBaseline]]
    if stated or ratios_move or situations(Step(heads, heads.played))["rollout_end"].any():
        return [on_policy, corrected]
    return [[REINFORCEWithBaseline], on_policy]  # it learns once from whole episodes


def _judge_inputs(heads: Heads) -> Iterator[Finding]:
    roles, recording, policy = heads.roles, heads.recording, heads.policy
    yield from judge_optimizer(recording, policy.trained_layers | roles.value_layers)
    yield judge_softmax(recording)
    if heads.steps.has_masks or policy.shows_masks:
        yield masks.judge_legal_actions(recording, policy.acting_answers[0].output.site)
        yield masks.judge_loss_mask(heads)
    yield from judge_memory(heads, policy.acting_answers)
    if not roles.values():
        yield judge_real_rows(recording, heads.visits)
        for rule in "detached_targets", "value_loss", "ordinary_target":
            yield Check(rule).passed("there is no critic")


def _judge_actor(actor: Held | None, before: Sequence[Finding]) -> Iterator[Finding]:
    # Where the targets are wrong, the advantages may be made of the same wrong numbers.
    if not actor or actor.fit.is_clean or "ordinary_target" in passed(before):
        yield from judge_policy(actor)
    settings = [finding for finding in before if isinstance(finding, Setting)]
    if actor and actor.fit.is_clean and actor.fit.part.heads.data == "rollouts":
        # This comes second, so it counts only if the advantage has no lambda of its own.
        yield from (
            replace(one, name="gae_lambda") for one in settings if one.name == "critic_lambda"
        )


def _judge_updates(
    algorithm: str, stated: str | None, heads: Heads, before: Sequence[Finding]
) -> Iterator[Finding]:
    recording = heads.recording
    if algorithm in VTRACE:
        yield from ratios.judge_lag(heads)
    else:
        yield from judge_row_use(recording, heads.scores)
    if algorithm == "appo" and not (stated or heads.policy.target_layers):
        yield Check("target_refresh").passed("there is no target network, and none was claimed")
    elif algorithm == "appo":
        layers = heads.policy.trained_layers, heads.policy.target_layers
        yield from judge_refresh(recording, *layers, faults.NO_TARGET_POLICY)
    if algorithm != "ppo":
        return
    yield read_kl_stop(heads)
    if lags := ratios.is_lagging(heads.recording, heads.played):
        yield from (one for one in ratios.judge_lag(heads) if isinstance(one, Setting))
    # A wrong mask or memory changes every ratio, which is then no fault of its own.
    is_spoilt = failed(before) & {"loss_mask", "memory_history", "acting_memory"}
    if not (is_spoilt or recording.world.lost_memories):
        yield ratios.judge_first_ratio(heads, lags)
    if "detached_targets" in passed(before) and heads.errors.weight.any():
        units = (
            getattr(one, "value", None) for one in before if one.name == "return_normalization"
        )
        yield from values.judge_value_clipping(heads, "running" in units, lags)
