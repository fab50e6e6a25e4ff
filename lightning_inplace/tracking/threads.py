"""Where each thread is in the tracked code. On an accelerator, backward runs on one thread for each device."""

import weakref
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.reach import BackwardPass


@dataclass(eq=False)
class ThreadState:
    """What one thread is running. No other thread touches it."""

    call: Call
    passes: tuple[BackwardPass, ...] = ()  # outermost first
    is_in_scope: bool = True  # whether the operations of the running code are intercepted
    module_depth: int = 0  # how many module calls are running, named or not
    operation: Operation | None = None
    # Custom Functions whose call was not intercepted, and whose saves are still to be recorded.
    unadopted: list[tuple["weakref.ref[Any]", Operation]] = field(default_factory=list)


class EngineThreads:
    """The states of the engine's own threads during one backward pass. Each starts where the pass was called."""

    def __init__(self, owner: object, call: Call, passes: tuple[BackwardPass, ...], caller: ThreadState) -> None:
        self.owner = owner
        self.passes = passes
        self._call = call
        self._states = {get_ident(): caller}

    def state(self) -> ThreadState:
        thread = get_ident()
        if thread not in self._states:
            self._states[thread] = ThreadState(self._call, self.passes)
        return self._states[thread]
