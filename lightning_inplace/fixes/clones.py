"""Candidates that leave a write as it is, and give the saving code a clone. None is proved."""

import ast
from contextlib import suppress

from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Candidate
from lightning_inplace.fixes.overwrites import KEEP_A_COPY, Hazard, clone_operand
from lightning_inplace.origins import is_users
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.trace import Execution, storages_in

_MAY_MISS = "code that has not run may hold the original, and would miss the write"


def clones_for(program: Program, hazard: Hazard, has_readers: bool) -> list[Candidate]:
    """At the saving call, or at any call of a module around it. Those nearest to the write come first."""
    save = hazard.place
    write = hazard.writes[0].place
    runs = [
        run
        for trace in program.traces
        for run in trace.runs
        if run.place.serial <= save.serial <= (run.last_serial or 0) < write.serial
        and run.between is not None
        and is_users(run.place.innermost[0].co_filename)
    ]
    writers = [code for code, _ in write.stack() if is_users(code.co_filename)]

    def distance(run: Execution) -> tuple[bool, bool, int]:
        code = run.place.innermost[0]
        return (
            all(code.co_filename != each.co_filename for each in writers[:1]),
            code not in writers,
            -len(run.place.call.path),
        )

    found = []
    for run in sorted(runs, key=distance):
        with suppress(Unprovable):
            found += _at(program, run, hazard, has_readers)
    return found


def _at(program: Program, run: Execution, hazard: Hazard, has_readers: bool) -> list[Candidate]:
    node = program.node_of(run.place)
    storage = hazard.storage
    if not isinstance(node, ast.expr) or isinstance(program.parents[node], ast.Expr):
        return []
    if run.result is storage:
        is_only_holder = storage.born >= run.place.serial and storage not in run.exposed
        doubt = _MAY_MISS if has_readers and not is_only_holder else ""
        return [Candidate(KEEP_A_COPY, tuple(spelling.clone(program, node)), doubt=doubt)]
    operands = [operand for operand, given in program.operands(node, run).items() if given is storage]
    edits = tuple(edit for operand in operands for edit in clone_operand(program, operand, node))
    is_handed_on = storage in storages_in(run.result)
    return [Candidate(KEEP_A_COPY, edits, doubt=_MAY_MISS if has_readers and is_handed_on else "")] if edits else []
