"""The only bridge between the conformance kit and trainers: one module for each library."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

# Each built-in adapter, and the extra that installs its library.
BUILT_IN = {"reference": None, "sb3": "sb3", "rllib": "rllib"}


def load(name: str) -> object:
    """The adapter called `name`: a built-in one, or the path of a Python file.

    The file is either an adapter or an edited copy of one of minirl's algorithm files.
    """
    if name in BUILT_IN:
        return _load_built_in(name)
    module = _load_file(Path(name))
    if hasattr(module, "unsupported") or not any(hasattr(module, c) for c in _CONFIG_NAMES):
        return module
    from minirl.adapters.reference import EditedAlgorithm

    return EditedAlgorithm(module)


_CONFIG_NAMES = ("PPO", "APPO", "DQN")


def _load_built_in(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if BUILT_IN[name] is None:
            raise
        raise ModuleNotFoundError(
            f"The {name} adapter needs {error.name}. Install minirl's [{BUILT_IN[name]}] extra."
        ) from error


def _load_file(path: Path) -> ModuleType:
    """Import by name, so that child processes can import the file and its neighbours too."""
    if path.stem in sys.modules:
        raise ImportError(f"{path.name} has the name of the module {path.stem!r}. Rename the file.")
    sys.path.insert(0, str(path.parent))
    return importlib.import_module(path.stem)
