"""A run's metrics as TensorBoard events: one file for each stretch of training."""

import os
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

EVENTS = "events.out.tfevents.*.minirl"
HEADER, CHECKSUM_BYTES = struct.Struct("<QI"), 4  # a record: length, checksum, event, checksum


class EventFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / EVENTS.replace("*", f"{time.time():.6f}.{socket.gethostname()}")

    def start(self, step: int) -> None:
        """A TensorBoard that is already open forgets what it has read from this step on."""
        self._write(file_version="brain.Event:2")
        self._write(step=step, session_log=SessionLog(status=SessionLog.START))

    def log(self, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=metrics[name]) for name in metrics]
        self._write(step=int(metrics["steps"]), summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        with open(self.path, "ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def cut_after(path: Path, step: int) -> None:
    """Not every loader of TensorBoard's heeds a restart, so the later events have to go."""
    content, end = path.read_bytes(), 0
    while (start := end + HEADER.size) <= len(content):
        stop = start + HEADER.unpack_from(content, end)[0]
        try:
            if (
                stop + CHECKSUM_BYTES > len(content)
                or Event.FromString(content[start:stop]).step > step
            ):
                break
        except DecodeError:
            break
        end = stop + CHECKSUM_BYTES
    os.truncate(path, end)
