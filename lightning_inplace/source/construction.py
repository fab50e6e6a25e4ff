"""Finds the calls that may have built a module, by following its value back through the source."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from torch.nn import Module

from lightning_inplace._torch.modules import own_children
from lightning_inplace.origins import is_plumbing, is_users
from lightning_inplace.source.syntax import assignments_in, syntax_of
from lightning_inplace.tracking.naming import Names

# The keys from a container down to the module. None once the source no longer shows which member is which.
Keys = tuple[str, ...] | None

_CONTAINERS = {"Sequential", "ModuleList", "ModuleDict", "OrderedDict", "dict", "list", "tuple"}
_ADDERS = {"append", "extend", "insert", "add_module", "register_module"}
_RETURN_THE_MODULE = {"to", "cuda", "cpu", "train", "eval", "float", "double", "half", "apply", "requires_grad_"}


class Construction(NamedTuple):
    """A call such as `nn.ReLU(inplace=True)`, with the file and the function that it is in."""

    file: str
    node: ast.Call
    function: str


class _Untraceable(Exception):
    """The module may come from somewhere that the source does not show, such as an argument."""


def constructor_calls(name: str, names: Names, callers: Iterable[str]) -> list[Construction]:
    """Every call that may have built the module. Empty if it may have been built elsewhere.

    A model with no class of its own, such as a bare `Sequential`, is looked for in the files of its `callers`.
    """
    module = names.module(name)
    builder = builder_of(name, names)
    owner = None if builder is None else names.module(builder)
    try:
        if module is None:
            return []
        if builder is not None and owner is not None:
            return _in_class(type(owner), _keys_below(builder, name), type(module).__name__)
        root = next(root for root in names.roots() if not root or name == root or name.startswith(f"{root}."))
        return _in_script(names.roots()[root], _keys_below(root, name), type(module).__name__, callers)
    except (_Untraceable, StopIteration):
        return []


def builder_of(name: str, names: Names) -> str | None:
    """The name of the nearest ancestor whose `__init__` is not torch's own."""
    parent = names.parent_name(name)
    while parent is not None:
        init = init_code_of(type(names.module(parent)))
        if init is not None and not is_plumbing(init.co_filename):
            break
        parent = names.parent_name(parent)
    return parent


def init_code_of(cls: type) -> CodeType | None:
    init = inspect.unwrap(inspect.getattr_static(cls, "__init__"))
    return getattr(init, "__code__", None)


def _keys_below(ancestor: str, name: str) -> tuple[str, ...]:
    return tuple(filter(None, name.removeprefix(ancestor).split(".")))


