"""The other terms of an actor-critic's loss, each as a multiple of the policy term's weight."""

from collections.abc import Callable, Iterator

import numpy as np

from minirl.audit.findings import Check, Finding, Setting
from minirl.audit.judges import obstacles
from minirl.audit.judges.fitting import rounded
from minirl.audit.judges.played import Played
from minirl.audit.judges.surrogate import Surrogate, shared_terms
from minirl.audit.table import Array
from minirl.audit.table.errors import Errors
from minirl.rules import faults

NEGLIGIBLE = 2e-5
MARGIN = 0.01  # of a coefficient: a standardised advantage shows its own weight only roughly
# What a bare parameter may be turned into a deviation by, and the derivative of that.
TO_DEVIATION: list[tuple[Callable[[Array], Array], Callable[[Array], Array]]] = [
    (np.exp, np.exp),
    (lambda x: np.logaddexp(0, x), lambda x: 1 / (1 + np.exp(-x))),
    (lambda x: np.exp(x / 2), lambda x: np.exp(x / 2) / 2),
    (np.abs, np.sign),
]


def judge_entropy(played: Played, surrogate: Surrogate, weights: Array) -> Iterator[Finding]:
    check, in_loss = Check("entropy_sign", site=played.site("entropy")), surrogate.entropy
    if played.policy.is_gaussian and not played.scores.perturbations[..., -1].any():
        if not any(update.backward.bare for update in played.recording.updates):
            yield check.passed("the deviation is not learned, so entropy has no gradient")
            return
        in_loss = _entropy_of_bare_deviation(played, surrogate)
    # Near a uniform policy, which a real one is at first, entropy looks like a KL term.
    distinct = surrogate.fits & ~(played.scores.real & bool(surrogate.penalty))
    read = _coefficient("entropy_coef", played, -in_loss / weights, distinct)
    if read is None:
        yield check.unread(obstacles.MIXED_DEVIATION)
        return
    bonus, setting = read
    yield setting
    check = check._replace(right=f"loss = ... - {abs(bonus):g} entropy")
    if bonus >= 0:
        yield check.passed()
    else:
        example = f"in each update, a nat more of entropy raises the loss by {-bonus:g}."
        yield check.failed(faults.ENTROPY_PENALTY, f"loss = ... + {-bonus:g} entropy", example)


def judge_kl_penalty(played: Played, surrogate: Surrogate, weights: Array) -> Iterator[Finding]:
    # A real network hardly moves, so its KL is too small to read.
    values, scripted = surrogate.kl / weights, ~played.scores.real
    read = _coefficient("kl_coef", played, values, scripted, surrogate.penalty or "")
    penalty, setting = read or (0.0, Setting("kl_coef", 0.0, hidden=(-NEGLIGIBLE, NEGLIGIBLE)))
    yield setting
    yield Setting("kl_term", bool(surrogate.penalty))
    term = f"{abs(penalty):g} {surrogate.penalty or 'KL'}"
    check = Check("kl_penalty", f"loss = ... + {term}", played.site())
    if penalty >= 0:
        yield check.passed()
    else:
        example = f"in each update, a nat more of KL lowers the loss by {-penalty:g}."
        yield check.failed(faults.KL_REWARD, f"loss = ... - {term}", example)


def read_value_weight(played: Played, errors: Errors, weights: Array) -> Iterator[Setting]:
    """Only where one loss holds both: two optimizers have no common scale."""
    shown = errors[errors.weight != 0]
    places = np.searchsorted(shown.time, played.scores.time).clip(max=len(shown) - 1)
    together = shown.time[places] == played.scores.time
    values, note = shown.weight[places] / 2 / weights, "of the squared error, any 0.5 included"
    if read := _coefficient("value_coef", played, values, together, note):
        yield read[1]


def _coefficient(
    name: str, played: Played, values: Array, among: Array | bool = True, note: str = ""
) -> tuple[float, Setting] | None:
    """Its median over the first rounds, since it may be on a schedule."""
    known = np.flatnonzero(among & np.isfinite(values))
    if not len(known):
        return None
    rounds = played.scores.round[known]
    first, last = (
        float(np.median(values[known[rows]]))
        for rows in (rounds <= rounds[:200][-1], rounds >= rounds[-200:][0])
    )
    if abs(first) < NEGLIGIBLE:
        return 0.0, Setting(name, 0.0, hidden=(-NEGLIGIBLE, NEGLIGIBLE))
    if abs(last - first) > 3 * MARGIN * abs(first):
        note = f"{note}; at first, and later {last:.3g}".removeprefix("; ")
    value = rounded(first, MARGIN)
    return value, Setting(name, value, note, precision=2 * MARGIN)


def _entropy_of_bare_deviation(played: Played, surrogate: Surrogate) -> Array:
    """The mean shows nothing of a Gaussian's entropy. The deviation's own gradient does.

    It sums over all rows, so an update with a trained row that was not read is left out.
    """
    scores, everyone, deviations = played.scores, played.all, slice(played.policy.width, None)
    entropy, *penalty = (term(scores.parameters) for term in shared_terms(played, surrogate))
    others = surrogate.log_prob_gradient[:, None] * played.family.score(
        scores.parameters, surrogate.actions
    )
    others += surrogate.kl[:, None] * sum(penalty)
    counts, found = played.rows_in_loss(), np.full(len(scores), np.nan)
    trained_times, read = everyone.time[everyone.trained], scores.trained & surrogate.fits
    for time, value, gradient in played.policy.bare:
        rows = np.flatnonzero((scores.time == time) & read)
        if not 0 < len(rows) == np.count_nonzero(trained_times == time):
            continue
        for to_deviation, derivative in TO_DEVIATION:
            if np.allclose(to_deviation(value), scores.parameters[rows[0], deviations], 1e-4):
                rest = gradient.sum() - (others[rows, deviations] * derivative(value)).sum()
                of_one_row = (entropy[rows[0], deviations] * derivative(value)).sum()
                found[rows] = rest / (of_one_row * counts[rows])
                break
    return found
