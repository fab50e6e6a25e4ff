"""Proposes edits for stale weights and stale graphs. It proposes generously: none is advised until it has been run."""

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_inplace.diagnosis.cuts import weight_ids
from lightning_inplace.diagnosis.stale_path import StalePath
from lightning_inplace.fixes import lines
from lightning_inplace.fixes.carried import cache_reset, carried_candidates
from lightning_inplace.fixes.detaches import (
    detach_candidate,
    detached_at_source,
    detached_at_use,
    detached_between_rounds,
    detached_earlier,
    names_of,
    repeats_an_update,
    without_graph,
)
from lightning_inplace.fixes.edits import Candidate, Edit, Problem
from lightning_inplace.fixes.idle_code import is_set_elsewhere, may_train_later
from lightning_inplace.fixes.recompute import Forward, edits_for, forwards_of
from lightning_inplace.fixes.reorder import step_moved, write_moved
from lightning_inplace.fixes.separate_losses import kept_to_their_own
from lightning_inplace.gaps import Gaps
from lightning_inplace.report import Cure
from lightning_inplace.source.statements import Statement, key_of

_MOST_OF_A_KIND = 3
_TWO_PASSES = "two backward passes go through one graph, with no step between them"
_KEPT_ACROSS_A_STEP = "a graph that is kept lets the earlier loss reach weights that it may not be meant to train"
_IDLE_TERM = "one term of this loss trains nothing as it is written, which is seldom meant"
_TRAINED_LATER = "a line that has not run yet gives an optimizer the weights that would be cut off"
_PRESET = "another line gives that attribute a value, which the edit would overwrite"

Family = Callable[[StalePath], Iterable[Candidate]]


def stale_problem(path: StalePath, leaked_into: list[Tensor], building: set[tuple[str, int]], gaps: Gaps) -> Problem:
    """`leaked_into` hold gradient from before another optimizer's step. `building` are the lines that have made one."""
    is_trained_later = may_train_later(path, building)
    may_be_preset = is_set_elsewhere(path)
    candidates: dict[tuple[Edit, ...], Candidate] = {}
    for family in _families(path):
        with gaps.guarding("propose an edit"):
            found = {candidate.edits: candidate for candidate in family(path) if candidate.edits}
            for candidate in list(found.values())[:_MOST_OF_A_KIND]:
                doubt = _IDLE_TERM if path.has_idle_term else candidate.doubt
                doubt = doubt or (_TRAINED_LATER if is_trained_later and family in _CUTTING else "")
                doubt = doubt or (_PRESET if may_be_preset and candidate.recomputes else "")
                candidates.setdefault(candidate.edits, replace(candidate, doubt=doubt))
    failing = frozenset((statement.file, statement.span[0]) for statement in path.failed)
    return Problem(failing, tuple(candidates.values()), len(path.stale), _clearing(path, leaked_into))


def _families(path: StalePath) -> list[Family]:
    """The kinds of edit to try for this fault, in order.

    An edit that keeps every value goes before one that uses newer weights, unless it would stop their learning.
    """
    if any(key_of(call.func).lstrip(".") == "grad" for _, call in _freeing_calls(path)) and not path.has_stepped:
        return [_for_grad]
    if path.has_idle_term:
        return [_reattached, _recomputed, detached_at_use]
    if path.is_state and path.holders:
        learners = set(map(id, path.cut.learners))
        is_data = learners and learners.isdisjoint(map(id, path.cut.losers))  # as an actor's moves are to its critic
        is_data = is_data or not path.graph.children.keys() >= set(path.holders[0].nodes())  # a sample of a memory
        return [without_graph, carried_candidates] if is_data else [carried_candidates, without_graph]
    if path.is_carried_on:
        return [carried_candidates, without_graph, _recomputed, detached_at_use]
    detaching: list[Family] = [without_graph, detached_at_use]
    renewing: list[Family] = [_second_verdict, write_moved, _recomputed, _cache_cleared, step_moved, _retained]
    needs_gradient = path.cut.cure is Cure.RECOMPUTE and path.cut.edges and not repeats_an_update(path)
    if needs_gradient and not path.why_old_may_be_meant():
        return [_unused_result, detached_earlier, kept_to_their_own, *renewing, *detaching]
    first: list[Family] = [_unused_result, *detaching]
    first.insert(1 if path.is_shared_with_another_loss() else len(first), _second_forward)
    first.insert(1 if path.cut.was_passed_over else len(first), detached_earlier)
    return [detached_at_source, detached_between_rounds, *first, kept_to_their_own, *renewing]


