"""Edits that compute a stale value later, or a second time."""

import ast
import builtins
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning_inplace.diagnosis.stale_path import StalePath, common_length
from lightning_inplace.fixes import lines
from lightning_inplace.fixes.edits import Edit
from lightning_inplace.source.statements import Statement, is_attribute, key_of, loads_in, targets_of
from lightning_inplace.source.syntax import syntax_of
from lightning_inplace.text import location

_MOST_STATEMENTS = 25


@dataclass
class Forward:
    """The statements of one function that make some of the graph, and the statement beside which they are to run."""

    statements: list[Statement]
    anchor: Statement
    is_after: bool = False

    @property
    def where(self) -> str:
        return f"{'after' if self.is_after else 'before'} {location(self.anchor.frame())}"


def forwards_of(path: StalePath, nodes: set[Any]) -> Iterator[Forward]:
    """The ways to make these old nodes anew, likeliest first."""
    graph = path.graph
    # Autocast casts a weight once for all its users, in whichever line comes first.
    casts = {node for weight in graph.weights for node in graph.parents[weight] if node.name().startswith("ToCopy")}
    stacks = [path.statements.of(place) for place in graph.places_of(nodes - casts or nodes)]
    later = graph.places_of(graph.above(nodes) - path.old)
    using = path.statements.of(later[0]) if later else path.failed
    depth = min((common_length(stack, using) for stack in stacks), default=0)
    for anchor in using[depth:]:
        # To run them before a call that goes on to change the weights would gain nothing.
        is_too_early = any(anchor in stack for stack in path.spoiling) and not path.cut.is_from_earlier_batch
        levels = [] if is_too_early else list(islice(_at_each_depth(stacks, depth), 2))
        levels = [statements for statements in levels if set(statements).isdisjoint(using)]
        for statements in levels:
            is_ahead = statements[0].body is anchor.body and statements[0].span > anchor.span
            if is_ahead and path.failed[depth:] and path.failed[depth].body is anchor.body:
                yield Forward(statements, end_of_update(path.failed[depth]), is_after=True)
            elif not is_ahead:
                yield Forward(statements, _before_inner_loops(path, anchor, statements))
        if anchor not in path.failed and any(each[0].body is anchor.body for each in levels):
            break  # the lines inside it are no nearer to the step


def _before_inner_loops(path: StalePath, anchor: Statement, statements: list[Statement]) -> Statement:
    """Once is enough for a loop that only uses the values, and changes no weights."""
    others = [*statements, *path.failed, *(each for stack in path.spoiling for each in stack)]
    loops = [loop for loop in anchor.loops if not any(loop in each.around for each in others)]
    return anchor.beside(loops[-1]) if loops else anchor


def _at_each_depth(stacks: list[list[Statement]], depth: int) -> Iterator[list[Statement]]:
    """The lines where the stacks part from the anchor's, and then the lines that those call."""
    for level in range(depth, depth + 3):
        reached = [stack for stack in stacks if len(stack) > level]
        statements = sorted({stack[level] for stack in reached}, key=lambda statement: statement.span)
        builds_model = any(each.function == "__init__" for stack in reached for each in stack[level + 1 :])
        if statements and not builds_model and all(each.body is statements[0].body for each in statements):
            yield statements


def end_of_update(failed: Statement, key: str = "") -> Statement:
    """The last statement beside the backward pass that steps, or that reads `key`."""
    node = failed.node
    for outer in failed.around[failed.around.index(node) + 1 :]:
        if not isinstance(outer, (ast.With, ast.Try)):
            break
        node = outer
    block = lines.block_of(node, failed.body)
    for sibling in block[block.index(node) + 1 :]:
        if isinstance(sibling, (ast.Return, ast.Break, ast.Continue)):
            break
        keys = {key_of(each) for each in ast.walk(sibling) if isinstance(each, (ast.Name, ast.Attribute))}
        node = sibling if keys & {".step", ".update", key} else node
    return failed.beside(node)


