"""Hides the frames that tracking adds to the stack, where they would change what a program does."""

import ast
import gc
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from lightning_inplace.origins import STAND_IN_NAME

# Calls a function with these arguments and keywords.
StandIn = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

NATIVE_TYPES = {BuiltinFunctionType, MethodDescriptorType, MethodWrapperType}
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_MOST_CACHED_CALLERS = 20_000
_FRAMES_PER_MODULE_CALL = 4
_FRAMES_PER_OPERATION = 60


def _stand_in_template() -> CodeType:
    tree = ast.parse("lambda function, args, kwargs: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):  # with no columns, a traceback draws no carets under the user's line
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code = next(each for each in compile(tree, "", "eval").co_consts if isinstance(each, CodeType))
    return code.replace(co_name=STAND_IN_NAME)


_TEMPLATE = _stand_in_template()
_DISPATCH_CODE = handle_torch_function.__code__
# By the caller's code id and offset. The caller's code is kept too, so that its id is not reused.
_stand_ins: dict[tuple[int, int], tuple[CodeType, CodeType]] = {}


def unwrapped_function(function: Any, frame: FrameType | None) -> Any:
    """The function that really handed itself to the mode, if that is not a native one.

    Torch hands over whatever stands under the function's name. If that is another library's wrapper, it has run
    already, and calling it would run it twice.
    """
    code = getattr(function, "__code__", None)
    if frame is not None and frame.f_code is _DISPATCH_CODE and frame.f_back is not None:
        running = frame.f_back.f_code
        if (
            code is running
            or not _is_torchs(running.co_filename)
            or (isinstance(code, CodeType) and _is_torchs(code.co_filename))
        ):
            return function
        return _function_of(running) or function
    if type(function).__module__.startswith("torch") or (isinstance(code, CodeType) and _is_torchs(code.co_filename)):
        return function
    names = (name for name, value in vars(Tensor).items() if value is function)
    return getattr(Tensor.__base__, next(names, ""), function)


def _is_torchs(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER)


@lru_cache(maxsize=256)
def _function_of(code: CodeType) -> FunctionType | None:
    return next((each for each in gc.get_referrers(code) if type(each) is FunctionType and each.__code__ is code), None)


def call_directly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def stand_in_for(frame: FrameType | None) -> StandIn:
    """Calls through a frame with the file, line and globals of the code that really called.

    A warning takes its place, its filters and its "once for each line" from the calling frame, which would be ours.
    """
    if frame is not None and frame.f_code is _DISPATCH_CODE:  # a torch function in Python has handed itself over
        frame = frame.f_back and frame.f_back.f_back
    if frame is None:
        return call_directly
    code = frame.f_code
    key = id(code), frame.f_lasti
    cached = _stand_ins.get(key)
    if cached is None:
        if len(_stand_ins) > _MOST_CACHED_CALLERS:
            _stand_ins.clear()
        line = frame.f_lineno or code.co_firstlineno
        cached = (code, _TEMPLATE.replace(co_filename=code.co_filename, co_firstlineno=line))
        _stand_ins[key] = cached
    return FunctionType(cached[1], frame.f_globals)


class RecursionRoom:
    """Raises the recursion limit by the frames that tracking adds, so that a recursive model goes as deep as ever."""

    # Models that nest less deeply than this never have the limit touched.
    LEAST_DEPTH = 12

    def __init__(self) -> None:
        self._users_limit = 0
        self._raised_limit = 0

    def make_room(self, module_depth: int) -> None:
        limit = sys.getrecursionlimit()
        if limit != self._raised_limit:
            self._users_limit = limit
        wanted = self._users_limit + _FRAMES_PER_MODULE_CALL * module_depth + _FRAMES_PER_OPERATION
        # Endless recursion must still end. Each level takes at least three frames of the user's own limit.
        if wanted > limit and module_depth < self._users_limit // 3:
            self._raised_limit = wanted
            sys.setrecursionlimit(wanted)

    def give_back(self) -> None:
        if sys.getrecursionlimit() == self._raised_limit:
            sys.setrecursionlimit(self._users_limit)
        self._raised_limit = 0
