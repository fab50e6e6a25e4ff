"""Spares the operations of a roll-out or an evaluation their records."""

from typing import Any

from torch import is_grad_enabled

from lightning_inplace._torch.tensors import tensors_in
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.places import Call


class QuietCalls(Observer):
    """Tells the ledger of each module call that begins with grad off and nothing saved. It must be the first observer.

    In such a call only the writes are recorded. So the ledger takes any new storage that it meets there to have been
    made by the call.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._outer: list[int] = []
        self._in_backward = False

    def entering(self, call: Call, args: tuple[Any, ...]) -> None:
        ledger = self._ledger
        if not self._in_backward:
            self._outer.append(ledger.quiet_since)
            is_quiet = not (is_grad_enabled() or ledger.has_live_saves())
            if is_quiet:
                self._meet(args)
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
        self._ledger.quiet_since, self._in_backward = 0, True

    def backward_ended(self, call: Call, completed: bool) -> None:
        self._ledger.quiet_since, self._in_backward = self._outer.pop() if self._outer else 0, False

    def _meet(self, value: object) -> None:
        for tensor in tensors_in(value):
            self._ledger.storage_of(tensor)
