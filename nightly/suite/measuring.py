"""Runs one function over many faults, on every core, and keeps each answer as it comes."""

import hashlib
import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path


def measure(function, faults, folder, processes=None):
    """{fault: function(fault, an empty folder)}, as JSON gives it back.

    An answer that lies in `folder` is used again, so an interrupted job goes on where it was.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(processes or os.cpu_count(), get_context("spawn")) as pool:
        answers = pool.map(partial(_answer, function, folder), faults)
        return dict(zip(map(str, faults), answers, strict=True))


def answered(fault, folder):
    return _file(fault, folder).exists()


def _file(fault, folder):
    return folder / f"{hashlib.sha256(str(fault).encode()).hexdigest()[:16]}.json"


def _answer(function, folder, fault):
    file = _file(fault, folder)
    if not file.exists():
        with tempfile.TemporaryDirectory() as scratch:
            answer = function(fault, Path(scratch))
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps({"fault": str(fault), "answer": answer}), encoding="utf-8")
        draft.replace(file)
    return json.loads(file.read_text(encoding="utf-8"))["answer"]
