"""The light level of tracking, which can stay on. `post_mortem` reads its records once a backward pass has failed."""

from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled, strided

from lightning_inplace._torch.graph import node_number
from lightning_inplace._torch.holders import is_shared
from lightning_inplace._torch.state import (
    has_function_modes,
    in_func_transform,
    next_node_number,
    without_function_modes,
)
from lightning_inplace._torch.tensors import PLAIN_TYPES, base_of, has_history
from lightning_inplace.tracking.adoption import could_be_a_harmless_write_to_data
from lightning_inplace.tracking.operations import BACKWARD, Op, Operation, has_writing_keyword
from lightning_inplace.tracking.places import CallSite, Place
from lightning_inplace.tracking.recorder import Recorder
from lightning_inplace.tracking.state import TrackingState
from lightning_inplace.tracking.threads import Args, Kwargs, ThreadState


class Watch:
    """Notes which line made which node, and leaves PyTorch its own saves and its own check.

    A write that may matter goes to the recorder, and so does all that runs inside a backward pass.
    """

    def __init__(self, records: TrackingState, recorder: Recorder) -> None:
        self._ledger = records.ledger
        self._journal = records.journal
        self._recorder = recorder
        self._intervention = recorder.intervention

    def run(
        self, state: ThreadState, op: Op, site: CallSite, function: Any, args: Args, kwargs: Kwargs, hooked: bool = True
    ) -> Any:
        if state.passes or self._intervention.is_following:
            return self._recorder.run(state, op, site, function, args, kwargs, hooked)
        if not op.only_computes or (kwargs and has_writing_keyword(kwargs)):
            writes_to_first = (op.writes and not op.written and op.name != "data=") or kwargs.get("inplace")
            # Our own questions about the target must not reach another function mode.
            if not (writes_to_first and args and not has_function_modes() and self.is_harmless(op, args[0])):
                return self._recorder.run(state, op, site, function, args, kwargs, hooked)
        first_node = next_node_number()
        try:
            result = site.stand_in(function, args, kwargs)
        except RuntimeError as error:
            place = Place(site, self._ledger.next_serial(), next_node_number())
            if (explained := self._explained(state, op, place, args, kwargs, error)) is None:
                raise
            raise explained from None
        end_node = next_node_number()
        if end_node > first_node:
            self._journal.add(site, self._ledger.next_serial(), first_node, end_node)
        return result

    def run_backward(self, state: ThreadState, site: CallSite, engine: Callable[[], Any]) -> Any:
        """For an outermost pass that creates no graph."""
        place = Place(site, self._ledger.next_serial(), next_node_number())
        self._ledger.backward_place = place
        try:
            result = engine()
        except RuntimeError as error:
            if (explained := self._explained(state, BACKWARD, place, (), {}, error)) is None:
                raise
            raise explained from None
        place.end_node = next_node_number()
        return result

    def expect(self, state: ThreadState, node: Any, op: Op, site: CallSite) -> None:
        """For a custom Function whose call was not intercepted."""
        if not state.passes:
            self._journal.add(site, self._ledger.next_serial(), node_number(node), node_number(node) + 1)

    def is_harmless(self, op: Op, target: Any) -> bool:
        """True for a write that needs no record: it hits no save, changes no data, and hides no save of its own."""
        if type(target) not in PLAIN_TYPES or target.layout is not strided:
            return False
        if in_func_transform():
            return True
        if is_grad_enabled():
            # A write to a view puts its node inside another, which does not show what it has saved.
            if op.name == "__setitem__" or base_of(target) is not target:
                return False
            may_be_data = self._recorder.adopter is not None and could_be_a_harmless_write_to_data(target)
            if (may_be_data or target.requires_grad) and not has_history(target):
                return False
        if is_shared(target):
            return False
        storage = self._ledger.find(target) if len(self._ledger.saves) else None
        return storage is None or not storage.saves

    def _explained(
        self, state: ThreadState, op: Op, place: Place, args: Args, kwargs: Kwargs, error: RuntimeError
    ) -> Exception | None:
        with without_function_modes():
            operation = Operation(op, place.call_site, args, kwargs, place.serial, in_backward=op is BACKWARD)
        operation.place = place
        return self._recorder.explained(state, operation, error)
