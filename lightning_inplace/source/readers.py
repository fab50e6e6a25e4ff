"""Finds the lines that would miss a write if it were made out of place, on any branch."""

import ast
from collections.abc import Iterator
from itertools import takewhile
from linecache import getlines
from typing import NamedTuple

from lightning_inplace.origins import is_users, loaded_files
from lightning_inplace.source.aliases import Sighting
from lightning_inplace.source.ownership import HOLD_NO_ALIAS, mentions
from lightning_inplace.source.program import Node, Program
from lightning_inplace.source.source_file import NO_FILE, Unprovable, encloses
from lightning_inplace.source.syntax import assignments_in
from lightning_inplace.tracking.positions import span_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.While, *_COMPREHENSIONS)
_NO_VALUE = HOLD_NO_ALIAS - {"item"} | {"append", "type_as", "new_zeros", "new_ones", "new_empty"}
_MAKE_NEW = {"clone", "sum", "mean", "norm", "item", "size", "abs", "pow", "max", "min"}


class Reader(NamedTuple):
    """A line that reads the written values through `name`."""

    file: str
    line: int
    name: str


def readers_of(program: Program, sighting: Sighting, rebound: ast.expr | None, is_data: bool) -> list[Reader]:
    """`rebound` is the variable, attribute or item that gets the result. Data is not meant to keep a write."""
    nodes = [program.node_run_by(instruction) for instruction in sighting.frames]
    if nodes[0] is None:
        raise Unprovable(NO_FILE)
    own = path_of(rebound) if rebound is not None else ()
    slots = {each.slot for each in sighting.aliases if each.is_spelt(own, 0)}
    in_loops = [index for index, node in enumerate(nodes) if node and _loops_around(program, node)]
    found = []
    for alias in sighting.aliases:
        node = None if alias.frame is None else nodes[alias.frame]
        is_rebound = slots == {alias.slot}
        attribute = next((step for step in reversed(alias.path[1:]) if step != "[]"), None)
        if node is None or (attribute and not is_data):
            if not (is_rebound or is_data):
                found.append(_lasting_reader(program, nodes, attribute or alias.path[0], attribute is not None))
            continue
        # The outermost loop is the training loop, and its next round takes the data anew.
        in_one_round = is_data and in_loops[-1:] == [alias.frame]
        copies = (each for each in _idle_copies(program, node, alias.path[0]) if alias.frame or (each,) != own)
        names = [*([] if is_rebound else [alias.path[0]]), *copies]
        path = program.file_of(node).path
        for name in names:
            reads = later_reads(program, node, name, in_one_round) if name.isidentifier() else [node]
            found += [Reader(path, each.lineno, name) for each in reads[:1]]
    return list(dict.fromkeys(found))


def idle_callers(program: Program, sighting: Sighting, seen: set[Node | None]) -> Iterator[Reader]:
    """If the tensor came as an argument, other calls than those `seen` may pass one that they read afterwards."""
    nodes = [program.node_run_by(instruction) for instruction in sighting.frames]
    files = [code.co_filename for code, _ in sighting.frames]
    if sighting.place.in_stock_module and _callee(nodes[0]) == sighting.place.module.rpartition(".")[2]:
        yield from _reading_callers(program, files[:1], _callee(nodes[0]), 0, "input", seen)
    for index, (code, _) in enumerate(sighting.frames[:-1]):
        parameters = [each for each in code.co_varnames[: code.co_argcount] if each not in ("self", "cls")]
        given = [each.path[0] for each in sighting.aliases if each.frame == index and each.path[0] in parameters]
        if not given:
            return
        # A module is called by the name that its owner has for it.
        is_module = code.co_name == "forward"
        callee = _callee(nodes[index + 1]) if is_module else code.co_name
        others = [files[index + 1]] if is_module else [*files, *loaded_files()]
        yield from _reading_callers(program, others, callee, parameters.index(given[0]), given[0], seen)


