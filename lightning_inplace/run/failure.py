"""Ends a run that an error has stopped: the report names the error, and an in-place error gets its final text."""

from collections.abc import Sequence
from traceback import walk_tb

from lightning_inplace.diagnosis.conflicts import distinct
from lightning_inplace.errors import InplaceError, add_advice, inplace_error_behind, text_of
from lightning_inplace.gaps import stop_behind
from lightning_inplace.origins import is_plumbing
from lightning_inplace.output import notices, terminal
from lightning_inplace.output.memory_text import out_of_memory_notice
from lightning_inplace.output.message import with_notes
from lightning_inplace.report import Frame
from lightning_inplace.run.exchange import Exchange
from lightning_inplace.run.findings import Findings
from lightning_inplace.run.publishing import Output, publish_news, report_in
from lightning_inplace.text import location, short_path


def report_failure(
    error: BaseException, notes: Sequence[str], findings: Findings, exchange: Exchange, output: Output
) -> str | None:
    """Adds the final diagnosis and `notes` to the in-place error behind `error`, if any. Returns the report's path."""
    fault = inplace_error_behind(error)
    if isinstance(fault, InplaceError):
        terminal.style_if_uncaught()
    if fault is None or _is_silent(fault):  # the step's repairs stand
        publish_news(findings, output)
    else:
        notes = _record_fault(fault, notes, findings)
    findings.report.error = describe_error(fault or error)
    is_first = exchange.share_failure(is_in_place=fault is not None)
    path = report_in(output.write(findings, for_the_job=is_first))
    if fault is not None:
        _complete_message(fault, error, [*notes, *([f"the report is in {short_path(path)}"] if path else [])], findings)
    return path


def say_out_of_memory(error: BaseException, findings: Findings, path: str | None) -> None:
    notices.say(out_of_memory_notice(findings.report, _line_of(error), path and short_path(path)))


def _record_fault(fault: BaseException, notes: Sequence[str], findings: Findings) -> list[str]:
    """Takes back the failed step's patches. Returns the notes that the error is to show."""
    findings.patching.rollback()
    for conflict in findings.new_in_batch:
        conflict.repaired = False
    failure = findings.failure
    if failure is not None and failure.error() is fault:
        notes = [*failure.refusals, *failure.hints, *notes]
    elif isinstance(fault, InplaceError):  # from a guard or a tracker inside this one
        findings.record(fault.conflicts)
    findings.add_notes(notes)
    return list(dict.fromkeys(notes))


def _complete_message(fault: BaseException, error: BaseException, notes: list[str], findings: Findings) -> None:
    failure = findings.failure
    if isinstance(fault, InplaceError) and failure is not None and failure.error() is fault:
        known = {conflict.identity: conflict for conflict in findings.report.conflicts}
        earlier = [conflict for conflict in findings.new_in_batch if not conflict.silent]
        fault.conflicts = distinct(
            [known.get(conflict.identity, conflict) for conflict in (*fault.conflicts, *earlier)]
        )
        fault.args = (findings.error_text(fault.conflicts, fault.torch_message, notes),)
    elif _is_silent(fault):
        fault.args = (with_notes(str(fault), notes),)
    elif notes and fault is error:
        add_advice(fault, "\n".join(notes))
    if notes and fault is not error:  # the error that replaced it may never show its text
        notices.say("\n".join(notes))


def _is_silent(fault: BaseException) -> bool:
    """True for a strict run's error, whose step has run to the end of its backward pass."""
    return isinstance(fault, InplaceError) and bool(fault.conflicts) and not fault.torch_message


def describe_error(error: BaseException) -> str:
    if _is_silent(error):
        return "InplaceError: the run is strict, and has a silent fault"
    text = error.torch_message if isinstance(error, InplaceError) and error.torch_message else text_of(error)
    return stop_behind(error) or ": ".join(filter(None, [type(error).__name__, text]))


def _line_of(error: BaseException) -> str:
    """The innermost line of its traceback that is no framework's."""
    lines = [Frame(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    return next((location(each) for each in reversed(lines) if not is_plumbing(each.file)), "")
