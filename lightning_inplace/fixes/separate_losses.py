"""Edits that keep each loss to the weights of its own optimizer, where several losses are made from shared values."""

import ast
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from lightning_inplace.diagnosis.cuts import weight_ids
from lightning_inplace.diagnosis.stale_path import StalePath
from lightning_inplace.fixes import lines
from lightning_inplace.fixes.detaches import detach_candidate
from lightning_inplace.fixes.edits import Candidate
from lightning_inplace.source.statements import Statement, key_of, uses_of

_HOLDERS = (ast.Name, ast.Attribute, ast.Subscript)


def own_weights(path: StalePath, backward: Statement) -> set[int]:
    """The ids of the weights of the optimizer that steps next after this backward pass, in the same block."""
    block = lines.block_of(backward.node, backward.body)
    later = (node for each in block[block.index(backward.node) :] for node in ast.walk(each))
    receivers = (node.value for node in later if isinstance(node, ast.Attribute) and node.attr == "step")
    values = (path.live.value_in(each, backward) for each in receivers)
    return weight_ids([each for each in values if isinstance(each, Optimizer)][:1])


def kept_to_their_own(path: StalePath) -> Iterator[Candidate]:
    """Each loss takes what other optimizers' weights have computed as a constant, as peers do in mutual learning."""
    graph = path.graph
    own = own_weights(path, path.failed[-1]) if path.failed else set()
    from_own = _made_from(path, own)
    from_stepped = _made_from(path, path.stepped_ids)
    is_entangled = from_own & from_stepped & path.stale  # no detach can part the two there
    if is_entangled or not (own and path.stepped_ids):
        return
    nodes = from_own | (graph.children.keys() - path.old)
    if not (used := _uses_of_nodes(path, path.lines_of(graph.places_of(nodes)), path.old - from_own)):
        return
    if path.staleness.is_freed and path.failed not in path.spoiling:  # the earlier loss has lines of its own
        earlier = path.run_for_other_losses(graph.places_of(graph.children)[0])
        used += _uses_of_nodes(path, earlier, path.old - from_stepped)
    names = ", ".join(dict.fromkeys(f"`{ast.unparse(expression)}`" for _, expression in used))
    edits = detach_candidate(path, used, "").edits
    yield Candidate(f"detach {names}, so that each loss reaches only its own weights", edits)


def _uses_of_nodes(path: StalePath, statements: list[Statement], foreign: set[Any]) -> list[tuple[Statement, ast.expr]]:
    """Where these statements read a value that holds only `foreign` nodes."""
    found: list[tuple[Statement, ast.expr]] = []
    for statement in statements:
        mentions = (each for each in ast.walk(statement.node) if isinstance(each, _HOLDERS))
        held = {each: path.nodes_in(each, statement) for each in mentions}
        wanted = [each for each, nodes in held.items() if nodes and nodes <= foreign]
        found += [(statement, use) for use in uses_of(set(map(key_of, wanted)), statement.node) if use in wanted]
    return found


def _made_from(path: StalePath, weights: set[int]) -> set[Any]:
    return path.graph.above(node for node, weight in path.graph.weights.items() if id(weight) in weights)
