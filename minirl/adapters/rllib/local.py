"""A private Ray that stays on this machine. Import this before Ray, which reads its settings then.

Left alone, Ray advertises a routable address, asks cloud metadata addresses which provider it runs
on (even with usage statistics off), and writes to ~/ray_results.
"""

import atexit
import os
import shutil
import site
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

OBJECT_STORE_BYTES = 200 * 2**20  # by default, 30% of the machine's memory


def _move_into_temporary_home() -> Path:
    if inherited := os.environ.get("MINIRL_RAY_HOME"):  # as by Ray's own workers
        return Path(inherited)
    if "ray" in sys.modules:
        raise ImportError("Import the rllib adapter before Ray, so that it can keep Ray local.")
    if find_spec("ray") is None:
        raise ModuleNotFoundError("No module named 'ray'", name="ray")
    home = Path(tempfile.mkdtemp(prefix="minirl-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)  # runs after Ray's own exit handler
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks for the provider
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),  # workers must still find `pip install --user` packages
        MINIRL_RAY_HOME=str(home),
        HOME=str(home),
        USERPROFILE=str(home),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this selects 127.0.0.1
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    return home


HOME = _move_into_temporary_home()


def start_ray() -> None:
    """Start Ray unless it is running. It stops when this process exits."""
    import ray

    if not ray.is_initialized():
        ray.init(
            address="local",  # never a cluster that the user has running
            num_cpus=2,  # one for each learner; samplers claim none
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
        )
