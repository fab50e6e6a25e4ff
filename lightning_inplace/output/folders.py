"""Finds a run a folder that no other run writes to, local or at an fsspec URL.

An object store has no lock, no atomic rename and no empty folder. So a run claims a folder by putting a marker file
with a unique name into it, and then listing what is there.
"""

import itertools
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import time_ns

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_inplace.options import absolute_folder

REPORT, DIFF = "report.json", "fix.diff"
_MARKER = ".run-"
# The names that `EventFile` gives. The folder may hold the user's own event files too.
_OWN_EVENTS = re.compile(r"events\.out\.tfevents\.\d{10}\..*\.\d+\.[0-9a-f]{8}(\.\d{8})?")


@dataclass
class Folder:
    """Where one run's files go. It is plain data, so that other ranks can be told."""

    path: str
    marker: str
    is_shared: bool = False  # the user named it, so a newer run may take it over

    def write(self, files: dict[str, bytes]) -> None:
        """With no content there is to be no file: an earlier diff would leave a newer fault in."""
        self._move_if_taken()
        for name, content in files.items():
            write_file(f"{self.path}/{name}", content)
        if self._move_if_taken():  # a newer run arrived meanwhile
            self.write(files)

    def current_path(self) -> str:
        """The path, once the run has made way for any newer one."""
        self._move_if_taken()
        return self.path

    def _move_if_taken(self) -> bool:
        markers = _markers_in(self.path) if self.is_shared else []
        if not markers or max(markers) == self.marker:
            return False
        archives = (f"{self.path}/{name}" for name in _names_in(self.path) if name.startswith("earlier_"))
        own = next((archive for archive in archives if self.marker in _names_in(archive)), None)
        self.path, self.is_shared = own or _claim_first(_archives_in(self.path), self.marker), False
        return True


def claim_folder(dirpath: str | None, beside: str) -> Folder:
    """A folder whose files are this run's alone.

    A folder that the user has named holds the run that started last, and an earlier run's files move to `earlier_N`
    inside it. Otherwise it is `inplace` in `beside`, or `run_N` inside that if it is taken.
    """
    path = absolute_folder(dirpath or os.path.join(beside, "inplace")).rstrip("/") or "/"
    marker = _new_marker()
    if dirpath is None:
        later_runs = (f"{path}/run_{number}" for number in itertools.count(2))
        return Folder(_claim_first(itertools.chain([path], later_runs), marker), marker)
    _put_marker(path, marker)
    names = _names_in(path)
    older = [name for name in names if name.startswith(_MARKER) and name < marker]
    if any(name.startswith(_MARKER) and name > marker for name in names):
        return Folder(path, marker, is_shared=True)  # the newer run does the tidying
    filesystem, location = fsspec.url_to_fs(path)
    earlier = [name for name in (REPORT, DIFF) if name in names]
    events = [name for name in names if _OWN_EVENTS.fullmatch(name) and filesystem.size(f"{location}/{name}")]
    if earlier or events:
        archive = fsspec.url_to_fs(_claim_first(_archives_in(path), min(older, default=_new_marker())))[1]
        for name in earlier:
            with suppress(FileNotFoundError):  # a run that started at the same moment has moved it
                filesystem.mv(f"{location}/{name}", f"{archive}/{name}")
        for name in events:
            # An empty file stays behind: a running TensorBoard reads no further in a folder whose file has gone.
            if content := filesystem.cat_file(f"{location}/{name}"):
                filesystem.pipe_file(f"{archive}/{name}", content)
                filesystem.pipe_file(f"{location}/{name}", b"")
    for name in older:
        write_file(f"{path}/{name}", b"")
    return Folder(path, marker, is_shared=True)


def write_file(url: str, content: bytes) -> None:
    """No reader ever sees half a file. With no content, the file is removed."""
    filesystem, path = fsspec.url_to_fs(url)
    if not content:
        with suppress(FileNotFoundError):
            filesystem.rm_file(path)
    elif isinstance(filesystem, LocalFileSystem):
        part = f"{path}.{uuid.uuid4().hex}.part"
        try:
            filesystem.pipe_file(part, content)
            os.replace(part, path)
        finally:
            write_file(part, b"")
    else:  # an object appears whole or not at all
        filesystem.pipe_file(path, content)


def _new_marker() -> str:
    """Markers sort by age."""
    return f"{_MARKER}{time_ns():020d}-{uuid.uuid4().hex[:8]}"


def _archives_in(path: str) -> Iterator[str]:
    return (f"{path}/earlier_{number}" for number in itertools.count(1))


def _claim_first(paths: Iterator[str], marker: str) -> str:
    for path in paths:
        if not _names_in(path):
            _put_marker(path, marker)
            if not set(_markers_in(path)) - {marker}:
                return path
            write_file(f"{path}/{marker}", b"")  # another run came at the same moment
    raise AssertionError("there is always another name")


def _put_marker(url: str, marker: str) -> None:
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.makedirs(path, exist_ok=True)
    filesystem.pipe_file(f"{path}/{marker}", b"The run that this folder's report belongs to.\n")


def _markers_in(url: str) -> list[str]:
    return [name for name in _names_in(url) if name.startswith(_MARKER)]


def _names_in(url: str) -> list[str]:
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.invalidate_cache(path)
    try:
        return [posixpath.basename(name.rstrip("/")) for name in filesystem.ls(path, detail=False)]
    except FileNotFoundError:
        return []
