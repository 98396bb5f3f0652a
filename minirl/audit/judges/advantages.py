"""What multiplies each row's ratio, and which old policy that ratio is taken against.

A row's slope is -weight * advantage * ratio. Normalisation is a line, so the right advantage and
the right ratio are those that put each update's rows on one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minirl.audit.judges import targets as blames
from minirl.audit.judges.critic import Returns
from minirl.audit.judges.fitting import fit_groups, group_mean, rounded, share
from minirl.audit.judges.formulas import Blame
from minirl.audit.judges.surrogate import MIN_BATCH, SEARCHED_ROWS, Played, Surrogate
from minirl.audit.table import Array
from minirl.audit.table.critic import Critic
from minirl.audit.table.visits import groups

RIGHT_RATIO = "exp(log p(now) - log p(when it acted))"
TARGET_MINUS_VALUE = "target - V(t)"
TOGETHER = "together"
HORIZON = 300  # steps of a sum that are followed
TOLERANCE, ENOUGH = 2e-3, 0.97
NOT_CENTRED = (
    "the advantage is not target minus value",
    "Subtract the step's own value from its target.",
)
OTHER_ROW = ("advantages are off by one step", "Keep each advantage with the step that it is for.")


class Estimate(NamedTuple):
    formula: str
    values: Array
    lam: float | None = None  # if it is not the critic's
    blame: Blame | None = None


@dataclass(frozen=True)
class Advantages:
    """Arrays have one entry for each of `Played.scores`."""

    estimate: Estimate
    ratio_formula: str
    axis: str  # which rows are normalised together
    ratios: Array
    scale: Array  # weight * advantage = scale * estimate + shift
    shift: Array
    share: float  # of the rows that can tell, those that fit

    @property
    def weighted(self) -> Array:
        """Also where the clip hides it."""
        return np.asarray(self.scale * self.estimate.values + self.shift)


class _Reader:
    def __init__(self, played: Played, surrogate: Surrogate) -> None:
        self.played, self.surrogate = played, surrogate
        self.usable = surrogate.fits & (surrogate.slope != 0)

    def ratios(self) -> Iterator[tuple[str, Array]]:
        played, actions = self.played, self.surrogate.actions
        scores, steps, log_prob = played.scores, played.steps, played.family.log_prob
        now, acted = log_prob(scores.parameters, actions), log_prob(played.acted, actions)
        yield RIGHT_RATIO, np.exp(now - acted)
        if not self.surrogate.power:
            return
        before_round = played.policy.parameters(scores.observation, scores.round_began)
        yield RIGHT_RATIO, np.exp(now - log_prob(before_round, actions))
        yield "exp(log p(now) - log p(now)), which is always 1", np.ones(len(now))
        yield "exp(log p(now) - p(when it acted))", np.exp(now - np.exp(acted))
        yield "p(now)", np.exp(now)
        drawn = log_prob(played.acted, played.drawn(scores.observation))
        yield RIGHT_RATIO, np.exp(now - drawn)  # where another action is scored, which is reported
        for name, other in ("before", steps.previous), ("after", steps.following):
            rows = other[scores.observation]
            old = log_prob(
                played.policy.parameters(rows, steps.stepped_at[rows]), played.drawn(rows)
            )
            yield f"exp(log p(now) - log p(the step {name}))", np.exp(now - old)

    def axes(self) -> Iterator[tuple[str, Array]]:
        scores, steps = self.played.scores, self.played.steps
        here, batch = scores.observation, scores.batch_size()
        yield TOGETHER, self.played.group
        if len(np.unique(steps.env[here])) > 1:
            yield "for each env alone", groups(scores.round, batch, steps.env[here])
            acted = self.played.policy.centres.time_of_latest(here, steps.stepped_at[here])
            yield "for each time step alone", groups(scores.round, batch, acted)

    def used(self, ratios: Array) -> Array:
        """Weight times advantage, as each row's slope shows it."""
        power, slope = self.surrogate.power, self.surrogate.slope
        return np.asarray(-slope / (power * ratios**power) if power else -slope)

    def fit(
        self, estimate: Estimate, ratio: tuple[str, Array], axis: tuple[str, Array]
    ) -> Advantages:
        used, group = self.used(ratio[1]), axis[1]
        rows = self.usable & ~np.isnan(used + estimate.values)
        rows &= np.bincount(group, rows)[group] >= MIN_BATCH
        lines, fitting = np.full((group.max() + 1, 2), np.nan), 0.0
        if rows.sum() > 0.2 * self.usable.sum():
            size = np.sqrt(group_mean(used[rows] ** 2, group[rows]))
            columns = np.c_[estimate.values[rows], np.ones(rows.sum())]
            found, fits = fit_groups(
                used[rows, None], columns[:, None], group[rows], TOLERANCE * size
            )
            lines[group[rows]], fitting = found, share(fits)
        return Advantages(estimate, ratio[0], axis[0], ratio[1], *lines[group].T, fitting)


