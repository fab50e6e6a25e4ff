"""The attributes of torch that are replaced while tracking is on, because no function mode sees their calls."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, update_wrapper
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
import torch.utils.checkpoint
from torch._dynamo import eval_frame
from torch.autograd import profiler_legacy
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import CheckpointFunction

AnyFunction = Callable[..., Any]
# Gets the original function, the arguments and the keywords of a call.
Handler = Callable[[AnyFunction, tuple[Any, ...], dict[str, Any]], Any]

_ABSENT = object()
_IN_COMPILED_CONTEXT = set(map(id, eval_frame._TorchDynamoContext.__call__.__code__.co_consts))
APPLY_IS_NATIVE = not isinstance(vars(Function)["apply"], classmethod)


@dataclass(frozen=True)
class Target:
    """One attribute. `reveals` says what goes unseen without it, and is empty if torch may rightly lack it."""

    owner: Any
    name: str
    reveals: str = ""
    is_inherited: bool = False  # it may be replaced although the owner does not define it itself


MODULE_CALL = Target(torch.nn.Module, "_call_impl", "module calls")
MODULE_COMPILE = Target(torch.nn.Module, "compile")
BACKWARD = Target(torch.autograd, "_engine_run_backward", "backward passes")
OPTIMIZER_STEPPED = Target(torch.optim.Optimizer, "_optimizer_step_code", "optimizer steps")
ZERO_GRAD = Target(torch.optim.Optimizer, "zero_grad")
ENTER_LABEL = Target(torch.autograd.profiler.record_function, "__enter__")
EXIT_LABEL = Target(torch.autograd.profiler.record_function, "__exit__")
PROFILER_START = Target(torch.autograd.profiler, "_run_on_profiler_start")
LEGACY_PROFILER_START = Target(profiler_legacy, "_enable_profiler_legacy")
_SWITCH = "_maybe_set_eval_frame" if hasattr(eval_frame, "_maybe_set_eval_frame") else "set_eval_frame"
COMPILER_SWITCH = Target(eval_frame, _SWITCH, "the start and end of compiled code")
_SCRIPTING = getattr(torch.jit, "_script", object)
JIT_SCRIPT = Target(_SCRIPTING, "_script_impl") if hasattr(_SCRIPTING, "_script_impl") else Target(torch.jit, "script")
EXPORT = Target(torch.export, "export")
COMPILE = Target(torch._dynamo, "optimize")
ENTER_SAVE_HOOKS = Target(torch.autograd.graph.saved_tensors_hooks, "__enter__")
SCRIPT_METHOD = Target(getattr(torch, "ScriptMethod", object), "__call__")
SCRIPT_FUNCTION = Target(getattr(torch._C, "ScriptFunction", object), "__call__")
BUFFER_BROADCAST = Target(torch.distributed, "_broadcast_coalesced")
SET_DEFAULT_GROUP = Target(getattr(torch.distributed, "distributed_c10d", object), "_update_default_pg")
HOOK_ONE_SAVE = Target(torch._C._autograd.SavedTensor, "register_hooks")
CHECKPOINT_INPUT = Target(torch.utils.checkpoint, "_make_saved_tensor")
DISABLE_HOOKS = Target(torch.autograd.graph, "disable_saved_tensors_hooks")
HAS_TORCH_FUNCTION = Target(torch.overrides, "has_torch_function")
# Never `__getitem__`: once that has been replaced, `torch.tensor([scalar, scalar])` fails for good.
SET_ITEM = Target(torch.Tensor, "__setitem__", is_inherited=True)
# An `apply` that was bound earlier, as in `swish = Swish.apply`, must be caught too. One that is written in Python
# calls this base class through super(). A native one gives itself away only when its `forward` saves.
FUNCTION_APPLY = Target(Function if APPLY_IS_NATIVE else _SingleLevelFunction, "apply", "custom Functions", True)
SAVE_FOR_BACKWARD = Target(FunctionCtx, "save_for_backward")
# The Functions that save a checkpoint's inputs. A recent torch has `CHECKPOINT_INPUT` in place of the first.
INPUT_SAVER = getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)
CHECKPOINT_FUNCTIONS = (INPUT_SAVER, CheckpointFunction)


# Pickle finds these functions in their real module and checks that they are the same, so a copy of it is changed.
NN_FUNCTIONS = Target(torch._C, "_nn")
_NN_COPY = ModuleType(torch._C._nn.__name__)
vars(_NN_COPY).update(vars(torch._C._nn))


def in_place_functions() -> Iterator[Target]:
    """Every public method and function whose name ends in an underscore, with the augmented assignments."""
    for owner in (torch.Tensor, torch, torch.nn.functional, _NN_COPY, torch._VF):
        for name in dir(torch._C._VariableFunctions if owner is torch._VF else owner):
            is_operator = owner is torch.Tensor and name.startswith(("__i", "__setitem"))
            if is_operator or (name.endswith("_") and not name.startswith("_")):
                yield Target(owner, name, is_inherited=True)


def is_flagged_call(code: CodeType) -> bool:
    """True for a function such as `F.relu`, which calls an in-place function only if it is given `inplace=True`."""
    return code.co_filename == torch.nn.functional.__file__ and "inplace" in code.co_varnames


def is_in_stock_optimizer(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") == "torch.optim"


def is_compiled_entry(code: CodeType) -> bool:
    """True for the function of dynamo's that stands around each call of compiled code."""
    if code.co_name == "_fn":  # its name in an older torch, where other wrappers share it
        return id(code) in _IN_COMPILED_CONTEXT
    return code.co_name == "compile_wrapper"