def edits_for(path: StalePath, forward: Forward, changes: Sequence[Edit] = (), may_move: bool = True) -> list[Edit]:
    """Runs the statements at the anchor, with `changes` made in them. Empty if they cannot run there."""
    first = forward.statements[0]
    anchor = forward.anchor
    units = _with_their_inputs(_units_of(path, forward), forward)
    branches = _branches_that_change(units, forward)
    if not all(targets_of(each) or isinstance(each, ast.If) for each in _statements_in(branches)):
        return []
    units = sorted([*units, *branches], key=_line_of)
    is_at_home = first.body is anchor.body
    changes = [*changes, *([] if is_at_home else _self_renamed(units, forward))]
    fits = all(lines.has_own_lines(first.file, unit) and not isinstance(unit, ast.Return) for unit in units)
    if not (fits and lines.has_own_lines(anchor.file, anchor.node) and len(units) <= _MOST_STATEMENTS):
        return []
    if not is_at_home and _unknown_names(units, anchor) - ({"self"} if changes else set()):
        return []
    texts: list[str] = []
    headers = [_header_of(unit, forward) for unit in units]
    for index, (unit, header) in enumerate(zip(units, headers, strict=True)):
        text = lines.text_of(first.file, unit, changes)
        if header:
            is_continued = index > 0 and headers[index - 1] == header
            text = lines.under(first.file, header, [text]).removeprefix(f"{header}\n" if is_continued else "")
        texts.append(text)
    insert = lines.inserted_after if forward.is_after else lines.inserted_before
    moved = _needless(units, forward) if may_move else []
    return [*(lines.deleted(first.file, unit) for unit in moved), insert(anchor.file, anchor.node, texts)]


def _units_of(path: StalePath, forward: Forward) -> list[ast.stmt]:
    """A loop or a branch that only computes goes as a whole."""
    spoiling = [each for stack in path.spoiling for each in stack]
    kept_out = [
        each.node for each in (forward.anchor, *spoiling, *path.failed) if each.body is forward.statements[0].body
    ]
    units = []
    for statement in forward.statements:
        outer = (each for each in statement.around if isinstance(each, (ast.For, ast.While, ast.If)))
        whole = [each for each in outer if not any(lines.encloses(each, other) for other in kept_out)]
        is_inside_its_function = [each for each in whole if each.lineno > getattr(statement.body, "lineno", 0)]
        units.append(is_inside_its_function[-1] if is_inside_its_function else statement.node)
    return list(dict.fromkeys(units))


def _with_their_inputs(units: list[ast.stmt], forward: Forward) -> list[ast.stmt]:
    """Adds the statements that only pass a result on, and those that set a name which the units overwrite."""
    first = forward.statements[0]
    is_at_home = first.body is forward.anchor.body
    end = forward.anchor.node.lineno if is_at_home else max(unit.lineno for unit in units) + _MOST_STATEMENTS
    simple = sorted((each for each in ast.walk(first.body) if targets_of(each)), key=_line_of)
    units = list(units)
    for statement in simple:
        earlier = set().union(*(_written(unit) for unit in units if unit.lineno < _line_of(statement)))
        only_passes_on = not any(isinstance(each, (ast.Call, ast.BinOp)) for each in ast.walk(statement))
        if only_passes_on and _read(statement) & earlier and _line_of(statement) < end and not _is_in(statement, units):
            units.append(statement)  # type: ignore[arg-type]
    for statement in reversed(simple):
        later = sorted((unit for unit in units if unit.lineno > _line_of(statement)), key=_line_of)
        overwritten = set().union(*(_written(unit) for unit in later if not _sets_an_entry(unit)))
        wanted: set[str] = set()
        for unit in reversed(later):
            wanted = (wanted - _written(unit)) | _read(unit)
        # Away from home, the function's own variables must come along as well.
        lacking = {key for key in wanted if key in overwritten or not (is_at_home or is_attribute(key))}
        is_local = isinstance(first.body, ast.FunctionDef) or _written(statement) & overwritten
        if _written(statement) & lacking and is_local and not _is_in(statement, units):
            units.append(statement)  # type: ignore[arg-type]
    return sorted(units, key=_line_of)


def _branches_that_change(units: list[ast.stmt], forward: Forward) -> list[ast.stmt]:
    """Those that may go on to change a result, as `if args.scaled: score = score / 2` does. They must run too."""
    body = forward.statements[0].body
    anchor = forward.anchor
    found: list[ast.stmt] = []
    for unit in units:
        block = lines.block_of(unit, body)
        for later in block[block.index(unit) + 1 :]:
            if body is anchor.body and (later.lineno > anchor.span[0] or lines.encloses(later, anchor.node)):
                break
            if isinstance(later, ast.If) and _written(later) & _written(unit) and not _is_in(later, [*units, *found]):
                found.append(later)
    return [each for each in found if not any(lines.encloses(each, unit) for unit in units)]


