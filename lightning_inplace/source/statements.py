"""The user's statements behind an operation, and the names through which one statement hands a value to another."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from lightning_inplace.origins import is_users
from lightning_inplace.report import Frame
from lightning_inplace.source.syntax import assignments_in, frame_at, nodes_around, syntax_of
from lightning_inplace.tracking.places import Instruction, Place
from lightning_inplace.tracking.positions import Span, span_of

_ADDERS = ("append", "appendleft", "extend", "add", "push", "insert")
_DROPS_THE_GRAPH = {"item", "detach", "data", "tolist", "numpy", "shape", "size", "device", "dtype"}
_ONLY_SHOWS = ("print", "float", "int", "len", "log", "log_dict", "add_scalar", "info", "format")


@dataclass(frozen=True)
class Statement:
    """One statement of the user's that was running. `around` goes from the running expression out to the file's top."""

    file: str
    node: ast.stmt = field(compare=False)
    span: Span
    around: tuple[ast.expr | ast.stmt, ...] = field(compare=False)

    @property
    def scope(self) -> ast.AST:
        """Its function, or at the top level of a script, its outermost statement."""
        return next((each for each in self.around if isinstance(each, ast.FunctionDef)), self.around[-1])

    @property
    def function(self) -> str:
        """The name of its code."""
        return self.scope.name if isinstance(self.scope, ast.FunctionDef) else "<module>"

    @property
    def body(self) -> ast.FunctionDef | ast.Module:
        """All the code that shares its variables."""
        return self.scope if isinstance(self.scope, ast.FunctionDef) else syntax_of(self.file)

    @property
    def loops(self) -> list[ast.For | ast.While]:
        """Innermost first."""
        return [each for each in self.around if isinstance(each, (ast.For, ast.While)) and each is not self.node]

    def frame(self, marked: ast.expr | ast.stmt | None = None) -> Frame:
        return frame_at(self.file, span_of(marked or self.node), self.function)

    def beside(self, node: ast.stmt) -> "Statement":
        """A sibling of this statement, or of one that encloses it."""
        outer = (each for each in self.around if each.lineno < node.lineno <= span_of(each)[1])
        return Statement(self.file, node, span_of(node), (node, *outer))

    def targets(self) -> list[ast.expr]:
        """The variables, attributes and containers that it puts its value into."""
        return targets_of(self.node)


class Statements:
    """Finds the statements behind places. It remembers each instruction, so it must not outlive one diagnosis."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Statement | None] = {}

    def of(self, place: Place) -> list[Statement]:
        """Outermost first. Frames with no source are left out."""
        found = []
        for code, offset in reversed(list(place.stack())):
            if (id(code), offset) not in self._known:
                self._known[id(code), offset] = statement_at((code, offset)) if is_users(code.co_filename) else None
            found.append(self._known[id(code), offset])
        return list(dict.fromkeys(filter(None, found)))

    def of_all(self, places: Iterable[Place]) -> set[Statement]:
        return {statement for place in places for statement in self.of(place)}


def statement_at(instruction: Instruction) -> Statement | None:
    around = tuple(nodes_around(instruction))
    node = next((each for each in around if isinstance(each, ast.stmt)), None)
    return None if node is None else Statement(instruction[0].co_filename, node, span_of(node), around)


def targets_of(statement: ast.AST) -> list[ast.expr]:
    match statement:
        case ast.Assign(targets):
            return [leaf for target in targets for leaf in _leaves(target)]
        case ast.AugAssign(target) | ast.AnnAssign(target):
            return _leaves(target)
        case ast.Expr(ast.Call(ast.Attribute(container, method))) if method in _ADDERS:
            return _leaves(container)
    return []


def loads_in(tree: ast.AST) -> list[ast.Name | ast.Attribute]:
    """The variables and attributes that it reads, as `+=` does its target."""
    updated = [each.target for each in ast.walk(tree) if isinstance(each, ast.AugAssign)]
    mentions = (each for each in ast.walk(tree) if isinstance(each, (ast.Name, ast.Attribute)))
    return [each for each in mentions if isinstance(each.ctx, ast.Load) or each in updated]


def holders_of(statements: list[Statement]) -> set[str]:
    """The names that may hold what these statements computed: their targets, and whatever those are then put into."""
    holders = {key_of(target) for statement in statements for target in statement.targets()}
    moves = [move for scope in {statement.scope for statement in statements} for move in _moves_in(scope)]
    while fresh := {target for target, sources in moves if sources & holders} - holders:
        holders |= fresh
    return holders


def containers_in(tree: ast.AST) -> set[str]:
    """The names that something is added to, as a list is by `append`."""
    methods = (each for each in ast.walk(tree) if isinstance(each, ast.Attribute) and each.attr in _ADDERS)
    return {key_of(method.value) for method in methods}


def uses_of(holders: set[str], tree: ast.AST) -> list[ast.expr]:
    """The expressions in the tree that read one of the holders, and keep its graph."""
    if isinstance(tree, ast.Attribute) and tree.attr in _DROPS_THE_GRAPH:
        return []
    if isinstance(tree, ast.Call) and key_of(tree.func).lstrip(".") in _ONLY_SHOWS:
        return []
    if isinstance(tree, (ast.Name, ast.Attribute, ast.Subscript)) and key_of(tree) in holders:
        return [tree] if isinstance(tree.ctx, ast.Load) else []
    children = [] if isinstance(tree, ast.JoinedStr) else ast.iter_child_nodes(tree)
    return [use for child in children for use in uses_of(holders, child)]


def key_of(expression: ast.expr) -> str:
    """What two mentions of one holder have in common. An attribute's owner may go by several names."""
    match expression:
        case ast.Subscript(container) | ast.Starred(container):
            return key_of(container)
        case ast.Attribute(attr=name):
            return f".{name}"
    return getattr(expression, "id", "")


def is_attribute(key: str) -> bool:
    """Other functions can reach an attribute, and not a local name."""
    return key.startswith(".")


def _leaves(target: ast.expr) -> list[ast.expr]:
    if isinstance(target, (ast.Tuple, ast.List)):
        return [leaf for item in target.elts for leaf in _leaves(item)]
    return [target]


def _moves_in(scope: ast.AST) -> Iterator[tuple[str, set[str]]]:
    """Each place where values are only passed on, as the key that gets them and the keys that they come from."""
    pairs = list(assignments_in(scope))
    for node in ast.walk(scope):
        match node:
            case ast.Call(ast.Attribute(container, method), [*_, value]) if method in _ADDERS:
                pairs.append((container, value))
            case ast.For(target, source) | ast.comprehension(target, source):
                is_zip = isinstance(source, ast.Call) and key_of(source.func) == "zip"
                items = _leaves(target)
                sources = source.args if is_zip else [source]  # type: ignore[attr-defined]
                pairs += zip(items, sources, strict=False) if len(items) == len(sources) else []
    for target, value in pairs:
        branches = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
        leaves = (leaf for branch in branches for leaf in _leaves(branch))
        sources = {key_of(leaf) for leaf in leaves if isinstance(leaf, (ast.Name, ast.Attribute, ast.Subscript))}
        yield from ((key_of(leaf), sources) for leaf in _leaves(target))
