"""Makes a write that has bypassed the overlay fail, rather than reach the user's files."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterable
from typing import Any

from lightning_inplace.solve.sandbox import files
from lightning_inplace.solve.sandbox.overlay import Overlay, error

# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_NO_NEW_PRIVS = 38
_WRITE_MAKE_AND_REMOVE = 0b1_1111_1111_0010
_REFER = 1 << 13  # since version 2
_TRUNCATE = 1 << 14  # since version 3

# How many of an audit event's first arguments are paths that it changes.
_EVENTS = {"open": 1, "os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "os.truncate": 1, "os.rename": 2}


def landlock(writable: Iterable[str]) -> bool:
    """Has Linux deny all other writes, also to C code and subprocesses. Returns False if this kernel cannot."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*args: int | bytes) -> int:
        return int(libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in args)))

    version = call(_CREATE_RULESET, 0, 0, 1)
    if version < 2:  # the first forbids every move between folders
        return False
    rights = _WRITE_MAKE_AND_REMOVE | _REFER | (_TRUNCATE if version > 2 else 0)
    ruleset = call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in (*writable, "/dev", "/proc"):
        descriptor = os.open(folder, os.O_PATH)
        call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_confined = call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_confined


def audit(overlay: Overlay) -> None:
    """Without Landlock, this still stops Python code that holds a function from before it was wrapped."""

    def check(event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        # Our `open` is reported with the script's own path, and its opener then with the translated one.
        if event == "open" and (not args[2] & files.WRITE_FLAGS or sys._getframe(1).f_globals is vars(files)):
            return
        for path in args[: _EVENTS[event]]:
            if not isinstance(path, int) and not overlay.passes_through(os.fsdecode(path)):
                raise error(errno.EACCES, path)

    sys.addaudithook(check)
