"""An event file of our own, for runs that have no TensorBoard logger."""

import io
import os
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, time

import fsspec
from fsspec.implementations.local import LocalFileSystem
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_FLUSH_SECONDS = 10


class EventFile:
    """Writes on the caller's thread. TensorBoard's own writer has a worker, which can miss reporting a full disk.

    `logdir` may be a function, for a run whose files can move.
    """

    def __init__(self, logdir: str | Callable[[], str]) -> None:
        self._logdir = logdir if callable(logdir) else lambda: logdir
        self._name = (
            f"events.out.tfevents.{int(time()):010d}.{socket.gethostname()}.{os.getpid()}.{uuid.uuid4().hex[:8]}"
        )
        self._pieces = 0
        self._pending = [Event(wall_time=time(), file_version="brain.Event:2")]
        self._flushed_at = monotonic()

    def add_summary(self, summary: Summary, global_step: int, walltime: float) -> None:
        self._pending.append(Event(summary=summary, step=global_step, wall_time=walltime))
        if monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        events = self._pending
        self._pending = []
        self._flushed_at = monotonic()
        if not events:
            return
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        filesystem, folder = fsspec.url_to_fs(self._logdir())
        filesystem.makedirs(folder, exist_ok=True)
        if isinstance(filesystem, LocalFileSystem) and not self._pieces:
            # A mounted bucket looks local, and refuses.
            with suppress(OSError):
                with filesystem.open(f"{folder}/{self._name}", "ab") as file:
                    file.write(records.getvalue())
                return
        # An object cannot be appended to, and TensorBoard reads a folder's files in the order of their names.
        self._pieces += 1
        filesystem.pipe_file(f"{folder}/{self._name}.{self._pieces:08d}", records.getvalue())
