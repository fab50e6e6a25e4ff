"""The edit that gives a step its own copy of the data that it overwrites.

A clone at the save alone would hide the error, and leave the write changing the data in every epoch. The copy is made
where the step takes the data, so that all its aliases in the step still see the write.
"""

import ast
import inspect
import sys
import traceback
from collections.abc import Iterable
from itertools import pairwise
from types import CodeType, FrameType

from torch import Tensor

from lightning_inplace._torch.tensors import storage_bytes, tensors_in, viewed_bytes
from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Edit
from lightning_inplace.fixes.unified_diff import root_of
from lightning_inplace.origins import is_ours, is_plumbing, is_users
from lightning_inplace.repair.batch import BatchContents
from lightning_inplace.repair.lifetimes import Lifetime, Step
from lightning_inplace.source.iterations import Loop, is_read_afterwards, iteration_of, stores_values
from lightning_inplace.source.other_types import other_types
from lightning_inplace.source.ownership import HOLD_NO_ALIAS, mentions
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.statements import key_of
from lightning_inplace.source.syntax import assignments_in
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.positions import position, span_of
from lightning_inplace.tracking.records import Storage, Write

_PLAIN = (str, bytes, int, float, type(None))
MAY_BE_DATA = "the tensor may be data that outlives the step, and no clone of it is sure to be right"


