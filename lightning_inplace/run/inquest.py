"""Gathers all that the records and the graph can tell of an error, while its graph is still alive."""

from dataclasses import dataclass, field

from lightning_inplace._torch.graph import node_number
from lightning_inplace.diagnosis.carriers import Cause, cause_of
from lightning_inplace.diagnosis.graph_hints import hints_on
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.gaps import Gaps
from lightning_inplace.run.instruments import Records
from lightning_inplace.tracking import post_mortem
from lightning_inplace.tracking.faults import freed_faults
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.node_log import NodeIndex
from lightning_inplace.tracking.operations import ORIGINS
from lightning_inplace.tracking.reach import FailedPass, executed_nodes
from lightning_inplace.tracking.records import Fault


@dataclass
class Evidence:
    """The faults behind one error, the cause of the stale ones, and hints on the saves whose lines are not known."""

    faults: list[Fault]
    cause: Cause | None = None
    hints: list[str] = field(default_factory=list)


class Inquest:
    """Completes the faults that the recorder has found with those that only the graph shows."""

    def __init__(self, ledger: Ledger, names: Names, sites: Sites, records: Records, gaps: Gaps) -> None:
        self._ledger, self._names, self._sites, self._records, self._gaps = ledger, names, sites, records, gaps

    def evidence(self, faults: list[Fault], torch_message: str, failed: FailedPass | None) -> Evidence:
        """With no `faults`, the pass has failed on a freed graph."""
        evidence = Evidence(faults)
        if self._records.is_from_watch:
            self._names.refresh()
        if failed is None:
            self._find_origins(faults)
        else:
            numbers = map(node_number, executed_nodes(failed.backward)) if self._records.journal.is_open else ()
            index = self._index(min(numbers, default=0))
            if faults:
                self._add_unrecorded(evidence, torch_message, failed, index)
            else:
                evidence.faults = self._freed_faults(failed, index)
            with self._gaps.guarding("find what carries the stale graph"):
                evidence.cause = cause_of(evidence.faults, failed, index, self._ledger, self._names)
        for fault in evidence.faults:
            fault.node = None  # the faults are kept, and a node would keep its whole graph
        return evidence

    def _index(self, oldest_node: int) -> NodeIndex:
        return NodeIndex([*self._records.node_log.places(), *self._records.journal.places(oldest_node)])

    def _add_unrecorded(self, evidence: Evidence, torch_message: str, failed: FailedPass, index: NodeIndex) -> None:
        recorded = [fault for fault in evidence.faults if fault.save is not None]
        is_unexplained = len(recorded) < len(evidence.faults)
        if not (is_unexplained or self._records.journal.is_open):
            return
        stale = post_mortem.stale_saves(failed.backward, torch_message if is_unexplained else "")
        found, unplaced = post_mortem.faults_of(stale, failed.backward, index, self._ledger)
        evidence.hints = hints_on(unplaced, self._ledger, self._sites)
        if any(each.has_failed for each in stale) and not any(each.has_failed for each in unplaced):
            evidence.faults = recorded
        evidence.faults = sorted([*evidence.faults, *found], key=lambda fault: (fault.save or fault.nearest).serial)

    def _freed_faults(self, failed: FailedPass, index: NodeIndex) -> list[Fault]:
        journal, faults = self._records.journal, freed_faults(failed, index)
        if journal.is_open:
            known = {fault.node for fault in faults}
            found = post_mortem.surely_freed_faults(
                failed.backward, index, journal.freeing_passes, self._ledger.batch_start
            )
            faults += [fault for fault in found if fault.node not in known]
        faults.sort(key=lambda fault: -fault.nearest.serial)
        return faults or [Fault(None, [], failed.place, is_freed=True)]

    def _find_origins(self, faults: list[Fault]) -> None:
        """The watch does not note where a tensor was split, but the piece's node leads to that line."""
        for fault in faults:
            if fault.origin is None and fault.node is not None and self._records.journal.is_open:
                place = self._index(node_number(fault.node)).place_of(fault.node)
                fault.origin = place if place is not None and place.op in ORIGINS else None
