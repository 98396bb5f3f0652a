"""The only bridge between the conformance kit and trainers.

Each module here is the adapter of that name, unless its name starts with an underscore.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

CONFIG_NAMES = ("PPO", "APPO", "DQN")


def load(name: str) -> object:
    """The adapter called `name`: a built-in one, or the path of a Python file.

    The file is either an adapter or an edited copy of one of minirl's algorithm files.
    """
    if not name.endswith(".py"):
        return _load_built_in(name)
    module = _load_file(Path(name))
    for config_name in CONFIG_NAMES:
        config = getattr(module, config_name, None)
        if isinstance(config, type) and config.__module__ == module.__name__:
            from minirl.adapters.reference import Reference

            return module if hasattr(module, "unsupported") else Reference.of_copy(config)
    return module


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
