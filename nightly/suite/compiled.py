"""An adapter: the reference, with every update compiled. One that stays eager is a crash."""

import warnings
from dataclasses import replace

from minirl.adapters import reference

warnings.filterwarnings("error", "the update is not compiled")


def compiling(kind):
    def make(**settings):
        return replace(kind(**settings), compile=True)

    make.__module__ = kind.__module__  # where the adapter looks for gae() and its like
    return make


configs = {name: compiling(kind) for name, kind in reference.adapter.configs.items()}
adapter = reference.Reference(configs)
