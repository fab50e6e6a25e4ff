"""Where an operation ran, captured cheaply. Lines and source are looked up only when something is reported."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from types import CodeType, FrameType

from lightning_inplace._torch.replacements import is_compiled_entry
from lightning_inplace.origins import STAND_IN_NAME, is_plumbing

Instruction = tuple[CodeType, int]

# The scopes of code that runs outside every module: the training loop's own, and what a backward pass calls.
LOOP_SCOPE, BACKWARD_SCOPE = "<loop>", "<backward>"

_OPTIMIZERS = os.path.join("torch", "optim", "")
_SHARDING = os.path.join("torch", "distributed", "fsdp", "")


@dataclass(eq=False)
class ModuleInfo:
    """A module's name in the model, its class, and whether a call of it has been tracked in full."""

    name: str
    cls: type | None = None
    was_tracked: bool = False


def instructions_below(frame: FrameType | None, anchor: int) -> list[Instruction]:
    """What is running from `frame` outwards, up to the frame whose id is `anchor`."""
    found = []
    while frame is not None and id(frame) != anchor:
        if (code := frame.f_code).co_name != STAND_IN_NAME:
            found.append((code, frame.f_lasti))
        frame = frame.f_back
    return found


class Call:
    """One call of a module, or the code around all such calls, or one backward pass.

    It holds the stack down to itself, so each operation inside walks only a frame or two. `path` names the modules
    that are running, outermost first. `scope` is the unit in which interception is switched on and off.
    """

    __slots__ = ("anchor", "flagged_input", "instructions", "module", "parent", "path", "scope")

    def __init__(
        self, parent: "Call | None", module: ModuleInfo, path: tuple[str, ...], scope: str, frame: FrameType | None
    ) -> None:
        self.parent = parent
        self.module = module
        self.path = path
        self.scope = scope
        self.anchor = id(frame)
        self.instructions = instructions_below(frame, parent.anchor if parent else 0)
        # The id of the first argument, if the module has `inplace=True`.
        self.flagged_input = 0


class Place:
    """One execution of one operation. `first_node` to `end_node` are the sequence numbers of the nodes that it made."""

    end_node: float = float("inf")
    read_by: "Place | None" = None  # the latest backward pass that read what it saved

    def __init__(self, call: Call, frame: FrameType | None, op: str, serial: int, first_node: int) -> None:
        self.call = call
        self.instructions = instructions_below(frame, call.anchor)
        self.op = op
        self.serial = serial
        self.first_node = first_node

    @property
    def module(self) -> str:
        return self.call.module.name

    def stack(self) -> Iterator[Instruction]:
        """Innermost first."""
        yield from self.instructions
        call: Call | None = self.call
        while call is not None:
            yield from call.instructions
            call = call.parent

    @cached_property
    def innermost(self) -> Instruction:
        """The instruction that a Site names."""
        return next((each for each in self.stack() if not is_plumbing(each[0].co_filename)), next(self.stack()))

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for the executions of one site."""
        code, offset = self.innermost
        return code.co_filename, position(code, offset), self.module, self.op

    @property
    def line(self) -> int:
        return position(*self.innermost)[0]

    @property
    def in_stock_module(self) -> bool:
        """True inside one of torch's own modules. The line is then that of whoever called the module."""
        return self.call.module.cls is not None and all(is_plumbing(code.co_filename) for code, _ in self.instructions)

    @cached_property
    def compiled(self) -> bool:
        """True if this would run as compiled code. Only a replay, which runs it eagerly, sees such places."""
        return any(is_compiled_entry(code) for code, _ in self.stack())

    @property
    def in_optimizer(self) -> bool:
        """Not true in a closure, although an optimizer calls that too."""
        for code, _ in self.stack():
            if code.co_name.endswith("closure"):
                break
            if _OPTIMIZERS in code.co_filename:
                return True
        return False

    @property
    def in_sharding(self) -> bool:
        """FSDP frees and refills saved parameters, and puts their versions back."""
        return any(_SHARDING in code.co_filename for code, _ in islice(self.stack(), 6))


_positions: dict[int, tuple[CodeType, list[tuple[int, int, int, int]]]] = {}
_MOST_CACHED_FUNCTIONS = 4096


def position(code: CodeType, offset: int) -> tuple[int, int, int, int]:
    """An instruction's first line, last line, and its first and end columns in UTF-8 bytes."""
    # Keyed by id, because hashing a code object reads all of it.
    if id(code) not in _positions:
        if len(_positions) > _MOST_CACHED_FUNCTIONS:
            _positions.clear()
        first = code.co_firstlineno
        table = [(line or first, last or first, start or 0, end or 0) for line, last, start, end in code.co_positions()]
        _positions[id(code)] = code, table
    return _positions[id(code)][1][offset // 2]
