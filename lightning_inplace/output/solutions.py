"""The text of what `solve` has found."""

from lightning_inplace.output.message import labelled
from lightning_inplace.report import Solution
from lightning_inplace.text import printable


def solution_text(solution: Solution, command: str | None = None, with_diff: bool = True) -> str:
    """`command` applies its diff."""
    is_choice = solution.name != "fix.diff"
    label = solution.name.removesuffix(".diff").replace("_", " ") if is_choice else "fix"
    diff = [printable(line.expandtabs(4)) for line in solution.diff.replace("\r\n", "\n").rstrip("\n").split("\n")]
    lines = [*labelled(label, "\n".join(solution.edits)), *(["", *diff, ""] if with_diff else [])]
    lines += labelled("trains" if is_choice else "checked", solution.evidence)
    return "\n".join([*lines, *([f"  apply    {printable(command)}"] if command else [])])
