"""Makes edits to a file's content with libcst, which keeps its formatting, encoding and line ends."""

from collections.abc import Iterable
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from lightning_inplace.repair.diff.edits import KEEP_DTYPE, Change, Edit
from lightning_inplace.source.source_file import SourceFile, Unprovable
from lightning_inplace.text import short_path

_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)
_NUMBERS = (cst.Integer, cst.Float)
_PRODUCTS = (cst.Multiply, cst.Divide, cst.MatrixMultiply, cst.Power)
_OPERATORS: dict[type, Any] = {
    cst.AddAssign: cst.Add,
    cst.SubtractAssign: cst.Subtract,
    cst.MultiplyAssign: cst.Multiply,
    cst.DivideAssign: cst.Divide,
    cst.PowerAssign: cst.Power,
}
_NODE_TYPES: dict[Change, Any] = {
    Change.SET_FALSE: cst.BaseExpression,
    Change.DROP_UNDERSCORE: cst.Call,
    Change.CLONE: cst.BaseExpression,
    Change.CLONE_UNLESS_NONE: cst.BaseExpression,
    Change.EXPAND: cst.AugAssign,
    Change.BIND: cst.Expr,
    Change.INSERT_BEFORE: cst.BaseStatement,
    Change.INSERT_AFTER: cst.SimpleStatementLine,
}


def rewrite(file: SourceFile, edits: Iterable[Edit]) -> bytes:
    module = cst.parse_module(file.content)
    rewriter = _Rewriter(file, edits)
    edited = MetadataWrapper(module, unsafe_skip_copy=True).visit(rewriter)
    if rewriter.pending or module.bytes != file.content:
        raise Unprovable(f"the edit does not fit the layout of {short_path(file.path)}")
    return edited.bytes


class _Rewriter(cst.CSTTransformer):
    """Makes each edit at the node that has its span. Those that found no node are left in `pending`."""

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, file: SourceFile, edits: Iterable[Edit]) -> None:
        super().__init__()
        self._lines = file.lines
        self.pending = sorted(edits, key=lambda edit: (edit.change.value, edit.text))

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        before, after = [], []
        for edit in [edit for edit in self.pending if self._is_for(edit, original_node)]:
            self.pending.remove(edit)
            if edit.change is Change.INSERT_BEFORE:
                before.append(cst.parse_statement(edit.text))
            elif edit.change is Change.INSERT_AFTER:
                after.append(cst.parse_statement(edit.text))
            else:
                updated_node = _changed(updated_node, edit)
        if before:  # the comments above a statement stay above all of it
            before[0] = before[0].with_changes(leading_lines=updated_node.leading_lines)
            updated_node = updated_node.with_changes(leading_lines=())
        return cst.FlattenSentinel([*before, updated_node, *after]) if before or after else updated_node

    def _is_for(self, edit: Edit, node: cst.CSTNode) -> bool:
        if not isinstance(node, _NODE_TYPES[edit.change]):
            return False
        first, last, left, right = edit.span
        found = self.get_metadata(PositionProvider, node)
        if (found.start.line, found.start.column) != self._point(first, left):
            return False
        return edit.change is Change.INSERT_BEFORE or (found.end.line, found.end.column) == self._point(last, right)

    def _point(self, line: int, column: int) -> tuple[int, int]:
        """Python counts columns in UTF-8 bytes, and libcst in characters."""
        return line, len(self._lines[line - 1].encode()[:column].decode())


def _changed(node: Any, edit: Edit) -> cst.CSTNode:
    if edit.change is Change.SET_FALSE:
        return cst.Name("False")
    if edit.change is Change.DROP_UNDERSCORE:
        renamed: cst.CSTNode = node.with_deep_changes(node.func.attr, value=node.func.attr.value.removesuffix("_"))
        return renamed
    if edit.change is Change.CLONE:
        return cst.Call(cst.Attribute(node if isinstance(node, _ATOMS) else _bracketed(node), cst.Name("clone")))
    if edit.change is Change.CLONE_UNLESS_NONE:
        return cst.parse_expression(f"None if {edit.text} is None else {edit.text}.clone()")
    if edit.change is Change.BIND:
        return cst.Assign([cst.AssignTarget(cst.Name(edit.text))], node.value, node.semicolon)
    operator, value = _OPERATORS[type(node.operator)], node.value
    is_product = isinstance(value, cst.BinaryOperation) and isinstance(value.operator, _PRODUCTS)
    binds_tighter = isinstance(value, _ATOMS + _NUMBERS) or (is_product and operator in (cst.Add, cst.Subtract))
    total: cst.BaseExpression = cst.BinaryOperation(
        node.target.deep_clone(), operator(), value if binds_tighter else _bracketed(value)
    )
    if edit.text == KEEP_DTYPE:
        dtype = cst.Attribute(node.target.deep_clone(), cst.Name("dtype"))
        total = cst.Call(cst.Attribute(_bracketed(total), cst.Name("to")), [cst.Arg(dtype)])
    return cst.Assign([cst.AssignTarget(node.target)], total, node.semicolon)


def _bracketed(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
