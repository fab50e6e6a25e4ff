"""Where an operation ran, captured cheaply. Lines and source are looked up only when something is reported."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import inf
from types import CodeType, FrameType
from typing import Any

from lightning_inplace._torch.replacements import MODULE_CALL, is_compiled_entry
from lightning_inplace.origins import STAND_IN_NAME, is_optimizer, is_plumbing
from lightning_inplace.tracking.positions import position
from lightning_inplace.tracking.transparency import StandIn, call_directly, stand_in_for

Instruction = tuple[CodeType, int]

# The scopes of code that runs outside every module: the training loop's own, and what a backward pass calls.
LOOP_SCOPE = "<loop>"
BACKWARD_SCOPE = "<backward>"

_MOST_FRAMES_HELD = 100_000
_SHARDING = f"{os.sep}fsdp{os.sep}"


@dataclass(eq=False)
class ModuleInfo:
    """A module's name in the model, and its class."""

    name: str
    cls: type | None = None


class Call:
    """One way in which a module is called, or the code around all such calls, or one way to call backward.

    `instructions` is the stack from its parent down to itself, so each operation inside walks only a frame or two.
    `path` names the modules that are running, outermost first. `scope` is the innermost's name, or says that there
    is none.
    """

    __slots__ = ("entry", "flagged_input", "instructions", "module", "parent", "path", "returns_one_tensor", "scope")

    def __init__(
        self,
        parent: "Call | None",
        module: ModuleInfo,
        path: tuple[str, ...],
        scope: str,
        instructions: list[Instruction],
    ) -> None:
        self.parent = parent
        self.module = module
        self.path = path
        self.scope = scope
        self.instructions = instructions
        self.entry = CallSite(self, [], "")  # stands for the call itself, where an operation's site is expected
        self.flagged_input = 0  # the id of the latest first argument, if the module has `inplace=True`
        self.returns_one_tensor = False  # it did the last time


class CallSite:
    """One way in which an operation is reached. A loop meets the same ones in every step, so they are made once."""

    is_known = True
    has_called_unnamed_module = False
    has_written_unannounced = False  # its writes show only in the versions afterwards
    may_write_unannounced = True  # until one of torch's native functions has run here, and has written nothing

    def __init__(self, call: Call, instructions: list[Instruction], op: str, stand_in: StandIn = call_directly) -> None:
        self.call = call
        self.instructions = instructions
        self.op = op
        self.stand_in = stand_in

    @classmethod
    @lru_cache(maxsize=256)
    def unknown(cls, op: str) -> "CallSite":
        """For an operation of which only the node has been seen."""
        site = cls(Call(None, ModuleInfo(""), (), LOOP_SCOPE, []), [(cls.__init__.__code__, 0)], op)
        site.is_known = False
        return site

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
        return code.co_filename, position(code, offset), self.call.module.name, self.op

    @cached_property
    def plumbing(self) -> list[CodeType] | None:
        """The frames between the operation and the user's line, or None if that line is not in this call."""
        codes = [code for code, _ in (self.instructions if self.op else self.call.instructions)]
        return next((codes[:depth] for depth, code in enumerate(codes) if not is_plumbing(code.co_filename)), None)

    @cached_property
    def compiled(self) -> bool:
        """True if this would run as compiled code. Only a retry, which runs it eagerly, sees such places."""
        return any(is_compiled_entry(code) for code, _ in self.stack())

    @cached_property
    def in_optimizer(self) -> bool:
        """Not true in a closure, although an optimizer calls that too."""
        for code, _ in self.stack():
            if code.co_name.endswith("closure"):
                break
            if is_optimizer(code.co_filename):
                return True
        return False

    @cached_property
    def in_sharding(self) -> bool:
        """True for FSDP's own work: it frees and refills saved parameters, and puts their versions back.

        FSDP also calls the module that it wraps, and what that module does is not FSDP's work.
        """
        for code, _ in self.stack():
            if code.co_name == MODULE_CALL.name or not is_plumbing(code.co_filename):
                return False
            if _SHARDING in code.co_filename:
                return True
        return False


