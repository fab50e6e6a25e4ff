"""`print(report)`."""

import pytest

from lightning_inplace.report import AuditEntry, Conflict, Layer, Patch, Report, Site
from lightning_inplace.text import fold_names


def relu(index, line=10):
    return Site("model.py", line, f"blocks.{index}.act", "relu_", module_class="ReLU")


def dropout(index, line=11):
    return Site("model.py", line, f"blocks.{index}.drop", "dropout_", module_class="Dropout")


def test_a_report_with_nothing_in_it_does_not_claim_a_clean_run():
    assert str(Report()) == "In-place report: nothing tracked yet"
    assert str(Report(tracked_batches=10)) == "In-place report: no conflicts found (10 batches tracked)"


def test_repeats_are_folded_in_every_section():
    report = Report(
        status="repaired",
        conflicts=[Conflict("inplace_flag", dropout(i), relu(i), advice="set inplace=False") for i in range(3)],
        patches=[Patch(dropout(i), "switch_flag", 1024, "inplace is off") for i in range(3)],
        audit=[AuditEntry(relu(i), True, 2048, True, "Linear does not keep its output") for i in range(3)],
        notes=["compiled code was not tracked"],
    )
    assert str(report).splitlines() == [
        "In-place report: repaired 3 conflicts with 3 patches",
        "",
        "Findings",
        "  a tensor that backward needs was overwritten (3 times)",
        "    saved    model.py:10  blocks.{0,1,2}.act (ReLU)",
        "    written  model.py:11  blocks.{0,1,2}.drop (Dropout)",
        "    fix      set inplace=False",
        "",
        "Patches",
        "  model.py:11  blocks.{0,1,2}.drop (Dropout)",
        "    inplace is off (keeps 3.0 KiB more)",
        "",
        "In-place audit (3 of 3 safe in the steps seen)",
        "  safe    model.py:10  blocks.{0,1,2}.act (ReLU)",
        "          Linear does not keep its output; it spares an allocation of 6.0 KiB",
        "",
        "Notes",
        "  compiled code was not tracked",
    ]


def test_layers_are_ranked_by_their_own_time_and_memory():
    layers = [
        Layer("", forward_ms=10, saved_bytes=4096, module_class="Net"),
        Layer("light", own_forward_ms=1, module_class="Identity"),
        Layer("slow", own_forward_ms=3, own_backward_ms=6, module_class="Conv2d"),
        Layer("large", own_saved_bytes=4096, module_class="ReLU"),
    ]
    report = Report(layers=layers, whole_step=Layer("", forward_ms=4, backward_ms=6, saved_bytes=4096))
    assert str(report).splitlines()[3:] == [
        "  layer       class     forward ms  backward ms     kept",
        "  large       ReLU           0.000        0.000  4.0 KiB",
        "  slow        Conv2d         3.000        6.000      0 B",
        "  light       Identity       1.000        0.000      0 B",
        "  (root)      Net            0.000        0.000      0 B",
        "  whole step                 4.000        6.000  4.0 KiB",
    ]


def test_a_thousand_of_everything_stays_short_and_keeps_what_matters():
    many = range(1000)
    report = Report(
        status="repaired",
        conflicts=[Conflict("inplace_flag", dropout(i, line=i), relu(i), advice="advice") for i in many],
        patches=[Patch(dropout(i, line=i), "switch_flag") for i in many],
        layers=[Layer("deep." * 40 + f"layer{i}", own_forward_ms=i) for i in many],
        audit=[AuditEntry(relu(i, line=i), safe=i != 700, spared_bytes=i) for i in many],
        notes=[f"note {i}" for i in many],
    )
    text = str(report)
    assert len(text.splitlines()) < 80
    assert max(map(len, text.splitlines())) <= 120
    assert "... and 995 more findings" in text
    assert "layer999" in text
    assert "UNSAFE  model.py:700" in text
    assert "it spares an allocation of 999 B" in text


def test_doubt_is_shown():
    conflict = Conflict("from_a_later_release", dropout(0), None, silent=True, possible=True, write_seen=False)
    conflict.ranks = [0, 2]
    text = str(Report(status="warned", conflicts=[conflict]))
    assert "(possible; PyTorch lets it through; ranks: 0, 2)" in text
    assert "unseen   the nearest known line is model.py:11" in text
    assert "saved" not in text


def test_no_text_can_drive_the_terminal():
    hostile = "\x1b[2J\r"
    site = Site(hostile, 1, hostile, hostile, module_class=hostile)
    report = Report(
        conflicts=[Conflict(hostile, site, site, advice=hostile, when=hostile)],
        patches=[Patch(site, hostile)],
        layers=[Layer(hostile, module_class=hostile)],
        audit=[AuditEntry(site, True, reason=hostile)],
        notes=[hostile],
    )
    text = str(report)
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2J" in text


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        ([f"{stage}.{block}.act" for stage in range(2) for block in range(3)], "{0,1}.{0,1,2}.act"),
        (["0.0", "0.1", "1.0", "1.1", "1.2", "2.0", "2.1"], "{0,2}.{0,1}, 1.{0,1,2}"),
        ([f"net.{index}" for index in (0, 1, 2, 3, 7, 8)], "net.{0,1,2,3,7,8}"),
        ([f"net.{index}" for index in range(1, 12, 2)], "net.{1,3,...,11}"),
    ],
)
def test_a_folded_name_covers_only_the_names_given(names, folded):
    assert fold_names(names) == folded
