"""Works out which observation each row that a network saw was made from.

Most rows are an observation's own numbers. Behind a normaliser, a resize or a frame stack, the
rows that an actor is shown just after a step teach the map from one to the other. An actor that
still plays at random is shown none, and then the ranges of the numbers do.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from minirl.audit.recorder.records import LayerInput
from minirl.audit.recorder.tags import BLOCKS
from minirl.audit.table import Array
from minirl.audit.table.steps import Steps

MIN_PAIRS, MAX_ENVS, CHUNK = 8, 64, 512
LayerInputs = Sequence[tuple[int, int, LayerInput]]  # each with its time and its process


class Map(NamedTuple):
    """tags[:, tag_columns] = subsamples[:, row_columns] * slopes + offsets."""

    tag_columns: Array
    row_columns: Array
    slopes: Array
    offsets: Array


class Names:
    def __init__(self, layer_inputs: LayerInputs, steps: Steps) -> None:
        by_bytes = {
            subsample.tobytes(): number for number, subsample in enumerate(steps.subsamples)
        }
        counts = Counter(subsample.tobytes() for subsample in steps.subsamples)
        self.observations: dict[int, int] = {}
        self.exact = True  # whether no name is a guess
        self.blanks = {0}  # rows of zeros, or of any one number
        changed = defaultdict(list)
        for time, process, layer_input in layer_inputs:
            keys = [subsample.tobytes() for subsample in layer_input.subsamples]
            is_blank = (np.ptp(layer_input.subsamples, axis=1) == 0) & (
                layer_input.subsamples.shape[1] > 1
            )
            is_blank |= ~layer_input.subsamples.any(1)
            self.blanks.update(layer_input.rows[is_blank].tolist())
            for row, key in zip(layer_input.rows.tolist(), keys, strict=True):
                if counts[key] == 1:
                    self.observations[row] = by_bytes[key]
            if not all(is_blank | [key in by_bytes for key in keys]):
                rest = layer_input._replace(
                    rows=layer_input.rows[~is_blank], subsamples=layer_input.subsamples[~is_blank]
                )
                changed[layer_input.shape].append((time, process, rest))
        for same_shape in changed.values():
            guesses = _guess(same_shape, steps) if len(steps.subsamples) > MIN_PAIRS else {}
            self.exact &= not guesses
            self.observations = guesses | self.observations

    @property
    def doubt(self) -> float:
        """The share of rows that may have the wrong name."""
        return 0 if self.exact else 0.01

    def __call__(self, rows: Array) -> Array:
        return np.array([self.observations.get(row, -1) for row in rows.tolist()], int)


def _guess(layer_inputs: LayerInputs, steps: Steps) -> dict[int, int]:
    """For inputs of one shape."""
    width = Counter(map(len, steps.subsamples)).most_common(1)[0][0]
    tags = np.stack([np.resize(subsample, width) for subsample in steps.subsamples]).astype(float)
    rows = np.concatenate([layer_input.rows for *_, layer_input in layer_inputs])
    subsamples = np.nan_to_num(
        np.concatenate([layer_input.subsamples for *_, layer_input in layer_inputs])
    ).astype(float)
    times = np.concatenate(
        [np.full(len(layer_input.rows), time) for time, _, layer_input in layer_inputs]
    )
    shown = np.searchsorted(steps.shown_at, times)

    def match(found: Map) -> dict[int, int]:
        points = subsamples[:, found.row_columns] * found.slopes + found.offsets
        own = tags[:, found.tag_columns]
        centre, spread = own.mean(0), own.std(0) + 1e-12
        nearest, clear = _nearest((points - centre) / spread, (own - centre) / spread, shown)
        return dict(zip(rows[clear].tolist(), nearest[clear].tolist(), strict=True))

    envs = np.unique(steps.env[:-1])[:MAX_ENVS]
    by_process = defaultdict(list)
    for time, process, layer_input in layer_inputs:
        by_process[process].append((time, layer_input))
    pairs = product(by_process.values(), envs)
    taught = filter(None, (_map_by_actor(own, steps, tags, env) for own, env in pairs))
    widest = max(taught, key=lambda found: len(found.tag_columns), default=None)
    names, most = match(widest) if widest else {}, max(100, 0.8 * len(set(rows)))
    if len(names) > most:
        return names
    by_range = map(
        match, _maps_by_range(subsamples, tags, is_image=len(layer_inputs[0][2].shape) == 3)
    )
    return next((found for found in by_range if len(found) > most), names)


def _map_by_actor(
    layer_inputs: Sequence[tuple[int, LayerInput]], steps: Steps, tags: Array, env: int
) -> Map | None:
    """If the first row that an actor is shown is this env's latest observation."""
    sizes = Counter(
        len(layer_input.rows)
        for _, layer_input in layer_inputs
        if len(layer_input.rows) <= steps.env.max() + 1
    )
    acting_size, own = (
        max(sizes, key=sizes.__getitem__, default=0),
        np.flatnonzero(steps.env == env),
    )
    latest = np.searchsorted(steps.shown_at[own], [time for time, _ in layer_inputs]) - 1
    pairs = {
        own[index]: layer_input.subsamples[0]
        for index, (_, layer_input) in zip(latest, layer_inputs, strict=True)
        if index >= 0 and len(layer_input.rows) == acting_size
    }
    if len(pairs) < MIN_PAIRS:
        return None
    settled = list(pairs)[min(len(pairs) // 2, len(pairs) - MIN_PAIRS) :]
    rows = np.nan_to_num(np.stack([pairs[number] for number in settled])).astype(float)
    correlations = np.abs(_standardized(tags[settled]).T @ _standardized(rows)) / len(rows)
    columns = [
        (column, partner, *line)
        for column, partner in enumerate(correlations.argmax(1))
        if correlations[column, partner] > 0.5
        and (line := _line(rows[:, partner], tags[settled, column]))
    ]
    return Map(*map(np.array, zip(*columns, strict=True))) if columns else None


def _line(x: Array, y: Array) -> tuple[float, float] | None:
    """Without the worst fifth, since a few pairs are wrong, such as a final observation's."""
    kept = np.ones(len(x), bool)
    for _ in range(4):
        slope, offset = np.linalg.lstsq(np.c_[x, np.ones(len(x))][kept], y[kept], rcond=None)[0]
        misses = np.abs(slope * x + offset - y)
        kept = misses <= np.quantile(misses, 0.8)
    return (slope, offset) if misses[kept].std() < 0.05 * y.std() else None


def _maps_by_range(subsamples: Array, tags: Array, is_image: bool) -> Iterator[Map]:
    """Tags fill their range evenly. A row's last columns are taken for some run of a tag's."""
    count = min(BLOCKS**2 if is_image else subsamples.shape[1], tags.shape[1])
    row_columns = np.arange(subsamples.shape[1])[-count:]
    ends = 0.02, 0.98  # a script may have tried its network on a few made-up rows
    (low, high), tag_ends = (
        np.quantile(subsamples[:, row_columns], ends, 0),
        np.quantile(tags, ends, 0),
    )
    for first in range(tags.shape[1] - count + 1):
        tag_low, tag_high = tag_ends[:, first : first + count]
        slopes = (tag_high - tag_low) / (high - low + 1e-12)
        yield Map(first + np.arange(count), row_columns, slopes, tag_low - slopes * low)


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
