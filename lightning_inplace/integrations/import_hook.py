"""Calls back once someone else has imported a module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(names: Sequence[str], callback: Callable[[], None]) -> None:
    """Calls back once: when the first of these modules that starts to load has finished, or now if one is loaded."""
    if any(name in sys.modules for name in names):
        callback()
    else:
        sys.meta_path.insert(0, _Finder(names, callback))


class _Finder:
    def __init__(self, names: Sequence[str], callback: Callable[[], None]) -> None:
        self._names = names
        self._callback = callback
        self._is_loading = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Finding is not yet loading: libraries look for torch just to see whether it is installed."""
        if name not in self._names or self._is_loading:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is None or spec.loader is None:
            return None
        loader = spec.loader
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            del loader.exec_module
            self._is_loading = True
            try:
                execute(module)
            finally:
                self._is_loading = False
            sys.meta_path.remove(self)
            self._callback()

        loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec
