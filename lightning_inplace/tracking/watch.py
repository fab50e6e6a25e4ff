"""The light level of tracking, which can stay on. `post_mortem` reads its records once a backward pass has failed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled

from lightning_inplace._torch.graph import node_number
from lightning_inplace._torch.hook_stack import top_hooks
from lightning_inplace._torch.state import has_function_modes, next_node_number, without_function_modes
from lightning_inplace._torch.tensors import version_of
from lightning_inplace.tracking.journal import Journal
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.observer import Observer, Observers
from lightning_inplace.tracking.operations import BACKWARD, Op, Operation, has_writing_keyword
from lightning_inplace.tracking.places import CallSite, CallSites, Place
from lightning_inplace.tracking.recorder import Recorder, hides_saves
from lightning_inplace.tracking.threads import Args, Kwargs, ThreadState
from lightning_inplace.tracking.write_traits import traits_of


class Watch:
    """Notes each operation's call site and node numbers, and leaves PyTorch its own saves and its own check.

    Any write but the plainest goes to `recorder`, whose level is light. So does all that runs the first time a call
    site is met, and then `tracer` observes it, while `may_trace` allows. That is the evidence for an edit.
    """

    def __init__(
        self,
        ledger: Ledger,
        sites: CallSites,
        journal: Journal,
        recorder: Recorder,
        observers: Observers,
        tracer: Observer,
        may_trace: Callable[[], bool],
    ) -> None:
        self._ledger, self._sites, self._journal, self._recorder = ledger, sites, journal, recorder
        self._observers, self._tracer, self._may_trace = observers, tracer, may_trace
        self._generation = 0
        self._is_tracing = False

    def begin(self) -> None:
        self._journal.open()
        self.end_tracing()

    def run(
        self, state: ThreadState, op: Op, site: CallSite, function: Any, args: Args, kwargs: Kwargs, hooked: bool = True
    ) -> Any:
        target, version = None, 0
        if op is BACKWARD and not hooked and len(state.passes) == 1:
            self._ledger.backward_place = Place(site, self._ledger.next_serial(), next_node_number())
        elif self._is_tracing or (site.is_new and is_grad_enabled()) or (state.passes and top_hooks() is None):
            return self._record(state, op, site, function, args, kwargs, hooked)
        elif not op.only_computes or (kwargs and has_writing_keyword(kwargs)):
            if (target := self._plain_target(op, args, kwargs)) is None:
                return self._record(state, op, site, function, args, kwargs, hooked)
            version = version_of(target)
        first_node = next_node_number()
        try:
            result = site.stand_in(function, args, kwargs)
        except RuntimeError as error:
            with without_function_modes():
                operation = Operation(op, site, args, kwargs, self._ledger.next_serial(), in_backward=False)
            explained = self._recorder.explained(state, operation, error)
            if explained is None:
                raise
            raise explained from None
        end_node, serial = next_node_number(), self._ledger.next_serial()
        if end_node > first_node and not state.passes:
            self._journal.add(site, serial, first_node, end_node)
        if target is not None and version_of(target) != version:
            write = self._ledger.add_unsaved_write(Place(site, serial, first_node, end_node), op, kwargs, target)
            with without_function_modes():
                write.traits = traits_of(target, (*args, *kwargs.values()))
        return result

    def expect(self, state: ThreadState, node: Any, op: Op, site: CallSite) -> None:
        """For a custom Function whose call was not intercepted."""
        if not state.passes:
            self._journal.add(site, self._ledger.next_serial(), node_number(node), node_number(node) + 1)

    def begin_tracing(self, state: ThreadState, site: CallSite) -> bool:
        """Call it for a new site. If it returns True, call `end_tracing` once that site's code has run."""
        if self._sites.generation != self._generation:
            self._generation = self._sites.generation
            self._journal.drop_old_sites()
        if not (state.passes or is_grad_enabled()):
            return False
        site.is_new = False
        if self._is_tracing or state.passes or not self._may_trace():
            return False
        self._is_tracing = True
        self._observers.replace([self._journal, self._tracer])
        return True

    def end_tracing(self) -> None:
        self._is_tracing = False
        self._observers.replace([self._journal])

    def _plain_target(self, op: Op, args: Args, kwargs: Kwargs) -> Tensor | None:
        """The one tensor that a write goes to, if nothing about it needs the recorder.

        Our own questions about it must not reach another function mode, so there must be none.
        """
        is_plain = (op.writes and not op.written and op.name != "data=") or kwargs.get("inplace")
        if not (is_plain and args and type(args[0]) is Tensor) or has_function_modes():
            return None
        target = args[0]
        if target.is_inference() or (is_grad_enabled() and hides_saves(op, target)):
            return None
        storage = self._ledger.storage_of(target)
        return None if storage.saves or storage.data_aliases else target

    def _record(
        self, state: ThreadState, op: Op, site: CallSite, function: Any, args: Args, kwargs: Kwargs, hooked: bool
    ) -> Any:
        if self._is_tracing and not self._may_trace():
            self.end_tracing()
        has_begun = site.is_new and op is not BACKWARD and self.begin_tracing(state, site)
        try:
            return self._recorder.run(state, op, site, function, args, kwargs, hooked)
        finally:
            if has_begun:
                self.end_tracing()
