"""Sends Python's own file functions through the overlay. `shutil`, `pathlib` and the rest are built on these."""

import builtins
import io
import os
import posix
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from lightning_inplace.solve.sandbox.overlay import Overlay, Place, real
from lightning_inplace.solve.sandbox.wrapping import Function, wrap

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READERS = ("stat", "lstat", "access", "readlink", "statvfs", "getxattr", "listxattr", "chdir")
_CHANGERS = ("chmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr", "chflags")
_CREATORS = ("mkdir", "mkfifo", "mknod")
_REMOVERS = ("remove", "unlink", "rmdir")
_ON_THE_LINK = ("lstat", "readlink", "lchown", *_CREATORS, *_REMOVERS)
# Each took a reference to a file function when it was imported.
_EARLY_BINDERS = (
    *("tokenize", "bz2", "tarfile", "pathlib", "pathlib._local", "glob", "tempfile", "dbm.dumb"),
    "numpy.lib._datasource",
)


def redirect(overlay: Overlay) -> None:
    arounds: dict[str, Function] = dict.fromkeys((*_READERS, *_CHANGERS, *_CREATORS, *_REMOVERS), _on_one_path)
    arounds |= dict.fromkeys(("rename", "replace", "link"), _on_two_paths)
    arounds |= {"open": _os_open, "symlink": _symlink, "listdir": _listdir, "scandir": _scandir}
    arounds |= {"getcwd": _getcwd, "getcwdb": lambda *_: os.fsencode(os.getcwd())}
    wrappers = {}
    for name in arounds.keys() & vars(posix):
        wrap(f"posix:{name}", partial(arounds[name], overlay))  # the import system calls this module
        wrappers[id(getattr(real, name))] = getattr(posix, name)
        vars(os)[name] = getattr(posix, name)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            supported.update([getattr(os, name)] if getattr(real, name) in supported else [])
    original = id(io.open)
    wrap("_io:open", _open)
    wrappers[original] = sys.modules["_io"].open
    for module in (builtins, io):
        vars(module)["open"] = wrappers[original]
    vars(io)["FileIO"] = _FileIO
    for name in sys.modules.keys() & _EARLY_BINDERS:
        _rebind(sys.modules[name], name, wrappers)


def _rebind(owner: Any, module: str, wrappers: dict[int, Function]) -> None:
    """Replaces the originals in a module, and in the classes, objects and default arguments that it defines."""
    for name, value in list(vars(owner).items()):
        if wrapper := wrappers.get(id(value.__func__ if isinstance(value, staticmethod) else value)):
            setattr(owner, name, staticmethod(wrapper) if isinstance(owner, type) else wrapper)
        elif isinstance(value, FunctionType) and value.__defaults__:
            value.__defaults__ = tuple(wrappers.get(id(each), each) for each in value.__defaults__)
        elif type(value) is dict:
            value.update({key: wrappers[id(each)] for key, each in value.items() if id(each) in wrappers})
        elif type(owner) is ModuleType and getattr(value, "__module__", None) == module and hasattr(value, "__dict__"):
            _rebind(value, module, wrappers)


def _on_one_path(overlay: Overlay, original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    name = original.__name__
    if isinstance(path, int):
        return original(path, *args, **kwargs)
    try:
        follow = kwargs.get("follow_symlinks", name not in _ON_THE_LINK)
        place = overlay.locate(path, kwargs.pop("dir_fd", None), follow)
        if name in _REMOVERS:
            return overlay.remove(place, is_folder=name == "rmdir")
        if name in _READERS:
            return original(_like(path, place.current), *args, **kwargs)
        return original(overlay.create(place) if name in _CREATORS else overlay.copy_up(place), *args, **kwargs)
    except OSError as error:
        if name == "access":
            return False
        error.filename = os.fspath(path)
        raise


def _on_two_paths(overlay: Overlay, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
    source = overlay.locate(src, kwargs.pop("src_dir_fd", None), follow=False)
    target = overlay.locate(dst, kwargs.pop("dst_dir_fd", None), follow=False)
    if original is real.link:
        original(overlay.copy_up(source), overlay.create(target), **kwargs)
    else:
        overlay.rename(source, target)


def _symlink(overlay: Overlay, original: Function, src: Any, dst: Any, *_: Any, **kwargs: Any) -> None:
    original(src, overlay.create(overlay.locate(dst, kwargs.get("dir_fd"), follow=False)))


def _os_open(overlay: Overlay, original: Function, path: Any, flags: int, mode: int = 0o777, **kwargs: Any) -> Any:
    try:
        place = overlay.locate(path, kwargs.pop("dir_fd", None), follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return original(overlay.create(place), flags, mode)
        where = overlay.copy_up(place, keep=not flags & os.O_TRUNC) if flags & WRITE_FLAGS else place.current
        return original(where, flags, mode)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def _getcwd(overlay: Overlay, _: Function) -> str:
    return overlay.folder()


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _open(original: Function, *args: Any, opener: Any = None, **kwargs: Any) -> Any:
    """With an opener, the file object keeps the name that the script gave."""
    if len(args) == 8:
        return original(*args[:7], args[7] or _opener)
    return original(*args, opener=opener or _opener, **kwargs)


class _AnyFileIO(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1]) if cls is _FileIO else super().__instancecheck__(instance)


class _FileIO(io.FileIO, metaclass=_AnyFileIO):  # type: ignore[metaclass]
    def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


def _like(path: Any, text: str) -> str | bytes:
    """A function that is given bytes answers in bytes."""
    return os.fsencode(text) if not isinstance(path, int | None) and isinstance(os.fspath(path), bytes) else text


def _folder(overlay: Overlay, path: Any) -> Place:
    return overlay.locate(".", path) if isinstance(path, int | None) else overlay.locate(path)


def _listdir(overlay: Overlay, _: Function, path: Any = None) -> list[str | bytes]:
    return [_like(path, name) for name in overlay.names(_folder(overlay, path))]


def _scandir(overlay: Overlay, original: Function, path: Any = None) -> Any:
    place = _folder(overlay, path)
    is_untouched = place.current == place.path and not overlay.is_merged(place)
    if is_untouched and (isinstance(path, int) or real.access(path or ".", os.F_OK)):
        return original(path)  # a data set's folder is listed at full speed
    prefix = "" if isinstance(path, int) else os.fsdecode(path or ".")
    entries = [
        _Entry(_like(path, name), _like(path, os.path.join(prefix, name)), os.path.join(place.path, name))
        for name in overlay.names(place)
    ]
    return _Entries(entries)


class _Entry:
    """An `os.DirEntry`, which Python code cannot make."""

    def __init__(self, name: str | bytes, path: str | bytes, absolute: str) -> None:
        self.name = name
        self.path = path
        self.stat = partial(os.stat, absolute)
        self.inode = lambda: os.lstat(absolute).st_ino
        self.is_symlink = partial(os.path.islink, absolute)
        self.is_junction = lambda: False
        self._absolute = absolute

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())

    def __fspath__(self) -> str | bytes:
        return self.path


class _Entries(Iterator[_Entry]):
    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close
