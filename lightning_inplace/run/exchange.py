"""Tells the other ranks what this one has found, and takes in what they have."""

from typing import Any

from lightning_inplace._torch.replacements import SET_DEFAULT_GROUP, AnyFunction, Replacements
from lightning_inplace._torch.state import without_function_modes
from lightning_inplace.gaps import Gaps
from lightning_inplace.options import Options
from lightning_inplace.run.findings import Findings
from lightning_inplace.run.publishing import Output
from lightning_inplace.run.ranks import Ranks, RankUpdate


class Exchange:
    """With no process group, every method does nothing."""

    def __init__(self, findings: Findings, ranks: Ranks, output: Output, gaps: Gaps, options: Options) -> None:
        self._options = options
        self._findings = findings
        self.ranks = ranks
        self._output = output
        self._gaps = gaps
        self._gaps_shared: set[str] = set()
        self._failed_ranks: dict[int, str] = {}  # with their errors, in the order of failure
        self._group_watch: Replacements | None = None

    def join(self) -> None:
        """A script may make its process group at any time before its first backward pass."""
        if self.ranks.join():
            self._findings.rank = self.ranks.rank
            self._output.open_folder()
            self._group_watch = Replacements({SET_DEFAULT_GROUP: self._before_group_changes})
            self._group_watch.acquire(self)

    def leave(self) -> None:
        if self._group_watch is not None:
            self._group_watch.release(self)
            self._group_watch = None

    def _before_group_changes(self, original: AnyFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Most scripts destroy their group before the run ends, and a late repair may not have been told of yet."""
        with without_function_modes(), self._gaps.guarding("tell the other ranks"):
            self._findings.settle_late_repairs()
            self.send_news()
            self.ranks.wait_for_late_repairs()
            self.receive()
        return original(*args, **kwargs)

    def send_news(self) -> None:
        has_new_gaps = self.ranks.rank is not None and not self._gaps_shared.issuperset(self._gaps.sentences)
        if self.ranks.owes_news or self._findings.unsent or has_new_gaps:
            self.send()

    def send(self, error: str = "") -> None:
        if self.ranks.rank is None:
            return
        findings = self._findings
        patching = findings.patching
        update = RankUpdate(self.ranks.rank, findings.unsent, dict(patching.patches.rules), error=error)
        update.gaps = [gap for gap in self._gaps.sentences if gap not in self._gaps_shared]
        self._gaps_shared.update(update.gaps)
        findings.unsent = []
        if error:
            update.notes = findings.report.notes
            update.diff = findings.report.diff, findings.diff_bytes
        elif patching.patches.uncommitted or update.conflicts:
            with self._gaps.guarding("make fix.diff"):
                update.plan = patching.source_fix.plan(patching.patches.rules)
        self.ranks.send(update, withholds=bool(findings.late_repairs))

    def receive(self) -> bool:
        """False if the other ranks cannot be reached."""
        if self.ranks.rank is None:
            return False
        self.ranks.leaders_word()  # asked for now, since the group may be gone when it is needed
        report = self._findings.report
        if report.has_ended and not report.error:
            self.ranks.wait_for_late_repairs()
        updates = self.ranks.receive(waits=report.has_ended or self._options.tracks(self._findings.next_step - 1))
        for update in updates or ():
            if update.error:
                self._failed_ranks.setdefault(update.rank, update.error)
            if update.rank != self.ranks.rank:
                self._take(update)
        return updates is not None

    def share_failure(self, is_in_place: bool) -> bool:
        """Returns whether this rank was the first to fail. If not, it may only have lost its link to that one."""
        report = self._findings.report
        self.send(report.error)
        if is_in_place:
            self.ranks.wait_for_other_failures()
        is_connected = self.receive()
        first = next(iter(self._failed_ranks), None)
        if first is not None and not is_in_place:
            report.error = self._failed_ranks[first]
        return first == self.ranks.rank if is_connected and first is not None else is_in_place

    def _take(self, update: RankUpdate) -> None:
        findings = self._findings
        findings.new_in_batch += findings.record(update.conflicts)
        findings.add_notes(update.notes)
        self._gaps_shared.update(update.gaps)
        for gap in update.gaps:
            self._gaps.add(gap)
        if update.diff[0] and not findings.report.diff:
            findings.report.diff, findings.diff_bytes = update.diff
        for rule, extra_bytes in update.rules.items():
            findings.patching.patches.add(rule, extra_bytes)
        findings.patching.source_fix.add_plan(update.plan)