class Place:
    """One execution of a call site. `first_node` to `end_node` are the sequence numbers of the nodes that it made."""

    __slots__ = ("call_site", "end_node", "first_node", "read_by", "serial")

    def __init__(self, call_site: CallSite, serial: int, first_node: int, end_node: float = inf) -> None:
        self.call_site = call_site
        self.serial = serial
        self.first_node = first_node
        self.end_node = end_node
        self.read_by: Place | None = None  # the latest backward pass that read what it saved

    @property
    def call(self) -> Call:
        return self.call_site.call

    @property
    def instructions(self) -> list[Instruction]:
        return self.call_site.instructions

    @property
    def op(self) -> str:
        return self.call_site.op

    @property
    def module(self) -> str:
        return self.call_site.call.module.name

    def stack(self) -> Iterator[Instruction]:
        return self.call_site.stack()

    @property
    def innermost(self) -> Instruction:
        return self.call_site.innermost

    @property
    def key(self) -> tuple[object, ...]:
        return self.call_site.key

    @property
    def line_key(self) -> tuple[object, ...]:
        """Like `key`, without the operation's name, which differs between the levels of interception."""
        return self.call_site.key[:3]

    @property
    def line(self) -> int:
        return position(*self.call_site.innermost)[0]

    @property
    def in_stock_module(self) -> bool:
        """True inside one of torch's own modules. The line is then that of whoever called the module."""
        return self.call.module.cls is not None and self.call_site.plumbing is None

    @property
    def compiled(self) -> bool:
        return self.call_site.compiled

    @property
    def in_optimizer(self) -> bool:
        return self.call_site.in_optimizer

    @property
    def in_sharding(self) -> bool:
        return self.call_site.in_sharding


class CallSites:
    """A run's calls and call sites, looked up by the stack that leads to them.

    Each lookup walks from `frame` up to the frame whose id is `anchor`, which is where the enclosing call began.
    """

    def __init__(self) -> None:
        # Keys hold the ids of code objects, because hashing one reads all of it. The codes are kept, so that no id is
        # reused.
        self._known: dict[tuple[object, ...], Any] = {}
        self._codes: dict[int, CodeType] = {}
        self._frames_held = 0
        self.generation = 0  # how often the table has overflowed, as it does if a model recurses along its data

    def call(self, parent: Call | None, module: ModuleInfo, scope: str, frame: FrameType | None, anchor: int) -> Call:
        key = _key_of([parent, module, scope], frame, anchor)
        call: Call | None = self._known.get(key)
        if call is None:
            path = () if parent is None else parent.path
            path += () if scope in (LOOP_SCOPE, BACKWARD_SCOPE) else (module.name,)
            call = Call(parent, module, path, scope, self._instructions(frame, anchor))
            self._known[key] = call
        return call

    def site(self, call: Call, op: str, frame: FrameType | None, anchor: int) -> CallSite:
        key = _key_of([call, op], frame, anchor)
        site: CallSite | None = self._known.get(key)
        if site is None:
            site = CallSite(call, self._instructions(frame, anchor), op, stand_in_for(frame))
            self._known[key] = site
        return site

    def _instructions(self, frame: FrameType | None, anchor: int) -> list[Instruction]:
        if self._frames_held > _MOST_FRAMES_HELD:
            self._known = {}
            self._codes = {}
            self._frames_held = 0
            self.generation += 1
        found = []
        while frame is not None and id(frame) != anchor:
            code = frame.f_code
            self._codes[id(frame.f_code)] = code
            if code.co_name != STAND_IN_NAME:
                found.append((code, frame.f_lasti))
            frame = frame.f_back
        self._frames_held += len(found) + 1
        return found


def _key_of(key: list[object], frame: FrameType | None, anchor: int) -> tuple[object, ...]:
    while frame is not None and id(frame) != anchor:
        key += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return tuple(key)