def begins_stock_step(label: Any, caller: FrameType) -> bool:
    """True if the label opens a step in which only torch's own optimizer runs, with no closure and no hook before."""
    if not label.name.startswith("Optimizer.step#"):
        return False
    variables = caller.f_locals
    arguments = [*variables.get("args", [None]), *variables.get("kwargs", {}).values()]
    optimizer = arguments[0]
    others = arguments[1:]
    if not type(optimizer).__module__.startswith("torch.optim.") or any(each is not None for each in others):
        return False
    has_hooks = optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks
    return not (has_hooks or optimizer.defaults.get("differentiable"))


def function_class_of(context: Any) -> type:
    """The custom Function whose `forward` was given this context."""
    return context._forward_cls  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def marks_inputs_dirty(function_class: type[Function]) -> bool:
    """Whether a custom Function's own code says that it writes to an input."""
    codes = (getattr(method, "__code__", None) for method in (function_class.forward, function_class.setup_context))
    return any(code is not None and "mark_dirty" in code.co_names for code in codes)


def script_keywords(keywords: dict[str, Any], added_frames: int) -> dict[str, Any]:
    """TorchScript looks up a class's names in a frame that it finds by counting upwards."""
    return keywords | {"_frames_up": keywords.get("_frames_up", 0) + added_frames}


def _keep_from_compiler(*functions: AnyFunction) -> None:
    """Up to torch 2.6, the compiler is still on when the switch is called to end compiled code."""
    if (skip_code := getattr(torch._C._dynamo.eval_frame, "skip_code", None)) is not None:
        for function in functions:
            skip_code(function.__code__)


def _name_for_pickle(wrapper: AnyFunction, target: Target) -> None:
    """Pickle looks a function up by its module and name, and checks that it finds the same one."""
    is_method = target.owner is torch.Tensor
    wrapper.__module__ = "torch" if is_method else target.owner.__name__
    wrapper.__qualname__ = f"Tensor.{target.name}" if is_method else target.name


def _native_apply(function_class: Any, /, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, function_class).apply(*args, **kwargs)


