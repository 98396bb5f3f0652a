"""The process in which an adapter runs: `python -P process.py ADAPTER [TASK]`.

It answers pickled calls on stdin with pickled replies on stdout. The library is imported only here,
so that it can crash or hang without taking pytest along. Given the file of a task, it only
trains on that, for the audit to watch.
"""

from __future__ import annotations

import dis
import gc
import importlib
import os
import pickle
import sys
import traceback
from typing import Any

import numpy as np

from minirl.testing.host.messages import ACCIDENT, ADAPTER, Call, Reply, pack
from minirl.testing.protocol import Unsupported


class Host:
    """Keeps the adapter, and the agents and buffers that it has made, by number."""

    def __init__(self, adapter_name: str) -> None:
        self.adapter_name = adapter_name
        self.objects: dict[int, Any] = {}

    def answer(self, call: Call) -> Reply:
        try:
            return self._perform(call)
        except Unsupported as refusal:
            return Reply("unsupported", str(refusal))
        except (Exception, SystemExit) as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            kinds += [] if _is_deliberate(error) else [ACCIDENT]
            return Reply("raised", (kinds, str(error), _traceback_below_host(error)))

    def _perform(self, call: Call) -> Reply:
        if ADAPTER not in self.objects:
            self.objects[ADAPTER] = _load(self.adapter_name)
        target = (
            self.objects.pop(call.target) if call.name == "close" else self.objects[call.target]
        )
        if not hasattr(target, call.name):
            return Reply("missing")
        member = getattr(target, call.name)
        if call.args is None:
            return Reply("returned", None if callable(member) else member)
        before = pickle.dumps(call.args)
        result = member(*call.args)
        if call.keep_as is not None:
            self.objects[call.keep_as] = result
            return Reply("returned")
        if hasattr(result, "__array__"):  # a tensor would drag its library into pytest
            result = np.asarray(result)
        pack(result)  # fail here, where the failure can be reported
        return Reply("returned", result, changed_args=pickle.dumps(call.args) != before)


def _load(adapter: str) -> Any:
    """By name, since the kit itself depends on no adapter."""
    # A library's imports leave a million objects, which every full collection would visit.
    gc.set_threshold(50_000)
    loaded = importlib.import_module("minirl.adapters").load(adapter)
    gc.freeze()
    return loaded


def _is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` made it, and not an operation that went wrong."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return bool(last and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS")


def _traceback_below_host(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    lines = "".join(traceback.format_exception(type(error), error, frames)).splitlines()
    return "\n".join(line for line in lines if line.strip(" ^~"))


def main() -> None:
    if len(sys.argv) > 2:
        with open(sys.argv[2], "rb") as file:
            _load(sys.argv[1]).train(pickle.load(file))
        return
    # Take the pipes for ourselves: whatever the library prints goes to stderr, which is the log.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    host = Host(sys.argv[1])
    while calls.peek(1):
        replies.write(pack(host.answer(pickle.load(calls))))
        replies.flush()


if __name__ == "__main__":
    main()
