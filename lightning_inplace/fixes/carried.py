"""Edits for a value that carries its graph from one batch into the next: it is detached, emptied or set back."""

import ast
import inspect
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby

from torch import Tensor

from lightning_inplace.diagnosis.live_names import Holder
from lightning_inplace.diagnosis.stale_path import StalePath
from lightning_inplace.fixes import lines
from lightning_inplace.fixes.edits import Candidate, Edit
from lightning_inplace.fixes.recompute import end_of_update
from lightning_inplace.source.statements import Statement, containers_in, key_of, targets_of, uses_of
from lightning_inplace.source.syntax import assignments_in, syntax_of

_RESETS = re.compile("reset|clear|init_hidden|init_state|zero_state")
_MOST_HOLDERS = 8
_FORGETS = "the values of earlier batches are no longer used"


def carried_candidates(path: StalePath) -> Iterator[Candidate]:
    """For each running function that can reach the holders, innermost first."""
    for number, (statement, group) in enumerate(groupby(path.holders, key=lambda holder: holder.statement)):
        holders = list(group)[:_MOST_HOLDERS]
        if number and (holders[0].owner is not None or isinstance(holders[0].value, (list, deque))):
            break  # it is the same object, by a longer way
        names = ", ".join(f"`{holder.spelling}`" for holder in holders[:3])
        is_driven = statement == path.driven_statement()
        when = "at the start of each step" if is_driven else "after each step"
        keeps = "Their values go on" if len(holders) > 1 else "Its values go on"
        cut = f"{keeps} into the next batch as constants, and no gradient flows back into earlier batches."
        detaching = [
            Candidate(f"detach what goes into {names}", tuple(_detached_at_store(path, holders)), meaning=cut),
            Candidate(
                f"detach {names} {when}", _added(statement, holders, is_driven, _detaching(holders)), meaning=cut
            ),
        ]
        is_list = isinstance(holders[0].value, (list, deque)) and holders[0].key in _grown_keys(path)
        lists = _lists_in_step(path, holders) if is_list else []
        summary = f"empty {', '.join(f'`{each}`' for each in lists)} {when}" if is_list else f"reset {names} {when}"
        texts = [f"{each}.clear()" for each in lists] if is_list else _resetting(holders)
        meaning = f"Each update starts anew, and {_FORGETS}."
        reset = Candidate(summary, _added(statement, holders, is_driven, texts), meaning=meaning, doubt=_FORGETS)
        if getattr(holders[0].value, "maxlen", None):  # a bounded buffer is meant to last
            yield from detaching
            continue
        is_sum = all(made in path.graph.sum_of_terms() for _, made in path.cut.edges)
        yield from [reset, *detaching] if is_list or is_sum else [*detaching, reset]
        constant = "It is a constant in every loss, that of its own batch too."
        yield Candidate(f"detach each new value of {names}", tuple(_detached_average(path, holders)), meaning=constant)


def cache_reset(path: StalePath) -> Iterator[tuple[str, list[Edit]]]:
    """The summary and the edits that empty an attribute which is computed only when it is missing.

    That is needed before each step, since validation may leave a value with no graph. It is needed after each as well,
    or validation would read a value from the old weights.
    """
    for holder in (each for each in path.holders[:1] if each.owner is not None):
        statement = holder.statement
        empty = next((ast.unparse(value) for _, value in _assignments_of(holder)), "")
        texts = [f"{holder.spelling} = {empty}"]
        after = _added(statement, [holder], is_driven=False, texts=texts)
        if empty in ("None", "{}") and after and statement != path.driven_statement():
            before = lines.inserted_before(statement.file, _first_of([*statement.loops, statement.body][0]), texts)
            yield f"reset `{holder.spelling}` before and after each step", [before, *after]


def _first_of(block: ast.For | ast.While | ast.FunctionDef | ast.Module) -> ast.stmt:
    """Its first statement, but for a docstring."""
    has_docstring = isinstance(block, (ast.FunctionDef, ast.Module)) and ast.get_docstring(block) is not None
    return block.body[has_docstring]


def _added(statement: Statement, holders: list[Holder], is_driven: bool, texts: Sequence[str]) -> tuple[Edit, ...]:
    """No line of the user's follows a framework's step, so there the edit opens the next one."""
    if not texts or isinstance(statement.node, ast.Return):
        return ()
    if is_driven:
        return (lines.inserted_before(statement.file, _first_of(statement.body), texts),)
    last = end_of_update(statement, holders[0].key).node
    return (lines.inserted_after(statement.file, last, texts),) if lines.has_own_lines(statement.file, last) else ()


