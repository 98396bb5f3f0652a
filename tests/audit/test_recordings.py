"""A saved recording holds what the judges were given, and nothing of the machine that made it."""

import lzma
import pickle
import re
import shutil

import numpy as np
import pytest

from minirl.audit import recording
from minirl.audit.recorder.records import Remark, Seeded, Site, Step
from minirl.audit.table.world import World
from nightly.audit import sources
from nightly.audit.recordings import FOLDER, SAVED, replay


def test_records_come_back_without_their_folders_or_numpys_modules(tmp_path):
    subsample = np.arange(6, dtype=np.float32)[::2]
    site = Site(str(tmp_path / "train.py"), 7)
    given = [Step(0, subsample), Seeded(0, np.int64(3)), Remark("softmax", "twice", site)]
    path = tmp_path / "saved.xz"
    recording.save(World([(1, record) for record in given], finished=True), path)
    world = recording.load(path)
    (_, step), *rest = world.in_order
    np.testing.assert_array_equal(step.subsample, subsample, strict=True)
    assert rest == [(1, Seeded(0, 3)), (1, Remark("softmax", "twice", Site("train.py", 7)))]
    assert world.finished
    assert b"multiarray" not in lzma.decompress(path.read_bytes())


def test_loading_runs_no_code(tmp_path):
    (path := tmp_path / "saved.xz").write_bytes(lzma.compress(pickle.dumps(print)))
    with pytest.raises(pickle.UnpicklingError, match="print is no part of a recording"):
        recording.load(path)


def test_the_recordings_are_small_and_hold_no_path():
    paths = sorted(FOLDER.iterdir())
    names = [path.name.partition(".")[0] for path in paths]
    assert sorted(names) == sorted(SAVED), "run make recordings"
    assert sum(path.stat().st_size for path in paths) < 7.5e6
    for path in paths:
        assert not re.search(rb"[/\\]\w+\.py", lzma.decompress(path.read_bytes())), path.name


def test_a_recording_of_an_earlier_trainer_is_refused(tmp_path, monkeypatch):
    trainers = shutil.copytree(sources.HERE / "trainers", tmp_path / "trainers")
    monkeypatch.setattr(sources, "HERE", tmp_path)
    replay("q-target-attached", tmp_path)
    with (trainers / "rainbow_dqn.py").open("a") as file:
        file.write("GAMMA = 0.5\n")
    with pytest.raises(AssertionError, match="run make recordings"):
        replay("q-target-attached", tmp_path)
