"""Where each thread is in the tracked code. On an accelerator, backward runs on one thread for each device."""

import weakref
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.reach import BackwardPass

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(eq=False)
class ThreadState:
    """What one thread is running. No other thread touches it."""

    call: Call
    anchor: int  # the id of the frame in which that call began
    passes: tuple[BackwardPass, ...] = ()  # outermost first
    module_depth: int = 0  # how many module calls are running, named or not
    operation: Operation | None = None
    # Custom Functions whose call was not intercepted, and whose saves are still to be recorded.
    unadopted: list[tuple["weakref.ref[Any]", Operation]] = field(default_factory=list)


class EngineThreads:
    """The states of the engine's own threads during one backward pass. Each starts where the pass was called."""

    def __init__(self, owner: object, caller: ThreadState) -> None:
        self.owner = owner
        self.passes = caller.passes
        self._start = caller.call, caller.anchor
        self._states = {get_ident(): caller}

    def state(self) -> ThreadState:
        thread = get_ident()
        if thread not in self._states:
            self._states[thread] = ThreadState(*self._start, self.passes)
        return self._states[thread]
