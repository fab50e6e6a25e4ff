"""Wraps the functions of other modules for the rest of a trial, without importing any of them."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

Function = Callable[..., Any]
_waiting: dict[str, list[tuple[str, Function]]] = {}


def wrap(name: str, around: Function) -> None:
    """Calls of "module:attribute" go to `around(original, *args, **kwargs)`, if this release of the module has it."""
    module, _, attribute = name.partition(":")
    if module in sys.modules:
        _replace(sys.modules[module], attribute, around)
        return
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(module, []).append((attribute, around))


def with_argument(position: int, keyword: str, change: Function) -> Function:
    """For `wrap`: passes one argument through `change`. One that was left out is given as `change(None)`, if any."""

    def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if position < len(args):
            return original(*args[:position], change(args[position]), *args[position + 1 :], **kwargs)
        value = change(kwargs.get(keyword))
        return original(*args, **kwargs | ({keyword: value} if keyword in kwargs or value is not None else {}))

    return around


def caller(*skipped: str) -> FrameType:
    """The nearest frame that is outside the sandbox and those modules."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_globals.get("__package__") == __package__ or module_of(frame) in skipped):
        frame = frame.f_back
    return frame


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _replace(owner: object, attribute: str, around: Function) -> None:
    *path, name = attribute.split(".")
    for step in path:
        owner = getattr(owner, step, None)
    if owner is None or (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


class _Finder:
    """Wraps right after a module has run, so before another can copy a name from it.

    Unlike `after_import`, it copes with a loader that several modules share, and it stays for a reload.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)

        def run_and_wrap(run: Function, module: ModuleType) -> None:
            run(module)
            for attribute, around in _waiting[name] if module.__name__ == name else ():  # a loader may be shared
                _replace(module, attribute, around)

        if spec is not None:
            _replace(spec.loader, "exec_module", run_and_wrap)
        return spec