class _Replacement:
    """One replaced attribute.

    If another library wraps our wrapper, removing ours would remove theirs. So ours stays in their chain, and only
    passes calls on from then on.
    """

    def __init__(self, target: Target, handler: Handler) -> None:
        self._target = target
        self._handler = handler
        self._original: Any = None
        self._wrapper: Any = None
        self._is_installed = False

    def install(self) -> None:
        target = self._target
        found = vars(target.owner).get(target.name, _ABSENT)
        if found is _ABSENT and not target.is_inherited:
            return
        if found is not self._original and found is not self._wrapper:
            self._original = found
            self._wrapper = self._wrap(found)
        self._is_installed = True
        setattr(target.owner, target.name, self._wrapper)

    def remove(self) -> None:
        target = self._target
        self._is_installed = False
        if self._wrapper is not None and vars(target.owner).get(target.name) is self._wrapper:
            if self._original is _ABSENT:
                delattr(target.owner, target.name)
            else:
                setattr(target.owner, target.name, self._original)

    def _wrap(self, found: Any) -> Any:
        if self._target is NN_FUNCTIONS:
            return _NN_COPY
        is_apply = self._target is FUNCTION_APPLY
        handler = self._handler
        original = getattr(found, "__func__", _native_apply) if is_apply else found
        if original is _ABSENT:
            original = getattr(self._target.owner, self._target.name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # `torch.export` has dynamo trace code with no compiled call around it, so it meets this wrapper.
            if not is_dynamo_compiling() and self._is_installed and self._wrapper is attribute:
                return handler(original, args, kwargs)
            return original(*args, **kwargs)

        if self._target is COMPILER_SWITCH:
            _keep_from_compiler(wrapper, handler)
        update_wrapper(wrapper, Function.apply if is_apply else original)
        if isinstance(self._target.owner, ModuleType) or self._target.owner is torch.Tensor:
            _name_for_pickle(wrapper, self._target)
        if self._target is HAS_TORCH_FUNCTION and hasattr(torch.jit, "_builtins"):
            # A module that imports the name now keeps this wrapper, so TorchScript must know the wrapper too.
            torch.jit._builtins._register_builtin(wrapper, "aten::has_torch_function")
        attribute: Any = classmethod(wrapper) if is_apply else wrapper
        return attribute


class Replacements:
    """Attributes that are replaced together, for as long as any thread needs them and none has lifted them."""

    def __init__(self, handlers: dict[Target, Handler]) -> None:
        self.targets = list(handlers)
        self._replacements = [_Replacement(target, handler) for target, handler in handlers.items()]
        self._users: set[object] = set()
        self._lifters: set[object] = set()
        self._are_installed = False
        self._lock = threading.RLock()

    def missing(self) -> list[Target]:
        """The attributes that tracking needs, and that this torch lacks."""
        return [each for each in self.targets if each.reveals and not hasattr(each.owner, each.name)]

    def acquire(self, user: object) -> None:
        self._change(self._users.add, user)

    def release(self, user: object) -> None:
        self._change(self._users.discard, user)

    def lift(self, lifter: object) -> None:
        """Puts the originals back until `lower`, for a compiler that would otherwise trace our wrappers."""
        self._change(self._lifters.add, lifter)

    def lower(self, lifter: object) -> None:
        self._change(self._lifters.discard, lifter)

    def reset(self) -> None:
        """For a forked child, in which the threads that held the lock or needed the attributes are gone."""
        self._lock = threading.RLock()
        self._lifters.clear()
        self._change(lambda _: self._users.clear(), None)

    def _change(self, change: Callable[[object], None], who: object) -> None:
        with self._lock:
            change(who)
            are_wanted = bool(self._users) and not self._lifters
            # With no user left they are always removed, in case Ctrl-C cut an earlier change short.
            if are_wanted != self._are_installed or not self._users:
                for replacement in self._replacements:
                    if are_wanted:
                        replacement.install()
                    else:
                        replacement.remove()
                self._are_installed = are_wanted
