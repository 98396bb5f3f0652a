"""Splits a policy's loss into its parts, from the gradient and the curvatures of each row.

Near the current policy, a row's loss is

    g * ratio^power / power + a * entropy + b * KL,

where g is the row's own, and a and b are its update's. The power is 1 for PPO, and 0 for the
log-probability of A2C. A row has more derivatives than unknowns, so only the right power, the right
action and the right terms fit.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from minirl.audit.judges.fitting import consensus, fit_groups, group_mean, sample_groups, share
from minirl.audit.judges.played import Played
from minirl.audit.table import Array
from minirl.audit.table.scores import Scores
from minirl.audit.table.visits import groups

Gradient = Callable[[Array], Array]  # of some term, at any parameters
DRAWN, CLIPPED, ANOTHER = "the action that was drawn", "the action after clipping", "another action"
PENALTIES = "KL(old || new)", "KL(new || old)", "(ratio - 1 - log ratio)", "(log ratio)^2 / 2"
TARGET_PENALTIES = "KL(target || new)", "KL(new || target)"
TOLERANCE = 1e-3  # scripts add small constants inside their logarithms
ENOUGH = 0.97  # of the rows, for a form to be the loss's


@dataclass(frozen=True)
class Form:
    power: float
    scored: str  # which action
    penalty: str | None
    actions: Array  # [rows, dimensions]


@dataclass(frozen=True)
class Surrogate(Form):
    log_prob_gradient: Array  # [rows], g; exactly 0 where the row is clipped
    resolution: Array  # [rows]: a smaller g reads as 0 too
    entropy: Array  # [rows], its coefficient in the loss
    kl: Array  # [rows]
    fits: Array  # [rows]

    @property
    def is_read(self) -> bool:
        return share(self.fits) >= ENOUGH


def read_surrogate(played: Played) -> Surrogate:
    """The simplest form that fits a sample of the updates, fitted to all of them."""
    sample, forms = sample_groups(played.group), _forms(played)
    best = next(forms)
    best_share = share(_fit(played, best, sample).fits)
    while best_share < 0.998 and (form := next(forms, None)):
        fitting = share(_fit(played, form, sample).fits)
        # A penalty is one more free number, so it must explain much of what was left.
        if fitting > best_share + (min(0.1, 0.7 * (1 - best_share)) if form.penalty else 0.002):
            best, best_share = form, fitting
    found = [_fit(played, best)]
    if best_share < 0.9 and len(played.recording.actions.sizes) == 1:
        found += [_fit_any_action(played, power) for power in (1.0, 0.0)]
    return max(found, key=lambda surrogate: share(surrogate.fits))


def shared_terms(played: Played, form: Form, rows: Array | slice = slice(None)) -> list[Gradient]:
    """The gradients of the entropy, and of the penalty if there is one."""
    family, old, actions = played.family, played.acted[rows], form.actions[rows]
    target = np.where(np.isnan(played.targeted[rows]), old, played.targeted[rows])

    def log_ratio(at: Array) -> Array:
        return np.asarray(family.log_prob(at, actions) - family.log_prob(old, actions))[:, None]

    penalties: list[Gradient] = [
        lambda at: family.kl_gradient(at, old),
        lambda at: family.reverse_kl_gradient(at, old),
        lambda at: np.expm1(log_ratio(at)) * family.score(at, actions),
        lambda at: log_ratio(at) * family.score(at, actions),
        lambda at: family.kl_gradient(at, target),
        lambda at: family.reverse_kl_gradient(at, target),
    ]
    chosen = [penalties[(PENALTIES + TARGET_PENALTIES).index(form.penalty)]] if form.penalty else []
    return [family.entropy_gradient, *chosen]


def _forms(played: Played) -> Iterator[Form]:
    """The right ones come first."""
    scores, steps, here = played.scores, played.steps, played.scores.observation
    powers = dict.fromkeys([1.0, 0.0, -1.0, 1 / played.policy.dimensions])
    penalties = [None, *(TARGET_PENALTIES if played.policy.target_layers else ()), *PENALTIES]
    for penalty, power in product(penalties, powers):
        yield Form(power, DRAWN, penalty, played.drawn(here))
    others = [
        ("the most likely action", played.family.mode(scores.parameters)),
        ("the action of the step before", played.drawn(steps.previous[here])),
        ("the action of the step after", played.drawn(steps.following[here])),
    ]
    if played.policy.is_gaussian:
        redrawn = np.nan_to_num(played.policy.draws.latest(here, scores.time))
        others += [(CLIPPED, played.received[here]), (CLIPPED, _unstretched(played))]
        others += [("an action that is drawn anew", redrawn)]
    for (scored, actions), power in product(others, (1.0, 0.0)):
        yield Form(power, scored, None, actions)


def _unstretched(played: Played) -> Array:
    """The env's actions on the policy's scale, for a script that clips and then stretches."""
    here, columns = played.scores.observation, []
    for drawn, sent in zip(played.drawn(here).T, played.received[here].T, strict=True):
        inside = (sent > sent.min()) & (sent < sent.max())
        line, _ = consensus(drawn[inside], np.c_[sent, np.ones(len(sent))][inside])
        columns.append(np.polyval(line, sent))
    return np.stack(columns, 1)


def _fit(played: Played, form: Form, rows: Array | slice = slice(None)) -> Surrogate:
    scores, group = played.scores[rows], groups(played.group[rows])
    observed = scores.derivatives.reshape(len(scores), -1).astype(float)  # [N, E]
    pattern = _pattern(played, scores, form.actions[rows], form.power)  # [N, E]
    terms = [_derivatives(gradient, scores) for gradient in shared_terms(played, form, rows)]
    shared = np.stack(terms, 2)  # [N, E, terms]

    # Each row's own g takes all that lies along its pattern. The shared terms fit the rest.
    length = np.linalg.norm(pattern, axis=1) + 1e-30
    unit = pattern / length[:, None]
    rest = observed - unit * (unit * observed).sum(1, keepdims=True)
    shared_rest = shared - unit[..., None] * np.einsum("ne,nek->nk", unit, shared)[:, None]
    size = np.linalg.norm(observed, axis=1)
    tolerance = TOLERANCE * size + 1e-5 * np.sqrt(group_mean(size**2, group))
    weights, fits = fit_groups(rest, shared_rest, group, tolerance)

    along = (unit * (observed - np.einsum("nek,nk->ne", shared, weights))).sum(1)
    own = np.where(np.abs(along) > tolerance, along / length, 0)
    kl = weights[:, 1] if form.penalty else np.zeros(len(scores))
    read = dict(log_prob_gradient=own, resolution=tolerance / length, entropy=weights[:, 0], kl=kl)
    return Surrogate(**vars(form), **read, fits=fits)


def _fit_any_action(played: Played, power: float) -> Surrogate:
    """Each row may score whichever discrete action fits it best."""
    scores = played.scores
    observed = scores.derivatives.reshape(len(scores), -1)
    choices = (np.full((len(scores), 1), action) for action in range(played.policy.width))
    patterns = np.stack([_pattern(played, scores, actions, power) for actions in choices])
    patterns /= np.linalg.norm(patterns, axis=2, keepdims=True) + 1e-30
    entropy, weight = _derivatives(played.family.entropy_gradient, scores), np.zeros(len(scores))
    for _ in range(3):  # the actions and the entropy's weight improve each other
        matches = np.abs((patterns * (observed - weight[:, None] * entropy)).sum(2))
        surrogate = _fit(played, Form(power, ANOTHER, None, matches.argmax(0)[:, None]))
        weight = surrogate.entropy
    return surrogate


def _pattern(played: Played, scores: Scores, actions: Array, power: float) -> Array:
    """The derivatives that a g of 1 gives."""
    family = played.family
    now = family.log_prob(scores.parameters, actions)

    def gradient(at: Array) -> Array:
        ratios = np.exp(power * (family.log_prob(at, actions) - now))
        return np.asarray(ratios[:, None] * family.score(at, actions))

    return _derivatives(gradient, scores)


def _derivatives(gradient: Gradient, scores: Scores) -> Array:
    """[N, 3 * width], as in `Scores.derivatives`. The curvatures are central differences."""
    at, step = scores.parameters, 1e-5
    perturbations = step * scores.perturbations.swapaxes(0, 1).astype(float)
    curvatures = [
        (gradient(at + perturbation) - gradient(at - perturbation)) / (2 * step)
        for perturbation in perturbations
    ]
    recorded = scores.perturbations[:, :1] != 0
    return np.asarray(np.stack([gradient(at), *curvatures], 1) * recorded).reshape(len(at), -1)
