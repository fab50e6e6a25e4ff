"""Spells a detach or a second forward pass as an edit of the user's lines, or in plain words where no edit is safe."""

import ast
import re

from torch import Tensor

from lightning_inplace.diagnosis.handover import Handover, Use
from lightning_inplace.source.statements import Statement, holders_of, key_of, uses_of
from lightning_inplace.source.syntax import assignments_in, syntax_of
from lightning_inplace.text import location
from lightning_inplace.tracking.places import Place

_MOST_LINES = 6
_DRAWS = re.compile(r"\b(rand\w*|r?sample|next)\(")
_WHERE_IT_IS_USED = "call `.detach()` on it where that loss uses it"


def detach_in_earlier_loss(handover: Handover) -> str:
    """The edit is in the statements that read the stale value before it was freed, and are no part of this loss."""
    tainted = handover.graph.places_of(handover.tainted)
    freed_at = min((place.serial for place in handover.staleness.spoilers), default=0)
    own = {
        each for place in handover.graph.places_of(handover.graph.children) for each in handover.statements.of(place)
    }
    made = [place for place in tainted if place.serial < freed_at]
    keys = holders_of(handover.lines_of(made))
    scopes = {line.scope for line in handover.lines_of(made)}
    edits = []
    for statement in handover.run_between(made[0].serial, freed_at) if made else []:
        if statement not in own and statement.scope in scopes and (used := uses_of(keys, statement.node)):
            are_tensors = all(isinstance(handover.live.value_of(each, ""), Tensor) for each in used)
            if not are_tensors or not isinstance(statement.node, (ast.Assign, ast.AugAssign, ast.Expr)):
                return _WHERE_IT_IS_USED
            edited = statement.with_replaced({each: f"{ast.unparse(each)}.detach()" for each in used})
            edits.append(f"{location(statement.frame())} becomes `{edited}`")
    return ", and ".join(edits) or _WHERE_IT_IS_USED


def detach_edit(handover: Handover) -> str:
    by_statement: dict[Statement, list[Use]] = {}
    for use in handover.uses:
        by_statement.setdefault(use.statement, []).append(use)
    edits = [_detach_in(handover, statement, uses) for statement, uses in by_statement.items()]
    if not handover.are_uses_complete or None in edits:
        if not handover.cut.is_from_earlier_batch:
            return _WHERE_IT_IS_USED
        return "once, at the start of each batch, replace each tensor that it holds by that tensor's `.detach()`"
    return ", and ".join(dict.fromkeys(filter(None, edits)))


def _detach_in(handover: Handover, statement: Statement, uses: list[Use]) -> str | None:
    """None if no one line can take the edit."""
    values = (handover.live.value_of(each, use.place.module) for use in uses for each in use.expressions)
    if not all(map(_is_plain, values)):
        return None
    expressions = {each: _detached(handover, each, use) for use in uses for each in use.expressions}
    is_simple = isinstance(statement.node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return))
    anchor = statement.node
    if handover.cut.is_from_earlier_batch and any(_is_carried_on(handover, each) for each in uses):
        # Within one batch the value must go on carrying its graph, so the cut may run only once in each.
        callers = handover.statements.of(uses[0].place)
        outer = callers[: callers.index(statement)]
        if any(_inner_loops(handover, each) for each in outer) or _is_reached_twice(handover, statement, uses[0].place):
            return None
        anchor = (_inner_loops(handover, statement) or [anchor])[-1]
    if anchor is not statement.node or any(
        isinstance(each.ctx, ast.Store) for each in expressions if hasattr(each, "ctx")
    ):
        if not all(isinstance(each, (ast.Name, ast.Attribute)) for each in expressions):
            return None
        added = ", ".join(dict.fromkeys(f"`{ast.unparse(each)} = {text}`" for each, text in expressions.items()))
        return f"before {location(statement.frame(anchor))}, add {added}"
    return f"{location(statement.frame())} becomes `{statement.with_replaced(expressions)}`" if is_simple else None


def _is_carried_on(handover: Handover, use: Use) -> bool:
    """Whether this batch has computed the value anew, as it does a recurrent state."""
    recent = (place for place in handover.graph.index.places if place.serial > handover.batch_start)
    return use.source is None or any(use.source in handover.statements.of(place) for place in recent)