def _second_verdict(path: StalePath) -> Iterator[Candidate]:
    """A discriminator's verdict serves two losses. The first gets a detached input, and the second a new verdict."""
    is_freed_in_this_batch = path.staleness.is_freed and not path.cut.is_from_earlier_batch
    for forward in forwards_of(path, path.outdated) if is_freed_in_this_batch and path.outdated else ():
        inputs = _inputs_of(path, forward, path.old - path.outdated)
        if inputs and (again := edits_for(path, forward, may_move=False)):
            first = detach_candidate(path, inputs, "")
            yield _recomputing(path, f"{first.summary}, and compute {_names(forward)} again", [*first.edits, *again])


def _second_forward(path: StalePath) -> Iterator[Candidate]:
    """An earlier loss needs the graph behind the cut, so this loss gets a forward pass of its own from there."""
    shared = path.graph.above(user for user, _ in path.cut.edges) & path.old
    for forward in forwards_of(path, shared) if shared and not path.cut.is_from_earlier_batch else ():
        first = detach_candidate(path, _inputs_of(path, forward, {made for _, made in path.cut.edges}), "")
        if first.edits and (edits := edits_for(path, forward, first.edits, may_move=False)):
            summary = f"compute {_names(forward)} again {forward.where}, from a detached input"
            yield Candidate(summary, tuple(edits), recomputes=True)


def _inputs_of(path: StalePath, forward: Forward, nodes: set[Any]) -> list[tuple[Statement, ast.expr]]:
    """The variables that the forward pass reads, and that hold one of these nodes."""
    mentions = ((each, node) for each in forward.statements for node in ast.walk(each.node))
    reads = ((each, node) for each, node in mentions if isinstance(node, (ast.Name, ast.Attribute)))
    return [
        (each, node) for each, node in reads if isinstance(node.ctx, ast.Load) and path.nodes_in(node, each) & nodes
    ]


def _recomputed(path: StalePath) -> Iterator[Candidate]:
    """First all that is out of date. If a graph was freed, the part behind that must be made again as well."""
    freed = path.graph.above(path.stale) & path.old
    for forward in forwards_of(path, path.outdated | freed):
        edits = edits_for(path, forward)
        verb = "move {} to" if len(edits) > len(forward.statements) else "compute {} again"
        yield _recomputing(path, f"{verb.format(_names(forward))} {forward.where}", edits)
    # After `value = next_value`, the line to repeat is the one that gave `value` its first value, before the loop.
    for use in path.uses[:1] if path.cut.is_from_earlier_batch else ():
        anchor = use.statement
        key = key_of(use.expressions[0])
        assignments = (
            each for each in ast.walk(anchor.body) if isinstance(each, ast.Assign) and each.lineno < anchor.span[0]
        )
        for first in (
            each for each in assignments if key_of(each.targets[0]) == key and isinstance(each.value, ast.Call)
        ):
            forward = Forward([anchor.beside(first)], anchor)
            yield _recomputing(path, f"compute {_names(forward)} {forward.where}", edits_for(path, forward))


def _cache_cleared(path: StalePath) -> Iterator[Candidate]:
    """A value that is computed only when it is missing, as after `if self.cache is None`, goes missing again."""
    return (_recomputing(path, summary, edits) for summary, edits in cache_reset(path))


def _reattached(path: StalePath) -> Iterator[Candidate]:
    """A score of detached fakes has been used again for the generator, which needs one of the fakes themselves."""
    for forward in forwards_of(path, path.outdated | (path.tainted & path.old)):
        calls = (
            (each, node) for each in forward.statements for node in ast.walk(each.node) if isinstance(node, ast.Call)
        )
        changes = [
            lines.replaced(statement.file, call, ast.unparse(call.func.value))
            for statement, call in calls
            if isinstance(call.func, ast.Attribute) and call.func.attr == "detach"
        ]
        if changes:
            summary = f"compute {_names(forward)} again {forward.where}, with no detach"
            meaning = "That term of the loss then trains the network which made its input."
            yield Candidate(summary, tuple(edits_for(path, forward, changes, may_move=False)), meaning=meaning)


def _recomputing(path: StalePath, summary: str, edits: list[Edit]) -> Candidate:
    networks = path.stale_networks
    if path.staleness.is_freed and not path.has_stepped:
        meaning = f"Each loss has a forward pass of its own, and both train {networks}."
        return Candidate(summary, tuple(edits), meaning=meaning, doubt=_TWO_PASSES, recomputes=True)
    meaning = f"This loss has a forward pass of its own, and still trains {networks}."
    if path.changed_weights:
        changed = path.live.networks_of(path.changed_weights)
        meaning = f"The same losses train the same networks, and this one now sees the updated {changed}."
    if doubt := path.why_old_may_be_meant():
        meaning += " Any comparison with the old value is lost."
    return Candidate(summary, tuple(edits), meaning=meaning, doubt=doubt, recomputes=True)


