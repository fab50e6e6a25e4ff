"""The edit that gives `training_step` its own copy of what it overwrites in the batch."""

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass

from torch import Tensor

from lightning_inplace.repair.copying import tensors_of_batch
from lightning_inplace.repair.source_fix.edits import Change, Edit, NoEdit
from lightning_inplace.repair.source_fix.ownership import mentions
from lightning_inplace.repair.source_fix.program import Program
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.records import Memory
from lightning_inplace.tracking.tensors import storage_bytes, tensors_in, viewed_bytes

_WHOLE = object()  # the key of a batch that is one tensor
_PLAIN = (str, bytes, int, float, type(None))


@dataclass
class BatchLayout:
    keys: list[object]  # of the batch's items: indices, keys or field names
    memories: dict[Memory, object | None]  # each with its item's key, if that item is the one tensor on it
    suits_deepcopy: bool

    @classmethod
    def of(cls, batch: object, ledger: Ledger) -> "BatchLayout":
        items: dict[object, object] = {_WHOLE: batch}
        if isinstance(batch, (tuple, list)):
            items = dict(enumerate(batch))
        elif isinstance(batch, Mapping):
            items = dict(batch)
        elif is_dataclass(batch):
            items = {name: getattr(batch, name, None) for name in batch.__dataclass_fields__}
        others: dict[int, object] = {}
        tensors = tensors_of_batch(batch, others)
        key_of = {id(item): key for key, item in items.items()}
        # The first list has each tensor once, however deep. The second has the same tensor twice if the batch has.
        lists = [[ledger.memory_of(tensor) for tensor in each] for each in (tensors, tensors_in(batch))]
        memories = {
            memory: key_of.get(id(tensor)) if all(each.count(memory) == 1 for each in lists) else None
            for tensor, memory in zip(tensors, lists[0], strict=True)
        }
        plain = all(isinstance(other, _PLAIN) for other in others.values())
        return cls(list(items), memories, plain and all(map(_suits_deepcopy, tensors)))


def _suits_deepcopy(tensor: Tensor) -> bool:
    """`deepcopy` cuts the graph, and copies a whole data set for a batch that is a slice of it."""
    return not tensor.requires_grad and storage_bytes(tensor) <= 4 * viewed_bytes(tensor)


def batch_edits(program: Program, layouts: list[BatchLayout]) -> list[Edit]:
    code = inspect.unwrap(inspect.getattr_static(program.model, "training_step")).__code__
    file = program.file(code.co_filename)
    function = file.function_of(code)
    known = {memory: key for layout in layouts for memory, key in layout.memories.items()}
    written = {memory: writes for trace in program.traces for memory, writes in trace.writes.items() if memory in known}
    inside = function and all(program.happens_within(writes[0].place, function) for writes in written.values())
    if not (function and inside and written and code.co_argcount > 1):
        raise NoEdit("the write to the batch was not seen inside training_step")
    name, keys = code.co_varnames[1], {known[memory] for memory in written}
    first = function.body[ast.get_docstring(function) is not None]
    if keys == {_WHOLE}:
        return [program.edit(first, Change.INSERT_BEFORE, f"{name} = {name}.clone()")]
    if None not in keys and (edits := _clone_items(program, function, name, keys, layouts[-1].keys)):
        return edits
    imports = [node for node in file.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    imports = [node for node in imports if getattr(node, "module", "") != "__future__"]
    imported = any(ast.unparse(node) == "from copy import deepcopy" for node in imports)
    taken = not imported and any("deepcopy" in line.replace(".deepcopy", "") for line in file.lines)
    if taken or not imports or not all(layout.suits_deepcopy for layout in layouts):
        raise NoEdit("training_step can reach the overwritten batch tensor in more than one way")
    edits = [] if imported else [program.edit(imports[0], Change.INSERT_BEFORE, "from copy import deepcopy")]
    return [*edits, program.edit(first, Change.INSERT_BEFORE, f"{name} = deepcopy({name})")]


def _clone_items(
    program: Program, function: ast.FunctionDef, name: str, written: set[object], keys: list[object]
) -> list[Edit]:
    """Clones each written item at the one place where it leaves the batch."""
    users = [program.parents[each] for each in mentions(name, function)]
    if len(users) == 1 and isinstance(unpack := users[0], ast.Assign) and unpack in function.body:
        names = [getattr(item, "id", None) for item in getattr(unpack.targets[0], "elts", [])]
        if len(unpack.targets) > 1 or keys != list(range(len(names))) or None in names:
            return []
        cloned = [each for key, each in enumerate(names) if key in written]
        return [program.edit(unpack, Change.INSERT_AFTER, f"{each} = {each}.clone()") for each in cloned]
    edits = []
    for user in users:
        if not isinstance(user, (ast.Subscript, ast.Attribute)) or not isinstance(user.ctx, ast.Load):
            return []
        index = user.slice if isinstance(user, ast.Subscript) else ast.Constant(user.attr)
        if not isinstance(index, ast.Constant) or index.value not in keys:
            return []
        if index.value in written:
            statement = program.statement_of(user)
            runs_once = statement in function.body and isinstance(statement, ast.Assign)
            if not (runs_once and user in (statement.value, *getattr(statement.value, "elts", []))):  # type: ignore[attr-defined]
                return []
            edits.append(program.edit(user, Change.CLONE))
    return edits if len(edits) == len(written) else []
