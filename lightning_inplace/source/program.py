"""Joins the traces to the source: which node ran what, and which expression gave which tensor."""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType

from lightning_inplace._torch.modules import is_module_call
from lightning_inplace.source.source_file import SourceFile, Unprovable, encloses
from lightning_inplace.source.trace import Execution, Outline, Trace, storages_in
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.places import Instruction, Place
from lightning_inplace.tracking.positions import position
from lightning_inplace.tracking.records import Storage

Node = ast.expr | ast.stmt


class Program:
    """The user's source, with what each of its nodes did in the traced batches. Files are read when first needed."""

    def __init__(self, names: Names, traces: list[Trace]) -> None:
        self.names = names
        self.traces = traces
        self.parents: dict[ast.AST, ast.AST] = {}
        self.files: dict[str, SourceFile] = {}
        self._origins = {copy: origin for trace in traces for copy, origin in trace.origins.items()}
        self._runs: defaultdict[ast.AST | None, list[Execution]] = defaultdict(list)
        self._direct_runs: dict[ast.AST, list[Execution]] = {}
        # A function of the user's leaves no execution, so a line that calls one in some module is never fully known.
        attributes = (item for module in names.modules().values() for item in vars(module).items())
        held = [(name, value) for name, value in attributes if callable(value)]
        self._unknown_callees = {name for name, value in held if not _is_torch_function(value)} | set(dir(builtins))
        self._torch_callees = {name for name, _ in held} - self._unknown_callees

    def calls_of(self, module: str) -> list[Execution]:
        return [run for trace in self.traces for run in trace.runs if not run.place.op and run.place.module == module]

    def file(self, path: str) -> SourceFile:
        if path not in self.files:
            file = SourceFile(path)
            on_lines = (run for trace in self.traces for run in trace.runs if run.between is not None)
            runs = [run for run in on_lines if run.place.innermost[0].co_filename == path]
            for code in {id(run.place.innermost[0]): run.place.innermost[0] for run in runs}.values():
                file.check(code)
            for run in runs:
                if run.last_serial is not None:
                    self._runs[file.node_at(position(*run.place.innermost))].append(run)
            self.parents |= {child: node for node in ast.walk(file.tree) for child in ast.iter_child_nodes(node)}
            self.files[path] = file
        return self.files[path]

    def node_of(self, place: Place) -> Node | None:
        return self.file(place.innermost[0].co_filename).node_at(position(*place.innermost))

    def node_run_by(self, instruction: Instruction) -> Node | None:
        """None if its source cannot be read."""
        try:
            return self.file(instruction[0].co_filename).node_at(position(*instruction))
        except Unprovable:
            return None

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node itself comes first."""
        yield node
        while node in self.parents:
            yield (node := self.parents[node])

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.ancestors(node) if isinstance(each, ast.stmt))

    def file_of(self, node: ast.AST) -> SourceFile:
        *_, tree = self.ancestors(node)
        return next(file for file in self.files.values() if file.tree is tree)

    def happens_within(self, place: Place, node: Node) -> bool:
        path = self.file_of(node).path
        ours = (each for each in place.stack() if each[0].co_filename == path)
        return any(encloses(node, position(*each)) for each in ours)

    def origin(self, storage: Storage) -> Storage:
        return self._origins.get(storage, storage)

    def runs_at(self, node: ast.AST | None) -> list[Execution]:
        """Every execution of a node. Empty unless each is all that the node did, so its result is the node's value."""
        if node is not None and node not in self._direct_runs:
            runs = self._runs.get(node, [])
            self._direct_runs[node] = runs if all(self._is_direct(node, run) for run in runs) else []
        return [] if node is None else self._direct_runs[node]

    def carriers(self, node: ast.AST, run: Execution, storage: Storage) -> list[ast.expr] | None:
        """The operands that brought this memory, or what may be its alias, into a run. None if that is in doubt."""
        origin = self.origin(storage)
        found = [operand for operand, given in self.operands(node, run).items() if self.origin(given) is origin]
        passed = [each for each in storages_in([*run.args, *run.kwargs.values()]) if self.origin(each) is origin]
        keywords = node.keywords if isinstance(node, ast.Call) and not run.place.op else []  # a module's are not seen
        unseen = any(not isinstance(keyword.value, ast.Constant) for keyword in keywords)
        return found if len(found) == len(passed) and not unseen else None

    def operands(self, node: ast.AST, run: Execution) -> dict[ast.expr, Storage]:
        written: list[ast.expr] = []
        pairs: list[tuple[ast.expr, Outline]] = []
        if isinstance(node, ast.BinOp):
            reflected = run.place.op.startswith("__r")
            # `2 * x` arrives as `mul(x, 2)`, with no sign of the swap.
            if reflected or run.args[1:] != [None] or run.place.op.strip("_") in ("pow", "div", "truediv"):
                written = [node.right, node.left] if reflected else [node.left, node.right]
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            written = [node.value, node.slice]
        elif isinstance(node, ast.Call):
            written = [*_receiver(node, run), *node.args]
            pairs = [(each.value, run.kwargs.get(each.arg)) for each in node.keywords if each.arg]
        pairs += zip(written, run.args, strict=False)
        return dict(_tensor_operands(pairs))

    def _is_direct(self, node: ast.AST | None, run: Execution) -> bool:
        op = run.place.op
        if not isinstance(node, ast.Call):
            return bool(op) and isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.AugAssign))
        callee = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")
        if _has_star(node.args):
            return False
        if op:
            named = op == callee or op.endswith((f"_{callee}", f".{callee}"))
            is_builtin = isinstance(node.func, ast.Name) and hasattr(builtins, callee)
            return (named and not is_builtin) or callee in self._torch_callees
        # Beyond this package's own frames, only `Module.__call__` may stand between the line and the module.
        called = run.between is not None and is_module_call(run.between[-1]) and len(run.args) == len(node.args)
        return called and callee not in self._unknown_callees


def _tensor_operands(pairs: Iterable[tuple[ast.expr, Outline]]) -> Iterator[tuple[ast.expr, Storage]]:
    """Looks inside lists and tuples that are written out, as in `torch.cat([a, b])`."""
    for operand, given in pairs:
        if isinstance(given, Storage):
            yield operand, given
        elif isinstance(operand, (ast.List, ast.Tuple)) and given is not None and not _has_star(operand.elts):
            yield from _tensor_operands(zip(operand.elts, given, strict=False))


def _receiver(call: ast.Call, run: Execution) -> list[ast.expr]:
    """The `x` of `x.mul(y)`, and nothing for `torch.mul(x, y)`."""
    if not (run.place.op and isinstance(call.func, ast.Attribute)):
        return []
    # A wrapper in Python may turn positional arguments into keywords, and the reverse.
    wrapper = next((code for code in reversed(run.between or []) if code.co_name == call.func.attr), None)
    is_method = wrapper.co_varnames[:1] == ("self",) if wrapper else len(run.args) > len(call.args)
    return [call.func.value] if is_method and not ast.unparse(call.func.value).endswith("Tensor") else []


def _has_star(items: list[ast.expr]) -> bool:
    return any(isinstance(item, ast.Starred) for item in items)


def _is_torch_function(value: object) -> bool:
    return isinstance(value, (FunctionType, BuiltinFunctionType)) and (value.__module__ or "").split(".")[0] == "torch"
