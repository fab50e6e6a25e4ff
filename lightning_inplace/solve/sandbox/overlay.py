"""A copy-on-write view of the file system, like overlayfs: the real files below, and a trial's changes above.

The upper layer mirrors absolute paths in the scratch folder. A whiteout hides a real path and all beneath it.
Both are kept on disk, so every process of a trial has the same view.
"""

import errno
import hashlib
import os
import posix
import shutil
import stat
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

real = SimpleNamespace(**vars(posix))  # the functions as they are before any is wrapped
_KERNELS = ("/dev/", "/proc/", "/sys/")
_MAX_LINKS = 40


class Place(NamedTuple):
    path: str  # absolute and resolved, as the script knows it
    upper: str  # where a write goes
    current: str  # where a read goes


def error(code: int, path: object) -> OSError:
    return OSError(code, os.strerror(code), path)


def exists(path: str) -> bool:
    return bool(real.access(path, os.F_OK, follow_symlinks=False))


def kind(path: str) -> int:
    """One of `stat.S_IF*`, or 0 if nothing is there."""
    return stat.S_IFMT(real.lstat(path).st_mode) if exists(path) else 0


def _link(path: str) -> str | None:
    return real.readlink(path) if kind(path) == stat.S_IFLNK else None


_lower_link = lru_cache(maxsize=4096)(_link)  # a trial cannot change these


def _is_kernels(path: str) -> bool:
    # People keep data sets in /dev/shm. Shared memory itself is opened by C code, which does not come through here.
    return path.startswith(_KERNELS) and not f"{path}/".startswith("/dev/shm/")


class Overlay:
    def __init__(self, scratch: str, caches: Iterable[str]) -> None:
        self._scratch = scratch
        self._upper = os.path.join(scratch, "files")
        self._writable = tuple(f"{folder}/" for folder in (scratch, *caches))
        for name in ("files", "whiteouts"):
            os.makedirs(os.path.join(scratch, name), exist_ok=True)

    def passes_through(self, path: str) -> bool:
        return f"{path}/".startswith(self._writable) or _is_kernels(path)

    def folder(self, descriptor: int | None = None) -> str:
        """The path of an open folder, or of the working directory, as the script knows it."""
        if descriptor is None:
            path: str = real.getcwd()
        elif sys.platform == "darwin":
            import fcntl

            path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        else:
            path = real.readlink(f"/proc/self/fd/{descriptor}")
        return path.removeprefix(self._upper) or "/"

    def locate(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
        """Resolves a path name by name, as the kernel does, since a link may be in either layer."""
        text = os.fsdecode(path)
        if not text:
            raise error(errno.ENOENT, path)
        names = (text if text.startswith("/") else f"{self.folder(dir_fd)}/{text}").split("/")[::-1]
        trail = [("", True, False)]  # for each name so far: its path, if it is in the upper layer, if it is hidden
        links = 0
        while names:
            name = names.pop()
            if name in ("", ".", ".."):
                del trail[max(1, len(trail) - (name == "..")) :]
                continue
            parent, is_upper, is_hidden = trail[-1]
            here = f"{parent}/{name}"
            is_hidden = is_hidden or (is_upper and exists(self._whiteout(here)))
            is_upper = is_upper and exists(self._upper + here)
            if not (names or follow) or _is_kernels(here):
                target = None
            elif self.passes_through(here):
                target = _link(here)
            else:
                target = _link(self._upper + here) if is_upper or is_hidden else _lower_link(here)
            if target is None:
                trail.append((here, is_upper, is_hidden))
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise error(errno.ELOOP, path)
            names += target.split("/")[::-1]
            del trail[1 if target.startswith("/") else len(trail) :]
        here, is_upper, is_hidden = trail[-1]
        if self.passes_through(here):
            return Place(here, here, here)
        here = here or "/"
        # A real folder is read where it is, so that C code and subprocesses find its files.
        is_lower = not is_hidden and (not is_upper or kind(here) == stat.S_IFDIR)
        return Place(here, self._upper + here, here if is_lower else self._upper + here)

    def copy_up(self, place: Place, keep: bool = True) -> str:
        """Makes the place ready for a write, and returns where that goes. A file that will be emptied needs no copy."""
        if exists(place.upper) or place.upper == place.path:
            return place.upper
        parent = self.locate(os.path.dirname(place.path))
        if (found := kind(parent.current)) != stat.S_IFDIR:
            raise error(errno.ENOTDIR if found else errno.ENOENT, place.path)
        os.makedirs(parent.upper, exist_ok=True)
        found = kind(place.current)
        if found == stat.S_IFDIR:
            os.makedirs(place.upper, exist_ok=True)
        elif found == stat.S_IFLNK:
            real.symlink(real.readlink(place.current), place.upper)
        elif found:
            draft = os.path.join(self._scratch, real.urandom(8).hex())  # a worker must not see half a copy
            if keep and found == stat.S_IFREG:
                shutil.copy2(place.current, draft)
            else:
                real.close(real.open(draft, os.O_CREAT, real.stat(place.current).st_mode))
            real.unlink(draft) if exists(place.upper) else real.rename(draft, place.upper)
        return place.upper

    def create(self, place: Place) -> str:
        if exists(place.current):
            raise error(errno.EEXIST, place.path)
        return self.copy_up(place)

    def names(self, place: Place) -> list[str]:
        """What a folder holds."""
        names: list[str] = real.listdir(place.current)
        if self.is_merged(place):
            kept = [name for name in names if not exists(self._whiteout(os.path.join(place.path, name)))]
            return list(dict.fromkeys(kept + real.listdir(place.upper)))
        return names

    def is_merged(self, place: Place) -> bool:
        return place.current != place.upper and exists(place.upper)

    def remove(self, place: Place, is_folder: bool) -> None:
        if not exists(place.current):
            raise error(errno.ENOENT, place.path)
        if is_folder and self.names(place):
            raise error(errno.ENOTEMPTY, place.path)
        (real.rmdir if is_folder else real.unlink)(self.copy_up(place, keep=False))
        self._hide(place)

    def rename(self, source: Place, target: Place) -> None:
        if not exists(source.current):
            raise error(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        is_folder = kind(source.current) == stat.S_IFDIR
        if (found := kind(target.current)) and is_folder != (found == stat.S_IFDIR):
            raise error(errno.ENOTDIR if is_folder else errno.EISDIR, target.path)
        if found and is_folder and self.names(target):
            raise error(errno.ENOTEMPTY, target.path)
        self._copy_up_tree(source)
        real.rename(source.upper, self.copy_up(target, keep=False))
        self._hide(source)
        self._hide(target)

    def _copy_up_tree(self, place: Place) -> None:
        self.copy_up(place)
        for name in self.names(place) if self.is_merged(place) and kind(place.upper) == stat.S_IFDIR else ():
            self._copy_up_tree(self.locate(os.path.join(place.path, name), follow=False))

    def _hide(self, place: Place) -> None:
        if place.upper != place.path and exists(place.path):
            real.close(real.open(self._whiteout(place.path), os.O_CREAT, 0o600))

    def _whiteout(self, path: str) -> str:
        return f"{self._scratch}/whiteouts/{hashlib.sha256(os.fsencode(path)).hexdigest()}"
