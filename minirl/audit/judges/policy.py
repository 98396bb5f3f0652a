"""The rules of a policy gradient: its action, its advantage, and how that is normalised."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, too_few, unread
from minirl.audit.judges.advantages import ENOUGH, TOGETHER, Advantages
from minirl.audit.judges.critic import Returns
from minirl.audit.judges.fitting import group_mean, share
from minirl.audit.judges.surrogate import DRAWN, RECEIVED, Played, Surrogate
from minirl.audit.table import Array
from minirl.audit.table.visits import groups

RIGHT = "advantage = target - V(t), or a sum of (gamma lambda)^k TD error(t+k)"


def judge_action(played: Played, surrogate: Surrogate) -> Result:
    rule, expected = "scored_action", f"log p({DRAWN})"
    scores, drawn = played.scores, played.drawn(played.scores.observation)
    site = played.recording.site(played.policy.layers, "log_prob", "gather")
    if share(surrogate.fits) < ENOUGH:
        return unread(
            rule,
            "the policy's loss is not made of a log-probability or a ratio, an entropy and a KL term",
            "Switch off any other term for the audit. For a Gaussian, use torch's Normal, and sum "
            "its log-probabilities over the action's dimensions.",
            f"the best such loss fits {share(surrogate.fits):.0%} of the rows",
        )
    greedy = np.isclose(drawn, played.family.mode(played.acted), atol=1e-6).all(1)
    if share(greedy[~scores.real]) > 0.99 and len(np.unique(scores.observation)) > 100:
        return Result(
            rule,
            "fail",
            "actions are drawn from the policy",
            "every action was the most likely one",
            "the policy acts greedily",
            f"{played.steps.describe(scores.observation[-1])} played the mode, {_numbers(drawn[-1])}",
            "Sample the action while training. A policy gradient holds only for sampled actions.",
            site,
        )
    differs = (
        surrogate.fits & (surrogate.slope != 0) & (np.abs(surrogate.actions - drawn) > 1e-3).any(1)
    )
    if not differs.any():
        return passed(rule, expected, expected)
    row = int(differs.argmax())
    clipped = surrogate.scored == RECEIVED
    return Result(
        rule,
        "fail",
        expected,
        f"log p({surrogate.scored})",
        "the clipped action is scored" if clipped else "the loss scores another action",
        f"{played.steps.describe(scores.observation[row])}: {_numbers(drawn[row])} was drawn, and "
        f"{_numbers(surrogate.actions[row])} was scored.",
        "Store the action as it was drawn, and clip only the copy that goes to the env."
        if clipped
        else "Store each action with its observation, and pass that action to `log_prob`.",
        site,
    )


def judge_advantages(
    played: Played, surrogate: Surrogate, found: Advantages, returns: Returns | None
) -> Iterator[Finding]:
    site = played.recording.site(played.policy.layers, "mul")
    estimate, scores = found.estimate, played.scores
    if found.share < ENOUGH or share(np.abs(found.scale) > 1e-3 * np.abs(found.shift)) < 0.1:
        yield _judge_unexplained(played, surrogate, found)
        return
    row = int(np.nanargmax(np.abs(found.weighted) * (surrogate.slope != 0)))
    step = played.steps.describe(scores.observation[row])
    observed = f"advantage = {estimate.formula}"
    if estimate.blame:
        example = f"{step}: before any normalisation, its advantage was {estimate.values[row]:.4g}."
        diagnosis, fix = estimate.blame
        yield Result("gae", "fail", RIGHT, observed, diagnosis, example, fix, site)
    else:
        yield passed("gae", observed, RIGHT)
    if returns:
        yield Setting("gae_lambda", returns.lam if estimate.lam is None else estimate.lam)

    expected = "loss = -advantage x " + ("ratio" if surrogate.power else "log p")
    if np.nanmedian(found.scale) > 0:
        yield passed("advantage_sign", expected, expected)
    else:
        yield Result(
            "advantage_sign",
            "fail",
            expected,
            expected.replace("-", "+"),
            "the advantage's sign is flipped",
            f"{step} has the advantage {estimate.values[row]:.4g}, and its action is made "
            f"{'less' if estimate.values[row] > 0 else 'more'} likely.",
            "Minimise minus the objective, and take the advantage as target minus value.",
            site,
        )
    if found.axis == TOGETHER:
        yield passed("advantage_axis", "all rows of an update share one mean and one scale")
        yield Setting("advantage_normalization", normalization(played, found))
    else:
        yield Result(
            "advantage_axis",
            "fail",
            "one mean and one deviation for the rollout or the minibatch",
            f"a mean and a deviation {found.axis}",
            "advantages are normalised along one axis",
            f"{step}: {estimate.values[row]:.4g} was centred on "
            f"{-found.shift[row] / found.scale[row]:.4g}, and other rows of its update on others.",
            "Take the mean and the deviation over all elements, without `dim` or `axis`.",
            site,
        )


def normalization(played: Played, found: Advantages) -> str | None:
    scores, known = played.scores, ~np.isnan(found.scale)
    centre, rounds = (-found.shift / found.scale)[known], groups(scores.round[known])
    if np.median(np.abs(centre)) < 1e-4:
        return None
    one_batch = played.group.max() <= rounds.max()
    one_centre = np.median(np.abs(centre - group_mean(centre, rounds))) < 1e-4
    return "rollout" if one_centre or one_batch else "minibatch"


def row_weights(played: Played, found: Advantages) -> Array:
    """What each row's advantage is multiplied by in the loss: 1/N for a mean, and 1 for a sum."""
    if found.axis == TOGETHER and normalization(played, found) is None:
        return np.abs(found.scale)
    # Standardised advantages show the weight only roughly, since some of them are hidden.
    rows, weighted = rows_in_loss(played), found.weighted
    by_count = np.sqrt(np.nanmean((weighted * rows) ** 2))
    if by_count > np.sqrt(np.median(rows)):
        return np.ones(len(rows))
    return np.asarray(1 / (rows * max(1, round(1 / by_count - 0.2))))  # accumulated over several


