"""Trainers of which the audit cannot read everything. It must say so, and blame nothing."""

from functools import partial

from nightly.audit.planted import FAULTS, audit, write_trainer

SEED = "    torch.manual_seed(SEED)\n"
CLIP_BY_HAND = """norm = sum(p.grad.square().sum() for p in agent.parameters()).sqrt()
    for p in agent.parameters():
        p.grad *= min(1, 1000 / norm)"""
ROUNDING_MLP = """def rounding_mlp(*sizes):
    net = mlp(*sizes)
    net[1].register_forward_hook(lambda _, x, y: y * (1 + 2**-11 * y.requires_grad))
    return net
"""


def verdicts(report):
    return {r["rule"]: r["verdict"] for r in report["results"]}


def not_passed(report):
    return {rule: verdict for rule, verdict in verdicts(report).items() if verdict != "pass"}


def handwritten_memory(folder):
    """It is named, and the rest is read."""
    by_hand = [
        ("nn.LSTMCell(size, size)", "nn.Linear(3 * size, size)"),
        ("h, c = self.lstm(row, state", "h = c = self.lstm(torch.cat([row, state"),
        ("0).chunk(2, dim=1))", "0)], 1)).tanh()"),
    ]
    write_trainer(folder, "sequence_dqn", by_hand)
    report = audit(folder)
    unread = {r["rule"]: r["diagnosis"] for r in report["results"] if r["verdict"] != "pass"}
    assert set(unread) == {"memory_history", "acting_memory", "bootstrap_memory"}, report["text"]
    assert "a linear layer that is fed its own results, at " in unread["memory_history"]
    assert (report["exit_code"], report["settings"]["gamma"]) == (3, 0.9), report["text"]


def limits_too_wide_to_reach(folder):
    """A setting that did not show is unread, and one that did may fail."""
    limits = [
        ("nn.utils.clip_grad_norm_(agent.parameters(), 0.5)", CLIP_BY_HAND),
        ("(values - old_values).clamp(-0.3, 0.3)", "(values - old_values).clamp(-50, 50)"),
        ("    clipped = ", "    if -ratio.log().mean() > 9:\n        return\n    clipped = "),
    ]
    write_trainer(folder, "vector_ppo", limits)
    unseen = ["max_grad_norm=1000", "value_clip=50", "kl_stop=9"]
    refuted = ["max_grad_norm=0.001", "value_clip=0.2", "loss=huber"]
    report = audit(folder, options=["--expect", *unseen, *refuted])
    found = [r["verdict"] for r in report["results"] if r["rule"].startswith("expect_")]
    assert found == ["unread"] * 3 + ["fail"] * 3, report["text"]


def refresh_that_depends_on_real_episodes(folder, condition, target_refresh):
    write_trainer(folder, "rainbow_dqn", [("if step % PERIOD == 0:", condition)])
    report = audit(folder, options=["--expect", "target_period=5000"])
    found = {rule: verdict for rule, verdict in verdicts(report).items() if "target_" in rule}
    expected = {"target_refresh": target_refresh, "expect_target_period": "unread"}
    assert found == expected, report["text"]


def priority_of_another_form(folder):
    """It is not read as R2D2's, and fails only if that was expected."""
    write_trainer(folder, "sequence_dqn", [("sizes.amax(0)", "sizes.amin(0)")])
    report = audit(folder, options=["--expect", "priority_mix=0.7", "priority_alpha=0.8"])
    expected = {"expect_priority_mix": "fail", "expect_priority_alpha": "unread"}
    assert not_passed(report) == expected, report["text"]


def constant_in_a_priority(folder, trainer, edit, expected):
    """It does not bend the settings that are read."""
    write_trainer(folder, trainer, [edit])
    report = audit(folder, options=["--expect", *expected])
    assert not not_passed(report), report["text"]


