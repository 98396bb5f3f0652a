"""Python imports this at its start, because the audit puts this folder on PYTHONPATH."""

import os
import sys
from importlib import import_module, machinery, util

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = "_minirl_recorder"  # a name of its own, since the script may import minirl too


def start_recorder() -> None:
    spec = util.spec_from_file_location(PACKAGE, os.path.join(HERE, os.pardir, "__init__.py"))
    assert spec is not None
    sys.modules[PACKAGE] = util.module_from_spec(spec)
    import_module(f"{PACKAGE}.install").install()


def run_hidden_sitecustomize() -> None:
    """The script's environment may have a file of this name, which this one hides."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
    spec = machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))


try:
    start_recorder()
except BaseException:  # Python would print the error and run the script without it
    sys.excepthook(*sys.exc_info())
    os._exit(1)
run_hidden_sitecustomize()
