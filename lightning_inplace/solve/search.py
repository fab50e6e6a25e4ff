"""Tries the candidates for each fault in turn, until the script trains.

1. A tracked run gives the first fault and its candidates.
2. Each candidate is run. One that ends the fault is judged against the reference.
3. The first that is sure is kept, and the search goes on from there. If none is sure, up to three go on as choices.
4. A version with no fault left loses its needless `retain_graph=True`, and must then run under plain PyTorch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from lightning_inplace.fixes.edits import Candidate, Problem
from lightning_inplace.report import Attempt, Conflict
from lightning_inplace.solve.judge import LEAK, Judge, Judgement, Trials
from lightning_inplace.solve.record import TrainingRecord, starves
from lightning_inplace.solve.sandbox.process import Crashed, TimedOut
from lightning_inplace.solve.trial import Mode, Outcome
from lightning_inplace.solve.versions import KeptEdit, Verdict, Version
from lightning_inplace.text import plural

MOST_CHOICES = 3
_MOST_TRIALS = 100
_SAID = {
    Verdict.SAME: "gives the gradients of your code as written",
    Verdict.NEWER: "trains the same networks on the same losses, from newer weights",
    Verdict.RUNS: "runs",
}


class Progress:
    """Hears how the search goes."""

    def found(self, conflicts: list[Conflict], version: Version) -> None:
        """These faults are next."""

    def trying(self, summary: str) -> None:
        """A trial of this edit begins."""

    def tried(self, attempt: Attempt) -> None:
        """It has been judged."""


@dataclass
class _Choice:
    version: Version
    record: TrainingRecord
    starves: bool
    differs_later: bool


@dataclass
class _Work:
    """The work on one problem of one version."""

    version: Version
    problem: Problem
    outcome: Outcome
    judge: Judge | None  # None if PyTorch refuses the code as written
    choices: list[_Choice] = field(default_factory=list)
    has_other_reading: bool = False


class Search:
    """Example: `Search(Trials(script, timeout), Progress()).solve(Version())`."""

    def __init__(self, trials: Trials, progress: Progress) -> None:
        self._trials = trials
        self._progress = progress
        self.attempts: list[Attempt] = []

    def solve(self, version: Version) -> list[Version]:
        """One version that is sure, or the choices, or none."""
        outcome = self.diagnose(version)
        if not outcome.problems:
            return [] if outcome.has_failed else self._finish(version, outcome)
        self._progress.found(outcome.report.conflicts, version)
        repaired = [] if outcome.has_failed else [each for each in outcome.problems if each.candidates]
        if len(repaired) > 1 and (solved := self._solve_problem(version, _joined(repaired), outcome)):
            return solved
        return self._solve_problem(version, outcome.problems[0], outcome)

    def diagnose(self, version: Version) -> Outcome:
        """A write that PyTorch refuses comes first, even if it runs later, since the reference cannot get past it."""
        outcome = self._trials.run(version, Mode.TRACKED)
        if outcome.problems and outcome.problems[0].stale_nodes:
            reference = self._trials.run(version, Mode.REFERENCE, outcome.passes)
            if reference.has_failed and reference.problems and not reference.problems[0].stale_nodes:
                return reference
        return outcome

    def _solve_problem(self, version: Version, problem: Problem, outcome: Outcome) -> list[Version]:
        work = self._work_on(version, problem, outcome)
        postponed = []
        for proposed in problem.candidates:
            summary, meaning = map(version.renumbered, (proposed.summary, proposed.meaning))
            candidate = replace(proposed, summary=summary, meaning=meaning)
            if self._trials.count >= _MOST_TRIALS or (candidate.doubt and len(work.choices) >= MOST_CHOICES):
                continue
            if (edited := self._run(work, candidate)) is None:
                continue
            if not self._is_gone(work, edited):
                postponed.append((candidate, edited))
                self._note(candidate, "ends only a part of the fault")
            elif solved := self._judge(work, candidate, edited):
                return solved
            if work.has_other_reading and len(work.choices) > 1:
                break
        for candidate, edited in postponed if not work.choices else []:
            self._progress.trying(f"{candidate.summary}, as a first step")
            if solved := self._judge(work, candidate, edited):
                return solved
        ranked = sorted(work.choices, key=lambda choice: choice.starves)
        completed = (self.solve(choice.version) for choice in ranked if not choice.starves or choice is ranked[0])
        return _first_of_each(completed)

    def _work_on(self, version: Version, problem: Problem, outcome: Outcome) -> _Work:
        if outcome.has_failed and not problem.stale_nodes:
            return _Work(
                replace(version, least_passes=max(version.least_passes, outcome.passes + 4)), problem, outcome, None
            )
        mode, failing_pass = (Mode.REFERENCE, outcome.passes) if problem.stale_nodes else (Mode.TRACKED, None)
        least_passes = version.least_passes

        def rerun(other: Version, again: bool = False) -> Outcome:
            return self._trials.run(replace(other, least_passes=least_passes), mode, failing_pass, again)

        judge = Judge(version, problem, rerun)
        kept = [(each.file, each.line) for each in judge.reference.retentions if each.is_needed]
        kept_graphs = version.kept_graphs | version.original_lines(
            [*kept, *problem.lines] if problem.stale_nodes else []
        )
        covering = replace(version, least_passes=max(least_passes, judge.reference.passes), kept_graphs=kept_graphs)
        return _Work(covering, problem, outcome, judge)

    def _run(self, work: _Work, candidate: Candidate) -> Version | None:
        """None if the edit breaks the script, or brings it no further."""
        self._progress.trying(candidate.summary)
        try:
            edited = work.version.with_edits(candidate.edits)
            outcome = self._trials.try_edit(edited)
        except (ValueError, SyntaxError):
            reason = "it does not fit the lines around it"
        except (TimedOut, Crashed) as stopped:
            reason = str(stopped).partition(". ")[0]
        else:
            reason = self._why_no_further(work, edited, outcome)
        if reason:
            self._note(candidate, f"rejected: {reason}")
        return None if reason else edited

    def _why_no_further(self, work: _Work, edited: Version, outcome: Outcome) -> str:
        before = work.judge.reference if work.judge else work.outcome
        is_as_before = (outcome.error, outcome.passes) == (before.error, before.passes)
        if (
            outcome.error
            and not outcome.has_failed
            and not is_as_before
            and (work.judge or outcome.passes <= before.passes + 1)
        ):
            return f"the script stops with {outcome.error}"
        if outcome.has_failed and not outcome.problems:
            return "the error remains"
        if outcome.has_failed and outcome.passes < work.outcome.passes and work.problem.stale_nodes:
            return "the script fails sooner"
        if outcome.has_failed and not work.outcome.has_failed:
            return "it brings another in-place error"
        for problem in self._same_problems(work, edited, outcome):
            if outcome.passes <= work.outcome.passes and problem.stale_nodes >= work.problem.stale_nodes:
                return "the error remains"
            if not problem.stale_nodes:
                return "the error remains"
        return ""

    def _same_problems(self, work: _Work, edited: Version, outcome: Outcome) -> list[Problem]:
        lines = work.version.original_lines(work.problem.lines)
        alike = (each for each in outcome.problems if bool(each.stale_nodes) == bool(work.problem.stale_nodes))
        return [each for each in alike if edited.original_lines(each.lines) <= lines]

    def _is_gone(self, work: _Work, edited: Version) -> bool:
        return not self._same_problems(work, edited, self._trials.run(edited, Mode.TRACKED))

    def _judge(self, work: _Work, candidate: Candidate, edited: Version) -> list[Version]:
        """Returns what the search finds from here if the edit is sure. If it is only a choice, it is put by."""
        record = self._record_of(work, edited)
        if work.judge is None:
            judgement = Judgement(Verdict.CHOICE if candidate.doubt else Verdict.RUNS, candidate.doubt)
        else:
            judgement = work.judge.judge(candidate, record, partial(self._frozen, work, edited))
        verdict = judgement.verdict
        reason = judgement.reason
        if verdict is None:
            self._note(candidate, f"rejected: {reason}")
            return []
        if verdict is not Verdict.CHOICE and not work.has_other_reading:
            self._note(candidate, _SAID[verdict], is_kept=True)
            updates = work.judge.reference.record.updates if work.judge else 0
            meaning = "" if verdict is Verdict.SAME and not candidate.recomputes else candidate.meaning
            return self.solve(edited.with_kept(KeptEdit(candidate.summary, verdict, meaning, updates)))
        differs = judgement.differs or candidate.differs_later
        work.has_other_reading |= candidate.is_other_reading and differs
        self._note(candidate, f"a choice: {reason or _SAID[verdict]}", is_kept=True)
        clearing = work.problem.clearing
        if clearing is not None and record.leaks and not judgement.differs:
            both = Candidate(f"{candidate.summary}, and {clearing.summary}", (*candidate.edits, *clearing.edits))
            both = replace(both, meaning=f"{candidate.meaning} {clearing.meaning}".strip())
            if (cleared := self._run(work, both)) is not None:
                self._note(both, "a choice: it changes the gradients", is_kept=True)
                self._put_by(work, both, cleared)
        meaning = candidate.meaning or "It gives the gradients of your code as written."
        doubts = [] if differs else [reason]
        if record.leaks and work.problem.stale_nodes:
            doubts.append(LEAK)
        meaning += "".join(f" But {doubt}." for doubt in dict.fromkeys(filter(None, doubts)))
        self._put_by(work, replace(candidate, meaning=meaning), edited)
        return []

    def _put_by(self, work: _Work, candidate: Candidate, edited: Version) -> None:
        """Of two edits that train alike, the first is enough."""
        record = self._record_of(work, edited)
        judge = work.judge
        rivals = (each for each in work.choices if each.differs_later == candidate.differs_later)
        if judge is None or not any(judge.are_alike(each.record, record) for each in rivals):
            is_starving = judge is not None and starves(judge.reference.record, record)
            meaning = candidate.meaning + (" Some weights then get no gradient at all." if is_starving else "")
            kept = edited.with_kept(KeptEdit(candidate.summary, Verdict.CHOICE, meaning))
            work.choices.append(_Choice(kept, record, is_starving, candidate.differs_later))

    def _record_of(self, work: _Work, edited: Version) -> TrainingRecord:
        """If a later fault stops its run, it is made to run past that as the reference is."""
        outcome = self._trials.run(edited, Mode.TRACKED)
        if outcome.problems and outcome.problems[0].stale_nodes:
            return self._trials.run(edited, Mode.REFERENCE, outcome.passes).record
        return outcome.record

    def _frozen(self, work: _Work, edited: Version) -> tuple[TrainingRecord, TrainingRecord]:
        reference, other = (self._trials.run(each, Mode.FROZEN, work.outcome.passes) for each in (work.version, edited))
        return reference.record, other.record

    def _finish(self, version: Version, outcome: Outcome) -> list[Version]:
        needless = [each for each in outcome.retentions if not each.is_needed]
        removals = [
            each.removal for each in needless if version.original_line(each.file, each.line) in version.kept_graphs
        ]
        tidied = version.with_edits(removals).with_kept(KeptEdit("drop the needless `retain_graph=True`", Verdict.SAME))
        candidate = Candidate("all of it, under plain PyTorch", ())
        self._progress.trying(candidate.summary)
        if removals and not (plain := self._trials.run(tidied, Mode.PLAIN)).has_failed:
            version = tidied
        else:
            plain = self._trials.run(version, Mode.PLAIN)
        if plain.has_failed:
            further = replace(version, least_passes=plain.passes + 1)
            is_later = plain.passes >= version.least_passes and self.diagnose(further).problems
            self._note(candidate, "meets a later fault" if is_later else f"rejected: it stops with {plain.error}")
            return self.solve(further) if is_later else []
        passes = plural(plain.passes, "backward pass")
        last_run = f"ran to its end, with {passes}" if plain.has_ended else f"ran for {passes}, and was then stopped"
        if plain.error:
            as_written = self._trials.run(Version(least_passes=plain.passes + 1), Mode.REFERENCE)
            if as_written.error != plain.error and not as_written.has_failed:
                self._note(candidate, f"rejected: it stops with {plain.error}")
                return []
            last_run = f"stopped after {passes}, on an error of another kind: {plain.error}"
        self._note(candidate, last_run, is_kept=True)
        return [replace(version, last_run=last_run)]

    def _note(self, candidate: Candidate, result: str, is_kept: bool = False) -> None:
        self.attempts.append(Attempt(candidate.summary, result, is_kept))
        self._progress.tried(self.attempts[-1])


def _joined(problems: list[Problem]) -> Problem:
    """Writes seldom depend on one another, so the likeliest edits of all are tried in one run."""
    firsts = [problem.candidates[0] for problem in problems]
    summary = "; ".join(dict.fromkeys(each.summary for each in firsts))
    joined = Candidate(summary, tuple(edit for each in firsts for edit in each.edits))
    is_plain = not any(each.doubt or each.is_other_reading for each in firsts)
    return Problem(frozenset().union(*(problem.lines for problem in problems)), (joined,) if is_plain else ())


def _first_of_each(completed: Iterator[list[Version]]) -> list[Version]:
    """Each reading of this fault is offered before a second reading of a later one."""
    firsts: list[Version] = []
    others: list[Version] = []
    for versions in completed:
        firsts += versions[:1]
        others += versions[1:]
        if len(firsts) == MOST_CHOICES:
            break
    return [*firsts, *others][:MOST_CHOICES]
