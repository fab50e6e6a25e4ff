"""Candidates for a write that PyTorch refuses, which let it reach the tensor that it names. None is proved."""

import ast
from itertools import takewhile

from lightning_inplace.diagnosis.kinds import is_flagged, is_in_initialiser, kind_of
from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Candidate
from lightning_inplace.report import Kind
from lightning_inplace.source.aliases import Sighting
from lightning_inplace.source.operators import target_of
from lightning_inplace.source.program import Node, Program
from lightning_inplace.source.readers import block_of, gradient_readers
from lightning_inplace.tracking.records import Fault

MAY_LAST = "the write may be meant to last, or only to compute with"


def ways_through(program: Program, fault: Fault, sightings: list[Sighting], has_other_use: bool) -> list[Candidate]:
    """`has_other_use` says that the line would also make sense out of place."""
    write = fault.writes[0]
    node = program.node_of(write.place)
    if node is None or is_flagged(write):
        return []
    statement = program.statement_of(node)
    if write.to_leaf or "no_grad mode" in fault.refusal:
        cuts_gradient = not sightings or any(each.takes_gradient for each in sightings)
        is_in_forward = any(code.co_name == "forward" for code, _ in write.place.stack())
        is_weight = fault.to_parameter or any(each.is_optimized for each in sightings)
        only_sets_weights = is_weight and not (is_in_forward or has_other_use)
        is_step = _is_update(statement) and (".grad" in ast.unparse(statement) or not cuts_gradient)
        is_sure = is_step or is_in_initialiser(write.place) or (only_sets_weights and not cuts_gradient)
        if sightings and cuts_gradient and has_other_use and not is_sure:
            return []  # whatever made the operand would stop learning
        return [_without_grad(program, statement, target_of(node, write.place.op), is_sure)]
    if write.by_out and isinstance(node, ast.Call):
        return _by_copy(program, node)
    source = _source_of(node, statement)
    if kind_of(fault, write) is Kind.OVERLAP and source is not None:
        return [Candidate("read from a copy", tuple(spelling.clone(program, source)))]
    return []


def without_leaf(program: Program, fault: Fault, sightings: list[Sighting]) -> list[Candidate]:
    """A tensor that is only there to take results needs no `requires_grad=True`: it gets that from them."""
    makers = {program.node_of(each.maker) if each.maker else None for each in sightings}
    is_output = all(each.takes_gradient and not each.is_optimized for each in sightings)
    if fault.to_parameter or not (fault.writes[0].to_leaf and is_output and len(makers) == 1):
        return []
    call = makers.pop()
    if not (isinstance(call, ast.Call) and call.args and isinstance(user := program.parents[call], ast.Assign)):
        return []
    flag = next((each for each in call.keywords if each.arg == "requires_grad"), None)
    if flag is None or not isinstance(user.targets[0], ast.Name) or gradient_readers(program, user.targets[0]):
        return []
    return [Candidate("drop `requires_grad`", tuple(spelling.drop_keyword(program, call, flag)))]


def _without_grad(program: Program, statement: ast.stmt, target: ast.expr | None, is_sure: bool) -> Candidate:
    statements = [statement]
    if _is_update(statement):  # the lines after it would each be refused in turn
        block = block_of(program, statement)
        statements = list(takewhile(_is_update, block[block.index(statement) :]))
    while isinstance(loop := program.parents[statements[0]], ast.For) and loop.body == statements:
        statements = [loop]
    edits = spelling.put_under(program, statements, "with torch.no_grad():")
    edits += spelling.add_import(program, statement, "import torch")
    name = f"`{ast.unparse(target)}`" if target else "the tensor"
    meaning = f"Each run of line {statement.lineno} changes {name} for good, and no gradient passes through that write."
    return Candidate("write under no_grad", tuple(edits), meaning=meaning, doubt="" if is_sure else MAY_LAST)


def _is_update(statement: ast.stmt) -> bool:
    """True for a step of gradient descent that is written by hand."""
    is_write = isinstance(statement, ast.AugAssign) or ast.unparse(statement).partition("(")[0].endswith("_")
    names = (getattr(each, "attr", None) or getattr(each, "id", "") for each in ast.walk(statement))
    return is_write and any({"grad", "grads", "gradient"} & set(name.split("_")) for name in names)


def _by_copy(program: Program, call: ast.Call) -> list[Candidate]:
    """Autograd follows an assignment to the tensor, though not `out=`."""
    out = next((each for each in call.keywords if each.arg == "out"), None)
    if out is None or not call.args or not isinstance(out.value, (ast.Name, ast.Attribute, ast.Subscript)):
        return []
    name = spelling.text_of(program, out.value)
    is_assignment = isinstance(out.value, ast.Subscript) and isinstance(program.parents[call], ast.Expr)
    around = (f"{name} = ", "") if is_assignment else (f"{name}.copy_(", ")")
    edits = spelling.drop_keyword(program, call, out) + spelling.wrap(program, call, *around)
    return [Candidate("copy the result in", tuple(edits), meaning=f"`{name}` gets the result, with its gradient.")]


def _source_of(node: Node, statement: ast.stmt) -> ast.expr | None:
    if isinstance(node, ast.Call):
        return next(iter(node.args), None)
    return statement.value if isinstance(statement, (ast.Assign, ast.AugAssign)) else None