def _statements_in(trees: list[ast.stmt]) -> Iterator[ast.stmt]:
    return (each for tree in trees for each in ast.walk(tree) if isinstance(each, ast.stmt))


def _needless(units: list[ast.stmt], forward: Forward) -> list[ast.stmt]:
    """The statements whose results nothing reads before the anchor."""
    first = forward.statements[0]
    anchor = forward.anchor
    is_at_home = first.body is anchor.body
    branches = [each for each in anchor.around if isinstance(each, ast.If) and each is not anchor.node]
    point = anchor.span[1] + 1 if forward.is_after else anchor.span[0]
    moved: list[ast.stmt] = []
    for unit in reversed(units):
        scope = first.body if is_at_home else syntax_of(first.file)
        readers = [
            each for each in loads_in(scope) if key_of(each) in _written(unit) and not _is_in(each, [unit, *moved])
        ]
        if is_at_home:
            own_branches = [branch for branch in branches if not lines.encloses(branch, unit)]
            readers = [each for each in readers if each.lineno > unit.lineno]
            elsewhere = set(loads_in(syntax_of(first.file))) - set(loads_in(first.body))
            is_read = any(key_of(each) in _written(unit) for each in elsewhere if isinstance(each, ast.Attribute))
            is_read |= any(
                each.lineno < point or not all(lines.encloses(b, each) for b in own_branches) for each in readers
            )
        else:
            is_read = first.file != anchor.file or not all(_is_in(each, anchor.body.body) for each in readers)
        if not is_read and set(lines.block_of(unit, first.body)) - {unit, *moved}:
            moved.append(unit)
    return moved


def _header_of(unit: ast.stmt, forward: Forward) -> str:
    """Its `with` line, such as that of autocast, unless the anchor is under that too."""
    first = forward.statements[0]
    anchor = forward.anchor
    blocks = (each for each in ast.walk(first.body) if isinstance(each, ast.With) and lines.encloses(each, unit))
    own = [each for each in blocks if each not in anchor.around]
    return linecache.getline(first.file, own[-1].lineno).strip() if own else ""


def _self_renamed(units: list[ast.stmt], forward: Forward) -> list[Edit]:
    """Outside the class, the object goes by the name through which the anchor reads its attribute."""
    written = set().union(*map(_written, units))
    owners = [
        each.value
        for each in loads_in(forward.anchor.node)
        if isinstance(each, ast.Attribute) and key_of(each) in written
    ]
    mentions = (each for unit in units for each in loads_in(unit) if key_of(each) == "self")
    return [lines.replaced(forward.statements[0].file, each, ast.unparse(owners[0])) for each in mentions if owners]


def _unknown_names(units: list[ast.stmt], anchor: Statement) -> set[str]:
    top = syntax_of(anchor.file).body
    definitions = [each for each in top if isinstance(each, (ast.FunctionDef, ast.ClassDef))]
    known = {*vars(builtins), *(each.name for each in definitions)}
    own = [anchor.body] if isinstance(anchor.body, ast.FunctionDef) else []
    for node in (node for tree in (*own, *units, *set(top) - set(definitions)) for node in ast.walk(tree)):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                known.add(name)
            case ast.alias(name, alias):
                known.add(alias or name.partition(".")[0])
    return {each.id for unit in units for each in loads_in(unit) if isinstance(each, ast.Name)} - known


def _sets_an_entry(statement: ast.stmt) -> bool:
    return any(isinstance(getattr(target, "slice", None), ast.Constant) for target in targets_of(statement))


def _read(statement: ast.AST) -> set[str]:
    return set(map(key_of, loads_in(statement)))


def _written(statement: ast.AST) -> set[str]:
    return {key_of(target) for node in ast.walk(statement) for target in targets_of(node)}


def _is_in(node: Any, statements: Sequence[ast.stmt]) -> bool:
    return any(lines.encloses(statement, node) for statement in statements)


def _line_of(node: Any) -> int:
    return int(node.lineno)
