"""Edits that keep a saved tensor out of the way of a write: the write goes out of place, or one side gets a clone.

All are proved, and reach `fix.diff` with no trial. Those that only `solve` may try are ordered in `ranking.py`.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import NoneType

from torch.nn import functional

from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Candidate, Edit
from lightning_inplace.fixes.switches import inplace_argument
from lightning_inplace.source.operators import ARITHMETIC, OTHERS, VIEWS
from lightning_inplace.source.other_types import dtype_may_vary, other_types
from lightning_inplace.source.ownership import Ownership
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.syntax import nodes_around
from lightning_inplace.source.trace import Execution, storages_in
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Storage, Write

OUT_OF_PLACE = "write out of place"
SET_FLAG = "set inplace=False"
TO_A_COPY = "write to a copy"
KEEP_A_COPY = "let backward keep a copy"


@dataclass(eq=False)
class Hazard:
    """A tensor that was overwritten before backward read it: where and by what it was saved, and the writes."""

    place: Place
    storage: Storage
    run: Execution | None
    writes: list[Write]

    @property
    def likeness(self) -> tuple[object, ...]:
        """Equal for the hazards that would get the same edits, such as those of each round of a loop."""
        run = self.run
        values = storages_in([run.result, *run.args, *run.kwargs.values()]) if run else []
        roles = tuple(each is self.storage for each in values)
        return self.place.key, roles, tuple(write.place.key for write in self.writes)

    @property
    def covering_module(self) -> str | None:
        """The innermost module whose `forward` does the saving. A module's hooks run outside its own."""
        place = self.place
        call = self.place.call
        instructions = place.instructions
        while all(code.co_name != "forward" for code, _ in instructions):
            if call.parent is None:
                return None
            instructions = call.instructions
            call = call.parent
        return call.module.name if call.module.cls and call.path else None


