"""Tracks the body of one test for the pytest plugin."""

import warnings
from typing import Any

from lightning_inplace.errors import InplaceError, InplaceWarning, shortened
from lightning_inplace.integrations.plain import Tracker
from lightning_inplace.options import Options, patterns_of
from lightning_inplace.output.findings import Finding, fold
from lightning_inplace.report import Conflict, Report
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.run.run import Run
from lightning_inplace.text import location, printable


class _TestTracker(Tracker):
    _FRONT_END = FrontEnd(
        "@pytest.mark.inplace(fix=True)",
        "@pytest.mark.inplace(steps={0}) would track it.",
        ignore_option="--inplace-ignore {0}",
    )

    _has_inner_batches = False

    @property
    def run(self) -> Run:
        return self._loop.run

    @property
    def ran_backward(self) -> bool:
        return self._loop.backward_passes > 0 or self._has_inner_batches

    def _hear_of_inner_run(self, report: Report) -> None:
        """A test may expect an inner run's faults, so they count only by their warnings."""
        self._has_inner_batches |= report is not self._loop.run.report and report.tracked_batches > 0


class TrackedTest:
    """A guard or a tracker that the test makes for itself keeps its own options, and warns of its own silent faults.

    Such a warning counts as the test's own fault, unless the test has caught it, as with `pytest.warns`.
    """

    def __init__(self, options: dict[str, Any], ignore: list[str]) -> None:
        if unknown := sorted(options.keys() - Options.__dataclass_fields__.keys()):
            raise TypeError(f"there is no option {unknown[0]!r}")
        options["ignore"] = [*ignore, *patterns_of(options.get("ignore"))]
        self.tracker = _TestTracker(None, **options)
        self._warned: list[Conflict] = []
        self._show_warning = warnings.showwarning
        self.error_with_no_frames: BaseException | None = None

    def begin(self) -> None:
        _exempt_from_blanket_filter()
        self._show_warning = warnings.showwarning
        warnings.showwarning = self._note_warning
        self.tracker.__enter__()

    def end(self, error: BaseException | None) -> BaseException | None:
        """Returns the error that the test is to fail with, if that is not simply its own."""
        if warnings.showwarning == self._note_warning:
            warnings.showwarning = self._show_warning
        self.tracker.run.findings.take_from_inner_run(self._warned)
        try:
            self.tracker.__exit__(None, error, None)
        except (InplaceError, InplaceWarning) as raised:
            error = raised
        else:
            if not isinstance(error, InplaceError):
                return None
        traceback = shortened(error.__traceback__, error)
        self.error_with_no_frames = None if traceback else error
        return error.with_traceback(traceback)

    def outline(self) -> dict[str, Any]:
        """What the summary needs, as plain data."""
        findings = [_line(finding) for finding in fold(self.tracker.report.conflicts)]
        gaps = [printable(gap) for gap in self.tracker.run.records.gaps.sentences]
        return {"findings": findings, "gaps": gaps, "ran_backward": self.tracker.ran_backward}

    def _note_warning(self, message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if isinstance(message, InplaceWarning):
            self._warned += message.conflicts
        self._show_warning(message, *args, **kwargs)


def _exempt_from_blanket_filter() -> None:
    """To ignore every UserWarning is common, and is not meant to open the gate. pytest puts the filters back."""
    filters: Any = warnings.filters
    for index, (action, message, category, module, _) in enumerate(filters):
        if action == "ignore" and category in (Warning, UserWarning) and not (message or module):
            filters.insert(index, ("always", None, InplaceWarning, None, 0))
            return


def _line(finding: Finding) -> str:
    conflict = finding.first
    state = (
        "repaired" if conflict.repaired else "ignored" if conflict.ignored else "silent" if conflict.silent else "error"
    )
    saved = f", saved at {location(conflict.save)}" if conflict.save else ""
    return f"{state}: {printable(finding.headline)}: written at {location(conflict.write)}{saved}"
