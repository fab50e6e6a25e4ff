"""The edit for a refused write to a piece from `chunk`, `split` or `unbind`."""

import ast
import re

from lightning_inplace.repair.diff.edits import Change, Edit, edit_of
from lightning_inplace.source.operators import written_expression
from lightning_inplace.source.ownership import mentions
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.statements import key_of
from lightning_inplace.source.syntax import assignments_in
from lightning_inplace.tracking.records import Write

_SPLITS = re.compile("chunk|split|unbind")


def piece_edits(program: Program, write: Write) -> list[Edit]:
    """Gives the variable a tensor of its own, as the patch does. A run in which nothing read the original proves it."""
    node, target = program.node_of(write.place), written_expression(write.place)
    runs = program.runs_at(node)
    if node is None or target is None:
        raise Unprovable("the piece that it writes to has no name")
    statement, name = program.statement_of(node), ast.unparse(target)
    _require_one_name(program, statement, name)
    is_arithmetic = isinstance(getattr(node, "op", None), (ast.Add, ast.Sub, ast.Mult, ast.Div))
    if (
        isinstance(node, ast.AugAssign)
        and isinstance(node.target, ast.Name)
        and is_arithmetic
        and runs
        and all(run.traits.keeps_dtype for run in runs)
    ):
        return [edit_of(program, node, Change.EXPAND)]
    return [edit_of(program, statement, Change.INSERT_BEFORE, f"{name} = {name}.clone()")]


def _require_one_name(program: Program, statement: ast.stmt, name: str) -> None:
    """The patch changes the object itself, so a second name for it, or a caller's, would see the write."""
    scope = next(each for each in program.ancestors(statement) if isinstance(each, (ast.FunctionDef, ast.Module)))
    values = [value for target, value in assignments_in(scope) if mentions(name, target)]
    is_made_here = any(isinstance(each, ast.Call) and _SPLITS.search(key_of(each.func)) for each in values)
    start = statement.lineno, statement.col_offset
    earlier = [each for each in mentions(name, scope) if (each.lineno, each.col_offset) < start]
    is_passed_on = any(isinstance(each.ctx, ast.Load) and not _only_reads(program.parents[each]) for each in earlier)
    if not is_made_here or is_passed_on or not isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr)):
        raise Unprovable(f"other code may hold `{name}` too")


def _only_reads(user: ast.AST) -> bool:
    return isinstance(user, (ast.BinOp, ast.Compare)) or getattr(user, "attr", "") in ("shape", "size", "dtype")