class DataCopy:
    """Works out the edit for one write. It reads the loop's variables, so the step must still be running."""

    def __init__(self, program: Program, ledger: Ledger, storage: Storage, write: Write) -> None:
        self._program = program
        self._ledger = ledger
        self._storage = storage
        self._write = write

    def edits(self, batch: object) -> list[Edit]:
        """Empty if the step made the tensor, or if it is state. `batch` is None unless the front end knows it."""
        iteration = None if batch is not None else iteration_of(self._write.place, sys._getframe())
        lifetime = Step(self._ledger, self._program.names, iteration, batch).lifetime_of(self._storage, self._write)
        if lifetime in (Lifetime.NEW, Lifetime.STATE):
            return []
        if lifetime is Lifetime.BATCH and batch is not None and (model := self._program.names.module("")) is not None:
            step = inspect.unwrap(inspect.getattr_static(model, "training_step"))
            return self._at_parameter(step.__code__, 1, batch)
        steps = [code for code, _ in self._write.place.stack() if code.co_name == "training_step"]
        own = [code for code in steps if not is_plumbing(code.co_filename)]
        if own and not stores_values(self._write) and self._count_in(batch := _lightnings_batch()):
            return self._at_parameter(own[-1], 1, batch)
        if lifetime is Lifetime.UNDECIDED or iteration is None or iteration.loop is None:
            raise Unprovable(MAY_BE_DATA)
        return self._in_loop(iteration.frame, iteration.loop)

    def _in_loop(self, frame: FrameType, loop: Loop) -> list[Edit]:
        program = self._program
        place = self._write.place
        file = program.file(frame.f_code.co_filename)
        values = frame.f_globals | dict(frame.f_locals)
        file.check(frame.f_code)
        *_, call = (file.node_at(position(*each)) for each in place.stack() if each[0] is frame.f_code)
        own = file.node_at(span_of(loop))
        assert isinstance(own, Loop)
        assert call is not None
        sources = self._sources(own, frame.f_code, values)
        # The loop takes data by its own variables, or by an assignment such as `x = data[i]` or `x = next(batches)`.
        for statement in [own, *(each for each in own.body if isinstance(each, ast.Assign))]:
            taken = _stored_in(getattr(statement, "targets", [getattr(statement, "target", ast.Pass())]))
            if holders := {name: values.get(name) for name in taken if self._count_in(values.get(name))}:
                break
        is_part = is_read_afterwards(place) and len(sources) == 1
        if not holders:
            return self._at_slice(program.parents[sources[0]] if is_part else own, own)
        # A variable that has been bound again may have been an alias, or may not have held the data when it was taken.
        later = [each for each in own.body if (each.end_lineno or 0) >= call.lineno and each is not statement]
        rebound = _stored_in(each for tree in later for each in ast.walk(tree) if isinstance(each, ast.Assign))
        given = (pair for each in own.body if each is not statement for pair in assignments_in(each))
        is_other = any(
            isinstance(name, ast.Name) and name.id in holders and f"{name.id}." not in ast.unparse(value)
            for name, value in given
        )
        if is_other or rebound & (taken - holders.keys()):
            raise Unprovable(MAY_BE_DATA)
        if isinstance(statement, ast.Assign):
            text = ast.unparse(statement.value)
            is_taken_here = all(program.statement_of(each) is statement for each in sources)
            if statement is own.body[-1] or not (
                is_taken_here and ("next(" in text or ("[" in text and is_read_afterwards(place)))
            ):
                raise Unprovable(MAY_BE_DATA)
            return self._copies(holders, own.body[own.body.index(statement) + 1 :])
        if sources:
            raise Unprovable(MAY_BE_DATA)
        if is_users(file.path) and root_of(file.path) == root_of(place.innermost[0].co_filename):
            return self._copies(holders, own.body)
        # The loop is another project's, so the function that it calls makes the copy.
        uses = [each for name in holders for tree in own.body for each in mentions(name, tree)]
        arguments = getattr(call, "args", [])
        if len(uses) != 1 or uses[0] not in arguments or any(isinstance(each, ast.Starred) for each in arguments):
            raise Unprovable(MAY_BE_DATA)
        codes = (code for code, _ in place.stack() if not is_ours(code))
        callee = next((inner for inner, outer in pairwise(codes) if outer is frame.f_code), frame.f_code)
        index = arguments.index(uses[0]) + (callee.co_varnames[:1] == ("self",))
        return self._at_parameter(callee, index, holders[uses[0].id])

    def _sources(self, loop: Loop, loops_code: CodeType, values: dict[str, object]) -> list[ast.AST]:
        """Where the step reaches the data through a variable from outside the loop, or an attribute of one."""
        program = self._program
        bound = _stored_in([loop])
        file = program.file_of(loop)
        sites = {run.place.call_site for trace in program.traces for run in trace.runs}
        stacks = ([code for code, _ in site.stack()] for site in sites)
        called = {code for stack in stacks if loops_code in stack for code in stack[: stack.index(loops_code)]}
        trees: dict[ast.AST, set[str]] = dict.fromkeys(loop.body, bound)
        for code in called:
            if code.co_filename == file.path and (function := file.function_of(code)):
                trees[function] = {*bound, *code.co_varnames, *code.co_cellvars}
        found: dict[ast.AST, object] = {}
        for name in (each for tree, own in trees.items() for each in _names_in(tree) if each.id not in own):
            user = program.parents[name]
            value = values.get(name.id)
            is_attribute = (attribute := getattr(user, "attr", "")) in getattr(value, "__dict__", ())
            found[user if is_attribute else name] = vars(value)[attribute] if is_attribute else value
        readers = (each for each in found if not _reads_no_value(program.parents[each]))
        return [each for each in readers if self._count_in(found[each])]

    def _at_slice(self, node: ast.AST, loop: Loop) -> list[Edit]:
        program = self._program
        runs = [run for run in program.runs_at(node) if run.result is self._storage]
        repeats = {each for each in program.ancestors(node) if isinstance(each, Loop)} - {*program.ancestors(loop)}
        if not isinstance(node, ast.Subscript) or len(runs) != 1 or repeats:
            raise Unprovable(MAY_BE_DATA)
        return spelling.clone(program, node)

    def _at_parameter(self, code: CodeType, index: int, value: object) -> list[Edit]:
        program = self._program
        file = program.file(code.co_filename)
        function = file.function_of(code)
        if not (function and index < code.co_argcount and program.happens_within(self._write.place, function)):
            raise Unprovable(MAY_BE_DATA)
        # Any other caller could read its argument afterwards.
        calls = (each for each in ast.walk(file.tree) if isinstance(each, ast.Call))
        callers = [program.parents[each] for each in calls if key_of(each.func).lstrip(".") == code.co_name]
        if not all(isinstance(each, ast.Return) for each in callers):
            raise Unprovable(MAY_BE_DATA)
        return self._copies({code.co_varnames[index]: value}, function.body[ast.get_docstring(function) is not None :])

    def _copies(self, holders: dict[str, object], body: list[ast.stmt]) -> list[Edit]:
        """Gives the statements their own copy of what these variables hold."""
        program = self._program
        (name, value) = next(iter(holders.items()))
        if self._count_in(list(holders.values())) == 1 and (edits := self._clone(name, value, body)):
            return edits
        contents = BatchContents.of(list(holders.values()))
        is_plain = all(issubclass(type(other), _PLAIN) for other in contents.others)
        file = program.file_of(body[0])
        imports = [node for node in file.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        imports = [node for node in imports if getattr(node, "module", "") != "__future__"]
        imported = any(ast.unparse(node) == "from copy import deepcopy" for node in imports)
        taken = not imported and any("deepcopy" in line.replace(".deepcopy", "") for line in file.lines)
        if taken or not (imports and is_plain and all(map(self._suits_deepcopy, contents.tensors))):
            raise Unprovable(MAY_BE_DATA)
        names = ", ".join(sorted(holders))
        copy = f"{names} = deepcopy({name if len(holders) == 1 else f'({names})'})"
        edits = [] if imported else spelling.insert_before(program, imports[0], "from copy import deepcopy")
        return edits + spelling.insert_before(program, body[0], copy)

    def _clone(self, name: str, value: object, body: list[ast.stmt]) -> list[Edit]:
        """Clones the one tensor, or the item where it leaves its container."""
        program = self._program
        uses = [each for statement in body for each in mentions(name, statement)]
        if isinstance(value, Tensor):
            is_sure = not (uses and other_types(uses[0], program))
            return spelling.insert_before(program, body[0], f"{name} = {name}.clone()") if is_sure else []
        items = dict(enumerate(value)) if isinstance(value, (tuple, list)) else value if isinstance(value, dict) else {}
        keys = [key for key, item in items.items() if isinstance(item, Tensor) and self._count_in(item)]
        match users := [program.parents[each] for each in uses]:
            case [ast.Assign([ast.Tuple(names)]) as unpack] if unpack in body[:-1] and not isinstance(value, dict):
                is_flat = len(names) == len(items) and all(isinstance(each, ast.Name) for each in names)
                rest = body[body.index(unpack) + 1 :]
                return self._clone(ast.unparse(names[keys[0]]), items[keys[0]], rest) if keys and is_flat else []
        by_key = [(each, ast.unparse(each.slice)) for each in users if isinstance(each, ast.Subscript)]
        takers = [each for each, key in by_key if key in map(repr, keys) and isinstance(each.ctx, ast.Load)]
        others = [each for each, key in by_key if key in map(repr, items.keys() - keys)]
        if len(takers) == 1 == len(users) - len(others) and not other_types(takers[0], program):
            statement = program.statement_of(takers[0])
            if statement in body and isinstance(statement, ast.Assign):
                return spelling.clone(program, takers[0])
        return []

    def _count_in(self, value: object) -> int:
        return sum(self._ledger.find(tensor) is self._storage for tensor in tensors_in(value, depth=5))

    def _suits_deepcopy(self, tensor: Tensor) -> bool:
        """`deepcopy` cuts the graph, and copies a whole data set for a batch that is a slice of it."""
        had_no_graph = not tensor.requires_grad or self._count_in(tensor) > 0
        return had_no_graph and storage_bytes(tensor) <= 4 * viewed_bytes(tensor)


def _lightnings_batch() -> object:
    """A trial follows Lightning as it does a plain loop, so only Lightning's own frames know the batch."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "advance")
    return next((frame.f_locals.get("batch") for frame in frames if is_plumbing(frame.f_code.co_filename)), None)


def _names_in(tree: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(tree) if isinstance(each, ast.Name)]


def _stored_in(trees: Iterable[ast.AST]) -> set[str]:
    return {each.id for tree in trees for each in _names_in(tree) if isinstance(each.ctx, ast.Store)}


def _reads_no_value(user: ast.AST) -> bool:
    return getattr(user, "attr", "") in HOLD_NO_ALIAS - {"item"} or ast.unparse(user).startswith("len(")
