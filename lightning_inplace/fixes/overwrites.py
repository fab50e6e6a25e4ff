"""Edits that keep a saved tensor out of the way of a write: the write goes out of place, or one side gets a clone."""

import ast
from dataclasses import dataclass
from types import NoneType

from torch.nn import functional

from lightning_inplace.fixes.changes import KEEP_DTYPE, Change, Edit, edit_of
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


class Overwrites:
    """Chooses the cheapest edit for a hazard that is sure to keep every forward value."""

    def __init__(self, program: Program, ownership: Ownership) -> None:
        self.program, self._ownership = program, ownership

    def edits_for(self, hazard: Hazard) -> list[Edit]:
        ways = [self._out_of_place, self._clone_result, self._clone_operands, self._clone_before_write]
        if len({write.place.key for write in hazard.writes}) > 1:
            # A branch could skip the first write and run the others. An edit at the save holds against them all.
            ways.insert(2, ways.pop(0))
        obstacle = Unprovable("no edit is sure to keep the forward values")
        for way in ways:
            try:
                if edits := way(hazard):
                    return edits
            except Unprovable as reason:
                obstacle = reason
        raise obstacle

    def away_from(self, storage: Storage, write: Write) -> list[Edit]:
        """Makes the write leave the storage alone. Empty if other code might then miss it."""
        hazard = Hazard(write.place, storage, None, [write])
        return self._out_of_place(hazard) or self._clone_before_write(hazard, is_saved=False)

    def _out_of_place(self, hazard: Hazard) -> list[Edit]:
        program, ownership, write = self.program, self._ownership, hazard.writes[0]
        node = program.node_of(write.place)
        runs = program.runs_at(node)
        traits = [run.traits for run in runs]
        if not (runs and all(each.copy_keeps_graph and each.keeps_dtype for each in traits)):
            return []
        plain = all(each.is_plain for each in traits)
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            same = isinstance(node.op, (ast.Add, ast.Sub, ast.Mult, ast.Div)) or (
                plain and isinstance(node.op, ast.Pow)
            )
            if not (same and ownership.is_sole(node.target.id, node)):
                return []
            return [edit_of(program, node, Change.EXPAND, KEEP_DTYPE if dtype_may_vary(node.value, program) else "")]
        if not isinstance(node, ast.Call):
            return []
        op, statement = write.place.op, program.parents[node]
        if flag := inplace_argument(node, getattr(functional, op, None)):
            return (
                [edit_of(program, flag, Change.SET_FALSE)] if node.args and ownership.is_private(node.args[0]) else []
            )
        # A view leaves the memory open to the writes after it.
        same = (
            op in ARITHMETIC
            or (op in OTHERS and plain)
            or (op in VIEWS and len(hazard.writes) == 1 and hazard.storage.last_write is write)
        )
        if not (same and isinstance(node.func, ast.Attribute) and node.func.value in program.operands(node, runs[0])):
            return []
        if op in ARITHMETIC and any(dtype_may_vary(argument, program) for argument in node.args):
            return []
        target, rename = node.func.value, edit_of(program, node, Change.DROP_UNDERSCORE)
        if isinstance(statement, ast.Expr) and isinstance(target, ast.Name):
            sole = ownership.is_sole(target.id, statement)
            return [rename, edit_of(program, statement, Change.BIND, target.id)] if sole else []
        return [rename] if not isinstance(statement, ast.Expr) and ownership.is_private(target) else []

    def _clone_result(self, hazard: Hazard) -> list[Edit]:
        node, run = self._saver(hazard), hazard.run
        if node is None or run is None or run.last_serial is None or run.result is not hazard.storage:
            return []
        written_after = hazard.writes[0].place.serial > run.last_serial
        return [edit_of(self.program, node, Change.CLONE)] if written_after and self._ownership.is_private(node) else []

    def _clone_operands(self, hazard: Hazard) -> list[Edit]:
        program, node = self.program, self._saver(hazard)
        if node is None or hazard.run is None or self._may_be_recomputed(hazard):
            return []
        operands = program.carriers(node, hazard.run, hazard.storage) or []
        given = set()
        for run in program.runs_at(node):
            storages = [program.operands(node, run).get(operand) for operand in operands]
            origins = {program.origin(storage) for storage in storages if storage is not None}
            returned = {program.origin(storage) for storage in storages_in(run.result)}
            is_only_read = all(self._ownership.is_only_read_by(run, node, operand) for operand in operands)
            if None in storages or origins & returned or (origins & run.exposed and not is_only_read):
                return []
            given |= origins
        # This also finds a write by a later operand, as in `x * relu_(x)`, which the clone would come too early for.
        for trace in program.traces:
            writes = (
                each for storage, all_ in trace.writes.items() if program.origin(storage) in given for each in all_
            )
            if any(program.happens_within(write.place, node) for write in writes):
                return []
        return [self._clone_of(operand, node) for operand in operands]

    def _may_be_recomputed(self, hazard: Hazard) -> bool:
        """True if the writing function can checkpoint the saving code, where a clone would be made again too late."""
        write = hazard.writes[0].place
        if write.innermost[0] is hazard.place.innermost[0]:
            return False
        function = next((node for node in nodes_around(write.innermost) if isinstance(node, ast.FunctionDef)), None)
        calls = (node for node in ast.walk(function) if isinstance(node, ast.Call)) if function else ()
        return any(ast.unparse(call.func).endswith(("checkpoint", "checkpoint_sequential")) for call in calls)

    def _clone_of(self, operand: ast.expr, saver: ast.expr) -> Edit:
        """Other steps may pass None or a number, which has no `clone`. A call's first operand is always a tensor."""
        program = self.program
        is_first = isinstance(saver, ast.Call) and operand in (*saver.args[:1], getattr(saver.func, "value", None))
        text = ast.unparse(operand)
        others = set() if is_first else other_types(operand, program)
        if not others or (others == {NoneType} and not isinstance(saver, ast.Call)):
            return edit_of(program, operand, Change.CLONE)
        if others == {NoneType} and not any(isinstance(each, ast.Call) for each in ast.walk(operand)):
            return edit_of(program, operand, Change.REPLACE, f"None if {text} is None else {text}.clone()")
        raise Unprovable(f"`{text}` may not be a tensor in every step")

    def _clone_before_write(self, hazard: Hazard, is_saved: bool = True) -> list[Edit]:
        program = self.program
        node = program.node_of(hazard.writes[0].place)
        writers = [run for run in program.runs_at(node) if run.place.op != "__getitem__"]
        if node is None or not writers or not all(run.traits.copy_keeps_graph for run in writers):
            return []
        statement, target = program.statement_of(node), getattr(node, "target", getattr(node, "func", node))
        while isinstance(target, (ast.Subscript, ast.Attribute)):
            target = target.value
        if not isinstance(target, ast.Name) or (is_saved and program.happens_within(hazard.place, statement)):
            return []
        simple = isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr))
        if not (simple and self._ownership.is_sole(target.id, statement)):
            return []
        return [edit_of(program, statement, Change.INSERT_BEFORE, f"{target.id} = {target.id}.clone()")]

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
