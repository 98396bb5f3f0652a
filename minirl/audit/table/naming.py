"""Works out which observation each row that a network saw was made from.

Most rows are an observation's own numbers. Behind a normaliser, a resize or a frame stack, the
rows that an actor is shown just after a step teach the map from one to the other.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from minirl.audit.recorder.records import Sight
from minirl.audit.table import Array
from minirl.audit.table.steps import Steps

MIN_PAIRS = 8
MIN_CORRELATION = 0.95
CHUNK = 512


class Names:
    def __init__(self, sights: Sequence[tuple[int, Sight]], steps: Steps) -> None:
        by_bytes = {glimpse.tobytes(): number for number, glimpse in enumerate(steps.glimpses)}
        counts = Counter(glimpse.tobytes() for glimpse in steps.glimpses)
        self.observations: dict[int, int] = {}
        self.exact = True  # whether no name is a guess
        changed = defaultdict(list)
        for time, sight in sights:
            keys = [glimpse.tobytes() for glimpse in sight.glimpses]
            for row, key in zip(sight.rows.tolist(), keys, strict=True):
                if counts[key] == 1:
                    self.observations[row] = by_bytes[key]
            if not all(key in by_bytes for key in keys):
                changed[sight.shape].append((time, sight))
        for same_shape in changed.values():
            guesses = _guess(same_shape, steps)
            self.exact &= not guesses
            self.observations = guesses | self.observations

    def __call__(self, rows: Array) -> Array:
        return np.array([self.observations.get(row, -1) for row in rows.tolist()], int)


def _guess(sights: list[tuple[int, Sight]], steps: Steps) -> dict[int, int]:
    found = [_learn_map(sights, steps, env) for env in np.unique(steps.env[:-1])[:64]]
    maps = [candidate for candidate in found if candidate is not None]
    if not maps:
        return {}
    env, tag_columns, row_columns, slopes, offsets = max(maps, key=lambda found: len(found[1]))
    width = len(steps.glimpses[np.argmax(steps.env == env)])
    candidates = np.flatnonzero([len(glimpse) == width for glimpse in steps.glimpses])
    tags = np.stack([steps.glimpses[number] for number in candidates])[:, tag_columns]
    glimpses = np.concatenate([sight.glimpses for _, sight in sights])
    points = np.nan_to_num(glimpses[:, row_columns]) * slopes + offsets
    times = np.concatenate([np.full(len(sight.rows), time) for time, sight in sights])
    shown = np.searchsorted(steps.shown_at[candidates], times)
    centre, spread = tags.mean(0), tags.std(0)
    nearest, clear = _nearest((points - centre) / spread, (tags - centre) / spread, shown)
    rows = np.concatenate([sight.rows for _, sight in sights])
    return dict(zip(rows[clear].tolist(), candidates[nearest[clear]].tolist(), strict=True))


def _learn_map(
    sights: list[tuple[int, Sight]], steps: Steps, env: int
) -> tuple[int, Array, Array, Array, Array] | None:
    """If an actor's first row is this env's: which columns match, and the line through each."""
    own = np.flatnonzero(steps.env == env)
    latest = np.searchsorted(steps.shown_at[own], [time for time, _ in sights]) - 1
    # The last sight before the env's next step is the actor's, unless a learner's came later.
    usual = Counter(
        len(sight.rows) for _, sight in sights if len(sight.rows) <= steps.env.max() + 1
    )
    size = usual.most_common(1)[0][0] if usual else 0
    pairs = {
        own[index]: sight.glimpses[0]
        for index, (_, sight) in zip(latest, sights, strict=True)
        if index >= 0 and len(sight.rows) == size
    }
    if len(pairs) < MIN_PAIRS:
        return None
    settled = list(pairs)[min(len(pairs) // 2, len(pairs) - MIN_PAIRS) :]
    tags = np.stack([steps.glimpses[number] for number in settled]).astype(float)
    rows = np.nan_to_num(np.stack([pairs[number] for number in settled])).astype(float)
    correlations = _standardized(tags).T @ _standardized(rows) / len(tags)
    # A few pairs are wrong, such as a final observation's, so each line is fitted without them.
    tag_columns, row_columns, lines = [], [], []
    for column, partner in enumerate(np.abs(correlations).argmax(1)):
        if abs(correlations[column, partner]) < 0.5:
            continue
        x, y, kept = rows[:, partner], tags[:, column], np.ones(len(tags), bool)
        for _ in range(4):
            line = np.linalg.lstsq(np.c_[x, np.ones(len(x))][kept], y[kept])[0]
            misses = np.abs(np.polyval(line, x) - y)
            kept = misses <= np.quantile(misses, 0.8)
        if misses[kept].std() < (1 - MIN_CORRELATION) * y.std():
            tag_columns.append(column)
            row_columns.append(partner)
            lines.append(line)
    if not lines:
        return None
    slopes, offsets = np.transpose(lines)
    return env, np.array(tag_columns), np.array(row_columns), slopes, offsets


def _standardized(columns: Array) -> Array:
    return np.asarray((columns - columns.mean(0)) / (columns.std(0) + 1e-12))


def _nearest(points: Array, tags: Array, shown: Array) -> tuple[Array, Array]:
    """For each point, the nearest of the first `shown` tags, and whether it is clearly that one."""
    nearest, distances = np.zeros(len(points), int), np.zeros((len(points), 2))
    squares = np.square(tags, dtype=float).sum(1)
    for first in range(0, len(points), CHUNK):
        part = slice(first, first + CHUNK)
        count = max(int(shown[part].max()), 2)
        gaps = squares[:count] - 2 * points[part] @ tags[:count].T
        gaps[np.arange(count) >= shown[part, None]] = np.inf
        nearest[part], each = gaps.argmin(1), np.arange(len(gaps))
        distances[part, 0] = gaps[each, nearest[part]]
        gaps[each, nearest[part]] = np.inf
        distances[part, 1] = gaps.min(1)
    best, second = np.sqrt(np.maximum(distances + np.square(points).sum(1)[:, None], 0)).T
    # A running normaliser starts far from where it settles, and those rows stay unnamed.
    return nearest, (best < second / 3) & (best <= 10 * np.median(best) + 1e-3) & (best < 0.5)
