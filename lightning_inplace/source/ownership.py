"""Proves that a storage can be reached in one way only, so that a copy in its place changes no forward value.

The source says where a value can flow, on every branch. The traces say what each call does with it. A call that never
ran proves nothing.
"""

import ast
from types import CodeType

from lightning_inplace._torch.modules import has_forward_hooks
from lightning_inplace.source.program import Program
from lightning_inplace.source.trace import Execution, storages_in
from lightning_inplace.tracking.records import Owner, Storage

HOLD_NO_ALIAS = {"device", "dim", "dtype", "item", "ndim", "numel", "requires_grad", "shape", "size"}
_VIEWS = {"T", "mT"}
SPLITS = {"chunk", "split", "split_with_sizes", "unbind"}
_OVERLAPPING = {"expand", "expand_as", "broadcast_to", "unfold", "as_strided"}
_STOCK = ("torch.nn.modules.", "torch._dynamo.")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp, ast.Module)
_REPEATS = (ast.ListComp, ast.SetComp, ast.DictComp)


def mentions(name: str, tree: ast.AST) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]


class Ownership:
    """Answers whether anything but one expression, name or argument can reach a storage.

    With `of_pieces`, it asks only about one piece's values, which the other pieces of the same split do not reach.
    """

    def __init__(
        self, program: Program, private_parameter: tuple[ast.AST, str] | None = None, of_pieces: bool = False
    ) -> None:
        self._program = program
        self._private_parameter = private_parameter
        self._of_pieces = of_pieces
        self._locals: dict[tuple[str, ast.AST], bool] = {}
        self._variants: dict[ast.AST, Ownership] = {}
        self._readers: dict[tuple[CodeType, int], bool] = {}
        self._verdicts: dict[tuple[ast.expr, int | None], bool] = {}

    def is_private(self, expression: ast.expr, index: int | None = None) -> bool:
        """Once the expression has run, only its value (or that item of it) reaches the storage."""
        key = expression, index
        if key not in self._verdicts:
            self._verdicts[key] = False  # a proof may not rest on itself
            if isinstance(expression, ast.Name):
                verdict = index is None and self._is_last_use(expression)
            elif isinstance(expression, (ast.Attribute, ast.Subscript)) and self._is_library_output(expression):
                verdict = index is None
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

    def has_private_inputs(self, module: str) -> bool:
        """The module was called, and had a private input each time."""
        calls = self._program.calls_of(module)
        return bool(calls) and all(map(self.has_private_input, calls))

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

    def _is_library_output(self, item: ast.Attribute | ast.Subscript) -> bool:
        """True for `self.bert(ids).pooler_output`, and for `outputs[1]` if no other line can take that item."""
        program = self._program
        whole = item.value
        if isinstance(item, ast.Subscript) and not isinstance(item.slice, ast.Constant):
            return False
        if isinstance(whole, ast.Name) and self._is_local(whole.id, program.statement_of(item)):
            uses = [each for each in mentions(whole.id, self._scope_of(item)) if each is not whole]
            bindings = [program.parents[each] for each in uses if isinstance(each.ctx, ast.Store)]
            others = [program.parents[each] for each in uses if isinstance(each.ctx, ast.Load)]
            if len(bindings) != 1 or not isinstance(bindings[0], ast.Assign) or len(bindings[0].targets) != 1:
                return False
            if program.parents[bindings[0]] is not program.parents[program.statement_of(item)]:  # a loop may repeat it
                return False
            if not all(_takes_another_item(other, item) for other in others):
                return False
            whole = bindings[0].value
        runs = program.runs_at(whole)
        return bool(runs) and all(self._returns_fresh_items(run) for run in runs)

    def _returns_fresh_items(self, run: Execution) -> bool:
        origins = [self._program.origin(each) for each in storages_in(run.result)]
        are_fresh = len(set(origins)) == len(origins) and all(each.born >= run.place.serial for each in origins)
        return run.is_sealed and isinstance(run.result, list) and are_fresh

    def _hands_on_private(self, call: Execution) -> bool:
        """Once this call of a module had returned, only its result reached that storage."""
        program = self._program
        if not isinstance(call.result, Storage):
            return False
        if call.forward is not None:
            return self._returns_private(call)
        origin = program.origin(call.result)
        if origin in call.exposed:
            return False
        if origin.born >= call.place.serial:
            return True
        return [program.origin(each) for each in storages_in(call.args)] == [origin] and self.has_private_input(call)

    def _loop_only_hands_on(self, call: ast.Call) -> bool:
        """True for `for layer in layers: x = layer(x)`, if nothing else in the loop can keep `x`."""
        statement = self._program.statement_of(call)
        loop = self._program.parents[statement]
        argument = call.args[0]
        if not (isinstance(loop, ast.For) and isinstance(argument, ast.Name) and self._is_local(argument.id, loop)):
            return False
        if getattr(statement, "value", None) is not call or _bound_at(argument.id, statement) != (True, None):
            return False
        others = (each for each in loop.body if each is not statement)
        return all(self._leaves_no_alias(use) for each in others for use in mentions(argument.id, each))

    def _gave_private(self, expression: ast.expr, run: Execution, index: int | None) -> bool:
        program = self._program
        result = run.result
        if index is not None:
            result = result[index] if isinstance(result, list) and index < len(result) else None
        if not isinstance(result, Storage):
            return False
        origin = program.origin(result)
        if run.forward is not None:
            return index is None and self._returns_private(run)
        is_piece = self._of_pieces and index is not None and run.place.op in SPLITS
        is_shared = [program.origin(each) for each in storages_in(run.result)].count(origin) > 1
        if origin in run.exposed or (is_shared and not is_piece) or (self._of_pieces and run.place.op in _OVERLAPPING):
            return False
        if origin.born >= run.place.serial:
            return True
        carriers = program.carriers(expression, run, origin)
        if carriers == []:  # compiled code makes its result unseen
            return origin.owner is Owner.STEP and not run.place.op and self._keeps_nothing(run.place.module)
        return carriers is not None and len(carriers) == 1 and self.is_private(carriers[0])

    def _keeps_nothing(self, name: str) -> bool:
        """True for a module that consists of torch's own, with no hooks."""
        module = self._program.names.module(name)
        parts = list(module.modules()) if module is not None else []
        return bool(parts) and all(
            type(each).__module__.startswith(_STOCK) and not has_forward_hooks(each) for each in parts
        )

    def _returns_private(self, call: Execution) -> bool:
        """A `forward` that hands back its argument, as one that works in place does, is as private as that was."""
        code = call.forward
        function = self._program.file(code.co_filename).function_of(code) if code else None
        if code is None or function is None:
            return False
        values = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
        passes_on = code.co_argcount > 1 and call.args == [call.result] and self.has_private_input(call)
        prover = self._assuming_private(function, code.co_varnames[1]) if passes_on else self
        return bool(values) and all(value is not None and prover.is_private(value) for value in values)

    def _assuming_private(self, function: ast.FunctionDef, parameter: str) -> "Ownership":
        if function not in self._variants:
            self._variants[function] = Ownership(self._program, private_parameter=(function, parameter))
        return self._variants[function]

    def _is_last_use(self, use: ast.Name) -> bool:
        statement = self._program.statement_of(use)
        is_replaced = isinstance(statement, ast.Return) or _bound_at(use.id, statement) == (True, None)
        if not (is_replaced or self._is_never_read_again(use.id, statement)):
            return False
        reads = [each for each in mentions(use.id, statement) if isinstance(each.ctx, ast.Load)]
        repeats = any(isinstance(each, _REPEATS) for each in self._program.ancestors(use))
        return reads == [use] and not repeats and self._is_sole_before(use.id, statement)

    def _is_never_read_again(self, name: str, statement: ast.stmt) -> bool:
        scope = self._scope_of(statement)
        end = statement.end_lineno or 0
        if not isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr)) or not isinstance(scope, ast.FunctionDef):
            return False
        if any(
            each.lineno > end or (each.lineno == end and each not in mentions(name, statement))
            for each in mentions(name, scope)
        ):
            return False
        # A loop comes back to its earlier lines, unless it gives the name a new value before them.
        loops = [each for each in self._program.ancestors(statement) if isinstance(each, (ast.For, ast.While))]
        if not loops:
            return True
        first = next((each for each in loops[0].body if mentions(name, each)), statement)
        is_fresh = _bound_at(name, first)[0] and all(isinstance(each.ctx, ast.Store) for each in mentions(name, first))
        return is_fresh and len(mentions(name, loops[-1])) == sum(len(mentions(name, each)) for each in loops[0].body)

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
        return (function, name) == self._private_parameter

    def _is_local(self, name: str, statement: ast.stmt) -> bool:
        """True if no other function can read the variable that the statement knows by this name."""
        scope = self._scope_of(statement)
        if (name, scope) not in self._locals:
            self._locals[name, scope] = isinstance(scope, (ast.FunctionDef, ast.Module)) and self._is_own(name, scope)
        return self._locals[name, scope]

    def _is_own(self, name: str, scope: ast.AST) -> bool:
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

    def is_only_read_by(self, run: Execution, call: ast.AST, argument: ast.expr) -> bool:
        """True if the `forward` of the module that is called keeps no alias of this argument."""
        if run.forward is None or argument not in getattr(call, "args", ()):
            return False
        index = 1 + call.args.index(argument)  # type: ignore[attr-defined]
        key = run.forward, index
        if key not in self._readers:
            self._readers[key] = False  # a proof may not rest on itself
            function = self._program.file(run.forward.co_filename).function_of(run.forward)
            if function is not None and index < run.forward.co_argcount:
                self._readers[key] = self._only_reads(function, run.forward.co_varnames[index])
        return self._readers[key]

    def _only_reads(self, function: ast.FunctionDef, name: str) -> bool:
        if not self._is_local(name, function.body[0]):
            return False
        for statement in function.body:
            uses = (use for use in mentions(name, statement) if isinstance(use.ctx, ast.Load))
            if not all(map(self._leaves_no_alias, uses)):
                return False
            if _bound_at(name, statement)[0]:  # from here on, the name stands for something else
                break
        return True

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
        if isinstance(user, ast.Attribute) and user.attr in HOLD_NO_ALIAS | _VIEWS:
            return user.attr in HOLD_NO_ALIAS or self._leaves_no_alias(user)
        if isinstance(user, (ast.Attribute, ast.keyword, ast.List, ast.Tuple)):
            user = program.parents[user]
        runs = program.runs_at(user)
        for run in runs:
            given = program.operands(user, run).get(value)
            returned = [program.origin(each) for each in storages_in(run.result)]
            if given is None or not returned:
                return False
            if program.origin(given) in run.exposed and not self.is_only_read_by(run, user, value):
                return False
            if program.origin(given) in returned and not (isinstance(user, ast.expr) and self._leaves_no_alias(user)):
                return False
        return bool(runs)


def _takes_another_item(use: ast.AST, item: ast.Attribute | ast.Subscript) -> bool:
    if isinstance(use, ast.Attribute) and isinstance(item, ast.Attribute):
        return use.attr not in (item.attr, "values", "items", "to_tuple", "get")
    if isinstance(use, ast.Subscript) and isinstance(item, ast.Subscript):
        keys = [each.slice.value for each in (use, item) if isinstance(each.slice, ast.Constant)]
        return len(keys) == 2 and type(keys[0]) is type(keys[1]) and keys[0] != keys[1]
    return False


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
