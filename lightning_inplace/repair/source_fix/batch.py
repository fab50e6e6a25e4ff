"""The edit that gives `training_step` its own copy of what it overwrites in the batch."""

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_inplace.diagnosis.source import assignments_in
from lightning_inplace.repair.copying import tensors_of_batch
from lightning_inplace.repair.source_fix.edits import Change, Edit, NoEdit
from lightning_inplace.repair.source_fix.other_types import other_types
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
    items = None if None in keys else _items_taken(program, function, name, layouts[-1].keys)
    if items is not None:
        # The patch copies the whole batch, so it also covers a write on a branch that has not run yet.
        targets = _written_names(function)
        keys |= {item.key for item in items if item.name in targets}
        due = [item for item in items if item.key in keys]
        is_sure = all(item.edit and item.key in known.values() for item in due)
        if is_sure and len(due) == len(keys) and not any(other_types(item.source, program) for item in due):
            return [item.edit for item in due if item.edit]
    imports = [node for node in file.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    imports = [node for node in imports if getattr(node, "module", "") != "__future__"]
    imported = any(ast.unparse(node) == "from copy import deepcopy" for node in imports)
    taken = not imported and any("deepcopy" in line.replace(".deepcopy", "") for line in file.lines)
    if taken or not imports or not all(layout.suits_deepcopy for layout in layouts):
        raise NoEdit("training_step can reach the overwritten batch tensor in more than one way")
    edits = [] if imported else [program.edit(imports[0], Change.INSERT_BEFORE, "from copy import deepcopy")]
    return [*edits, program.edit(first, Change.INSERT_BEFORE, f"{name} = deepcopy({name})")]


class _Item(NamedTuple):
    """One place where an item leaves the batch."""

    key: object
    source: ast.expr  # the name that it is bound to, or else the expression itself
    edit: Edit | None  # clones it there

    @property
    def name(self) -> str:
        return ast.unparse(self.source)


def _items_taken(program: Program, function: ast.FunctionDef, name: str, keys: list[object]) -> list[_Item] | None:
    """None if the batch is used in another way than by one unpacking, or by constant keys."""
    users = [program.parents[each] for each in mentions(name, function)]
    if len(users) == 1 and isinstance(unpack := users[0], ast.Assign) and unpack in function.body:
        names = getattr(unpack.targets[0], "elts", [])
        if len(unpack.targets) > 1 or keys != list(range(len(names))) or not all(hasattr(n, "id") for n in names):
            return None
        edits = (program.edit(unpack, Change.INSERT_AFTER, f"{each.id} = {each.id}.clone()") for each in names)
        return list(map(_Item, keys, names, edits))
    once = (statement for statement in function.body if isinstance(statement, ast.Assign))
    bound = {value: target for statement in once for target, value in assignments_in(statement)}
    items = []
    for user in users:
        if not isinstance(user, (ast.Subscript, ast.Attribute)) or not isinstance(user.ctx, ast.Load):
            return None
        index = user.slice if isinstance(user, ast.Subscript) else ast.Constant(user.attr)
        if not isinstance(index, ast.Constant) or index.value not in keys:
            return None
        edit = program.edit(user, Change.CLONE) if user in bound else None
        items.append(_Item(index.value, bound.get(user, user), edit))
    return items


def _written_names(function: ast.FunctionDef) -> set[str]:
    """What the source writes to in place, with all that it is reached through: `a` and `a[0]` for `a[0].zero_()`."""
    targets: list[ast.expr] = []
    for node in ast.walk(function):
        match node:
            case ast.AugAssign(target) | ast.Subscript(target, ctx=ast.Store()) | ast.keyword("out", target):
                targets.append(target)
            case ast.Call(ast.Attribute(target, method), arguments) if method.endswith("_"):
                targets += [target, *arguments[:1]] if "torch" in ast.unparse(target) else [target]
            case ast.Call(_, [target, *_], keywords) if any(each.arg == "inplace" for each in keywords):
                targets.append(target)
    for target in targets:
        if isinstance(target, (ast.Subscript, ast.Attribute, ast.Call)):
            targets.append(target.func if isinstance(target, ast.Call) else target.value)
    return set(map(ast.unparse, targets))