def _inner_loops(handover: Handover, statement: Statement) -> list[ast.stmt]:
    """The loops around a statement, apart from the training loop, which is around the backward pass too."""
    training_loops = [loop for failed in handover.failed for loop in failed.loops]
    comprehensions = any(isinstance(each, (ast.ListComp, ast.GeneratorExp)) for each in statement.around)
    return [statement.node] * comprehensions + [loop for loop in statement.loops if loop not in training_loops]


def _is_reached_twice(handover: Handover, statement: Statement, place: Place) -> bool:
    recent = (
        each for each in handover.graph.index.places if each.serial > handover.batch_start and each.key == place.key
    )
    chains = (handover.statements.of(each) for each in recent)
    return len({tuple(chain[: chain.index(statement)]) for chain in chains if statement in chain}) > 1


def _detached(handover: Handover, expression: ast.expr, use: Use) -> str:
    text, value = ast.unparse(expression), handover.live.value_of(expression, use.place.module)
    if isinstance(value, list):
        detached = f"[each.detach() for each in {text}]"
    elif isinstance(value, tuple) or (value is None and use.place.op.startswith("lstm") and len(use.expressions) == 1):
        detached = f"tuple(each.detach() for each in {text})"
    else:
        detached = ast.unparse(ast.Call(ast.Attribute(expression, "detach"), [], []))
    # A carried state often starts as None or 0.
    assigned = [
        value for target, value in assignments_in(syntax_of(use.statement.file)) if key_of(target) == key_of(expression)
    ]
    starts = [value.value for value in assigned if isinstance(value, ast.Constant)] if key_of(expression) else []
    if not starts:
        return detached
    return (
        f"None if {text} is None else {detached}"
        if starts == [None] * len(starts)
        else f"{detached} if hasattr({text}, 'detach') else {text}"
    )


def recompute_edit(handover: Handover) -> str:
    spoilers = handover.staleness.spoilers
    is_earlier = handover.cut.is_from_earlier_batch
    last_spoiler = max(spoilers, key=lambda place: place.serial, default=None)
    until = handover.batch_start if is_earlier or last_spoiler is None else last_spoiler.serial
    lines = handover.lines_of([place for place in handover.graph.places_of(handover.tainted) if place.serial <= until])
    side, anchor = "before", None
    if is_earlier:
        anchor = handover.uses[0].statement if handover.uses else None
    elif handover.staleness.is_freed:
        # A step may follow the backward pass that freed it, so the lines go as late as they can.
        later = [place for place in handover.graph.places_of(handover.tainted) if place.serial > until]
        anchor = handover.line_of(later[0]) if later else handover.failed_line()
    elif last_spoiler is not None:
        side, anchor = "after", handover.outside_failure(last_spoiler)
    is_plain = (
        all(isinstance(line.node, (ast.Assign, ast.AnnAssign)) for line in lines) and 0 < len(lines) <= _MOST_LINES
    )
    if anchor and is_plain and all(_can_repeat(line, anchor) for line in lines):
        repeated = ", ".join(f"`{ast.unparse(line.node)}`" for line in lines)
        caution = ". That draws new data, so keep the first draw in a variable" if _DRAWS.search(repeated) else ""
        return f"{side} {location(anchor.frame())}, add {repeated}{caution}"
    start = f"run the forward pass from {location(lines[0].frame())}" if lines else "run its forward pass"
    return f"{start} in each batch" if is_earlier or not anchor else f"{start} again {side} {location(anchor.frame())}"


def _is_plain(value: object) -> bool:
    """Whether we can spell how to detach it. What is not known is taken for a tensor."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return value is None or all(isinstance(each, Tensor) for each in items)


def _can_repeat(line: Statement, anchor: Statement) -> bool:
    """Only in its own function, outside any loop of its own, and if it reads no name that it sets."""
    in_functions = isinstance(line.scope, ast.FunctionDef) or isinstance(anchor.scope, ast.FunctionDef)
    is_in_reach = line.scope is anchor.scope or (not in_functions and line.file == anchor.file)
    reads_itself = uses_of({key_of(target) for target in line.targets()}, line.node)
    return is_in_reach and not reads_itself and all(loop in anchor.loops for loop in line.loops)
