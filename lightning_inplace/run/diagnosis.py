"""Gathers all that the records and the graph can tell of an error, while its graph is still alive."""

from dataclasses import dataclass, field

from lightning_inplace._torch.graph import node_number
from lightning_inplace.diagnosis.carriers import Cause, cause_of, stale_path_of
from lightning_inplace.diagnosis.graph_hints import hints_on
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.diagnosis.stale_path import StalePath
from lightning_inplace.run.recorders import Recorders
from lightning_inplace.tracking import post_mortem
from lightning_inplace.tracking.faults import freed_faults
from lightning_inplace.tracking.node_log import NodeIndex
from lightning_inplace.tracking.operations import ORIGINS
from lightning_inplace.tracking.reach import FailedPass, executed_nodes
from lightning_inplace.tracking.records import Fault, Level
from lightning_inplace.tracking.state import TrackingState


@dataclass
class Evidence:
    """The faults behind one error, the cause of the stale ones, and hints on the saves whose lines are not known."""

    faults: list[Fault]
    path: StalePath | None = None
    cause: Cause | None = None
    hints: list[str] = field(default_factory=list)


def diagnose_failure(
    recorders: Recorders, sites: Sites, faults: list[Fault], torch_message: str, failed: FailedPass | None
) -> Evidence:
    """Completes the recorder's faults with those that only the graph shows. With none, the graph had been freed."""
    records = recorders.records
    evidence = Evidence(faults)
    if records.level is not Level.TRACKED:
        records.names.refresh()
    if failed is None:
        _find_origins(faults, records)
    else:
        numbers = map(node_number, executed_nodes(failed.backward)) if records.journal.is_open else ()
        index = NodeIndex([*recorders.node_log.places(), *records.journal.places(min(numbers, default=0))])
        if faults:
            evidence = _with_unrecorded(faults, torch_message, failed, index, records, sites)
        else:
            evidence.faults = _freed_faults(failed, index, records)
        with records.gaps.guarding("find what carries the stale graph"):
            evidence.path = stale_path_of(evidence.faults, failed, index, records.ledger, records.names)
            evidence.cause = cause_of(evidence.path) if evidence.path else None
    for fault in evidence.faults:
        fault.node = None  # the faults are kept, and a node would keep its whole graph
    return evidence


def _with_unrecorded(
    faults: list[Fault], torch_message: str, failed: FailedPass, index: NodeIndex, records: TrackingState, sites: Sites
) -> Evidence:
    recorded = [fault for fault in faults if fault.save is not None]
    is_unexplained = len(recorded) < len(faults)
    if not (is_unexplained or records.journal.is_open):
        return Evidence(faults)
    stale = post_mortem.stale_saves(failed.backward, torch_message if is_unexplained else "")
    found, unplaced = post_mortem.faults_of(stale, failed.backward, index, records.ledger)
    if any(each.has_failed for each in stale) and not any(each.has_failed for each in unplaced):
        faults = recorded
    faults = sorted([*faults, *found], key=lambda fault: (fault.save or fault.nearest).serial)
    return Evidence(faults, hints=hints_on(unplaced, records.ledger, sites))


def _freed_faults(failed: FailedPass, index: NodeIndex, records: TrackingState) -> list[Fault]:
    faults = freed_faults(failed, index)
    if records.journal.is_open:
        known = {fault.node for fault in faults}
        passes = records.journal.freeing_passes
        found = post_mortem.surely_freed_faults(failed.backward, index, passes, records.ledger.batch_start)
        faults += [fault for fault in found if fault.node not in known]
    faults.sort(key=lambda fault: -fault.nearest.serial)
    return faults or [Fault(None, [], failed.place, is_freed=True)]


def _find_origins(faults: list[Fault], records: TrackingState) -> None:
    """The watch does not note where a tensor was split, but the piece's node leads to that line."""
    for fault in faults:
        if fault.origin is None and fault.node is not None:
            place = records.journal.place_of(node_number(fault.node))
            fault.origin = place if place is not None and place.op in ORIGINS else None