def _names(forward: Forward) -> str:
    return names_of(forward.statements[-1])


def _freeing_calls(path: StalePath) -> list[tuple[str, ast.Call]]:
    innermost = [stack[-1] for stack in path.spoiling if stack and path.staleness.is_freed]
    return [(each.file, each.around[0]) for each in innermost if isinstance(each.around[0], ast.Call)]


def _retained(path: StalePath) -> Iterator[Candidate]:
    """Never once the weights behind the graph have changed, since it would then hold values that are out of date."""
    if path.has_stepped and not path.cut.was_passed_over:
        return
    edits = tuple(lines.with_keyword(file, call, "retain_graph") for file, call in _freeing_calls(path))
    meaning = f"Both losses run back through one forward pass, and reach {path.stale_networks}."
    doubt = _KEPT_ACROSS_A_STEP if path.has_stepped else _TWO_PASSES
    yield Candidate("keep the graph in the earlier backward pass", edits, meaning=meaning, doubt=doubt)


def _for_grad(path: StalePath) -> Iterator[Candidate]:
    """`autograd.grad` has freed the graph. The controls find out what the script does with its result."""
    calls = _freeing_calls(path)
    retaining = tuple(lines.with_keyword(file, call, "retain_graph") for file, call in calls)
    creating = tuple(lines.with_keyword(file, call, "create_graph") for file, call in calls)
    constant = "What `grad` returns is a constant, and no gradient flows through it."
    yield Candidate("pass `retain_graph=True` to `grad`", retaining, meaning=constant, control=creating)
    # If other results change no gradient, then as written they train nothing, which is never what a penalty is for.
    around = "tuple(None if each is None else 1 - 2 * each for each in ", ")"
    distorting = (*retaining, *(edit for file, call in calls for edit in lines.wrapped(file, call, *around)))
    learning = "The loss now also trains the weights through what `grad` returns, as a gradient penalty must."
    yield Candidate("pass `create_graph=True` to `grad`", creating, meaning=learning, control=distorting)


def _unused_result(path: StalePath) -> Iterator[Candidate]:
    """The script has run a new forward pass, but goes on with the old one's result."""
    later = path.graph.places_of(path.tainted - path.old)
    for statement in path.statements.of(later[0]) if later else []:
        read = {
            each.id
            for each in ast.walk(statement.body)
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
        }
        recent = (each for each in path.run_between(path.spoiled_at, later[0].serial) if each.body is statement.body)
        targets = (target for each in recent if each != statement for target in each.targets())
        unused = [each for each in targets if isinstance(each, ast.Name) and each.id not in {*read, "_"}]
        stale = [
            each
            for each in ast.walk(statement.node)
            if isinstance(each, ast.Name) and path.nodes_in(each, statement) & path.old
        ]
        for fresh in (each for each in unused if stale and path.nodes_in(each, statement)):
            edits = tuple(lines.replaced(statement.file, each, fresh.id) for each in stale if each.id == stale[0].id)
            meaning = f"This loss is computed from `{fresh.id}`, which nothing reads at present."
            doubt = "only you can say which forward pass is meant"
            yield Candidate(f"use `{fresh.id}` in the place of `{stale[0].id}`", edits, meaning=meaning, doubt=doubt)


def _clearing(path: StalePath, leaked_into: list[Tensor]) -> Candidate | None:
    """Zeroes those gradients just before the failing backward pass."""
    leaked = {id(weight) for weight in leaked_into}
    for statement in reversed(path.failed if leaked else []):
        holders = (each for each in path.live.reachable_from(statement) if isinstance(each.value, Optimizer))
        names = {id(each.value): each.spelling for each in reversed(list(holders)) if weight_ids([each.value]) & leaked}
        if names and lines.has_own_lines(statement.file, statement.node):
            calls = [f"{name}.zero_grad()" for name in names.values()]
            meaning = f"The earlier loss leaves no gradient in {path.live.networks_of(leaked_into)}."
            edit = lines.inserted_before(statement.file, statement.node, calls)
            return Candidate(f"call `{calls[0]}` first", (edit,), meaning=meaning)
    return None


_CUTTING = (
    detached_at_source,
    detached_between_rounds,
    detached_at_use,
    _second_verdict,
    detached_earlier,
    without_graph,
    _second_forward,
    kept_to_their_own,
    carried_candidates,
)
