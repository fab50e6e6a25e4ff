"""The edit that gives `training_step` its own copy of what it overwrites in the batch."""

import ast
import inspect
from collections import Counter, UserDict
from dataclasses import dataclass, is_dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_inplace._torch.tensors import storage_bytes, tensors_in, viewed_bytes
from lightning_inplace.repair.batch import BatchContents
from lightning_inplace.repair.diff.edits import Change, Edit, edit_of
from lightning_inplace.source.other_types import other_types
from lightning_inplace.source.ownership import mentions
from lightning_inplace.source.program import Program
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.source.syntax import assignments_in
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.records import Owner, Storage

_WHOLE = object()  # the key of a batch that is one tensor
_PLAIN = (str, bytes, int, float, type(None))


@dataclass
class BatchLayout:
    """Which item of a batch each of its storages belongs to."""

    keys: list[object]  # of the batch's items: indices, keys or field names
    storages: dict[Storage, object | None]  # each with its item's key, if that item is the one tensor on it
    suits_deepcopy: bool

    @classmethod
    def of(cls, batch: object, ledger: Ledger) -> "BatchLayout":
        items: dict[object, object] = {_WHOLE: batch}
        if isinstance(batch, (tuple, list)):
            items = dict(enumerate(batch))
        elif isinstance(batch, (dict, UserDict)):
            items = dict(dict.items(batch if isinstance(batch, dict) else batch.data))
        elif is_dataclass(batch):
            items = {name: getattr(batch, name, None) for name in batch.__dataclass_fields__}
        contents = BatchContents.of(batch)
        key_of = {id(item): key for key, item in items.items()}
        # A storage is shared if two tensors lie on it, or if one tensor is in the batch twice.
        tensors_on = Counter(ledger.storage_of(tensor) for tensor in contents.tensors)
        mentions_of = Counter(ledger.storage_of(tensor) for tensor in tensors_in(batch))
        storages: dict[Storage, object | None] = {}
        for tensor in contents.tensors:
            storage = ledger.storage_of(tensor)
            storages[storage] = key_of.get(id(tensor)) if tensors_on[storage] == mentions_of[storage] == 1 else None
        plain = all(issubclass(type(other), _PLAIN) for other in contents.others)
        return cls(list(items), storages, plain and all(map(_suits_deepcopy, contents.tensors)))


def _suits_deepcopy(tensor: Tensor) -> bool:
    """`deepcopy` cuts the graph, and copies a whole data set for a batch that is a slice of it."""
    return not tensor.requires_grad and storage_bytes(tensor) <= 4 * viewed_bytes(tensor)


def batch_edits(program: Program, layouts: list[BatchLayout]) -> list[Edit]:
    code = inspect.unwrap(inspect.getattr_static(program.names.module(""), "training_step")).__code__
    file = program.file(code.co_filename)
    function = file.function_of(code)
    known = {storage: key for layout in layouts for storage, key in layout.storages.items()}
    all_writes = (item for trace in program.traces for item in trace.writes.items())
    written = {storage: writes for storage, writes in all_writes if storage.owner is Owner.BATCH}
    inside = function and all(program.happens_within(writes[0].place, function) for writes in written.values())
    if not (function and inside and written and code.co_argcount > 1):
        raise Unprovable("the write to the batch was not seen inside training_step")
    name, keys = code.co_varnames[1], {known.get(storage) for storage in written}
    first = function.body[ast.get_docstring(function) is not None]
    if keys == {_WHOLE}:
        return [edit_of(program, first, Change.INSERT_BEFORE, f"{name} = {name}.clone()")]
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
        raise Unprovable("training_step can reach the overwritten batch tensor in more than one way")
    edits = [] if imported else [edit_of(program, imports[0], Change.INSERT_BEFORE, "from copy import deepcopy")]
    return [*edits, edit_of(program, first, Change.INSERT_BEFORE, f"{name} = deepcopy({name})")]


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
        edits = (edit_of(program, unpack, Change.INSERT_AFTER, f"{each.id} = {each.id}.clone()") for each in names)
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
        edit = edit_of(program, user, Change.CLONE) if user in bound else None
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
    return {ast.unparse(each) for target in targets for each in _reached_through(target)}


def _reached_through(target: ast.expr) -> list[ast.expr]:
    if isinstance(target, (ast.Subscript, ast.Attribute, ast.Call)):
        return [target, *_reached_through(target.func if isinstance(target, ast.Call) else target.value)]
    return [target]