def _detaching(holders: list[Holder]) -> list[str]:
    texts = []
    for holder in holders:
        before, after = lines.around_to_detach(holder.value)
        text = f"{holder.spelling} = {before}{holder.spelling}{after}"
        # A state often starts as None or 0, and some batches may leave it so.
        values = [value for target, value in _assignments_of(holder) if isinstance(value, ast.Constant)]
        if values and (holder.owner is not None or holder.statement.function != "<module>"):
            is_none = all(each.value is None for each in values)
            test = f"{holder.spelling} is not None" if is_none else f'hasattr({holder.spelling}, "detach")'
            text = lines.under(holder.statement.file, f"if {test}:", [text])
        texts.append(text)
    return texts


def _detached_at_store(path: StalePath, holders: list[Holder]) -> Iterator[Edit]:
    """Only where one function first reads the holder and then stores into it, so this batch keeps its gradient."""
    places = path.graph.places_of(user for user, _ in path.cut.edges)
    for statement in path.statements.of(places[0]) if places else []:
        for store in (each for each in ast.walk(statement.body) if isinstance(each, (ast.Assign, ast.Expr))):
            keys = {key_of(target) for target in targets_of(store)} & {holder.key for holder in holders}
            mentions = [
                each for each in ast.walk(statement.body) if isinstance(each, ast.expr) and key_of(each) in keys
            ]
            if not keys or store.lineno <= statement.span[1] or any(each.lineno > store.lineno for each in mentions):
                continue
            value = (
                store.value.args[-1]
                if isinstance(store, ast.Expr) and isinstance(store.value, ast.Call)
                else store.value
            )
            items = value.elts if isinstance(value, (ast.List, ast.Tuple)) else [value]
            for item in (each for each in items if isinstance(each, ast.Name)):
                yield from lines.detached(statement.file, item, path.live.value_in(item, statement))


def _detached_average(path: StalePath, holders: list[Holder]) -> Iterator[Edit]:
    """For a running average, `mean = 0.9 * mean + 0.1 * value`, that the same batch goes on to use."""
    keys = {holder.key for holder in holders}
    places = path.graph.places_of(path.tainted - path.old)
    for statement in dict.fromkeys(each for place in places for each in path.statements.of(place)[-1:]):
        match statement.node:
            case ast.Assign(
                [target], ast.BinOp(ast.BinOp(op=ast.Mult()), ast.Add(), ast.BinOp(op=ast.Mult())) as blend
            ):
                if key_of(target) in keys and uses_of({key_of(target)}, blend):
                    yield from lines.detached(statement.file, blend)


def _grown_keys(path: StalePath) -> set[str]:
    places = {place.key: place for place in path.graph.places_of(path.tainted)}.values()
    files = {statement.file for statement in path.statements.of_all(places)}
    return {key for file in files for key in containers_in(syntax_of(file))}


def _lists_in_step(path: StalePath, holders: list[Holder]) -> list[str]:
    """Lists that grow in step with it must stay as long as it: rewards beside log-probabilities, or a twin object's."""
    grown = _grown_keys(path)
    emptied: dict[int, str] = {}
    for holder in (each for each in holders if isinstance(each.value, (list, deque))):
        emptied.setdefault(id(holder.value), holder.spelling)
        for other in path.live.reachable_from(holder.statement):
            is_related = other.owner is holder.owner or other.key == holder.key
            is_alike = isinstance(other.value, (list, deque)) and len(other.value) == len(holder.value)
            if is_related and is_alike and other.key in grown:
                emptied.setdefault(id(other.value), other.spelling)
    return list(emptied.values())


def _resetting(holders: list[Holder]) -> list[str]:
    """By the owner's own method, or else by the assignment that first set the holder. Empty unless each has one."""
    texts = [_reset_call(holder) or _first_assignment(holder) for holder in holders]
    return list(dict.fromkeys(texts)) if all(texts) else []


def _reset_call(holder: Holder) -> str:
    for name, method in inspect.getmembers(type(holder.owner), inspect.isfunction):
        code = method.__code__
        needs_arguments = code.co_argcount - len(method.__defaults__ or ()) > 1
        if _RESETS.search(name) and holder.key[1:] in code.co_names and not needs_arguments:
            return f"{holder.spelling.removesuffix(holder.key)}.{name}()"
    return ""


def _first_assignment(holder: Holder) -> str:
    for _, value in _assignments_of(holder):
        names = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
        is_running = any(
            isinstance(holder.siblings.get(name), Tensor) and holder.siblings[name].grad_fn for name in names
        )
        if holder.owner is None and value.lineno < holder.statement.span[0] and not is_running:
            return f"{holder.spelling} = {ast.unparse(value)}"
        if holder.owner is not None and names <= {"torch"}:
            return f"{holder.spelling} = {ast.unparse(value)}"
    return ""


def _assignments_of(holder: Holder) -> list[tuple[ast.expr, ast.expr]]:
    code = getattr(type(holder.owner).__init__, "__code__", None)
    tree = holder.statement.body if holder.owner is None or code is None else syntax_of(code.co_filename)
    pairs = (pair for pair in assignments_in(tree) if key_of(pair[0]) == holder.key)
    return sorted(pairs, key=lambda pair: pair[1].lineno)
