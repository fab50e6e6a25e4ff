"""Takes what tracking notices and what the repairer mends, and settles it into the report and the patches."""

import weakref
from copy import copy
from dataclasses import dataclass

from lightning_inplace.diagnosis.carriers import Cause
from lightning_inplace.diagnosis.conflicts import conflicts_of, distinct
from lightning_inplace.diagnosis.kinds import is_patchable, why_not_repaired
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.errors import InplaceError
from lightning_inplace.gaps import Gaps
from lightning_inplace.options import Options
from lightning_inplace.output import terminal
from lightning_inplace.repair.batch import BatchCopy
from lightning_inplace.repair.diff.batch import BatchLayout
from lightning_inplace.repair.patch_set import PatchSet
from lightning_inplace.repair.repairer import Repair
from lightning_inplace.report import Conflict
from lightning_inplace.run.inquest import Evidence
from lightning_inplace.run.instruments import Records
from lightning_inplace.run.mending import Mending
from lightning_inplace.run.ranks import News, Ranks
from lightning_inplace.run.reporting import Reporting, open_silent
from lightning_inplace.tracking.records import Fault


@dataclass
class Failure:
    """The latest error that was diagnosed. It is held weakly, since its traceback holds the step's tensors."""

    error: "weakref.ref[InplaceError]"
    faults: list[Fault]
    notes: list[str]


