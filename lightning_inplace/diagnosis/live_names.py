"""Reads the user's variables at the moment of a failure, to call things what the user calls them."""

import ast
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from traceback import walk_stack
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Sequential
from torch.optim import Optimizer

from lightning_inplace._torch.tensors import node_of, tensors_in
from lightning_inplace.origins import is_users
from lightning_inplace.source.statements import Statement
from lightning_inplace.text import fold_names
from lightning_inplace.tracking.naming import Names

_MOST_ITEMS = 16
_MOST_OBJECTS = 5000


@dataclass
class Holder:
    """A variable or an attribute, as the code at `statement` would spell it.

    Attributes:
        key: What each mention of it has in common, as `key_of` gives it.
        owner: The object whose attribute it is.
        siblings: The other variables of that function, or the other attributes of that object.
    """

    spelling: str
    key: str
    value: Any
    statement: Statement
    owner: Any
    siblings: dict[str, Any]

    def nodes(self) -> list[Any]:
        """Those of the tensors that it holds."""
        tensors = tensors_in(list(self.value) if type(self.value) is deque else self.value, depth=3)
        return [node for node in map(node_of, tensors) if node is not None]


def all_optimizers() -> list[Optimizer]:
    """Those that have yet to take their first step are known to nobody, so the heap is searched."""
    return [optimizer for optimizer in _instances_of(Optimizer) if "param_groups" in vars(optimizer)]


def users_objects() -> list[dict[str, Any]]:
    """For what no running function names: the globals of the user's files, and the objects of the user's classes."""
    heap = gc.get_objects()
    functions = (each for each in heap if type(each) is FunctionType and each.__code__.co_filename[:1] != "<")
    namespaces = {each.__code__.co_filename: each.__globals__ for each in functions}
    files = [each for file, each in namespaces.items() if is_users(file)]
    modules = {each.get("__name__") for each in files}
    kinds = {id(type(each)): type(each) for each in heap}
    own = {key for key, kind in kinds.items() if str(vars(kind).get("__module__")) in modules}
    objects = islice((each for each in heap if id(type(each)) in own), _MOST_OBJECTS)
    return [*files, *({type(each).__name__: each} for each in objects)]


def _instances_of(kind: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _has_method(kind: type, statement: Statement) -> bool:
    codes = (getattr(vars(base).get(statement.function), "__code__", None) for base in kind.__mro__)
    place = statement.file, getattr(statement.scope, "lineno", 0)
    return any(code is not None and (code.co_filename, code.co_firstlineno) == place for code in codes)


def _is_ours_to_search(value: object) -> bool:
    """True for a module, and for an instance of one of the user's classes."""
    codes = (getattr(each, "__code__", None) for each in vars(type(value)).values() if type(each) is FunctionType)
    return issubclass(type(value), Module) or any(code is not None and is_users(code.co_filename) for code in codes)


def _attributes_of(value: Any) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {})) if _is_ours_to_search(value) else {}
    for registry in ("_modules", "_buffers", "_parameters"):
        attributes |= attributes.pop(registry, {})
    return attributes


def _items_of(value: Any) -> dict[str, Any]:
    """By the text of their index."""
    if issubclass(type(value), (dict, ModuleDict)):
        return {repr(key): item for key, item in islice(value.items(), _MOST_OBJECTS) if type(key) in (str, int)}
    is_sequence = issubclass(type(value), (list, tuple, Sequential, ModuleList))
    return {repr(index): item for index, item in enumerate(islice(value, _MOST_OBJECTS))} if is_sequence else {}


def holders_among(variables: dict[str, Any], statement: Statement) -> Iterator[Holder]:
    """Variables, and the attributes of modules and of the user's own objects, by the shortest way to each."""
    variables = {name: value for name, value in variables.items() if name.isidentifier()}
    pending = deque(Holder(name, name, value, statement, None, variables) for name, value in variables.items())
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        yield (holder := pending.popleft())
        value = holder.value
        if id(value) in seen or not (_is_ours_to_search(value) or type(value) in (list, tuple, dict)):
            continue
        seen.add(id(value))
        attributes = _attributes_of(value)
        for name in filter(str.isidentifier, attributes):
            pending.append(
                Holder(f"{holder.spelling}.{name}", f".{name}", attributes[name], statement, value, attributes)
            )
        for index, item in _items_of(value).items():
            if _is_ours_to_search(item) or isinstance(item, Optimizer):
                pending.append(Holder(f"{holder.spelling}[{index}]", holder.key, item, statement, None, {}))


