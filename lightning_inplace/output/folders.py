"""Finds a run a folder that no other run writes to, local or at an fsspec URL.

An object store has no lock, no atomic rename and no empty folder. So a run claims a folder by putting a marker file
with a unique name into it, and then listing what is there.
"""

import itertools
import json
import os
import posixpath
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import time_ns

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_inplace.options import absolute_folder

REPORT = "report.json"
DIFF = "fix.diff"
CHOICES = ("choice_1.diff", "choice_2.diff", "choice_3.diff")
_MARKER = re.compile(r"\.run-\d{20}-[0-9a-f]{8}")
# The names that `EventFile` gives. The folder may hold the user's own event files too.
_OWN_EVENTS = re.compile(r"events\.out\.tfevents\.\d{10}\..*\.\d+\.[0-9a-f]{8}(\.\d{8})?")


@dataclass
class Folder:
    """Where one run's files go. It is plain data, so that other ranks can be told."""

    path: str
    marker: str
    is_shared: bool = False  # the user named it, so a newer run may take it over
    _diff: bytes = b""
    _aside: "Folder | None" = None  # where the files go once someone else's has one of their names

    def write(self, report: bytes, diff: bytes, choices: Sequence[bytes] = ()) -> str:
        """Returns where they went. With no content there is to be no file: an earlier diff would leave a fault in."""
        self._move_if_taken()
        if self._aside is None:
            own, others = _files_in(self.path, (self._diff, diff))
            if others & {REPORT, DIFF, *CHOICES[: len(choices)]}:
                self._aside = Folder(_claim_first(_runs_in(f"{self.path}/inplace"), self.marker), self.marker)
                _remove(self.path, own)
        if self._aside is not None:
            return self._aside.write(report, diff, choices)
        self._diff = diff
        write_file(f"{self.path}/{DIFF}", diff)
        for name, choice in zip(CHOICES, choices, strict=False):
            write_file(f"{self.path}/{name}", choice)
        write_file(f"{self.path}/{REPORT}", report)
        # A newer run may have come meanwhile.
        return self.write(report, diff, choices) if self._move_if_taken() else self.path

    def release(self) -> None:
        """Leaves nothing of this run."""
        self._move_if_taken()
        if self._aside is not None:
            self._aside.release()
        _remove(self.path, [*_files_in(self.path, [self._diff])[0], *_events_in(self.path), self.marker])
        if not self.is_shared:
            with suppress(OSError):  # it has other files, or it is only a prefix in an object store
                os.rmdir(self.path)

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
        self.path = own or _claim_first(_archives_in(self.path), self.marker)
        self.is_shared = False
        return True


def claim_folder(dirpath: str | None, beside: str) -> Folder:
    """A folder whose files are this run's alone.

    A folder that the user has named holds the run that started last, and an earlier run's files move to `earlier_N`
    inside it. Otherwise it is `inplace` in `beside`, or `run_N` inside that if it is taken.
    """
    path = absolute_folder(dirpath or os.path.join(beside, "inplace")).rstrip("/") or "/"
    marker = _new_marker()
    if dirpath is None:
        return Folder(_claim_first(_runs_in(path), marker), marker)
    _put_marker(path, marker)
    markers = _markers_in(path)
    if any(name > marker for name in markers):
        return Folder(path, marker, is_shared=True)  # the newer run does the tidying
    older = [name for name in markers if name < marker]
    files = _files_in(path)[0]
    events = _events_in(path)
    if files or events:
        archive = _claim_first(_archives_in(path), min(older, default=_new_marker()))
        for name, content in (files | events).items():
            write_file(f"{archive}/{name}", content)
        filesystem, location = fsspec.url_to_fs(path)
        for name in events:
            # An empty file stays behind: a running TensorBoard reads no further in a folder whose file has gone.
            filesystem.pipe_file(f"{location}/{name}", b"")
    _remove(path, [*files, *older])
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
            try:
                os.replace(part, path)
            except OSError:  # a mounted bucket looks local
                filesystem.pipe_file(path, content)
        finally:
            write_file(part, b"")
    else:  # an object appears whole or not at all
        filesystem.pipe_file(path, content)


def _diffs_in(report: bytes) -> dict[str, str] | None:
    """Their texts, by the names of their files. None unless this is a report as we write it."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        if report.startswith(b'{\n "conflicts": ') and "format_version" in (fields := json.loads(report)):
            return {DIFF: str(fields["diff"])} | {
                each["name"]: str(each["diff"]) for each in fields.get("solutions", ())
            }
    return None


def _files_in(url: str, own_diffs: Collection[bytes] = ()) -> tuple[dict[str, bytes], set[str]]:
    """Our report and diffs in a folder, and which of those names anyone else's files have."""
    found = {name: _read(f"{url}/{name}") for name in _names_in(url) if name in (REPORT, DIFF, *CHOICES)}
    texts = _diffs_in(found.get(REPORT, b""))

    def is_own(name: str, content: bytes) -> bool:
        if name == REPORT:
            return texts is not None
        # The file has the source's own encoding.
        text = re.sub(r"[^\0-\x7f]", "", (texts or {}).get(name, ""))
        return bool(content) and (content in own_diffs or (bool(text) and content.decode("ascii", "ignore") == text))

    own = {name: content for name, content in found.items() if is_own(name, content)}
    return own, found.keys() - own.keys()


def _events_in(url: str) -> dict[str, bytes]:
    found = {name: _read(f"{url}/{name}") for name in _names_in(url) if _OWN_EVENTS.fullmatch(name)}
    return {name: content for name, content in found.items() if b"inplace/" in content}


def _read(url: str) -> bytes:
    filesystem, path = fsspec.url_to_fs(url)
    with suppress(FileNotFoundError, IsADirectoryError):  # a run that started at the same moment may have moved it
        return bytes(filesystem.cat_file(path))
    return b""


def _remove(url: str, names: Iterable[str]) -> None:
    for name in names:
        write_file(f"{url}/{name}", b"")


def _new_marker() -> str:
    """Markers sort by age."""
    return f".run-{time_ns():020d}-{uuid.uuid4().hex[:8]}"


def _runs_in(path: str) -> Iterator[str]:
    return itertools.chain([path], (f"{path}/run_{number}" for number in itertools.count(2)))


def _archives_in(path: str) -> Iterator[str]:
    return (f"{path}/earlier_{number}" for number in itertools.count(1))


def _claim_first(paths: Iterator[str], marker: str) -> str:
    for path in paths:
        if not (names := _names_in(path)) or marker in names:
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
    return [name for name in _names_in(url) if _MARKER.fullmatch(name)]


def _names_in(url: str) -> list[str]:
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.invalidate_cache(path)
    try:
        return [posixpath.basename(name.rstrip("/")) for name in filesystem.ls(path, detail=False)]
    except FileNotFoundError:
        return []
