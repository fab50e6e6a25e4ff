"""A stored report is either read whole, or refused with the cause."""

import json
import re
from pathlib import Path

import pytest

from lightning_inplace import Report

RELEASED = Path(__file__).parents[1] / "data" / "report-format-1.json"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ('"conflicts": [null]', "report.conflicts[0] is damaged: it should be an object"),
        ('"conflicts": null', "report.conflicts is damaged: it should be a list"),
        ('"notes": "a note"', "report.notes is damaged: it should be a list"),
        ('"status": null', "report.status is damaged: it should be text"),
        ('"status": "faileD"', "report.status is damaged: it should be one of ok, warned, repaired, failed"),
        ('"has_ended": "no"', "report.has_ended is damaged: it should be true or false"),
        ('"tracked_batches": true', "report.tracked_batches is damaged: it should be a whole number"),
        ('"layers": [{"name": "", "forward_ms": "1"}]', "layers[0].forward_ms is damaged: it should be a number"),
        ('"layers": [{"name": "", "forward_ms": NaN}]', "layers[0].forward_ms is damaged: the number is out of range"),
        ('"peak_allocated_bytes": ' + "9" * 400, "the number is out of range"),
        ('"layers": [{}]', "report.layers[0] is damaged: missing 1 required positional argument: 'name'"),
        ('"later": ' + "[" * 64 + "]" * 64, "nested deeper than the limit of 64 levels"),
    ],
)
def test_damage_is_named(fields, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        Report.from_json(f'{{"format_version": 1, {fields}}}')


def test_a_later_field_at_the_limit_and_a_whole_number_of_milliseconds_are_no_damage():
    fields = '"whole_step": {"name": "", "forward_ms": 2}, "later": ' + "[" * 63 + "]" * 63
    assert Report.from_json(f'{{"format_version": 1, {fields}}}').whole_step.forward_ms == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_has_saved_again_is_the_same(encoding):
    Path("report.json").write_text(json.dumps(json.loads(RELEASED.read_text()), indent=2), encoding, newline="\r\n")
    assert Report.load(".") == Report.load(RELEASED)
