"""Spares a roll-out or an evaluation its records."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Module

from lightning_inplace._torch.holders import is_shared
from lightning_inplace._torch.state import next_node_number, without_function_modes
from lightning_inplace._torch.tensors import is_dense, tensors_in
from lightning_inplace.tracking.inert import is_inert
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.places import Call

# The first call may be slow with setting up, so it is the second that shows how the time divides among the layers.
_CALLS_RECORDED = 2


class QuietCalls(Observer):
    """Tells the ledger of each module call that begins with grad off and nothing saved. It must be the first observer.

    In such a call only the writes are recorded. So the ledger takes any new storage that it meets there to have been
    made by the call. One of these serves one batch.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._outer: list[int] = []
        self._in_backward = False
        self._counts: dict[Call, int] = {}  # how often each outermost quiet call has been recorded
        self._are_inert: dict[Call, bool] = {}

    def is_mere_repeat(self, call: Call, module: Module) -> bool:
        """True for a call with grad off that has been recorded before, and in which nothing can go wrong."""
        if self._counts.get(call, 0) < _CALLS_RECORDED or self._ledger.quiet_since or self._ledger.has_live_saves():
            return False
        return self._is_inert(call, module)

    def cannot_hit_a_save(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """The same after the tracked steps, where saves have no record. `args` begin with the module."""
        ledger = self._ledger
        count = self._counts.get(call, 0) + 1
        self._counts[call] = count
        if count <= _CALLS_RECORDED or next_node_number() > max(ledger.node_after_backward, ledger.node_at_open):
            return False
        if ledger.has_live_saves() or not self._is_inert(call, args[0]):
            return False
        with without_function_modes():
            tensors = tensors_in((*args[1:], *kwargs.values()))
            return all(type(each) is Tensor and is_dense(each) and not is_shared(each) for each in tensors)

    def repeated(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        """What it returns is this step's, unless it is an argument handed back."""
        self._meet(args)
        self._ledger.quiet_since = self._ledger.next_serial()
        self._meet(result)
        self._ledger.quiet_since = 0

    def entering(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ledger = self._ledger
        if not self._in_backward:
            self._outer.append(ledger.quiet_since)
            is_quiet = not (is_grad_enabled() or ledger.has_live_saves())
            if is_quiet:
                self._meet(args)
                if not ledger.quiet_since:
                    self._counts[call] = self._counts.get(call, 0) + 1
            # The call's serial number is the next, for the observers that come after this one too.
            ledger.quiet_since = ledger.serial + 1 if is_quiet else 0

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        ledger = self._ledger
        if self._outer and not self._in_backward:
            if ledger.quiet_since:
                self._meet(result)
                ledger.next_serial()
            ledger.quiet_since = self._outer.pop()

    def backward_started(self, call: Call) -> None:
        self._outer.append(self._ledger.quiet_since)
        self._ledger.quiet_since = 0
        self._in_backward = True

    def backward_ended(self, call: Call, completed: bool) -> None:
        self._ledger.quiet_since = self._outer.pop() if self._outer else 0
        self._in_backward = False

    def _is_inert(self, call: Call, module: Module) -> bool:
        if call not in self._are_inert:
            self._are_inert[call] = is_inert(module)
        return self._are_inert[call]

    def _meet(self, value: object) -> None:
        for tensor in tensors_in(value):
            self._ledger.storage_of(tensor)