def _reading_callers(
    program: Program, files: list[str], callee: str, index: int, keyword: str, seen: set[Node | None]
) -> Iterator[Reader]:
    for path in filter(is_users, dict.fromkeys(files)):
        if not (callee and any(f"{callee}(" in line for line in getlines(path))):
            continue
        for call in ast.walk(program.file(path).tree):
            if isinstance(call, ast.Call) and _callee(call) == callee and call not in seen:
                given = [*call.args[index : index + 1], *(each.value for each in call.keywords if each.arg == keyword)]
                for name in (each.id for each in given if isinstance(each, ast.Name)):
                    yield from (Reader(path, each.lineno, name) for each in later_reads(program, call, name)[:1])


def _callee(node: Node | None) -> str:
    return path_of(node.func)[-1] if isinstance(node, ast.Call) else ""


def gradient_readers(program: Program, leaf: ast.expr) -> list[Reader]:
    """The lines in its scope that ask for a variable's gradient."""
    name = ast.unparse(leaf)
    found = []
    for node in ast.walk(scope_of(program, leaf)):
        if isinstance(node, (ast.Attribute, ast.Call)):
            is_grad_call = isinstance(node, ast.Call) and _callee(node) == "grad"
            inputs = [*node.args[1:], *node.keywords] if isinstance(node, ast.Call) and is_grad_call else []
            given = (ast.unparse(each) for tree in inputs for each in ast.walk(tree) if isinstance(each, ast.expr))
            if name in given or (isinstance(node, ast.Attribute) and ast.unparse(node) == f"{name}.grad"):
                found.append(Reader(program.file_of(leaf).path, node.lineno, name))
    return found


def path_of(node: ast.expr) -> tuple[str, ...]:
    """As an `Alias` has it."""
    match node:
        case ast.Attribute(owner, name):
            return *path_of(owner), name
        case ast.Subscript(container):
            return *path_of(container), "[]"
    return (getattr(node, "id", ""),)


def later_reads(program: Program, running: Node, name: str, in_one_round: bool = False) -> list[Node]:
    """Where the value that a variable has while this node runs may be read afterwards."""
    statement = program.statement_of(running)
    scope = scope_of(program, running)
    loops = _loops_around(program, running)
    uses = [each for each in mentions(name, scope) if _is_same_variable(program, each, scope)]
    reads = [each for each in uses if _reads_value(program, each)]
    in_closures = [each for each in reads if scope_of(program, each) is not scope]
    outside = [each for each in reads if not encloses(running, span_of(each)) and each not in in_closures]
    # An operand that stands before the node is read after it, if the operation has to wait for both.
    found: list[Node] = [
        each
        for each in outside
        if program.statement_of(each) is statement and _end(_user(program, each)) >= _end(running)
    ]
    for node in program.ancestors(running):
        if node is scope or (in_one_round and node in loops):
            break
        if node in loops:
            found += _in_next_round(program, node, name, reads)
        if not isinstance(node, ast.stmt):
            continue
        block = block_of(program, node)
        for each in block[block.index(node) + (node is not statement) :]:
            found += [read for read in outside if each is not statement and encloses(each, span_of(read))]
            if isinstance(each, (ast.Return, ast.Raise)) or _binds(each, name):
                return found + in_closures
    return found + in_closures


def scope_of(program: Program, node: ast.AST) -> ast.AST:
    return next(each for each in program.ancestors(node) if isinstance(each, (*_FUNCTIONS, ast.Module)))


def block_of(program: Program, statement: ast.stmt) -> list[ast.stmt]:
    fields = ast.iter_fields(program.parents[statement])
    return next(items for _, items in fields if isinstance(items, list) and statement in items)


def _in_next_round(program: Program, loop: ast.AST, name: str, reads: list[ast.Name]) -> Iterator[ast.Name]:
    heads = [each.target for each in getattr(loop, "generators", [loop]) if hasattr(each, "target")]
    if any(mentions(name, head) for head in heads):
        return
    for part in loop.body if isinstance(loop, (ast.For, ast.While)) else [loop]:
        inside = (read for read in reads if part in program.ancestors(read))
        yield from (read for read in inside if not _is_bound_first(program, read, part))
        if _binds(part, name):
            return


def _is_bound_first(program: Program, read: ast.Name, outer: ast.AST) -> bool:
    """Whether a block within `outer`, such as an inner loop's, gives the variable a new value before this read."""
    for node in takewhile(lambda each: each is not outer, program.ancestors(read)):
        if isinstance(node, ast.stmt):
            block = block_of(program, node)
            loop = program.parents[node]
            is_loops_own = isinstance(loop, ast.For) and block is loop.body and mentions(read.id, loop.target)
            if is_loops_own or any(_binds(each, read.id) for each in block[: block.index(node)]):
                return True
    return False


