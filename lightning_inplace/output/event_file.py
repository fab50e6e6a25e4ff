"""An event file of our own, for runs that have no TensorBoard logger."""

import io
import os
import socket
import time

import fsspec
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_FLUSH_SECONDS = 10


class EventFile:
    """Writes on the caller's thread. TensorBoard's own writer has a worker, which can miss reporting a full disk."""

    def __init__(self, logdir: str) -> None:
        self._filesystem, self._folder = fsspec.url_to_fs(logdir)
        self._path = f"{self._folder}/events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}"
        self._pending = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        self._flushed_at = time.monotonic()

    def add_summary(self, summary: Summary, global_step: int, walltime: float) -> None:
        self._pending.append(Event(summary=summary, step=global_step, wall_time=walltime))
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        events, self._pending = self._pending, []
        self._flushed_at = time.monotonic()
        if not events:
            return
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        self._filesystem.makedirs(self._folder, exist_ok=True)
        # Object stores publish a file only when it is closed, so none is kept open.
        with self._filesystem.open(self._path, "ab") as file:
            file.write(records.getvalue())
