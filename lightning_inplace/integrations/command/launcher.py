"""Runs a script or a module in this process, so that it cannot tell that `python` did not start it."""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from traceback import walk_tb
from types import ModuleType, TracebackType

from lightning_inplace.errors import is_inplace_error, shortened
from lightning_inplace.origins import STAND_IN_NAME, is_ours


def run_script(path: str, arguments: list[str]) -> None:
    file = os.path.join(os.getcwd(), path)
    if pkgutil.get_importer(file) is not None:  # a folder or a zip file, with a __main__.py inside
        _become_main([path, *arguments], search_first=file)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    main = _become_main([path, *arguments], search_first=os.path.dirname(os.path.realpath(file)))
    loader = SourceFileLoader("__main__", file)
    vars(main).update(__file__=file, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def run_module(name: str, arguments: list[str]) -> None:
    _become_main(["-m", *arguments], search_first=os.getcwd())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _become_main(argv: list[str], search_first: str) -> ModuleType:
    """Lasts until Python exits. runpy's public functions undo it on return, which breaks pickling in `atexit`."""
    main = ModuleType("__main__")
    sys.modules["__main__"] = main
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = search_first
    return main


@contextmanager
def hidden_from_tracebacks() -> Iterator[None]:
    """Starts the traceback at the script. Python still handles the error, so the exit status is its usual one."""
    try:
        yield
    except BaseException:
        show = sys.excepthook  # read now, as the script may have set its own

        def show_from_script(kind: type[BaseException], error: BaseException, entry: TracebackType | None) -> None:
            entry = _below_launcher(entry)
            entry = shortened(entry, error) if is_inplace_error(error) or not _ends_in_our_code(entry) else entry
            show(kind, error.with_traceback(entry), entry)

        sys.excepthook = show_from_script
        raise


def _ends_in_our_code(traceback: TracebackType | None) -> bool:
    """Then the fault may be ours, and our frames are what a bug report needs."""
    codes = [frame.f_code for frame, _ in walk_tb(traceback)]
    return bool(codes) and is_ours(codes[-1]) and codes[-1].co_name != STAND_IN_NAME


def _below_launcher(traceback: TracebackType | None) -> TracebackType | None:
    """All of it, if the error did not come through the launcher."""
    entry = traceback
    while entry is not None and entry.tb_frame.f_code not in (run_script.__code__, run_module.__code__):
        entry = entry.tb_next
    return traceback if entry is None else entry.tb_next
