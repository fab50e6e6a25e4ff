"""Finds each `retain_graph=True` that runs, and whether a later backward pass goes through the graph it keeps."""

import ast
from dataclasses import dataclass
from traceback import walk_stack
from types import FrameType

from lightning_inplace.diagnosis.cuts import LossGraph
from lightning_inplace.fixes import lines
from lightning_inplace.fixes.edits import Edit
from lightning_inplace.origins import is_users
from lightning_inplace.source.statements import Statement, key_of, statement_at
from lightning_inplace.tracking.places import Instruction

_KEPT_BY = "lightning_inplace.kept_by"


@dataclass(frozen=True)
class Retention:
    """`removal` takes the keyword out of the call on that line."""

    file: str
    line: int
    removal: Edit
    is_needed: bool


class RetainedGraphs:
    """Hears of each backward pass."""

    def __init__(self) -> None:
        self._calls: dict[Instruction, tuple[Statement | None, Edit | None]] = {}
        self._needed: set[Edit] = set()

    def note(self, graph: LossGraph, frame: FrameType) -> None:
        stack = [(each.f_code, each.f_lasti) for each, _ in walk_stack(frame) if is_users(each.f_code.co_filename)]
        for instruction in (each for each in stack if each not in self._calls):
            statement = statement_at(instruction)
            self._calls[instruction] = statement, _removal_at(statement) if statement else None
        removals = [removal for each in stack if (removal := self._calls[each][1])]
        if any(removal for _, removal in self._calls.values()):
            for node in graph.children.keys() - graph.weights.keys():
                self._needed.update(node.metadata.get(_KEPT_BY, ()))
                node.metadata[_KEPT_BY] = removals

    def retentions(self) -> list[Retention]:
        """One counts as needed if its function has another backward pass that has not run."""
        ran = {(statement.file, statement.span[0]) for statement, _ in self._calls.values() if statement}
        found = []
        for statement, removal in self._calls.values():
            if statement is not None and removal is not None:
                simple = (each for each in ast.walk(statement.body) if isinstance(each, (ast.Assign, ast.Expr)))
                passes = {(statement.file, each.lineno) for each in simple if _runs_backward(each)}
                is_needed = removal in self._needed or not passes <= ran
                found.append(Retention(statement.file, statement.span[0], removal, is_needed))
        return found


def _removal_at(statement: Statement) -> Edit | None:
    call = statement.around[0]
    for keyword in call.keywords if isinstance(call, ast.Call) else ():
        if keyword.arg == "retain_graph" and ast.unparse(keyword.value) == "True":
            assert isinstance(call, ast.Call)
            return lines.without_keyword(statement.file, call, keyword)
    return None


def _runs_backward(statement: ast.stmt) -> bool:
    names = (key_of(each.func) for each in ast.walk(statement) if isinstance(each, ast.Call))
    return any(name.endswith("backward") or name.lstrip(".") == "grad" for name in names)
