"""The only bridge between the conformance kit and trainers.

Each package here is the adapter of that name.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType


def load(name: str) -> object:
    """The adapter called `name`: a built-in one, or the path of a Python file.

    The file is either an adapter or an edited copy of one of minirl's algorithm files. A module
    is itself the adapter, unless it holds an object called `adapter`.
    """
    module = _load_file(Path(name)) if name.endswith(".py") else _load_built_in(name)
    if hasattr(module, "learn") and not hasattr(module, "train"):
        from minirl.adapters.reference import Reference  # only now: it imports torch
        from minirl.api.training import config_class_in

        return Reference.of_copy(config_class_in(module))
    return getattr(module, "adapter", module)


def _load_built_in(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if name == "reference":
            raise
        raise ModuleNotFoundError(
            f"The {name} adapter needs {error.name}. Install minirl's [{name}] extra."
        ) from error


def _load_file(path: Path) -> ModuleType:
    """Import by name, so that child processes can import the file and its neighbours too."""
    if path.stem in sys.modules:
        raise ImportError(f"{path.name} has the name of the module {path.stem!r}. Rename the file.")
    sys.path.insert(0, str(path.parent))
    return importlib.import_module(path.stem)
