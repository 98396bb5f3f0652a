"""REINFORCE, A2C, PPO, IMPALA and APPO: which it is, and their judges in the order they need."""

from collections.abc import Iterator, Sequence

import numpy as np

from minirl.audit import papers
from minirl.audit.engine.step import Step
from minirl.audit.findings import Check, Finding, Setting, failed, passed
from minirl.audit.judges import masks, ratios, values
from minirl.audit.judges.critics import judge_critic, judge_memory
from minirl.audit.judges.holding import Held, hold, policy_part, value_part
from minirl.audit.judges.optimizer import judge_optimizer
from minirl.audit.judges.policy import judge_policy, judge_softmax
from minirl.audit.judges.real_rows import judge_real_rows
from minirl.audit.judges.row_use import judge_row_use, read_kl_stop
from minirl.audit.judges.target_network import judge_refresh
from minirl.audit.table.heads import Heads
from minirl.audit.table.roles import Roles
from minirl.audit.variants.steps import situations
from minirl.rules import faults

VTRACE = "appo", "impala"
Papers = list[type[papers.Paper]]


def judge_actor_critic(
    roles: Roles, stated: str | None, own: type[papers.Paper] | None
) -> tuple[str, list[Finding]]:
    heads = {data: Heads(roles, data) for data in ("rollouts", "fragments")}
    lags = stated in VTRACE or (stated is None and ratios.is_lagging(heads["rollouts"]))
    options = [[own]] if own else _papers(heads["rollouts"], stated, lags)
    critic, candidates = None, options[0]
    is_detached = (
        roles.value and values.judge_detached(roles, heads["rollouts"].errors).verdict == "pass"
    )
    if is_detached and (hasattr(candidates[0], "target") or hasattr(candidates[0], "value_loss")):
        parts = [value_part(some[0], heads[some[0].data or "rollouts"]) for some in options]
        critic = hold(parts, without=None if lags else faults.NO_VTRACE)
        candidates = next(
            (some for some in options if critic and some[0] is critic.fit.part.paper), candidates
        )
    used = heads[candidates[0].data or "rollouts"]

    findings = list(_judge_inputs(used))
    if roles.value:
        findings += judge_critic(used, critic, findings)
    actor = None
    is_judged = not roles.values() or "detached_targets" in passed(findings)
    if (
        is_judged
        and not failed(findings) & {"loss_mask", "softmax"}
        and hasattr(candidates[0], "policy_loss")
    ):
        actor = hold([policy_part(paper, used, critic) for paper in candidates], critic)
        findings += _judge_actor(actor, findings)
    algorithm = (actor.fit.part.paper if actor else candidates[0]).algorithm or "a2c"
    return algorithm, [*findings, *_judge_updates(algorithm, used, findings)]


def _papers(heads: Heads, stated: str | None, lags: bool) -> list[Papers]:
    """For each way to make a critic's targets, the papers that share it. Likely ones are first."""
    if not heads.roles.values():
        return [[papers.REINFORCE]]
    has_epochs, order = heads.played.epoch.mean() > 0.25, -1 if "divides" in heads.features else 1
    ratios_move = (np.abs(ratios.true_log_ratios(heads)) > 1e-3).any()
    on_policy: Papers = [papers.A2C, papers.PPO][:: order if ratios_move else 1]
    if stated == "ppo" or (has_epochs and stated != "a2c"):
        on_policy = [papers.PPO]
    corrected: Papers = [papers.APPO] if stated == "appo" else [papers.IMPALA, papers.APPO][::order]
    if lags:
        return [corrected]
    is_episodic = (
        heads.roles.value and not situations(Step(heads, heads.played))["rollout_end"].any()
    )
    if stated == "reinforce" or (is_episodic and not (stated or ratios_move)):
        return [[papers.REINFORCEWithBaseline], *([] if stated else [on_policy])]
    return [on_policy, corrected]


def _judge_inputs(heads: Heads) -> Iterator[Finding]:
    roles, recording, policy = heads.roles, heads.recording, heads.policy
    tables = [heads.errors, heads.scores] if roles.value else [heads.scores]
    yield from judge_optimizer(recording, policy.trained_layers | roles.value_layers)
    yield judge_softmax(recording)
    if heads.steps.has_masks or policy.shows_masks:
        yield masks.judge_legal_actions(recording, policy.acting_answers[0].output.site)
        yield masks.judge_loss_mask(heads)
    yield from judge_memory(recording, policy.acting_answers, tables)
    if not roles.values():
        yield judge_real_rows(recording, tables)
        yield from (
            Check(rule).passed("there is no critic")
            for rule in ("detached_targets", "value_loss", "ordinary_target")
        )


def _judge_actor(actor: Held | None, before: Sequence[Finding]) -> Iterator[Finding]:
    if actor is None:
        yield Check("policy_loss").too_few("rows of the policy's loss")
        return
    whole = actor.fit
    if not whole.is_clean and "ordinary_target" not in passed(before):
        return  # its advantages may be made of the same wrong numbers
    yield from judge_policy(actor)
    lam = next((f for f in before if f.name == "critic_lambda" and isinstance(f, Setting)), None)
    if (
        lam
        and whole.part.heads.data == "rollouts"
        and "gae_lambda" not in whole.numbers
        and whole.is_clean
    ):
        yield Setting("gae_lambda", lam.value, precision=lam.precision)


def _judge_updates(algorithm: str, heads: Heads, before: Sequence[Finding]) -> Iterator[Finding]:
    recording = heads.recording
    if algorithm in VTRACE:
        yield from ratios.read_lag(heads)
    else:
        yield from judge_row_use(recording, heads.scores)
    if algorithm == "appo":
        layers = heads.policy.trained_layers, heads.policy.target_layers
        yield from judge_refresh(recording, *layers, faults.NO_TARGET_POLICY)
    if algorithm != "ppo":
        return
    yield read_kl_stop(heads)
    # A wrong mask or memory changes every ratio, which is then no fault of its own.
    if not (
        recording.world.lost_memories
        or failed(before) & {"loss_mask", "memory_history", "acting_memory"}
    ):
        yield ratios.judge_first_ratio(heads)
    if "detached_targets" in passed(before) and heads.errors.weight.any():
        yield from values.judge_value_clipping(heads)