def lag_that_the_audit_made(folder):
    """It is not the script's. The objective is SPO's, and the clip is only for a statistic."""
    objective = "(ratio * advantages - advantages.abs() / (2 * CLIP) * (ratio - 1) ** 2)"
    edits = [
        ("torch.min(ratio * advantages, clipped * advantages)", objective),
        ("ratio.clamp(1 - CLIP", "ratio.detach().clamp(1 - CLIP"),
    ]
    write_trainer(folder, "vector_ppo", edits)
    report = audit(folder)
    assert verdicts(report)["first_ratio"] == "unread", report["text"]


def rounding_and_own_unscaling(folder):
    """TF32 is imitated by an error in the logits that only learning makes."""
    habits = [
        ("agent.parameters(), 0.5)", "agent.parameters(), 0.5 * scaler.get_scale())"),
        (SEED, f"{SEED}    torch.backends.cuda.matmul.allow_tf32 = True\n"),
        ("self.actor = mlp(", "self.actor = rounding_mlp("),
        ("class Agent(", f"{ROUNDING_MLP}\n\nclass Agent("),
    ]
    write_trainer(folder, "vector_ppo", FAULTS["clip-before-unscale"].edits + habits)
    report = audit(folder)
    expected = {"first_ratio": "unread", "gradient_clipping": "unread"}
    assert not_passed(report) == expected, report["text"]


def frozen_first_layer(folder):
    """The probe for mixed rows has nothing to follow."""
    frozen = "    online.body.requires_grad_(False)\n    target = copy"
    write_trainer(folder, "rainbow_dqn", [("    target = copy", frozen)])
    report = audit(folder)
    assert verdicts(report)["row_independence"] == "unread", report["text"]


def shaped_reward_at_a_time_limit(folder, bootstrap, time_limit):
    """SB3 adds the final observation's value to the reward, and then treats every ending alike."""
    shaped = f"        reward += {bootstrap} - reached[:, 0].abs()\n        rows.append("
    edits = [
        ("        rows.append(", shaped),
        ("reward, terminated, ended)", "reward, ended, ended)"),
    ]
    write_trainer(folder, "vector_ppo", edits)
    report = audit(folder)
    assert not_passed(report) == {"time_limit": time_limit}, report["text"]


# Each takes a folder.
CHECKS = {
    "handwritten-memory": handwritten_memory,
    "limits-too-wide-to-reach": limits_too_wide_to_reach,
    # With the real env's long episodes, this script would reach its refreshes.
    "ends-before-its-first-refresh": partial(
        refresh_that_depends_on_real_episodes,
        condition="if ended and step > 3500:\n            break\n        if step % 5000 == 0:",
        target_refresh="unread",
    ),
    "period-in-episodes": partial(
        refresh_that_depends_on_real_episodes,
        condition="if ended and (episodes := locals().get('episodes', 0) + 1) % 70 == 0:",
        target_refresh="pass",
    ),
    "shaped-reward-holds-the-bootstrap": partial(
        shaped_reward_at_a_time_limit,
        bootstrap="GAMMA * next_value * (ended - terminated)",
        time_limit="unread",
    ),
    "shaped-reward-lacks-the-bootstrap": partial(
        shaped_reward_at_a_time_limit, bootstrap="0", time_limit="fail"
    ),
    "frozen-first-layer": frozen_first_layer,
    "priority-of-another-form": priority_of_another_form,
    "constant-in-a-sequence's-priority": partial(
        constant_in_a_priority,
        trainer="sequence_dqn",
        edit=("priorities.clamp(min=1e-6)", "(priorities + 0.05)"),
        expected=["priority_mix=0.7"],
    ),
    "constant-in-a-step's-priority": partial(
        constant_in_a_priority,
        trainer="rainbow_dqn",
        edit=("+ 1e-4", "+ 0.1"),
        expected=["priority_alpha=0.7", "importance_exponent=0.35"],
    ),
    "lag-that-the-audit-made": lag_that_the_audit_made,
    "rounding-and-own-unscaling": rounding_and_own_unscaling,
}
