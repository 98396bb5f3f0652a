"""Bugs that the audit was not built on: mechanical mutants, and the faults of blind.toml.

The faults were written by a model that saw the trainers and nothing of the audit. A mutant counts
if it runs, and changes the weights that its trainer reaches on a random env, without the audit.
"""

import ast
import hashlib
import multiprocessing
import tomllib
from itertools import islice, zip_longest
from typing import NamedTuple

import psutil

from nightly.audit import fingerprint
from nightly.audit.choices import CHOICES
from nightly.audit.planted import HERE, audit
from nightly.audit.sources import edited
from nightly.suite.mutations import mutants_in

SEED = 0
# One correct trainer for each paper, and for masks and memory.
SUBJECTS = ["vector", "one-step-actor-critic", "asynchronous", "impala", "recurrent", "monte-carlo"]
SUBJECTS += ["baseline", "rainbow", "sequences", "categorical", "quantiles", "q-lambda", "soft"]
SUBJECTS += ["soft-and-discrete", "twin-delayed", "deterministic"]
SET_UP = "mlp", "linear", "make_env", "observe", "Config", "Rows", "Masks", "Board"
SURVIVORS = tomllib.loads((HERE / "survivors.toml").read_text())


class Bug(NamedTuple):
    name: str
    source: str
    arguments: tuple
    settings: dict  # that the audit is told to expect, since a mutant may only change a constant

    def __str__(self):
        return self.name

    def audit(self, folder):
        (folder / "train.py").write_text(self.source)
        stated = [f"{name}={x}" for name, x in self.settings.items() if x != "unread"]
        options = ["--max-seconds=60", *(["--expect", *stated] if stated else [])]
        return audit(folder, *self.arguments, options=options)


def blind_faults():
    for name, fault in tomllib.loads((HERE / "blind.toml").read_text()).items():
        yield Bug(name, edited(fault["trainer"], fault["edits"]), fault.get("arguments", ()), {})


def mutants(count):
    """From each subject in turn."""
    turns = zip_longest(*map(_mutants_of, SUBJECTS))
    return islice((bug for turn in turns for bug in turn if bug), count)


def _mutants_of(name):
    """In the order of a hash of their names. What only sets a training up is left alone."""
    subject = CHOICES[name]
    source = edited(subject.trainer, subject.edits)
    parts = {getattr(node, "name", ""): node for node in ast.parse(source).body}
    main = parts.get("main") or parts["train"]
    loops = [node for node in main.body if isinstance(node, ast.For | ast.While)]
    loop = max(loops, key=lambda node: node.end_lineno - node.lineno)
    spans = [(parts[name].lineno, parts[name].end_lineno) for name in SET_UP if name in parts]
    spans.append((main.lineno, loop.lineno))
    found = [
        mutant
        for mutant in mutants_in(source.encode(), name)
        if not any(start < mutant.line <= end for start, end in spans)
    ]
    found.sort(key=lambda mutant: hashlib.sha256(f"{SEED} {mutant.name}".encode()).digest())
    right = _weights(source, subject.arguments)
    assert right, f"{name} does not train"
    assert right == _weights(source, subject.arguments), f"{name} does not repeat"
    for mutant in found:
        changed = source[: mutant.start] + mutant.new + source[mutant.start + len(mutant.old) :]
        if _weights(changed, subject.arguments) not in (None, right):
            yield Bug(mutant.name, changed, subject.arguments, subject.settings)


def _weights(source, arguments):
    """None if it crashes, hangs or turns them to NaN."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([fingerprint.__name__, "torch._dynamo"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=fingerprint.train, args=(source, arguments, theirs))
    process.start()
    found = ours.recv() if ours.poll(20) else None
    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        each.kill()
    return found
