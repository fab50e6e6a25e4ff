"""Makes edits to a file's content with libcst, which keeps its formatting, encoding and line ends."""

from collections.abc import Iterable, Iterator
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from lightning_inplace.fixes.changes import KEEP_DTYPE, Change, Edit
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
    Change.SLICE: cst.Call,
    Change.CLONE: cst.BaseExpression,
    Change.REPLACE: cst.BaseExpression,
    Change.EXPAND: cst.AugAssign,
    Change.BIND: cst.Expr,
    Change.INSERT_BEFORE: cst.BaseStatement,
}


class Rewriter(cst.CSTTransformer):
    """Makes each edit at the node that has its span. The file is parsed once, however many sets of edits are tried."""

    def __init__(self, file: SourceFile) -> None:
        super().__init__()
        self._file = file
        self._module = cst.parse_module(file.content)
        self._ranges = MetadataWrapper(self._module, unsafe_skip_copy=True).resolve(PositionProvider)
        self._pending: dict[tuple[int, int], list[Edit]] = {}
        self._statements: dict[int, cst.BaseStatement] = {}  # the innermost on each line
        for node, found in self._ranges.items():
            for line in range(found.start.line, found.end.line + 1) if isinstance(node, cst.BaseStatement) else ():
                self._statements.setdefault(line, node)  # type: ignore[arg-type]

    def content(self, edits: Iterable[Edit]) -> bytes:
        return self._edited(self._module, edits).bytes

    def statements(self, edits: Iterable[Edit]) -> Iterator[tuple[int, list[str], list[str]]]:
        """For each statement that is edited: its first line's number, and its lines before and after."""
        by_statement: dict[cst.BaseStatement, list[Edit]] = {}
        for edit in sorted(edits, key=lambda edit: edit.span):
            by_statement.setdefault(self._statements[edit.span[0]], []).append(edit)
        for statement, own in by_statement.items():
            old = self._module.with_changes(body=[statement], header=(), footer=())
            above = len(getattr(statement, "leading_lines", ()))
            new = self._edited(old, own)
            yield self._ranges[statement].start.line - above, old.code.splitlines(), new.code.splitlines()

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        found, before = self._ranges.get(original_node), []
        pending = self._pending.get((found.start.line, found.start.column), []) if found else []
        for edit in [edit for edit in pending if self._is_for(edit, original_node)]:
            pending.remove(edit)
            if edit.change is Change.INSERT_BEFORE:
                before.append(cst.parse_statement(edit.text))
            else:
                updated_node = _changed(updated_node, edit)
        if not before:
            return updated_node
        # The comments above a statement stay above all of it.
        before[0] = before[0].with_changes(leading_lines=updated_node.leading_lines)
        return cst.FlattenSentinel([*before, updated_node.with_changes(leading_lines=())])

    def _edited(self, module: cst.Module, edits: Iterable[Edit]) -> cst.Module:
        self._pending = {}
        for edit in sorted(edits, key=lambda edit: (edit.change.value, edit.text)):
            self._pending.setdefault(self._point(edit.span[0], edit.span[2]), []).append(edit)
        edited = module.visit(self)
        if any(self._pending.values()) or (module is self._module and module.bytes != self._file.content):
            raise Unprovable(f"the edit does not fit the layout of {short_path(self._file.path)}")
        return edited

    def _is_for(self, edit: Edit, node: cst.CSTNode) -> bool:
        end = self._ranges[node].end
        ends_alike = (end.line, end.column) == self._point(edit.span[1], edit.span[3])
        return isinstance(node, _NODE_TYPES[edit.change]) and (ends_alike or edit.change is Change.INSERT_BEFORE)

    def _point(self, line: int, column: int) -> tuple[int, int]:
        """Python counts columns in UTF-8 bytes, and libcst in characters."""
        return line, len(self._file.lines[line - 1].encode()[:column].decode())


def _changed(node: Any, edit: Edit) -> cst.CSTNode:
    if edit.change is Change.SET_FALSE:
        return cst.Name("False")
    if edit.change in (Change.DROP_UNDERSCORE, Change.SLICE):
        name = "tensor_split" if edit.change is Change.SLICE else node.func.attr.value.removesuffix("_")
        renamed: cst.CSTNode = node.with_deep_changes(node.func.attr, value=name)
        return renamed
    if edit.change is Change.CLONE:
        return cst.Call(cst.Attribute(node if isinstance(node, _ATOMS) else _bracketed(node), cst.Name("clone")))
    if edit.change is Change.REPLACE:
        return cst.parse_expression(edit.text)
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
