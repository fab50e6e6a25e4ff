"""Looks in the lines that a trial has not run for reasons to doubt an edit to a graph."""

import ast
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_inplace.diagnosis.stale_path import StalePath
from lightning_inplace.source.statements import is_attribute, key_of, targets_of
from lightning_inplace.source.syntax import assignments_in, syntax_of
from lightning_inplace.tracking.positions import span_of


def may_train_later(path: StalePath, building: set[tuple[str, int]]) -> bool:
    """Whether a line that may not have run would give an optimizer the stale part's weights.

    `building` are the lines that have made an optimizer.
    """
    idle = _names_of(path, [each for each in path.stale_weights if id(each) not in path.cut.trained])
    all_stale = _names_of(path, path.stale_weights)
    for file in _files_of(path):
        if any(idle & _words_in(call) for call in _idle_builders(file, building)):
            return True
        for part, call in _optional_weights(file):
            # Weights that have an optimizer are often named in a branch, to choose which kind of optimizer that is.
            is_addition = isinstance(part, (ast.AugAssign, ast.Expr))
            if (all_stale if is_addition else idle) & _words_in(call):
                return True
    return False


def is_set_elsewhere(path: StalePath) -> bool:
    """Whether another line gives a value to the attribute that has kept the old one, which an edit would overwrite."""
    behind = path.statements_behind_old_values()
    keys = {holder.key for holder in path.holders if is_attribute(holder.key)}
    for file in _files_of(path):
        own_lines = {each.span[0] for each in behind if each.file == file}
        for target, value in assignments_in(syntax_of(file)):
            is_computed = isinstance(value, ast.Call) and bool(value.args)
            if key_of(target) in keys and is_computed and target.lineno not in own_lines:
                return True
    return False


def _names_of(path: StalePath, weights: list[Tensor]) -> set[str]:
    words = re.findall(r"[^\W\d]\w*", path.live.networks_of(weights)) if weights else []
    return set(words) - {"self", "weight", "bias"}


def _words_in(node: ast.AST) -> set[str]:
    return set(re.findall(r"\w+", ast.unparse(node)))


def _files_of(path: StalePath) -> set[str]:
    return {statement.file for statement in (*path.failed, *path.computing)}


def _idle_builders(file: str, building: set[tuple[str, int]]) -> Iterator[ast.AST]:
    for call in (each for each in ast.walk(syntax_of(file)) if isinstance(each, ast.Call)):
        name = key_of(call.func).lstrip(".")
        is_building = name == "add_param_group" or (name[:1].isupper() and hasattr(torch.optim, name))
        if is_building and not any((file, line) in building for line in range(call.lineno, span_of(call)[1] + 1)):
            yield call


def _optional_weights(file: str) -> Iterator[tuple[ast.AST, ast.Call]]:
    """Each part of a branch that collects `parameters()`, as `weights += body.parameters()` does, with that call."""
    for node in ast.walk(syntax_of(file)):
        is_main = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        statements = [*node.body, *node.orelse] if isinstance(node, ast.If) and not is_main else []
        for part in [node] if isinstance(node, ast.IfExp) else filter(targets_of, statements):
            calls = (each for each in ast.walk(part) if isinstance(each, ast.Call))
            yield from ((part, each) for each in calls if key_of(each.func) in (".parameters", ".named_parameters"))