class Overwrites:
    """Chooses the cheapest edit for a hazard that is sure to keep every forward value."""

    def __init__(self, program: Program, ownership: Ownership) -> None:
        self.program = program
        self._ownership = ownership

    def proved_for(self, hazard: Hazard) -> Candidate:
        ways = [self._out_of_place, self._clone_result, self._clone_operands, self._clone_before_write]
        if len({write.place.key for write in hazard.writes}) > 1:
            # A branch could skip the first write and run the others. An edit at the save holds against them all.
            ways = [self._clone_result, self._clone_operands, self._out_of_place, self._clone_before_write]
        obstacle = Unprovable("no edit is sure to keep the forward values")
        for way in ways:
            try:
                if candidate := way(hazard):
                    return candidate
            except Unprovable as reason:
                obstacle = reason
        raise obstacle

    def away_from(self, storage: Storage, write: Write) -> Candidate | None:
        """Makes the write leave the storage alone. None if other code might then miss it."""
        hazard = Hazard(write.place, storage, None, [write])
        return self._out_of_place(hazard) or self._clone_before_write(hazard, is_saved=False)

    def _out_of_place(self, hazard: Hazard) -> Candidate | None:
        program = self.program
        ownership = self._ownership
        write = hazard.writes[0]
        node = program.node_of(write.place)
        runs = program.runs_at(node)
        traits = [run.traits for run in runs]
        if not (runs and all(each.copy_keeps_graph and each.keeps_dtype for each in traits)):
            return None
        plain = all(each.is_plain for each in traits)
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            same = isinstance(node.op, (ast.Add, ast.Sub, ast.Mult, ast.Div)) or (
                plain and isinstance(node.op, ast.Pow)
            )
            if not (same and ownership.is_sole(node.target.id, node)):
                return None
            return proved(OUT_OF_PLACE, spelling.expand(program, node, dtype_may_vary(node.value, program)))
        if not isinstance(node, ast.Call):
            return None
        op = write.place.op
        statement = program.parents[node]
        if hasattr(functional, op) and (flag := inplace_argument(node, getattr(functional, op))):
            is_private = node.args and ownership.is_private(node.args[0])
            return proved(SET_FLAG, spelling.replace(program, flag, "False")) if is_private else None
        # A view leaves the memory open to the writes after it.
        same = (
            op in ARITHMETIC
            or (op in OTHERS and plain)
            or (op in VIEWS and len(hazard.writes) == 1 and hazard.storage.last_write is write)
        )
        if not (same and isinstance(node.func, ast.Attribute) and node.func.value in program.operands(node, runs[0])):
            return None
        if op in ARITHMETIC and any(dtype_may_vary(argument, program) for argument in node.args):
            return None
        target = node.func.value
        edits = spelling.rename(program, node, op.removesuffix("_"))
        if isinstance(statement, ast.Expr) and isinstance(target, ast.Name):
            edits += spelling.wrap(program, statement, f"{target.id} = ", "")
            return proved(OUT_OF_PLACE, edits) if ownership.is_sole(target.id, statement) else None
        is_used = not isinstance(statement, ast.Expr)
        return proved(OUT_OF_PLACE, edits) if is_used and ownership.is_private(target) else None

    def _clone_result(self, hazard: Hazard) -> Candidate | None:
        node = self._saver(hazard)
        run = hazard.run
        if node is None or run is None or run.last_serial is None or run.result is not hazard.storage:
            return None
        is_safe = hazard.writes[0].place.serial > run.last_serial and self._ownership.is_private(node)
        return proved(KEEP_A_COPY, spelling.clone(self.program, node)) if is_safe else None

    def _clone_operands(self, hazard: Hazard) -> Candidate | None:
        program = self.program
        node = self._saver(hazard)
        if node is None or hazard.run is None or self._may_be_recomputed(hazard):
            return None
        operands = program.carriers(node, hazard.run, hazard.storage) or []
        given = set()
        for run in program.runs_at(node):
            storages = [program.operands(node, run).get(operand) for operand in operands]
            origins = {program.origin(storage) for storage in storages if storage is not None}
            returned = {program.origin(storage) for storage in storages_in(run.result)}
            is_only_read = all(self._ownership.is_only_read_by(run, node, operand) for operand in operands)
            if None in storages or origins & returned or (origins & run.exposed and not is_only_read):
                return None
            given |= origins
        # This also finds a write by a later operand, as in `x * relu_(x)`, which the clone would come too early for.
        for trace in program.traces:
            writes = (
                each for storage, all_ in trace.writes.items() if program.origin(storage) in given for each in all_
            )
            if any(program.happens_within(write.place, node) for write in writes):
                return None
        edits = [edit for operand in operands for edit in clone_operand(program, operand, node)]
        return proved(KEEP_A_COPY, edits) if edits else None

    def _may_be_recomputed(self, hazard: Hazard) -> bool:
        """True if the writing function can checkpoint the saving code, where a clone would be made again too late."""
        write = hazard.writes[0].place
        if write.innermost[0] is hazard.place.innermost[0]:
            return False
        function = next((node for node in nodes_around(write.innermost) if isinstance(node, ast.FunctionDef)), None)
        calls = (node for node in ast.walk(function) if isinstance(node, ast.Call)) if function else ()
        return any(ast.unparse(call.func).endswith(("checkpoint", "checkpoint_sequential")) for call in calls)

    def _clone_before_write(self, hazard: Hazard, is_saved: bool = True) -> Candidate | None:
        program = self.program
        node = program.node_of(hazard.writes[0].place)
        writers = [run for run in program.runs_at(node) if run.place.op != "__getitem__"]
        if node is None or not writers or not all(run.traits.copy_keeps_graph for run in writers):
            return None
        statement = program.statement_of(node)
        target = getattr(node, "target", getattr(node, "func", node))
        while isinstance(target, (ast.Subscript, ast.Attribute)):
            target = target.value
        if not isinstance(target, ast.Name) or (is_saved and program.happens_within(hazard.place, statement)):
            return None
        simple = isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr))
        if not (simple and self._ownership.is_sole(target.id, statement)):
            return None
        return proved(TO_A_COPY, spelling.insert_before(program, statement, f"{target.id} = {target.id}.clone()"))

    def _saver(self, hazard: Hazard) -> ast.expr | None:
        run = hazard.run
        node = self.program.node_of(run.place if run else hazard.place)
        if run is None or run not in self.program.runs_at(node):
            return None
        # The patch also copies what the line's other branch saves.
        if node is not None and any(isinstance(each, ast.IfExp) for each in self.program.ancestors(node)):
            return None
        # A compiler drops a clone that its own graph has no use for.
        if run.place.compiled and not all(write.place.compiled for write in hazard.writes):
            return None
        return node if isinstance(node, ast.expr) else None


def clone_operand(program: Program, operand: ast.expr, saver: ast.expr) -> list[Edit]:
    """Other steps may pass None or a number, which has no `clone`. A call's first operand is always a tensor."""
    is_first = isinstance(saver, ast.Call) and operand in (*saver.args[:1], getattr(saver.func, "value", None))
    text = ast.unparse(operand)
    others = set() if is_first else other_types(operand, program)
    if not others or (others == {NoneType} and not isinstance(saver, ast.Call)):
        return spelling.clone(program, operand)
    if others == {NoneType} and not any(isinstance(each, ast.Call) for each in ast.walk(operand)):
        return spelling.wrap(program, operand, f"None if {text} is None else ", ".clone()")
    raise Unprovable(f"`{text}` may not be a tensor in every step")


def proved(summary: str, edits: Sequence[Edit]) -> Candidate:
    return Candidate(summary, tuple(edits), is_proved=True)


def joined(parts: Sequence[Candidate]) -> Candidate:
    """One candidate that makes all their edits, and is as doubtful as the most doubtful of them."""
    worst = max(parts, key=lambda part: (part.differs_later, part.is_other_reading, bool(part.doubt)))
    edits = tuple(dict.fromkeys(edit for part in parts for edit in part.edits))
    summary = " and ".join(dict.fromkeys(part.summary for part in parts))
    return replace(worst, summary=summary, edits=edits)