def rows_in_loss(played: Played) -> Array:
    """For each row, how many its update has, without the final ones if those are masked."""
    everyone = played.all
    final = played.steps.final[everyone.observation]
    times, update = np.unique(everyone.time, return_inverse=True)
    counts = np.bincount(update, ~final | everyone.trained[final].any())
    return np.asarray(counts[np.searchsorted(times, played.scores.time)])


def _judge_unexplained(played: Played, surrogate: Surrogate, found: Advantages) -> Result:
    scores, moving = played.scores, surrogate.slope != 0
    site = played.recording.site(played.policy.layers, "mul")
    if len(scores) < 100:
        return too_few("gae", "rows of the policy's loss")
    used, update = (
        (surrogate.slope / found.ratios**surrogate.power)[moving],
        groups(scores.time[moving]),
    )
    distinct = np.unique(np.c_[update, np.round(np.log(np.abs(used)), 2)], axis=0)
    if len(distinct) <= 0.2 * len(used) or not moving.any():
        return Result(
            "gae",
            "fail",
            RIGHT,
            "advantage = the same for all rows of an update",
            "no row's own advantage reaches the loss",
            f"the {len(scores)} rows that were read show {len(distinct)} different advantages",
            "Give ratios and advantages the same shape: [N] times [N, 1] pairs each row with all. "
            "And keep the old log-probability out of the graph.",
            site,
        )
    return unread(
        "gae",
        "the advantages are neither the critic's targets minus its values, nor sums of its TD errors",
        "If the script clips, ranks or reweights advantages, switch that off for the audit. If it "
        "does not, check that advantages and old log-probabilities are shuffled with their rows.",
        f"the best formula, {found.estimate.formula}, fits {found.share:.0%} of the rows",
    )


def _numbers(action: Array) -> str:
    return ", ".join(f"{number:.4g}" for number in action)
