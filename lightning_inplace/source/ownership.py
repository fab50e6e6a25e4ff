"""Proves that a storage can be reached in one way only, so that a copy in its place changes no forward value.

The source says where a value can flow, on every branch. The traces say what each call does with it. A call that never
ran proves nothing.
"""

import ast
from types import CodeType

from lightning_inplace.source.program import Program
from lightning_inplace.source.trace import Execution, storages_in
from lightning_inplace.tracking.records import Storage

_HOLD_NO_ALIAS = {"device", "dim", "dtype", "item", "ndim", "numel", "requires_grad", "shape", "size"}
_VIEWS = {"T", "mT"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp, ast.Module)
_REPEATS = (ast.ListComp, ast.SetComp, ast.DictComp)


def mentions(name: str, tree: ast.AST) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]


class Ownership:
    """Answers whether anything but one expression, name or argument can reach a storage."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._verdicts: dict[tuple[ast.expr, int | None], bool] = {}

    def is_private(self, expression: ast.expr, index: int | None = None) -> bool:
        """Once the expression has run, only its value (or that item of it) reaches the storage."""
        key = expression, index
        if key not in self._verdicts:
            self._verdicts[key] = False  # a proof may not rest on itself
            if isinstance(expression, ast.Name):
                verdict = index is None and self._is_last_use(expression)
            elif isinstance(expression, ast.Attribute):
                verdict = index is None and expression.attr in _VIEWS and self.is_private(expression.value)
            else:
                runs = self._program.runs_at(expression)
                verdict = bool(runs) and all(self._gave_private(expression, run, index) for run in runs)
            self._verdicts[key] = verdict
        return self._verdicts[key]

    def is_sole(self, name: str, statement: ast.stmt) -> bool:
        """Before and after the statement, only this local name reaches its storage."""
        return self._is_sole_before(name, statement) and self._keeps_sole(name, statement)

    def has_private_input(self, call: Execution) -> bool:
        """When this call of a module began, only its one argument reached that storage."""
        if call.has_hooks or len(call.args) != 1:
            return False
        if call.parent is not None and call.parent.is_sequential:
            return self._hands_on_private(call.previous) if call.previous else self.has_private_input(call.parent)
        node = self._program.node_of(call.place) if call.between is not None else None
        if not (isinstance(node, ast.Call) and self._program.runs_at(node)):
            return False
        if self.is_private(node.args[0]):
            return True
        previous = call.previous
        is_next_round = previous is not None and previous.result is call.args[0] and previous.between is not None
        if not (previous and is_next_round and self._program.node_of(previous.place) is node):
            return False
        return self._loop_only_hands_on(node) and self._hands_on_private(previous)

    def _hands_on_private(self, call: Execution) -> bool:
        """Once this call of a module had returned, only its result reached that storage."""
        program = self._program
        if not isinstance(call.result, Storage):
            return False
        if call.forward is not None:
            return self._returns_private(call.forward)
        origin = program.origin(call.result)
        if origin in call.exposed:
            return False
        if origin.born >= call.place.serial:
            return True
        return [program.origin(each) for each in storages_in(call.args)] == [origin] and self.has_private_input(call)

    def _loop_only_hands_on(self, call: ast.Call) -> bool:
        """True for `for layer in layers: x = layer(x)`, if nothing else in the loop can keep `x`."""
        statement = self._program.statement_of(call)
        loop, argument = self._program.parents[statement], call.args[0]
        if not (isinstance(loop, ast.For) and isinstance(argument, ast.Name) and self._is_local(argument.id, loop)):
            return False
        if getattr(statement, "value", None) is not call or _bound_at(argument.id, statement) != (True, None):
            return False
        others = (each for each in loop.body if each is not statement)
        return all(self._leaves_no_alias(use) for each in others for use in mentions(argument.id, each))

    def _gave_private(self, expression: ast.expr, run: Execution, index: int | None) -> bool:
        program, result = self._program, run.result
        if index is not None:
            result = result[index] if isinstance(result, list) and index < len(result) else None
        if not isinstance(result, Storage):
            return False
        origin = program.origin(result)
        if run.forward is not None:
            return index is None and self._returns_private(run.forward)
        if origin in run.exposed or [program.origin(each) for each in storages_in(run.result)].count(origin) > 1:
            return False
        if origin.born >= run.place.serial:
            return True
        carriers = program.carriers(expression, run, origin) or []
        return len(carriers) == 1 and self.is_private(carriers[0])

    def _returns_private(self, code: CodeType) -> bool:
        function = self._program.file(code.co_filename).function_of(code)
        values = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)] if function else []
        return bool(values) and all(value is not None and self.is_private(value) for value in values)

    def _is_last_use(self, use: ast.Name) -> bool:
        statement = self._program.statement_of(use)
        if isinstance(statement, ast.Return) or _bound_at(use.id, statement) == (True, None):
            reads = [each for each in mentions(use.id, statement) if isinstance(each.ctx, ast.Load)]
            repeats = any(isinstance(each, _REPEATS) for each in self._program.ancestors(use))
            return reads == [use] and not repeats and self._is_sole_before(use.id, statement)
        return False

    def _is_sole_before(self, name: str, statement: ast.stmt) -> bool:
        """Walks back from the statement to an assignment that every path passes."""
        function = self._scope_of(statement)
        if not self._is_local(name, statement):
            return False
        for node in self._program.ancestors(statement):
            if node is function:
                break
            parent = self._program.parents[node]
            block = next(items for _, items in ast.iter_fields(parent) if isinstance(items, list) and node in items)
            for earlier in reversed(block[: block.index(node)]):
                if _bound_at(name, earlier)[0]:
                    return self._binds_private(name, earlier)
                if not self._keeps_sole(name, earlier):
                    return False
            # In a loop or a `try`, any part of the whole may have run before.
            heads = [parent.test] if isinstance(parent, ast.If) else getattr(parent, "items", [parent])
            if parent is not function and not all(self._keeps_sole(name, head) for head in heads):
                return False
        return False

    def _is_local(self, name: str, statement: ast.stmt) -> bool:
        """True if no other function can read the variable that the statement knows by this name."""
        scope = self._scope_of(statement)
        if not isinstance(scope, (ast.FunctionDef, ast.Module)):
            return False
        declared = (node.names for node in ast.walk(scope) if isinstance(node, (ast.Global, ast.Nonlocal)))
        if any(name in names for names in declared):
            return False
        inner_scopes = {self._scope_of(each) for each in mentions(name, scope)} - {scope}
        return all(_has_own_variable(inner, name) for inner in inner_scopes)

    def _scope_of(self, node: ast.AST) -> ast.AST:
        return next(each for each in self._program.ancestors(node) if isinstance(each, _SCOPES))

    def _binds_private(self, name: str, statement: ast.AST) -> bool:
        is_bound, index = _bound_at(name, statement)
        return is_bound and isinstance(statement, ast.Assign) and self.is_private(statement.value, index)

    def _keeps_sole(self, name: str, tree: ast.AST) -> bool:
        return all(
            self._leaves_no_alias(each) or self._binds_private(name, self._program.statement_of(each))
            for each in mentions(name, tree)
        )

    def _leaves_no_alias(self, value: ast.expr) -> bool:
        program = self._program
        user = program.parents[value]
        if isinstance(user, ast.AugAssign):  # `items += x` on a list would keep views of x
            return value is user.target or bool(program.runs_at(user))
        if isinstance(getattr(value, "ctx", None), ast.Store):
            return False
        if isinstance(user, ast.Subscript) and isinstance(user.ctx, ast.Store):
            return value is user.value
        if isinstance(user, ast.UnaryOp):
            return not isinstance(user.op, ast.UAdd)  # `+x` is x itself
        if isinstance(user, (ast.BinOp, ast.Compare, ast.Expr, ast.If, ast.While)):
            return True
        if isinstance(user, ast.Attribute) and user.attr in _HOLD_NO_ALIAS | _VIEWS:
            return user.attr in _HOLD_NO_ALIAS or self._leaves_no_alias(user)
        if isinstance(user, (ast.Attribute, ast.keyword, ast.List, ast.Tuple)):
            user = program.parents[user]
        runs = program.runs_at(user)
        for run in runs:
            given = program.operands(user, run).get(value)
            returned = [program.origin(each) for each in storages_in(run.result)]
            if given is None or not returned or program.origin(given) in run.exposed:
                return False
            if program.origin(given) in returned and not (isinstance(user, ast.expr) and self._leaves_no_alias(user)):
                return False
        return bool(runs)


def _has_own_variable(scope: ast.AST, name: str) -> bool:
    """Whether a function has a variable of its own by this name, which hides the outer one."""
    if not isinstance(scope, ast.FunctionDef):
        return False
    is_parameter = any(isinstance(each, ast.arg) and each.arg == name for each in ast.walk(scope.args))
    in_defaults = mentions(name, scope.args)
    return not in_defaults and (is_parameter or any(_bound_at(name, statement)[0] for statement in scope.body))


def _bound_at(name: str, statement: ast.AST) -> tuple[bool, int | None]:
    """Whether the statement assigns to the name, and its index if the value is unpacked."""
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        target = statement.targets[0]
        if isinstance(target, ast.Name) and target.id == name:
            return True, None
        if isinstance(target, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in target.elts):
            names = [getattr(item, "id", None) for item in target.elts]
            if names.count(name) == 1:
                return True, names.index(name)
    return False, None
