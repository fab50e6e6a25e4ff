"""What a run needs to know of the front end that drives it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_inplace.report import Report

if TYPE_CHECKING:  # they import TensorBoard and torch, which the command leaves to the script
    from lightning_inplace.output.publisher import Publisher
    from lightning_inplace.repair.repairer import Repairer

# Each is told of every run that ends in this process. That is how a gate hears of a guard or a tracker inside it.
end_listeners: list[Callable[[Report], None]] = []


@dataclass(frozen=True)
class FrontEnd:
    """How a front end spells its options, and where its files go.

    Attributes:
        fix_option: How to ask for repair, as in `track(fix=True)`.
        steps_advice: The sentence that says how to track a later step, with `{0}` for its number.
        open_publisher: Claims a folder, on the rank that writes the report. None if there are to be no files.
        on_publish: Called with each report that is written, and the bytes of its diff.
        ignore_option: How to ignore a silent fault, with `{0}` for the pattern.
        repairer: The class that mends faults, if it is not the usual one.
        shows_report: It displays the whole report at the end, so a repair needs only one line meanwhile.
    """

    fix_option: str
    steps_advice: str
    open_publisher: Callable[[], "Publisher"] | None = None
    on_publish: Callable[[Report, bytes], None] = lambda report, diff: None
    ignore_option: str = 'ignore="{0}"'
    repairer: "type[Repairer] | None" = None
    shows_report: bool = False
