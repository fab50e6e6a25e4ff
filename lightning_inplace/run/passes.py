"""What a run does around each backward pass."""

from lightning_inplace._torch.devices import is_capturing
from lightning_inplace._torch.state import without_function_modes
from lightning_inplace._torch.tensors import tensors_in
from lightning_inplace.run.exchange import Exchange
from lightning_inplace.run.findings import Findings
from lightning_inplace.run.recorders import Recorders
from lightning_inplace.tracking import routing
from lightning_inplace.tracking.observer import Listener
from lightning_inplace.tracking.reach import BackwardPass, reaches_node_before
from lightning_inplace.tracking.records import Level
from lightning_inplace.tracking.saving import OLDER_GRAPH

_CAPTURED = "A step was captured into a CUDA graph, where values cannot be compared to find silent faults."


class BackwardPasses(Listener):
    """Settles a pass's faults as soon as it ends, since the optimizer must not step on a gradient that is refused."""

    def __init__(self, recorders: Recorders, findings: Findings, exchange: Exchange, check_silent: bool) -> None:
        self._recorders = recorders
        self._records = recorders.records
        self._findings = findings
        self._exchange = exchange
        self._check_silent = check_silent

    def backward_started(self) -> None:
        repairer = self._recorders.repairer
        if self._records.level is not Level.TRACKED and not repairer.is_following:
            return
        with without_function_modes(), self._records.gaps.guarding("prepare for backward"):
            self._exchange.join()
            if self._looks_for_silent_faults and is_capturing():
                self._records.gaps.add(_CAPTURED)
            for fault in self._recorders.lost_writes.take_faults():
                self._records.notice(fault)
            repairer.before_backward()

    def backward_ended(self, backward: BackwardPass, completed: bool) -> None:
        is_tracked = self._records.level is Level.TRACKED
        if not (is_tracked or self._findings.has_news):
            return
        with without_function_modes():
            if completed:
                self._note_older_graph(backward)
                self._findings.settle()
                self._exchange.send_news()
            if is_tracked and not self._exchange.ranks.owes_news:  # if the pass has failed, another rank may be why
                self._exchange.receive()
        if self._recorders.repairer.is_following:
            routing.require(Level.WATCHED)
        if completed:
            self._findings.warn()

    @property
    def _looks_for_silent_faults(self) -> bool:
        return self._check_silent and self._records.level is Level.TRACKED

    def _note_older_graph(self, backward: BackwardPass) -> None:
        if not self._looks_for_silent_faults:
            return
        ledger = self._records.ledger
        with self._records.gaps.guarding("read the graph"):
            for root in tensors_in(backward.roots):
                ledger.storage_of(root)
            if ledger.has_met_older_graph and reaches_node_before(backward, ledger.node_at_open):
                self._records.gaps.add(OLDER_GRAPH)
            ledger.has_met_older_graph = False
