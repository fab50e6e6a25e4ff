"""Finds where a piece comes from, and makes slices of those from `chunk` or `split`."""

import ast
from itertools import accumulate

from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Candidate, Edit
from lightning_inplace.source.ownership import SPLITS
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.trace import Execution, storages_in
from lightning_inplace.tracking.records import Fault, Storage, Write

AS_SLICES = "take the pieces as slices"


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
                return spelling.rename(program, call, "tensor_split")
            if method == "split" and size and (sizes := _sizes(size, count)):
                cuts = f"[{', '.join(accumulate(sizes[:-1], _sum))}]"
                return spelling.rename(program, call, "tensor_split") + spelling.replace(program, size, cuts)
    raise Unprovable("other code may read the whole that the piece is part of")


def likely_slices(program: Program, fault: Fault) -> list[Candidate]:
    """Views that may be written to, in the place of any pieces. Only a trial shows that they are cut alike."""
    node = program.node_of(fault.origin) if fault.origin and fault.origin.op in SPLITS else None
    match node:
        case ast.Call(ast.Attribute(_, "chunk")):
            edits = spelling.rename(program, node, "tensor_split")
        case ast.Call(ast.Attribute(ast.Name(whole), "unbind"), arguments, keywords) if whole != "torch":
            dim = next(map(ast.unparse, [*arguments, *(each.value for each in keywords)]), "0")
            edits = spelling.replace(program, node, f"[{whole}.select({dim}, i) for i in range({whole}.size({dim}))]")
        case ast.For(iter=ast.Name(whole) as rows):
            edits = spelling.replace(program, rows, f"({whole}[i] for i in range(len({whole})))")
        case _:
            return []
    is_uneven = fault.origin is not None and fault.origin.op == "chunk" and _may_cut_the_batch(node)
    return [
        Candidate(
            AS_SLICES, tuple(edits), doubt="a batch of another length would be cut otherwise" if is_uneven else ""
        )
    ]


def _may_cut_the_batch(chunk: ast.AST) -> bool:
    """Features have the same length in every step. The first dimension may not."""
    assert isinstance(chunk, ast.Call)
    numbers = [ast.unparse(each) for each in (*chunk.args, *(each.value for each in chunk.keywords))]
    numbers = numbers[ast.unparse(chunk.func) == "torch.chunk" :]
    return numbers[0] != "2" and numbers[1:] in ([], ["0"])


def _sizes(size: ast.expr, count: int) -> list[str]:
    """Empty unless the source shows each. A name may stand for one size or for a list of them."""
    items = (
        size.elts
        if isinstance(size, (ast.List, ast.Tuple))
        else [size] * (count if isinstance(size, ast.Constant) else 0)
    )
    is_simple = all(isinstance(each, (ast.Constant, ast.Name, ast.Attribute)) for each in items)
    return [ast.unparse(each) for each in items] if is_simple and len(items) > 1 else []


def _sum(left: str, right: str) -> str:
    return str(int(left) + int(right)) if (left + right).isdecimal() else f"{left} + {right}"
