"""Reads the user's variables at the moment of a failure, to call things what the user calls them."""

import ast
import gc
import sys
from collections.abc import Iterator
from traceback import walk_stack
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_inplace.origins import is_users
from lightning_inplace.text import fold_names
from lightning_inplace.tracking.naming import Names

_MOST_ITEMS = 16


def all_optimizers() -> list[Optimizer]:
    """Those that have yet to take their first step are known to nobody, so the heap is searched."""
    found = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    return [optimizer for optimizer in found if "param_groups" in vars(optimizer)]


class LiveNames:
    """The variables of the user's running functions. It holds their values, so it must not outlive one diagnosis."""

    def __init__(self, names: Names) -> None:
        self._names = names
        frames = [frame for frame, _ in walk_stack(sys._getframe()) if is_users(frame.f_code.co_filename)]
        self._variables: dict[str, Any] = {}
        for frame in reversed(frames):
            self._variables |= {**frame.f_globals, **frame.f_locals}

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
        left, chosen = {id(weight) for weight in weights}, []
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
