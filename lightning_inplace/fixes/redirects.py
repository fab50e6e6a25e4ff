"""Candidates that turn a write away from its tensor: out of place, by its flag, or onto a clone. None is proved."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Candidate, Edit
from lightning_inplace.fixes.overwrites import OUT_OF_PLACE, SET_FLAG, TO_A_COPY
from lightning_inplace.fixes.switches import inplace_argument, likely_flags
from lightning_inplace.report import Frame
from lightning_inplace.source.aliases import Sighting
from lightning_inplace.source.operators import target_of
from lightning_inplace.source.other_types import dtype_may_vary, other_types
from lightning_inplace.source.program import Node, Program
from lightning_inplace.source.readers import Reader, later_reads, path_of, readers_of, scope_of
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.text import location
from lightning_inplace.tracking.records import Write

_MOST_FLAGS = 3
_UNSEEN = "it is not known what else holds the tensor"


class _Form(NamedTuple):
    """One way to spell it. `rebound` is what gets the result, if the line did not use it before."""

    summary: str
    edits: list[Edit]
    rebound: ast.expr | None = None
    doubt: str = ""


class Redirects:
    """Each candidate names the line, if any, that would then miss the write."""

    def __init__(self, program: Program, sightings: list[Sighting], is_data: bool) -> None:
        self._program = program
        self._sightings = sightings
        self._is_data = is_data

    def of(self, write: Write) -> list[Candidate]:
        found = []
        with suppress(Unprovable):
            for edits, modules in islice(likely_flags(self._program, write), _MOST_FLAGS * write.by_module_flag):
                found.append(self.of_flags(SET_FLAG, edits, modules, write))
        sightings = self.sightings_of(write)
        with suppress(Unprovable):
            node = self._program.node_of(write.place)
            for form in self._forms(node, write, sightings) if node and not write.place.in_stock_module else ():
                if not self._is_dead(node, form.rebound):
                    found.append(self._judged(form, write, sightings))
        return found

    def of_flags(self, summary: str, edits: list[Edit], modules: set[str], write: Write) -> Candidate:
        """For edits that switch the flags of all these modules."""
        sightings = [each for each in self._sightings if each.place.module in modules]
        return self._judged(_Form(summary, edits), write, sightings)

    def sightings_of(self, write: Write) -> list[Sighting]:
        """Of every execution of its line, since an edit changes them all."""
        return [each for each in self._sightings if each.place.key[:2] == write.place.key[:2]]

    def _forms(self, node: Node, write: Write, sightings: list[Sighting]) -> Iterator[_Form]:
        program, target = self._program, target_of(node, write.place.op)
        statement = program.statement_of(node)
        holder = self._holder(target, sightings)
        runs = program.runs_at(node)
        # Under no_grad, the result would have no graph.
        if write.is_under_grad or not write.to_activation:
            may_widen = not all(run.traits.keeps_dtype for run in runs)
            if isinstance(node, ast.AugAssign) and holder is target:
                cast = may_widen or dtype_may_vary(node.value, program)
                yield _Form(OUT_OF_PLACE, spelling.expand(program, node, cast), target)
            elif isinstance(node, ast.Call) and (form := self._call(node, write, target, holder, may_widen)):
                yield form
        if isinstance(node, ast.Call) and target and not self._is_dropped(node) and not write.by_out:
            yield _Form(TO_A_COPY, spelling.clone(program, target))
        elif holder is not None and isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr)):
            blocks = [each for each in program.ancestors(statement) if _is_no_grad(each)]
            name = spelling.text_of(program, holder)
            edits = spelling.insert_before(program, [statement, *blocks][-1], f"{name} = {name}.clone()")  # type: ignore[arg-type]
            yield _Form(TO_A_COPY, edits, holder, "it may not be a tensor" * (object in other_types(holder, program)))

    def _call(
        self, call: ast.Call, write: Write, target: ast.expr | None, holder: ast.expr | None, may_widen: bool
    ) -> _Form | None:
        program, op = self._program, write.place.op
        callee = getattr(call.func, "attr", "")
        out = next((each for each in call.keywords if each.arg == "out"), None)
        summary = OUT_OF_PLACE
        if write.by_argument and (flag := inplace_argument(call, getattr(functional, op, None))):
            summary, edits = SET_FLAG, spelling.replace(program, flag, "False")
        elif out is not None and call.args:
            edits = spelling.drop_keyword(program, call, out)
        elif callee == op and hasattr(Tensor, op[:-1]) and op.endswith("_"):
            edits = spelling.rename(program, call, op[:-1])
            if may_widen or any(dtype_may_vary(each, program) for each in call.args):
                return None
        else:
            return None
        if not self._is_dropped(call):
            return _Form(summary, edits)
        if target is None or holder is not target:
            return None
        binding = spelling.wrap(program, program.statement_of(call), f"{spelling.text_of(program, target)} = ", "")
        return _Form(summary, edits + binding, target)

    def _is_dropped(self, call: ast.AST) -> bool:
        """True if nothing takes the result, be it at the end of a chain such as `w.mul_(2).tanh_()`."""
        user = self._program.parents[call]
        if isinstance(user, ast.Attribute) and user.attr.endswith("_"):
            return self._is_dropped(self._program.parents[user])
        return isinstance(user, ast.Expr)

    def _holder(self, target: ast.expr | None, sightings: list[Sighting]) -> ast.expr | None:
        """The variable, attribute or item that holds the tensor: `rows` for `rows[0]`, unless `rows` is a list."""
        paths = {alias.path for each in sightings for alias in each.aliases}
        paths |= {("", *path[1:]) for path in paths if path[0] == "self"}  # a module may go by another name
        while isinstance(target, (ast.Name, ast.Attribute, ast.Subscript)):
            path = path_of(target)
            if isinstance(target, ast.Name) or path in paths or ("", *path[1:]) in paths:
                return None if any(isinstance(each, ast.Call) for each in ast.walk(target)) else target
            target = target.value
        return None

    def _is_dead(self, node: Node | None, rebound: ast.expr | None) -> bool:
        """True if the write is all that the line is for, as when it fills an output or updates a caller's tensor."""
        if node is None or not isinstance(rebound, ast.Name):
            return False
        statement = self._program.statement_of(node)
        reads = later_reads(self._program, node if isinstance(statement, ast.Expr) else statement, rebound.id)
        is_bound_here = isinstance(statement, ast.Assign) and any(
            ast.unparse(each) == rebound.id for each in statement.targets
        )
        return not is_bound_here and all(self._program.statement_of(each) is statement for each in reads)

    def _judged(self, form: _Form, write: Write, sightings: list[Sighting]) -> Candidate:
        candidate = Candidate(form.summary, tuple(form.edits), doubt=form.doubt)
        where = location(Frame(write.place.innermost[0].co_filename, write.place.line))
        try:
            readers = [each for sighting in sightings for each in self._readers(sighting, form.rebound, write)]
        except Unprovable:
            sightings = []
        if not sightings:
            return replace(candidate, doubt=_UNSEEN, meaning=f"Only the code that uses the result of {where} sees it.")
        if not readers:
            return candidate
        file, line, name = readers[0]
        reading = f"{location(Frame(file, line))} reads `{name}`"
        meaning = f"{reading} as it was before the write at {where}."
        return replace(candidate, meaning=meaning, doubt=f"{reading}, which the write changes", is_other_reading=True)

    def _readers(self, sighting: Sighting, rebound: ast.expr | None, write: Write) -> list[Reader]:
        program = self._program
        if sighting.is_expanded:  # no write can have been meant to reach the original
            return []
        readers = readers_of(program, sighting, rebound, self._is_data)
        if (
            write.to_leaf and rebound is not None
        ):  # the result has no `.grad`, and is not what the next round starts from
            name, file = ast.unparse(rebound), program.file_of(rebound)
            for each in ast.walk(scope_of(program, rebound)):
                is_gradient = isinstance(each, (ast.Attribute, ast.Call)) and _asks_for_gradient(each, name)
                readers += [Reader(file.path, each.lineno, name)] if is_gradient else []  # type: ignore[attr-defined]
        return readers


def _asks_for_gradient(node: ast.Attribute | ast.Call, name: str) -> bool:
    if isinstance(node, ast.Attribute):
        return ast.unparse(node) == f"{name}.grad"
    arguments = (each for each in ast.walk(node) if isinstance(each, (ast.Name, ast.Attribute)))
    return ast.unparse(node.func).endswith("grad") and name in map(ast.unparse, arguments)


def _is_no_grad(node: ast.AST) -> bool:
    return isinstance(node, ast.With) and any("no_grad" in ast.unparse(each) for each in node.items)
