"""Edits that move a change to the weights to after the backward pass that it has spoiled."""

import ast
from collections.abc import Iterator

from torch.nn import Module

from lightning_inplace.diagnosis.stale_path import StalePath, common_length
from lightning_inplace.fixes import lines
from lightning_inplace.fixes.edits import Candidate, Edit
from lightning_inplace.fixes.recompute import end_of_update
from lightning_inplace.fixes.separate_losses import own_weights
from lightning_inplace.source.statements import Statement

_PARTS_OF_AN_UPDATE = ("backward", "zero_grad", "clip_grad", "step", "unscale_")


def write_moved(path: StalePath) -> Iterator[Candidate]:
    return _spoilers_moved(path) if not all(place.in_optimizer for place in path.staleness.spoilers) else iter(())


def step_moved(path: StalePath) -> Iterator[Candidate]:
    return _spoilers_moved(path) if all(place.in_optimizer for place in path.staleness.spoilers) else iter(())


def _spoilers_moved(path: StalePath) -> Iterator[Candidate]:
    """The lines that change the weights go after the backward pass, alone or with the rest of their update."""
    stacks = path.spoiling
    depth = min((common_length(stack, path.failed) for stack in stacks), default=0)
    if path.staleness.is_freed or not stacks or any(len(stack) <= depth for stack in (*stacks, path.failed)):
        return
    failed = path.failed[depth]
    spoilers = [stack[depth] for stack in stacks]
    if any(each.body is not failed.body or each.span > failed.span for each in spoilers):
        return
    units = sorted({_beside(each, failed) for each in spoilers}, key=lambda unit: unit.lineno)
    block = lines.block_of(units[0], failed.body)
    start = block.index(units[0])
    while (
        start
        and isinstance(block[start - 1], ast.Expr)
        and any(word in ast.unparse(block[start - 1]) for word in _PARTS_OF_AN_UPDATE)
    ):
        start -= 1
    backward = failed.beside(_beside(failed, spoilers[0]))
    only_the_step = f"move `{ast.unparse(spoilers[0].node)}` to after the backward pass"
    moves: list[tuple[list[ast.stmt], Statement, list[Edit], str]] = [
        (units, backward, [], only_the_step),
        (
            [*block[start : block.index(units[0])], *units],
            end_of_update(backward),
            [],
            f"move the update of `{ast.unparse(spoilers[0].node)}` to after this one",
        ),
    ]
    if restriction := _restricted_to_its_own(path, backward):
        moves.insert(1, (units, backward, restriction, f"{only_the_step}, and pass `inputs` to that"))
    for moved, anchor, other_edits, summary in moves:
        if all(lines.has_own_lines(failed.file, each) for each in (*moved, anchor.node)):
            insertion = lines.inserted_after(
                failed.file, anchor.node, [lines.text_of(failed.file, each) for each in moved]
            )
            yield Candidate(summary, (*(lines.deleted(failed.file, each) for each in moved), insertion, *other_edits))


def _restricted_to_its_own(path: StalePath, backward: Statement) -> list[Edit]:
    """Keeps the failing loss from the other networks, by naming those that the next step is for."""
    match backward.node, end_of_update(backward).node:
        case ast.Expr(ast.Call(ast.Attribute(_, "backward")) as call), ast.Expr(ast.Call(ast.Attribute(_, "step"))):
            left = own_weights(path, backward)
        case _:
            return []
    parts = []
    for holder in (each for each in path.live.reachable_from(backward) if isinstance(each.value, Module)):
        weights = list(holder.value.parameters())
        if weights and all(each.requires_grad and id(each) in left for each in weights):
            parts.append(f"{holder.spelling}.parameters()")
            left -= set(map(id, weights))
    inputs = f"list({parts[0]})" if len(parts) == 1 else f"[{', '.join(f'*{part}' for part in parts)}]"
    return [lines.with_keyword(backward.file, call, "inputs", inputs)] if parts and not left else []


def _beside(statement: Statement, other: Statement) -> ast.stmt:
    """The largest statement around the one that leaves the other out."""
    return [each for each in statement.around if isinstance(each, ast.stmt) and each not in other.around][-1]
