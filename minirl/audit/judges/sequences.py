"""How a recurrent trainer cuts its sequences. These are all choices."""

from collections.abc import Iterator

import numpy as np

from minirl.audit.findings import ANYTHING, Setting
from minirl.audit.recorder.records import TIME_LIMIT
from minirl.audit.table import Array
from minirl.audit.table.errors import Errors
from minirl.audit.table.histories import EMPTY
from minirl.audit.table.recording import Recording
from minirl.audit.table.scores import Scores
from minirl.audit.table.statistics import share


def read_sequences(recording: Recording, table: Errors | Scores) -> Iterator[Setting]:
    histories, steps = recording.world.histories, recording.steps
    moments, sequence = histories.find(table.moment), table.sequences(steps)
    trained = np.flatnonzero(table.trained & steps.real[table.observation] & (moments >= 0))
    yield _length("sequence_length", _usual_span(sequence, trained), is_capped=False)
    yield _length(
        "gradient_reach", int(histories.count(histories.attached)[moments[trained]].max())
    )

    # A row is read anew if that happens after its step, and for the same update as the next row.
    parent, update = (
        histories.parent.clip(-1),
        np.searchsorted(recording.update_times, histories.time),
    )
    anew = (histories.time > steps.stepped_at[histories.observation])[parent] & (
        update[parent] == update
    )
    openers = moments[trained[np.unique(sequence[trained], return_index=True)[1]]]
    unrolled = histories.count(anew)[openers]
    # Only a sequence that starts within an episode shows what it starts from.
    roots = np.array(
        [histories.chain(m)[-n] for m, n in zip(openers[-500:], unrolled[-500:], strict=True)]
    )
    inside = steps.previous[histories.observation[roots]] >= 0
    if not inside.any():
        note = "every sequence starts with its episode"
        yield Setting("initial_state", "zero", note, hidden=ANYTHING)
        yield Setting("burn_in", int(np.median(unrolled)) - 1, hidden=(TIME_LIMIT, np.inf))
        return
    is_zero = share(histories.parent[roots[inside]] == EMPTY) > 0.5
    yield Setting("initial_state", "zero" if is_zero else "stored")
    yield _length("burn_in", int(np.bincount(unrolled[-500:][inside]).argmax()) - 1)


def _usual_span(sequence: Array, trained: Array) -> int:
    """From a sequence's first trained row to its last. By chance, two may look like one."""
    order = np.argsort(sequence, kind="stable")
    rows = order[np.isin(order, trained)]
    places = np.argsort(order)[rows]
    firsts = np.unique(sequence[rows], return_index=True)[1]
    spans = np.maximum.reduceat(places, firsts) - places[firsts] + 1
    return int(np.quantile(spans, 0.9, method="nearest"))


def _length(name: str, rows: int, is_capped: bool = True) -> Setting:
    """What stops at an episode's end cannot show a length beyond the scripted episodes'."""
    if rows < TIME_LIMIT - 2 or (rows > TIME_LIMIT + 1 and not is_capped):
        return Setting(name, rows)
    return Setting(
        name, rows, "at least: the scripted episodes are no longer", hidden=(rows, np.inf)
    )
