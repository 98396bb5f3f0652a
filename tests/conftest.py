import multiprocessing
import os
import sys

import torch
from hypothesis import settings

# Tests run side by side, so each process, and each process that it starts, keeps to one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="add the tests marked `nightly`")


def pytest_configure(config):
    """A spawned learner or actor spends seconds on imports, which a fork server does once.

    The whole matrix spawns them, as a user's program does. So does a test's own subprocess.
    """
    if sys.platform == "linux" and not config.getoption("--whole-matrix"):
        multiprocessing.set_start_method("forkserver", force=True)
        preloaded = ["minirl.api.training", "pytest", "torch._dynamo"]
        multiprocessing.set_forkserver_preload(preloaded)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole-matrix"):
        left_out = [item for item in items if item.get_closest_marker("nightly")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("nightly")]
