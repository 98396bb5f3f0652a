"""The other terms of an actor-critic's loss, each as a multiple of the policy term's weight."""

from collections.abc import Callable, Iterator

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, unread
from minirl.audit.judges.fitting import rounded
from minirl.audit.judges.policy import rows_in_loss
from minirl.audit.judges.surrogate import Played, Surrogate, gradients
from minirl.audit.table import Array
from minirl.audit.table.errors import Errors

NEGLIGIBLE = 2e-5
# What a bare parameter may be turned into a deviation by, and the derivative of that.
TO_DEVIATION: list[tuple[Callable[[Array], Array], Callable[[Array], Array]]] = [
    (np.exp, np.exp),
    (lambda x: np.logaddexp(0, x), lambda x: 1 / (1 + np.exp(-x))),
    (lambda x: np.exp(x / 2), lambda x: np.exp(x / 2) / 2),
    (np.abs, np.sign),
]


def judge_entropy(played: Played, surrogate: Surrogate, weights: Array) -> Iterator[Finding]:
    in_loss = surrogate.entropy
    if played.policy.is_gaussian and not played.scores.probes[..., -1].any():
        if not any(update.backward.bare for update in played.recording.updates):
            yield passed("entropy_sign", "the deviation is not learned, so entropy has no gradient")
            return
        in_loss = _entropy_of_bare_deviation(played, surrogate)
    coefficient = _first_value(played, -in_loss / weights)
    if coefficient is None:
        obstacle = "the deviation's gradient could not be split into the policy's part and the rest"
        yield unread("entropy_sign", obstacle, "Mend the other findings, and run the audit again.")
        return
    yield Setting("entropy_coef", coefficient)
    expected = f"loss = ... - {abs(coefficient):g} entropy"
    if coefficient >= 0:
        yield passed("entropy_sign", expected, expected)
        return
    yield Result(
        "entropy_sign",
        "fail",
        expected,
        f"loss = ... + {-coefficient:g} entropy",
        "entropy is a penalty",
        f"in each update, a nat more of entropy raises the loss by {-coefficient:g}",
        "Subtract the entropy from the loss. If you compute it yourself, it is -sum(p log p).",
        played.recording.site(played.policy.layers, "entropy"),
    )


def judge_kl_penalty(played: Played, surrogate: Surrogate, weights: Array) -> Iterator[Finding]:
    coefficient = _first_value(played, surrogate.kl / weights, ~played.scores.real) or 0.0
    yield Setting("kl_coef", coefficient, surrogate.penalty or "")
    expected = (
        f"loss = ... + {abs(coefficient):g} {surrogate.penalty}" if coefficient else "no KL term"
    )
    if coefficient >= 0:
        yield passed("kl_penalty", expected, expected)
        return
    yield Result(
        "kl_penalty",
        "fail",
        expected,
        expected.replace("+", "-", 1),
        "the KL term is a reward",
        f"in each update, a nat more of KL lowers the loss by {-coefficient:g}",
        "Add the KL term to the loss, so that it holds the policy near the one that acted.",
        played.recording.site(played.policy.layers),
    )


def read_value_weight(played: Played, errors: Errors, weights: Array) -> Iterator[Setting]:
    """Only where one loss holds both: two optimizers have no common scale."""
    shown = errors[errors.weight != 0]
    places = np.searchsorted(shown.time, played.scores.time).clip(max=len(shown) - 1)
    together = shown.time[places] == played.scores.time
    coefficient = _first_value(played, shown.weight[places] / 2 / weights, together)
    if coefficient is not None:
        yield Setting("value_coef", coefficient, "times the squared error, with any 0.5 included")


def _first_value(played: Played, values: Array, among: Array | bool = True) -> float | None:
    """Its median over the first updates, since it may be on a schedule."""
    known = np.flatnonzero(among & np.isfinite(values))
    if not len(known):
        return None
    rounds = played.scores.round[known]
    early = values[known[rounds <= rounds[min(200, len(known) - 1)]]]
    value = float(np.median(early))
    return rounded(value, 3e-3) if abs(value) > NEGLIGIBLE else 0.0


def _entropy_of_bare_deviation(played: Played, surrogate: Surrogate) -> Array:
    """The mean shows nothing of a Gaussian's entropy. The deviation's own gradient does.

    It sums over all rows, so an update with a trained row that was not read is left out.
    """
    scores, everyone, width = played.scores, played.all, played.policy.width
    rows, at = np.ones(len(scores), bool), scores.parameters
    entropy, *penalty = (
        g(at) for g in gradients(played, rows, surrogate.actions, surrogate.penalty)
    )
    others = surrogate.slope[:, None] * played.family.score(at, surrogate.actions)
    others += surrogate.kl[:, None] * sum(penalty)
    counts = rows_in_loss(played)
    found = np.full(len(scores), np.nan)
    for time, value, gradient in played.policy.bare:
        own = np.flatnonzero((scores.time == time) & surrogate.fits)
        unread_rows = everyone.trained[everyone.time == time].sum() - scores.trained[own].sum()
        for to_deviation, derivative in TO_DEVIATION if len(own) and not unread_rows else ():
            if np.allclose(to_deviation(value), at[own[0], width:], 1e-4):
                rest = gradient.sum() - (others[own, width:] * derivative(value)).sum()
                found[own] = (
                    rest / (entropy[own[0], width:] * derivative(value)).sum() / counts[own]
                )
                break
    return found
