"""Saved recordings, on which CI tests the judges without running a trainer.

`python -m nightly.audit.recordings` makes those that are missing or no longer pass, and removes
the ones that they replace. It leaves the others alone, since each new file stays in git's history.
The nightly runs the same checks live.
"""

import hashlib
import os
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest import mock

from minirl.audit import recording, session
from minirl.audit.table.world import World
from nightly.audit import choices, correct, planted, unread

FOLDER = Path(__file__).parents[2] / "tests" / "audit" / "recordings"
# Each check takes a folder, and audits one trainer in it.
PLANTED = {
    group.split()[0]: partial(planted.assert_caught, names=group.split())
    for group in planted.GROUPS
}
CHECKS = PLANTED | unread.CHECKS
CHECKS |= {name: trainer.check for name, trainer in (correct.LIBRARIES | choices.CHOICES).items()}
# CI runs these live. Each has over 1 MB, but for the last, which has no update to be judged.
LIVE = ["explores-among-all", "exploration-repaired", "mass-lost", "epsilon-stays-at-one"]
LIVE += ["warm-up-never-ends"]
SAVED = [
    *(name for name in PLANTED if name not in LIVE),
    "limits-too-wide-to-reach",
    "lag-that-the-audit-made",
    "rounding-and-own-unscaling",
    "episodic",
    "sb3-a2c",
    "sb3-dqn",
]


def path_of(name, request):
    """It changes with the trainer's source, its arguments, and the fields of the records."""
    words = request.command[1:]
    sources = [Path(word).read_text("utf-8") if os.path.isfile(word) else word for word in words]
    fields = [(kind.__name__, kind._fields) for kind in recording.RECORD_TYPES]
    digest = hashlib.sha256(repr([sources, request.seed, fields]).encode()).hexdigest()
    return FOLDER / f"{name}.{digest[:8]}.xz"


def replay(name, folder):
    """Runs a check, whose audit judges the saved recording."""

    def judge_saved(request, algorithm, *_, **__):
        path = path_of(name, request)
        assert path.exists(), f"{name} has no recording of today's trainer: run make recordings"
        return session.Outcome(session.judge(recording.load(path), algorithm), 0, 0)

    with planted.replacing_listen(judge_saved):
        CHECKS[name](folder)


def passes(name, folder):
    try:
        replay(name, folder)
    except Exception:  # also of a file that is damaged, or too short to hold an update
        return False
    return True


def record(name, folder):
    """Runs a check live, and saves what the judges were given last."""
    with (
        planted.replacing_listen(mock.Mock(wraps=session.listen)) as listen,
        mock.patch.object(session, "judge", wraps=session.judge) as judging,
    ):
        CHECKS[name](folder)
    with chdir(folder):
        path = path_of(name, listen.call_args.args[0])
    whole = judging.call_args.args[0]
    # The start of a run will do if it shows the faults. That nothing shows takes all of it.
    lengths = [len(whole.in_order) // part for part in (16, 4, 2) if name in PLANTED]
    for world in [*(World(whole.in_order[:length]) for length in lengths), whole]:
        recording.save(world, path)
        if passes(name, folder):
            return path
    raise AssertionError(f"{name} passes live, and not on its recording")


def main():
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.iterdir():
        if path.name.partition(".")[0] not in SAVED:
            path.unlink()
    for name in SAVED:
        with tempfile.TemporaryDirectory() as folder:
            if not passes(name, Path(folder)):
                for outdated in FOLDER.glob(f"{name}.*"):
                    outdated.unlink()
                path = record(name, Path(folder))
                print(f"{path.name}: {path.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