class LiveNames:
    """The variables of the user's running functions. It holds their values, so it must not outlive one diagnosis."""

    def __init__(self, names: Names, running: list[Statement]) -> None:
        """`running` are the user's statements on the present stack, outermost first."""
        self._names = names
        self._running = running
        frames = [frame for frame, _ in walk_stack(sys._getframe()) if is_users(frame.f_code.co_filename)]
        self._variables: dict[str, Any] = {}
        self._by_function: dict[tuple[str, str], dict[str, Any]] = {}
        for frame in reversed(frames):
            own = {**frame.f_locals, **frame.f_globals, **frame.f_locals}  # the locals come first, and win
            self._by_function[frame.f_code.co_filename, frame.f_code.co_name] = own
            self._variables |= own

    def variables_at(self, statement: Statement) -> dict[str, Any]:
        """If its function has returned, only `self` is known, and only if that is one module."""
        if (running := self._by_function.get((statement.file, statement.function))) is not None:
            return running
        owners = [each for each in _instances_of(Module) if _has_method(type(each), statement)]
        self._by_function[statement.file, statement.function] = {"self": owners[0]} if len(owners) == 1 else {}
        return self.variables_at(statement)

    def value_in(self, expression: ast.expr, statement: Statement) -> Any:
        """None if it cannot be told. None of the user's code is run for it."""
        match expression:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variables_at(statement).get(name)
            case ast.Attribute(owner, name):
                return _attributes_of(self.value_in(owner, statement)).get(name)
            case ast.Subscript(owner, index):
                return _items_of(self.value_in(owner, statement)).get(repr(self.value_in(index, statement)))
        return None

    def holders_of(self, is_wanted: Callable[[Holder, Any], bool], also_at: Statement | None) -> list[Holder]:
        """Those with a tensor whose node is wanted, as each running function can reach them, innermost first."""
        statements = [also_at] if also_at else self._running[::-1]
        return [
            holder
            for statement in statements
            for holder in self.reachable_from(statement)
            if any(is_wanted(holder, node) for node in holder.nodes())
        ]

    def reachable_from(self, statement: Statement) -> Iterator[Holder]:
        return holders_among(self.variables_at(statement), statement)

    def value_of(self, expression: ast.expr, module_name: str) -> object:
        """None if it cannot be told. An attribute may also be one of the named module's."""
        if isinstance(expression, ast.Name):
            return self._variables.get(expression.id)
        if isinstance(expression, ast.Attribute):
            for owner in (
                self._names.module(module_name),
                self.value_of(expression.value, module_name),
                *self._names.roots().values(),
            ):
                attributes = vars(owner) if hasattr(type(owner), "__dict__") and hasattr(owner, "__dict__") else {}
                if expression.attr in attributes:
                    return attributes[expression.attr]
        return None

    def networks_of(self, weights: list[Tensor]) -> str:
        """The fewest names that cover these weights, such as `critic` or `encoder, log_alpha`."""
        left = {id(weight) for weight in weights}
        chosen = []
        wanted = set(left)
        # Sorting is stable, so among equals a variable's name wins over a path that starts with a class.
        for name, members in sorted(self._holders(), key=lambda holder: -len(holder[1])):
            if members and members <= wanted and members & left:
                chosen.append(name)
                left -= members
        return (
            ", ".join(filter(None, [fold_names(chosen), "some other weights" if left and chosen else ""]))
            or "its weights"
        )

    def _holders(self) -> Iterator[tuple[str, set[int]]]:
        named: list[tuple[str, Any]] = []
        for name, value in self._variables.items():
            if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS:
                named += [(f"{name}[{index}]", item) for index, item in enumerate(value)]
            elif name == "self" and hasattr(value, "__dict__"):
                named += [(f"self.{key}", item) for key, item in vars(value).items()]
        # A loop variable stands for one network now and for another later, so a list's name for it comes first.
        named += self._variables.items()
        named += [(name or "the model", module) for name, module in self._names.modules().items()]
        for name, value in named:
            if issubclass(type(value), Module):
                for path, module in value.named_modules(prefix=name):
                    yield path, {id(weight) for weight in module.parameters() if weight.requires_grad}
                yield from ((path, {id(weight)}) for path, weight in value.named_parameters(prefix=name))
            elif issubclass(type(value), Tensor):
                yield name, {id(value)}
