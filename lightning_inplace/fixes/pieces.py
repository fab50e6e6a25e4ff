"""Finds where a piece comes from, and makes slices of those from `chunk` or `split`."""

import ast
from dataclasses import replace
from itertools import accumulate

from lightning_inplace.fixes.changes import Change, Edit, edit_of
from lightning_inplace.source.ownership import SPLITS
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.trace import Execution, storages_in
from lightning_inplace.tracking.positions import span_of
from lightning_inplace.tracking.records import Storage, Write


def split_behind(program: Program, write: Write) -> tuple[Storage, Execution, list[Write]]:
    """The storage of the piece that is written to, the call that split it, and each line's write since."""
    for trace in program.traces:
        for storage, writes in trace.writes.items():
            if any(each.place is write.place for each in writes):
                splits = [run for run in trace.runs if run.place.op in SPLITS and storage in storages_in(run.result)]
                if len({run.place.key for run in splits}) == 1:
                    later = {each.place.key: each for each in writes if each.serial > splits[0].place.serial}
                    return storage, splits[0], list(later.values())
    raise Unprovable("the source does not show which line made the piece")


def slice_edits(program: Program, split: Execution) -> list[Edit]:
    """`tensor_split` returns plain slices, which may be written to. It is given where to cut, and not how much."""
    call = program.node_of(split.place)
    statement = program.parents[call] if call and program.runs_at(call) else None
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Call(ast.Attribute(whole, method), arguments) as call):
            size = next(iter(arguments if whole in program.operands(call, split) else arguments[1:]), None)
            count = 0 if any(isinstance(each, ast.Starred) for each in targets) else len(targets)
            # Into more than two, `chunk` cuts an uneven length otherwise.
            if method == "chunk" and getattr(size, "value", None) == 2:
                return [edit_of(program, call, Change.SLICE)]
            if method == "split" and size and (sizes := _sizes(size, count)):
                cuts = f"[{', '.join(accumulate(sizes[:-1], _sum))}]"
                edit = edit_of(program, size, Change.REPLACE, cuts)
                if isinstance(size, ast.Tuple):  # libcst leaves its brackets out of its span
                    first, last = span_of(size.elts[0]), span_of(size.elts[-1])
                    edit = replace(edit, span=(first[0], last[1], first[2], last[3]))
                return [edit_of(program, call, Change.SLICE), edit]
    raise Unprovable("other code may read the whole that the piece is part of")


def _sizes(size: ast.expr, count: int) -> list[str]:
    """Empty unless the source shows each. A name may stand for one size or for a list of them."""
    items = size.elts if isinstance(size, (ast.List, ast.Tuple)) else [size] * count * isinstance(size, ast.Constant)
    is_simple = all(isinstance(each, (ast.Constant, ast.Name, ast.Attribute)) for each in items)
    return [ast.unparse(each) for each in items] if is_simple and len(items) > 1 else []


def _sum(left: str, right: str) -> str:
    return str(int(left) + int(right)) if (left + right).isdecimal() else f"{left} + {right}"