def _in_class(owner: type, keys: tuple[str, ...], class_name: str) -> list[Construction]:
    code = init_code_of(owner)
    assert code is not None
    flow = _Flow(code.co_filename, class_name)
    functions = (node for node in flow.scopes if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
    init = next(node for node in functions if code.co_firstlineno <= node.lineno)
    if sources := flow.sources_of(f"{self_name(init)}.{keys[0]}", init, keys[1:]):
        return [call for value, keys in sources for call in flow.follow(value, keys)]
    # A subclass of Sequential passes its members to its base class.
    calls = (node for node in ast.walk(init) if isinstance(node, ast.Call))
    return list(flow.members(next(call for call in calls if ast.unparse(call.func) == "super().__init__"), keys))


def _in_script(root: Module, keys: tuple[str, ...], class_name: str, files: Iterable[str]) -> list[Construction]:
    """Looks for the call that builds the root, outside all classes."""
    found: list[list[Construction]] = []
    all_spelled_out = True
    for file in filter(is_users, dict.fromkeys(files)):
        flow = _Flow(file, class_name)
        for call in flow.calls_outside_classes(type(root).__name__):
            is_spelled_out = not any(isinstance(each, ast.Starred) for each in call.args) and len(call.args) > 1
            if is_spelled_out and not _builds_members_like(call, root):
                continue
            try:
                if constructions := list(flow.follow(call, keys)):
                    found.append(constructions)
                    all_spelled_out &= is_spelled_out
            except _Untraceable:
                return []
    # Several calls that each spell out the same layers build the same fault. Otherwise one may be another model.
    return [each for calls in found for each in calls] if len(found) == 1 or all_spelled_out else []


def _builds_members_like(call: ast.Call, container: Module) -> bool:
    members = [type(member).__name__ for member in own_children(container).values()]
    written = [_callee(argument) for argument in call.args]
    pairs = zip(written, members, strict=False)
    return len(written) == len(members) and all(name == member or not name[:1].isupper() for name, member in pairs)


class _Flow:
    """Follows an expression in one file to the calls of one class that its value may hold."""

    def __init__(self, file: str, class_name: str) -> None:
        self._file = file
        self._class_name = class_name
        self._tree = syntax_of(file)
        self._parents = {child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)}
        self.scopes = sorted(
            (node for node in self._parents if isinstance(node, ast.FunctionDef)), key=lambda node: node.lineno
        )
        self._followed: set[tuple[ast.AST, Keys]] = set()

    def calls_outside_classes(self, callee: str) -> list[ast.Call]:
        calls = (node for node in self._parents if isinstance(node, ast.Call) and _callee(node) == callee)
        return [call for call in calls if not any(isinstance(each, ast.ClassDef) for each in self._ancestors(call))]

    def follow(self, value: ast.expr, keys: Keys) -> Iterator[Construction]:
        if (value, keys) not in self._followed:
            self._followed.add((value, keys))
            if isinstance(value, ast.Call) and _callee(value) == self._class_name and not keys:
                yield Construction(self._file, value, getattr(self._scope_of(value), "name", "<module>"))
            elif isinstance(value, ast.Call) and _callee(value) in _CONTAINERS:
                yield from self.members(value, keys)
            else:
                for source, source_keys in self._sources(value, keys):
                    yield from self.follow(source, source_keys)

    def members(self, container: ast.Call, keys: Keys) -> Iterator[Construction]:
        if keys and keys[0].isdecimal() and _callee(container) in ("Sequential", "__init__"):
            leading = container.args[: int(keys[0]) + 1]
            if len(leading) > int(keys[0]) and not any(isinstance(each, ast.Starred) for each in leading):
                yield from self.follow(leading[-1], keys[1:])
                return
        for argument in (*container.args, *(keyword.value for keyword in container.keywords)):
            yield from self.follow(argument, None)

    def sources_of(self, variable: str, scope: ast.AST, keys: Keys) -> list[tuple[ast.expr, Keys]]:
        """All that is assigned to the variable in this scope, or put into it."""
        sources: list[tuple[ast.expr, Keys]] = []
        for target, value in assignments_in(scope):
            if ast.unparse(target) == variable:
                sources.append((value, keys))
            elif isinstance(target, ast.Subscript) and ast.unparse(target.value) == variable:
                sources.append((value, None))
        for node in ast.walk(scope):
            match node:
                case ast.AugAssign(target, _, value) if ast.unparse(target) == variable:
                    sources.append((value, None))
                case ast.Call(ast.Attribute(target, method), [*_, value]) if method in _ADDERS:
                    sources += [(value, None)] if ast.unparse(target) == variable else []
        return sources

    def _sources(self, value: ast.expr, keys: Keys) -> list[tuple[ast.expr, Keys]]:
        """The expressions that this one takes its modules from."""
        match value:
            case ast.Constant() | ast.JoinedStr():
                return []
            case ast.IfExp(_, first, second):
                return [(first, keys), (second, keys)]
            case ast.BoolOp(_, options):
                return [(option, keys) for option in options]
            case ast.List(items) | ast.Tuple(items) | ast.Dict(_, items):
                return [(item, None) for item in items]
            case ast.Starred(item) | ast.ListComp(item) | ast.GeneratorExp(item) | ast.DictComp(_, item):
                return [(item, None)]
            case ast.Subscript(item) | ast.BinOp(item, ast.Mult()):
                return [(item, None)]
            case ast.BinOp(left, ast.Add(), right):
                return [(left, None), (right, None)]
            case ast.Call(ast.Attribute(module, method)) if method in _RETURN_THE_MODULE:
                return [(module, keys)]
            case ast.Call(_, [module]) if _callee(value) == "deepcopy":
                return [(module, keys)]
            case ast.Call() if _callee(value)[:1].isupper():  # it builds a module of another class
                return []
            case ast.Call(ast.Name(name)):
                return [(returned, keys) for returned in self._returned_by(name)]
            case ast.Call(ast.Attribute(ast.Name(owner), name)) if owner == self_name(self._scope_of(value)):
                return [(returned, keys) for returned in self._returned_by(name)]
            case ast.Name() | ast.Attribute(ast.Name()):
                scope = self._scope_of(value)
                is_argument = any(getattr(each, "arg", None) == ast.unparse(value) for each in _parameters(scope))
                if not is_argument and (sources := self.sources_of(ast.unparse(value), scope, keys)):
                    return sources
        raise _Untraceable

    def _returned_by(self, function_name: str) -> list[ast.expr]:
        functions = [node for node in self.scopes if node.name == function_name]
        if len(functions) != 1:
            raise _Untraceable
        return [node.value for node in ast.walk(functions[0]) if isinstance(node, ast.Return) and node.value]

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def _scope_of(self, node: ast.AST) -> ast.AST:
        return next((each for each in self._ancestors(node) if isinstance(each, ast.FunctionDef)), self._tree)


def self_name(function: ast.AST) -> str:
    """What a method calls its own object."""
    return function.args.args[0].arg if isinstance(function, ast.FunctionDef) and function.args.args else ""


def _parameters(scope: ast.AST) -> Iterator[ast.AST]:
    return ast.walk(scope.args) if isinstance(scope, ast.FunctionDef) else iter(())


def _callee(node: ast.expr) -> str:
    function = getattr(node, "func", None)
    return getattr(function, "attr", "") or getattr(function, "id", "")
