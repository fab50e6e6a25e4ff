"""Judges an edit by comparing its trial with the reference: the script as written, made to run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from lightning_inplace.fixes.edits import Candidate, Problem
from lightning_inplace.solve.record import TrainingRecord, difference, draws_anew
from lightning_inplace.solve.sandbox.process import Script, Stopped, run_contained
from lightning_inplace.solve.trial import Mode, Outcome, Request, run_trial
from lightning_inplace.solve.versions import Verdict, Version

# An edit may change the order in which gradients are summed. A gradient that is lost or added shows in the paths too.
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 1e-2
_MOST_NOISE = 1e-2
_SLOWDOWN = 10
_SPARE_SECONDS = 120

LEAK = "one loss leaves gradient for another loss's step, which may not be meant"
_NO_GRADIENT = "the code as written gives no gradient to compare with"
_DRAWS = "the edit draws new random values, and other results may depend on the first ones"
_CONTROL = "the gradients depend on what `grad` returns, and only you can say whether they are to flow through it"


class Unrepeatable(Stopped):
    """Two runs of one script differ, so no comparison can tell anything."""


class Trials:
    """Runs the script. Each version is run only once in each way."""

    def __init__(self, script: Script, timeout: float) -> None:
        self._script = script
        self._timeout = timeout
        self._outcomes: dict[object, Outcome] = {}
        self._longest = 0.0
        self.count = 0

    def try_edit(self, version: Version) -> Outcome:
        """An edit may make the script hang, so it gets only a few times as long as any run has taken."""
        timeout = self._timeout
        self._timeout = min(self._timeout, _SLOWDOWN * self._longest + _SPARE_SECONDS)
        try:
            return self.run(version, Mode.TRACKED)
        finally:
            self._timeout = timeout

    def run(self, version: Version, mode: Mode, failing_pass: int | None = None, again: bool = False) -> Outcome:
        request = Request(mode, version.least_passes, failing_pass)
        key = frozenset(version.sources.items()), request, again
        if key not in self._outcomes:
            self.count += 1
            work = partial(run_trial, self._script, request)
            began = monotonic()
            self._outcomes[key] = run_contained(work, version.sources, self._timeout)
            self._longest = max(self._longest, monotonic() - began)
        return self._outcomes[key]


@dataclass(frozen=True)
class Judgement:
    """With no verdict, the edit is rejected. `reason` says why it is that, or only a choice."""

    verdict: Verdict | None
    reason: str = ""
    differs: bool = False  # it does not train as the code is written


class Judge:
    """Compares edits of one version with that version's reference."""

    def __init__(self, version: Version, problem: Problem, rerun: Callable[..., Outcome]) -> None:
        """`rerun(version, again=False)` runs a version as the reference is run."""
        self._version = version
        self._rerun = rerun
        self._of_graphs = bool(problem.stale_nodes)
        self.reference = rerun(version)
        self._tolerance = _HALF_TOLERANCE if self.reference.record.uses_half_precision else _TOLERANCE

    def judge(
        self, candidate: Candidate, record: TrainingRecord, frozen: Callable[[], tuple[TrainingRecord, TrainingRecord]]
    ) -> Judgement:
        """`frozen` gives the records of the reference and of the edit, with every step undone."""
        reference = self.reference.record
        doubt = candidate.doubt
        if candidate.control and not self._passes_control(candidate):
            doubt = _CONTROL
        elif candidate.control:
            return Judgement(Verdict.SAME if self.are_alike(reference, record) else Verdict.RUNS)
        if not reference.shows_training:
            doubt = doubt or _NO_GRADIENT
        doubt = doubt or (LEAK if self._of_graphs and reference.leaks else "")
        if self.are_alike(reference, record):
            return Judgement(Verdict.CHOICE if doubt else Verdict.SAME, doubt)
        if candidate.recomputes and self.are_alike(*(records := frozen())) and records[0].shows_training:
            doubt = _DRAWS if draws_anew(*records) else doubt
            return Judgement(Verdict.CHOICE if doubt else Verdict.NEWER, doubt)
        if self._allow_for_noise() and self.are_alike(reference, record):
            return Judgement(Verdict.CHOICE if doubt else Verdict.SAME, doubt)
        is_a_reading = candidate.meaning and not candidate.recomputes
        return Judgement(Verdict.CHOICE if is_a_reading else None, "it changes the gradients", differs=True)

    def are_alike(self, one: TrainingRecord, other: TrainingRecord) -> bool:
        return difference(one, other, self._of_graphs) <= self._tolerance

    def _passes_control(self, candidate: Candidate) -> bool:
        outcome = self._rerun(self._version.with_edits(candidate.control))
        return self.reference.record.shows_training and self.are_alike(self.reference.record, outcome.record)

    def _allow_for_noise(self) -> bool:
        """Runs the reference again, to see how far it differs from itself. Returns whether it does at all."""
        noise = difference(self.reference.record, self._rerun(self._version, again=True).record, self._of_graphs)
        if noise > _MOST_NOISE:
            raise Unrepeatable(
                "Two runs of the script give different gradients, although every generator was seeded, so no edit can "
                "be checked. Look for a seed from the clock, data from outside, or threads that race."
            )
        self._tolerance = max(self._tolerance, 5 * noise)
        return noise > 0
