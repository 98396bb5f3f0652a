"""Splits a policy's loss into its parts, from the gradient and the bends of each row.

Near the current policy, a row's loss is

    slope * ratio^power / power + a * entropy + b * KL,

where `slope` is the row's own, and a and b are its update's. The power is 1 for PPO, and 0 for the
log-probability of A2C. A row has more derivatives than unknowns, so only the right power, the right
action and the right terms fit.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from minirl.audit.judges.distributions import Categoricals, Gaussians
from minirl.audit.judges.fitting import consensus, fit_groups, group_mean, share
from minirl.audit.table import Array
from minirl.audit.table.scores import Policy, Scores
from minirl.audit.table.visits import groups

Gradient = Callable[[Array], Array]  # of some term, at any parameters
DRAWN, ANOTHER = "the action that was drawn", "another action"
RECEIVED, REDRAWN = "the action after clipping", "an action that is drawn anew"
PENALTIES = None, "KL(old || new)", "KL(new || old)", "(ratio - 1 - log ratio)", "(log ratio)^2 / 2"
MIN_BATCH, SEARCHED_ROWS, TOLERANCE = 4, 2000, 1e-3


class Played:
    """The real steps that a policy was trained on, and how they were played."""

    def __init__(self, policy: Policy, scores: Scores) -> None:
        self.policy, self.recording, self.steps = policy, policy.recording, policy.recording.steps
        self.all, actions = scores, self.recording.actions
        self.family = Gaussians() if policy.is_gaussian else Categoricals(actions.sizes)
        self.received = self.steps.action - (0 if policy.is_gaussian else actions.low)
        acted = policy.parameters(scores.observation, self.steps.stepped_at[scores.observation])
        known = self.steps.real[scores.observation] & ~np.isnan(acted + scores.parameters).any(1)
        large = known & (scores.batch_size() >= MIN_BATCH)
        known = large if large.sum() > known.sum() / 2 else known
        self.scores, self.acted, sizes = scores[known], acted[known], scores.batch_size()[known]
        # Updates that are too small for a fit of their own share one with those of their size.
        self.group = groups(np.where(sizes >= MIN_BATCH, self.scores.time, -sizes))

    def drawn(self, observations: Array) -> Array:
        draws = self.policy.draws.latest(observations, self.steps.stepped_at[observations])
        received = self.received[observations]
        return np.where(np.isnan(draws), received, draws) if self.policy.is_gaussian else received

    def actions(self) -> Iterator[tuple[str, Array]]:
        """Those that the loss may have scored."""
        here, steps = self.scores.observation, self.steps
        yield DRAWN, self.drawn(here)
        yield "the most likely action", self.family.mode(self.scores.parameters)
        yield "the action of the step before", self.drawn(steps.previous[here])
        yield "the action of the step after", self.drawn(steps.following[here])
        if self.policy.is_gaussian:
            yield RECEIVED, self.received[here]
            yield RECEIVED, self._unstretched(here)
            yield REDRAWN, np.nan_to_num(self.policy.draws.latest(here, self.scores.time))

    def _unstretched(self, observations: Array) -> Array:
        """The env's actions on the policy's scale, for a script that clips and then stretches."""
        columns = []
        for drawn, sent in zip(
            self.drawn(observations).T, self.received[observations].T, strict=True
        ):
            inside = (sent > sent.min()) & (sent < sent.max())
            line, _ = consensus(drawn[inside], np.c_[sent, np.ones(len(sent))][inside])
            columns.append(np.polyval(line, sent))
        return np.stack(columns, 1)


@dataclass(frozen=True)
class Surrogate:
    """Arrays have one entry for each of `Played.scores`."""

    power: float
    scored: str
    penalty: str | None
    actions: Array
    slope: Array  # by the log-probability; exactly 0 where the row is clipped
    entropy: Array  # its coefficient in the loss
    kl: Array
    fits: Array


def read_surrogate(played: Played) -> Surrogate:
    """The simplest form that fits a sample of the updates, fitted to all of them."""
    stride = len(played.group) // SEARCHED_ROWS + 1
    sample = played.group % stride == 0
    powers = dict.fromkeys([1.0, 0.0, -1.0, 1 / played.policy.dimensions])
    best, best_share = (1.0, DRAWN, None, played.drawn(played.scores.observation)), 0.0
    for (scored, actions), penalty, power in product(played.actions(), PENALTIES, powers):
        if scored == DRAWN or (penalty is None and power in (0, 1)):
            fitting = share(_fit(played, sample, power, scored, penalty, actions).fits)
            if fitting > best_share + (0.1 if penalty else 0.002):
                best, best_share = (power, scored, penalty, actions), fitting  # type: ignore[assignment]
        if best_share > 0.998:
            break
    everything = np.ones(len(sample), bool)
    found = _fit(played, everything, *best)
    if best_share < 0.9 and len(played.recording.actions.sizes) == 1:
        others = [_fit_any_action(played, power) for power in (1.0, 0.0)]
        found = max([found, *others], key=lambda form: share(form.fits))
    return found


def gradients(played: Played, rows: Array, actions: Array, penalty: str | None) -> list[Gradient]:
    """Of the entropy, and of the penalty if there is one."""
    family, old = played.family, played.acted[rows]

    def log_ratio(at: Array) -> Array:
        return np.asarray(family.log_prob(at, actions) - family.log_prob(old, actions))[:, None]

    penalties: list[Gradient] = [
        lambda at: family.kl_gradient(at, old),
        lambda at: family.reverse_kl_gradient(at, old),
        lambda at: np.expm1(log_ratio(at)) * family.score(at, actions),
        lambda at: log_ratio(at) * family.score(at, actions),
    ]
    chosen = [penalties[PENALTIES.index(penalty) - 1]] if penalty else []
    return [family.entropy_gradient, *chosen]


def _fit(
    played: Played, rows: Array, power: float, scored: str, penalty: str | None, actions: Array
) -> Surrogate:
    scores, actions, group = played.scores[rows], actions[rows], groups(played.group[rows])
    observed = scores.derivatives.reshape(len(scores), -1).astype(float)
    pattern = _pattern(played, scores, actions, power)
    shared = np.stack(
        [_derivatives(g, scores) for g in gradients(played, rows, actions, penalty)], 2
    )
    length = np.linalg.norm(pattern, axis=1) + 1e-30
    unit = pattern / length[:, None]
    # Each row's own slope takes all that lies along its pattern. The shared terms fit the rest.
    rest = observed - unit * (unit * observed).sum(1, keepdims=True)
    shared_rest = shared - unit[..., None] * np.einsum("ne,nek->nk", unit, shared)[:, None]
    size = np.linalg.norm(observed, axis=1)
    floor = 1e-5 * np.sqrt(group_mean(size**2, group))
    weights, fits = fit_groups(rest, shared_rest, group, TOLERANCE * size + floor)
    along = (unit * (observed - np.einsum("nek,nk->ne", shared, weights))).sum(1)
    slope = np.where(np.abs(along) > floor + TOLERANCE * size, along / length, 0)
    kl = weights[:, 1] if penalty else np.zeros(len(scores))
    return Surrogate(power, scored, penalty, actions, slope, weights[:, 0], kl, fits)


def _fit_any_action(played: Played, power: float) -> Surrogate:
    """Each row may score whichever discrete action fits it best."""
    scores, everything = played.scores, np.ones(len(played.scores), bool)
    observed = scores.derivatives.reshape(len(scores), -1)
    choices = np.arange(played.policy.width)[:, None, None] * np.ones((len(scores), 1))
    patterns = np.stack([_pattern(played, scores, actions, power) for actions in choices])
    patterns /= np.linalg.norm(patterns, axis=2, keepdims=True) + 1e-30
    entropy, weight = _derivatives(played.family.entropy_gradient, scores), np.zeros(len(scores))
    for _ in range(3):
        rest = observed - weight[:, None] * entropy
        actions = np.abs((patterns * rest).sum(2)).argmax(0)[:, None]
        form = _fit(played, everything, power, ANOTHER, None, actions)
        weight = form.entropy
    return form


def _pattern(played: Played, scores: Scores, actions: Array, power: float) -> Array:
    family = played.family
    now = family.log_prob(scores.parameters, actions)

    def gradient(at: Array) -> Array:
        ratios = np.exp(power * (family.log_prob(at, actions) - now))
        return np.asarray(ratios[:, None] * family.score(at, actions))

    return _derivatives(gradient, scores)


def _derivatives(gradient: Gradient, scores: Scores) -> Array:
    """[N, 3 * width], as in `Scores.derivatives`. The bends are central differences."""
    at, step = scores.parameters, 1e-5
    probes = step * scores.probes.swapaxes(0, 1).astype(float)
    bends = [(gradient(at + probe) - gradient(at - probe)) / (2 * step) for probe in probes]
    recorded = scores.probes[:, :1] != 0
    return np.asarray(np.stack([gradient(at), *bends], 1) * recorded).reshape(len(at), -1)