def read_advantages(
    played: Played, surrogate: Surrogate, critic: Critic, returns: Returns | None
) -> Advantages:
    """The combination that fits best. Likely ones are tried first."""
    reader = _Reader(played, surrogate)
    ratios, axes = list(reader.ratios()), list(reader.axes())
    forms = [(ratio, axes[0]) for ratio in ratios] + [(ratios[0], axis) for axis in axes[1:]]
    found = []
    for ratio, axis in forms:
        estimates = _from_critic(played, critic, returns)
        own = _own_sums(reader, critic, returns, ratio[1], axis[1]) if returns else iter(())
        for source in estimates, own:
            for estimate in source:
                found.append(reader.fit(estimate, ratio, axis))
                if found[-1].share > (0.999 if critic.recording.names.exact else ENOUGH):
                    return found[-1]
    return max(found, key=lambda advantages: advantages.share)


def find_swapped_actions(played: Played, surrogate: Surrogate, critic: Critic) -> Array | None:
    """Of two actions, one's probability is 1 minus the other's. So a ratio of the wrong one shows
    only as a flipped advantage. -> the rows that score it, if that explains all of them.
    """
    if played.recording.actions.sizes != (2,) or not surrogate.power:
        return None
    reader, group = _Reader(played, surrogate), played.group
    used, advantage = (
        reader.used(next(reader.ratios())[1]),
        next(_from_critic(played, critic, None)).values,
    )
    rows = reader.usable & ~np.isnan(advantage) & (np.bincount(group)[group] > 2 * MIN_BATCH)
    if not rows.any():
        return None
    squares, powers = used[rows] ** 2, advantage[rows, None, None] ** np.arange(3)
    factors, fits = fit_groups(
        squares[:, None], powers, group[rows], TOLERANCE * group_mean(squares, group[rows])
    )
    swapped = np.zeros(len(used), bool)
    swapped[rows] = used[rows] * (advantage[rows] + factors[:, 1] / factors[:, 2] / 2) < 0
    return swapped if share(fits) > ENOUGH and 0.02 < share(swapped[rows]) < 0.98 else None


def _from_critic(played: Played, critic: Critic, returns: Returns | None) -> Iterator[Estimate]:
    scores, steps = played.scores, played.steps
    here, target = scores.observation, critic.target_at(scores)
    advantage = target - critic.value_of(here, scores)
    yield Estimate(TARGET_MINUS_VALUE, advantage)
    for lookup in critic.values, critic.detached:  # the value may be computed anew for each update
        yield Estimate(TARGET_MINUS_VALUE, target - lookup.latest(here, scores.time)[:, 0])
    yield Estimate(
        "target", target, blame=NOT_CENTRED if returns else None
    )  # it may be the target's fault
    next_value = critic.value_of(steps.next[here], scores)
    yield Estimate("target - V(next)", target - next_value, blame=NOT_CENTRED)
    yield Estimate("target + V(t)", 2 * target - advantage, blame=NOT_CENTRED)
    by_step = np.full(len(steps.env), np.nan)
    by_step[here] = advantage
    yield Estimate("A(t+1)", by_step[steps.following[here]], blame=OTHER_ROW)
    yield Estimate("A(t-1)", by_step[steps.previous[here]], blame=OTHER_ROW)


class _Endings(NamedTuple):
    """What a sum of TD errors does at each kind of ending."""

    formula: str = ""
    blame: Blame | None = None
    bootstraps: tuple[str, ...] = ("time limit", "rollout end")
    runs_on: tuple[str, ...] = ()


