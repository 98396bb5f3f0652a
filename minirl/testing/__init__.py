"""The kit of the conformance suite. These names are all that an adapter needs."""

from minirl.testing.protocol import Adapter, Agent, Case, History, Task, Unsupported
from minirl.testing.views import Draw, Replay, ReplaySpec, Snapshot, Step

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
]