class Findings:
    """A run's faults, from the moment that they are met.

    `notice` and `note_repair` may be called on the engine's threads, and only queue what they are given. `settle` does
    the rest on the run's own thread.
    """

    def __init__(
        self,
        options: Options,
        sites: Sites,
        records: Records,
        patches: PatchSet,
        mending: Mending,
        reporting: Reporting,
        ranks: Ranks,
        gaps: Gaps,
    ) -> None:
        self._fix, self._is_strict = options.fix, options.strict
        self._sites, self._records, self._patches = sites, records, patches
        self._mending, self._reporting, self._ranks, self._gaps = mending, reporting, ranks, gaps
        self._when = ""
        self._batch: BatchCopy | None = None
        self._layout: BatchLayout | None = None
        self._silent: list[Fault] = []
        self._repairs: list[Repair] = []
        self._mended_in_batch: list[Fault] = []
        self._silent_reported: set[object] = set()
        self._raised: list[Conflict] = []
        self._sites_met: set[object] = set()
        self._unsent: list[Conflict] = []
        self._gaps_sent = 0
        self._others_gaps: set[str] = set()
        self._unwarned: list[Conflict] = []
        self._warnings: list[tuple[str, str, int]] = []
        self.new_in_batch: list[Conflict] = []
        self.failure: Failure | None = None
        self.failed_ranks: dict[int, str] = {}  # with their errors, in the order that they failed

    @property
    def has_news(self) -> bool:
        return bool(self._silent or self._repairs or self._raised or self.new_in_batch or self._unsent)

    def begin_batch(self, when: str) -> None:
        self._when, self.new_in_batch = when, []
        self.set_batch(None, None)

    def set_batch(self, batch: BatchCopy | None, layout: BatchLayout | None) -> None:
        self._batch, self._layout = batch, layout

    def notice(self, fault: Fault) -> None:
        self._silent.append(fault)
        self._announce_if_new(fault)

    def note_repair(self, repair: Repair) -> None:
        self._repairs.append(repair)
        self._announce_if_new(repair.fault)

    def explain(self, evidence: Evidence, torch_message: str, late_note: str) -> InplaceError:
        """The error for a step that has failed. What was mended earlier in the same pass is part of the diagnosis.

        `late_note` says why nothing could have been repaired at this point of the run, if that is so.
        """
        faults = evidence.faults
        repairs, self._repairs = self._repairs, []
        mended = [
            repair.fault for repair in repairs if repair.fault not in faults and self._mending.is_new(repair.fault)
        ]
        unmended = [fault for fault in faults if not (fault.had_backup and not self._mending.is_new(fault))] or faults
        conflicts = distinct(self._conflicts_of([*unmended, *mended], evidence.cause))
        is_watched = self._records.is_from_watch
        refusals = [fault for fault in faults if not (is_watched and is_patchable(fault))] if self._fix else []
        notes = [f"not repaired: {reason}" for reason in dict.fromkeys(filter(None, map(why_not_repaired, refusals)))]
        notes += [late_note] if late_note and any(map(is_patchable, faults)) else []
        notes += evidence.hints
        text = self._reporting.error_text(conflicts, torch_message, notes, is_watched)
        error = InplaceError(text, conflicts, torch_message)
        self._raised += conflicts
        self.failure = Failure(weakref.ref(error), faults, notes)
        return error

    def discard(self) -> None:
        """Forgets an attempt at a step that is going to run again."""
        self._silent, self._repairs, self._raised, self.failure = [], [], [], None

    def reinstate(self, error: InplaceError) -> None:
        """The step fails after all, with the error of an earlier attempt."""
        failure = self.failure
        self.discard()
        self._raised = list(error.conflicts)
        self.failure = failure if failure and failure.error() is error else Failure(weakref.ref(error), [], [])

    def settle(self, exchanges: bool) -> None:
        """Brings the report and the patches up to date, and with `exchanges`, the other ranks too."""
        silent, repairs, raised = self._silent, self._repairs, self._raised
        self._silent, self._repairs, self._raised = [], [], []
        if silent or repairs or raised:
            with self._gaps.guarding("diagnose a fault"):
                found = [*raised, *self._conflicts_of(self._unreported(silent)), *self._commit(repairs)]
                self._unsent += found
                new = self._reporting.record(found)
                self._unwarned += new
                self.new_in_batch += new
        has_news = self._unsent or len(self._own_gaps()) > self._gaps_sent
        if self._ranks.owes_news or (has_news and exchanges):
            self.send()
        if exchanges:
            self.receive()
        self._unsent = self._unsent if self._ranks.rank is not None else []

    def revise_advice(self) -> None:
        """The rest of the batch may have changed which edit is safe, and the advice must agree with the diff."""
        faults, self._mended_in_batch = self._mended_in_batch, []
        revised = {conflict.identity: conflict.advice for conflict in self._conflicts_of(faults)}
        for conflict in self.new_in_batch:
            conflict.advice = revised.get(conflict.identity, conflict.advice)

    def warn(self) -> None:
        """Apart from `settle`, since it raises in a strict run, or if the user has made warnings raise."""
        if not (self._unwarned or self._warnings):
            return
        conflicts, texts, self._unwarned, self._warnings = self._unwarned, self._warnings, [], []
        for text, file, line in texts:
            terminal.warn(text, file, line)
        if not self._is_strict:
            self._reporting.warn_of(conflicts)
        elif open_silent(conflicts) and (error := self.strict_error()) is not None:
            raise error

    def adopt(self, conflicts: list[Conflict]) -> None:
        """Takes in what a run inside this one has found, and has warned of already."""
        known = {conflict.identity for conflict in self._reporting.report.conflicts}
        self._reporting.record([copy(each) for each in distinct(conflicts) if each.identity not in known])

    def strict_error(self) -> InplaceError | None:
        """The error that a strict run must end with, if it has a silent fault that is still open."""
        conflicts = open_silent(self._reporting.report.conflicts) if self._is_strict else []
        return self._reporting.strict_error(conflicts) if conflicts else None

    def send(self, error: str = "") -> None:
        if self._ranks.rank is None:
            return
        news = News(self._ranks.rank, self._unsent, dict(self._patches.rules), error=error)
        news.gaps, self._unsent, self._gaps_sent = self._own_gaps(), [], len(self._own_gaps())
        if error:
            news.notes = self._reporting.report.notes
            news.diff = self._reporting.report.diff, self._reporting.diff_bytes
        elif self._mending.has_changed or news.conflicts:
            with self._gaps.guarding("make fix.diff"):
                news.plan = self._mending.source_fix.plan()
        self._ranks.send(news)

    def receive(self) -> bool:
        """False if the other ranks cannot be reached."""
        if self._ranks.rank is None:
            return False
        self._ranks.leaders_word()  # asked for now, since the group may be gone when it is needed
        all_news = self._ranks.receive()
        for news in all_news or ():
            if news.error:
                self.failed_ranks.setdefault(news.rank, news.error)
            if news.rank != self._ranks.rank:
                self.new_in_batch += self._reporting.record(news.conflicts)
                self._reporting.add_notes(news.notes)
                self._take_gaps(news)
                if news.diff[0] and not self._reporting.report.diff:
                    self._reporting.report.diff, self._reporting.diff_bytes = news.diff
                self._mending.adopt(news.rules if self._fix else {})
                self._mending.source_fix.add_plan(news.plan)
        return all_news is not None

    def _own_gaps(self) -> list[str]:
        return [gap for gap in self._gaps.sentences if gap not in self._others_gaps]

    def _take_gaps(self, news: News) -> None:
        for gap in news.gaps:
            if gap not in self._gaps.sentences:
                self._others_gaps.add(gap)
                self._gaps.add(gap)

    def _commit(self, repairs: list[Repair]) -> list[Conflict]:
        for rule, text in self._mending.lasting_writes(repairs) if self._batch is None else ():
            self._reporting.add_notes([text])
            self._warnings.append((text, rule.site.file, rule.site.line))
        faults = self._mending.commit(repairs, self._records.trace, self._batch, self._layout)
        self._mended_in_batch += faults
        conflicts = self._conflicts_of(faults)
        for conflict in conflicts:
            conflict.repaired = True
        return conflicts

    def _unreported(self, silent: list[Fault]) -> list[Fault]:
        """A silent fault comes again in every step, and working out its advice is slow."""
        keyed = [((fault.nearest.key, *(write.place.key for write in fault.writes)), fault) for fault in silent]
        fresh = [fault for key, fault in keyed if key not in self._silent_reported]
        self._silent_reported.update(key for key, _ in keyed)
        return fresh

    def _conflicts_of(self, faults: list[Fault], cause: Cause | None = None) -> list[Conflict]:
        edits = {}
        with self._gaps.guarding("work out an edit"):
            edits = self._mending.advice(faults, self._records.trace, self._layout)
        return conflicts_of(faults, self._sites, self._when, self._ranks.rank, edits, cause)

    def _announce_if_new(self, fault: Fault) -> None:
        if self._ranks.rank is not None:
            key = fault.nearest.key, *(write.place.key for write in fault.writes)
            if key not in self._sites_met:
                self._sites_met.add(key)
                self._ranks.announce()
