"""The kit of the conformance suite: all that an adapter needs, and its checks as pytest tests."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minirl.testing.protocol import Adapter, Agent, Case, History, Task, Unsupported
from minirl.testing.views import Draw, Replay, ReplaySpec, Snapshot, Step

if TYPE_CHECKING:
    from minirl.testing.plugin import check_tests

__all__ = [
    "Adapter",
    "Agent",
    "Case",
    "Draw",
    "History",
    "Replay",
    "ReplaySpec",
    "Snapshot",
    "Step",
    "Task",
    "Unsupported",
    "check_tests",
]


def __getattr__(name: str) -> Any:
    """On first use, since the adapter's own Python may have no pytest."""
    if name != "check_tests":
        raise AttributeError(f"module 'minirl.testing' has no attribute {name!r}")
    return import_module("minirl.testing.plugin").check_tests
