"""What all the parts of tracking share for the length of a run."""

from collections.abc import Callable

from torch.nn import Module

from lightning_inplace.gaps import Gaps
from lightning_inplace.tracking.journal import Journal
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.observer import Observers
from lightning_inplace.tracking.places import CallSites
from lightning_inplace.tracking.records import Fault, Level
from lightning_inplace.tracking.undo_log import UndoLog


class TrackingState:
    """One run's records.

    Attributes:
        level: That of the code which was intercepted last.
        replaced_for: The level that torch's attributes are replaced for at present.
        least_level: No later step is intercepted less than this. It rises where a repair needs more.
        has_unrecorded_saves: Code has run whose saves PyTorch keeps by itself.
        has_met_double_backward: A backward pass has created a graph.
        silent_faults: Those that have been met, and not yet reported.
    """

    def __init__(self, model: Module | None, on_new_fault: Callable[[object], None]) -> None:
        self.gaps = Gaps()
        self.ledger = Ledger()
        self.names = Names(self.ledger, model)
        self.sites = CallSites()
        self.observers = Observers(self.gaps)
        self.journal = Journal()
        self.undo_log = UndoLog()
        self.level = Level.OFF
        self.replaced_for = Level.OFF
        self.least_level = Level.OFF
        self.has_unrecorded_saves = False
        self.has_met_double_backward = False
        self.silent_faults: list[Fault] = []
        self._on_new_fault = on_new_fault

    def need(self, level: Level) -> None:
        self.least_level = max(self.least_level, level)

    def notice(self, fault: Fault) -> None:
        self.silent_faults.append(fault)
        self.announce(fault)

    def announce(self, fault: Fault) -> None:
        """Passes a silent or repaired fault on at once, perhaps on one of the engine's threads."""
        self._on_new_fault(fault.key)