def _idle_copies(program: Program, running: Node, name: str) -> Iterator[str]:
    """What an earlier branch may have handed the value to. Had it run, they would be among the aliases."""
    scope = scope_of(program, running)
    around = set(program.ancestors(running))
    bindings = (each for each in ast.walk(scope) if _binds(each, name) and program.parents[each] in around)
    start = max((_end(each) for each in bindings if _end(each) < _end(running)), default=(0, 0))  # type: ignore[arg-type]
    for use in mentions(name, scope):
        branches = (each for each in program.ancestors(use) if isinstance(each, (ast.If, ast.IfExp)))
        if not (_end(use) < _end(running) and _reads_value(program, use) and set(branches) - around):
            continue
        value: ast.AST = use
        while _hands_on(program.parents[value], value):
            value = program.parents[value]
        match program.parents[value]:
            case ast.Assign(targets) if _end(use) > start:
                yield from ({".".join(path_of(each)).removesuffix(".[]") for each in targets} - {name, ""})
            case ast.Call(ast.Attribute(container, "append" | "extend" | "insert")) if _end(use) > start:
                yield ast.unparse(container)


def _hands_on(user: ast.AST, value: ast.AST) -> bool:
    """Whether the expression may give the value itself, or a view of it."""
    if isinstance(user, ast.Attribute):
        return user.attr not in _MAKE_NEW
    if isinstance(user, ast.Call):
        return user.func is value
    return isinstance(user, (ast.Subscript, ast.IfExp, ast.Tuple, ast.List, ast.Dict))


def _lasting_reader(program: Program, nodes: list[Node | None], name: str, is_attribute: bool) -> Reader:
    """Any code may read an attribute or a global. The first line that names it stands for all."""
    running = [node for node in nodes if node is not None]
    field = "attr" if is_attribute else "id"
    for file in dict.fromkeys(map(program.file_of, running)):
        for each in ast.walk(file.tree):
            if isinstance(each, ast.expr) and getattr(each, field, "") == name and _reads_value(program, each):
                return Reader(file.path, each.lineno, ast.unparse(each))
    return Reader(program.file_of(running[0]).path, running[0].lineno, name)


def _loops_around(program: Program, node: ast.AST) -> list[ast.AST]:
    scope = scope_of(program, node)
    loops = (each for each in program.ancestors(node) if isinstance(each, _LOOPS) and each is not node)
    return [each for each in loops if scope_of(program, each) is scope]


def _is_same_variable(program: Program, use: ast.Name, scope: ast.AST) -> bool:
    inner = scope_of(program, use)
    if inner is scope:
        return True
    is_parameter = any(isinstance(each, ast.arg) and each.arg == use.id for each in ast.walk(inner))
    is_shared = any(isinstance(each, (ast.Global, ast.Nonlocal)) and use.id in each.names for each in ast.walk(inner))
    return is_shared or not (is_parameter or any(isinstance(each.ctx, ast.Store) for each in mentions(use.id, inner)))


def _reads_value(program: Program, use: ast.expr) -> bool:
    user = program.parents[use]
    if not isinstance(getattr(use, "ctx", None), ast.Load):
        return isinstance(user, ast.AugAssign)
    callee = ast.unparse(user.func) if isinstance(user, ast.Call) else ""
    return not (getattr(user, "attr", "") in _NO_VALUE or callee == "len" or callee.endswith("_like"))


def _user(program: Program, use: ast.expr) -> Node:
    """The expression or statement that takes the value in."""
    value: ast.AST = use
    while _hands_on(program.parents[value], value):
        value = program.parents[value]
    return next(each for each in program.ancestors(program.parents[value]) if isinstance(each, (ast.expr, ast.stmt)))


def _binds(statement: ast.AST, name: str) -> bool:
    if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return False
    targets = (each for target, _ in assignments_in(statement) for each in getattr(target, "elts", [target]))
    return any(getattr(each, "id", "") == name for each in targets)


def _end(node: Node) -> tuple[int, int]:
    return span_of(node)[1::2]