CUT_SHORT, AT_LIMIT = "with no V(next) at a rollout's end", "with no V(next) at a time limit"
ENDINGS = [
    _Endings(),
    _Endings(AT_LIMIT, blames.NO_BOOTSTRAP["time_limit"], ("rollout end",)),
    _Endings(CUT_SHORT, blames.NO_BOOTSTRAP["rollout_end"], ("time limit",)),
    _Endings(f"{AT_LIMIT} or a rollout's end", blames.NO_BOOTSTRAP["time_limit"], ()),
    _Endings("which runs on past a time limit", blames.SUM_RUNS_ON, runs_on=("time limit",)),
    _Endings(
        "which runs on past any ending", blames.SUM_RUNS_ON, runs_on=("time limit", "termination")
    ),
    _Endings(
        f"{AT_LIMIT}, which runs on past any ending",
        blames.SUM_RUNS_ON,
        ("rollout end",),
        ("time limit", "termination"),
    ),
    _Endings(
        "with V(next) after a termination",
        blames.PAST_TERMINATION,
        ("time limit", "rollout end", "termination"),
    ),
]


def _own_sums(
    reader: _Reader, critic: Critic, returns: Returns, ratios: Array, group: Array
) -> Iterator[Estimate]:
    """GAE with a lambda of its own, where the critic learns other targets than the advantages'."""
    used = reader.used(ratios)
    sample = reader.usable & (group % (len(group) // SEARCHED_ROWS + 1) == 0) & ~np.isnan(used)
    for endings in ENDINGS:
        errors = _td_errors_ahead(critic, reader.played, returns, endings)
        rows = sample & ~np.isnan(errors.sum(1))
        if rows.sum() < 20:
            continue
        lam = _best_lambda(errors[rows], used[rows], groups(group[rows]), returns.gamma)
        values = errors @ (returns.gamma * lam) ** np.arange(errors.shape[1])
        formula = f"sum of ({returns.gamma:g} x {lam:g})^k TD error(t+k) {endings.formula}".strip()
        yield Estimate(formula, values, lam, endings.blame)


def _td_errors_ahead(critic: Critic, played: Played, returns: Returns, endings: _Endings) -> Array:
    """[N, steps]: each row's own TD error and those after it, with zeros where its sum has ended."""
    scores, steps, (gamma, _, rewards, _) = played.scores, played.steps, returns
    here, errors = scores.observation, list[Array]()
    while (here >= 0).any() and len(errors) < HORIZON:
        last = critic.is_last_of_rollout(here, scores)
        kinds = {
            "termination": steps.terminated[here],
            "time limit": steps.truncated[here],
            "rollout end": last & ~steps.ended[here],
        }
        bare = sum(rows for kind, rows in kinds.items() if kind not in endings.bootstraps)
        future = np.where(bare, 0, gamma * critic.value_of(steps.next[here], scores))
        paid = rewards.scale * rewards.shaped(steps.reward[here]) + rewards.shift
        errors.append(np.where(here >= 0, paid + future - critic.value_of(here, scores), 0))
        stops = last + sum(rows for kind, rows in kinds.items() if kind not in endings.runs_on)
        here = np.where(stops, -1, steps.following[here])
    return np.stack(errors, 1)


def _best_lambda(errors: Array, used: Array, group: Array, gamma: float) -> float:
    def centred(values: Array) -> Array:
        return np.asarray(values - group_mean(values, group))

    used, errors = centred(used), np.apply_along_axis(centred, 0, errors)
    members = (group == np.arange(group.max() + 1)[:, None]).astype(np.float32)
    low, high = 0.0, 1.0
    for _ in range(5):  # ever finer grids
        grid = np.linspace(low, high, 21)
        sums = errors @ (gamma * grid) ** np.arange(errors.shape[1])[:, None]
        spread = (members @ sums**2) * (members @ used**2)[:, None] + 1e-300
        unexplained = np.abs(1 - (members @ (sums * used[:, None])) ** 2 / spread)
        best = int(np.sqrt(unexplained).sum(0).argmin())
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, 20)]
    return rounded(grid[best], 2e-4) if grid[best] > 1e-4 else 0.0
