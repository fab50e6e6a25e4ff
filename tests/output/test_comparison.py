"""The one comparison behind the `compare` command and the tab."""

from dataclasses import replace

import pytest

from lightning_inplace.integrations.command.comparison_text import comparison_text
from lightning_inplace.output.comparison import compare
from lightning_inplace.report import Conflict, Frame, Layer, Memory, Report, Site, StepTime


def fault(line=5, source="x *= 2", file="/here/model.py", repaired=False):
    site = Site(file, line, op="mul_", stack=[Frame(file, line, source=source)])
    return Conflict("augmented_assignment", site, None, repaired=repaired)


def run(*conflicts, **fields):
    return Report(list(conflicts), **{"tracked_batches": 5} | fields)


@pytest.mark.parametrize(
    ("before", "after", "fates"),
    [
        (run(fault()), run(), ["gone"]),
        (run(fault()), run(fault(line=9, file="/there/model.py")), ["still open"]),
        (run(fault()), run(fault(repaired=True)), ["repaired"]),
        (run(fault(repaired=True)), run(fault()), ["open again"]),
        (run(fault()), run(fault(source="y *= 3")), ["new", "gone"]),
        (run(fault(), fault(line=7)), run(fault()), ["still open", "gone"]),
        (run(fault()), run(status="failed"), ["not seen"]),
        (run(fault()), run(has_ended=False), ["not seen"]),
        (run(fault()), run(unchecked=["A gap."]), ["not seen"]),
        (run(fault()), run(tracked_batches=0), ["not seen"]),
    ],
)
def test_what_became_of_each_fault(before, after, fates):
    assert [fate for fate, _ in compare(before, after).findings] == fates


@pytest.mark.parametrize(("batches", "warning"), [(1, "one cold batch"), (2, "one of them cold"), (3, None)])
def test_cold_times_are_not_compared(batches, warning):
    before = run(layers=[Layer("fc", forward_ms=250.0)], tracked_batches=batches, memory=Memory(optimizer_bytes=1))
    comparison = compare(before, run(layers=[Layer("fc", forward_ms=9.0)], memory=Memory()))
    assert [warning in each for each in comparison.warnings] == ([True] if warning else [])
    assert comparison.layers[0].forward_ms.difference == (None if warning else -241)


def test_a_peak_that_was_cut_short_is_not_compared():
    whole = run(memory=Memory(peak_bytes=100))
    assert compare(whole, run(memory=Memory(peak_bytes=60))).totals[0].change.difference == -40
    ran_out = run(memory=Memory(peak_bytes=60, ran_out=True), status="failed")
    for cut_short in (ran_out, replace(whole, status="failed", tracked_batches=1)):
        comparison = compare(whole, cut_short)
        assert (comparison.totals[0].change.difference, len(comparison.warnings)) == (None, 1)


def test_a_peak_from_before_the_optimizers_state_gets_a_warning():
    (warning,) = compare(run(memory=Memory(), tracked_batches=1), run(memory=Memory(optimizer_bytes=8))).warnings
    assert warning.startswith("The peak before is from the first batch alone")


def test_the_layer_whose_own_memory_changed_most_comes_first():
    before = [Layer("", saved_bytes=90), Layer("old", own_saved_bytes=10), Layer("act", own_saved_bytes=80)]
    layers = compare(run(layers=before), run(layers=[Layer(""), Layer("act"), Layer("new", own_saved_bytes=5)])).layers
    assert [(each.name, each.only_in) for each in layers] == [
        ("act", ""),
        ("old", "before"),
        ("new", "after"),
        ("", ""),
    ]


def test_another_batch_size_or_class_is_pointed_out():
    def measured(shape, activation):
        layers = [Layer("fc", module_class="Linear", own_saved_bytes=sum(shape)), Layer("act", module_class=activation)]
        return run(input_shape=shape, layers=layers, memory=Memory())

    comparison = compare(measured([32, 8], "GELU"), measured([16, 8], "ReLU"))
    assert not comparison.like_inputs
    assert "The batch size went from 32 to 16." in comparison_text(comparison)
    assert "act: GELU -> ReLU" in comparison_text(comparison)
    assert [each.class_before for each in comparison.layers] == ["GELU", ""]
    assert compare(measured([32, 8], "GELU"), measured([], "GELU")).like_inputs  # an old report has no shape


def test_a_steps_time_is_compared_part_by_part():
    totals = compare(run(step_time=StepTime(9, 1, 2, 3, 4)), run(step_time=StepTime(0, 2, 2, 3, 4))).totals
    differences = {each.title: each.change.difference for each in totals}
    assert differences == {"a step's time": -8, "data": -9, "forward": 1, "backward": 0, "optimizer": 0, "other": 0}
