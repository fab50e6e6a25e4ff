"""Proposes edits for stale weights and stale graphs. It proposes generously: none is advised until it has been run."""

import ast
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_inplace.diagnosis.cuts import Cut, stepped_since, weight_ids
from lightning_inplace.diagnosis.stale_path import SEVERAL_VALUES, StalePath, common_length
from lightning_inplace.fixes import lines
from lightning_inplace.fixes.carried import cache_reset, carried_candidates
from lightning_inplace.fixes.edits import Candidate, Edit, Problem
from lightning_inplace.fixes.own_weights import kept_to_their_own, own_weights
from lightning_inplace.fixes.recompute import Forward, edits_for, end_of_update, forwards_of
from lightning_inplace.gaps import Gaps
from lightning_inplace.report import Cure
from lightning_inplace.source.statements import Statement, holders_of, is_attribute, key_of, uses_of
from lightning_inplace.source.syntax import syntax_of
from lightning_inplace.text import location
from lightning_inplace.tracking.positions import span_of

_MOST_OF_A_KIND = 3
_TWO_PASSES = "two backward passes go through one graph, with no step between them"
_KEPT_ACROSS_A_STEP = "a graph that is kept lets the earlier loss reach weights that it may not be meant to train"
_IDLE_TERM = "one term of this loss trains nothing as it is written, which is seldom meant"
_TRAINED_LATER = "a line that has not run yet gives an optimizer the weights that would be cut off"
_PARTS_OF_AN_UPDATE = ("backward", "zero_grad", "clip_grad", "step", "unscale_")

Family = Callable[[StalePath], Iterable[Candidate]]


def stale_problem(path: StalePath, leaked_into: list[Tensor], building: set[tuple[str, int]], gaps: Gaps) -> Problem:
    """`leaked_into` hold gradient from before another optimizer's step. `building` are the lines that have made one."""
    may_train_later = _may_train_later(path, building)
    candidates: dict[tuple[Edit, ...], Candidate] = {}
    for family in _families(path):
        with gaps.guarding("propose an edit"):
            found = {candidate.edits: candidate for candidate in family(path) if candidate.edits}
            for candidate in list(found.values())[:_MOST_OF_A_KIND]:
                doubt = _IDLE_TERM if path.has_idle_term else candidate.doubt
                doubt = doubt or (_TRAINED_LATER if may_train_later and family in _CUTTING else "")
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
        return [_reattached, _recomputed, _detached_at_use]
    if path.is_state and path.holders:
        learners = set(map(id, path.cut.learners))
        is_data = learners and learners.isdisjoint(map(id, path.cut.losers))  # as an actor's moves are to its critic
        is_data = is_data or not path.graph.children.keys() >= set(path.holders[0].nodes())  # a sample of a memory
        return [_without_graph, carried_candidates] if is_data else [carried_candidates, _without_graph]
    if path.is_carried_on:
        return [carried_candidates, _without_graph, _recomputed, _detached_at_use]
    detaching: list[Family] = [_without_graph, _detached_at_use]
    needs_gradient = path.cut.cure is Cure.RECOMPUTE and path.cut.edges and not _repeats_an_update(path)
    if needs_gradient and not path.why_old_may_be_meant():
        return [
            _unused_result,
            _detached_earlier,
            kept_to_their_own,
            _write_moved,
            _recomputed,
            _cache_cleared,
            _step_moved,
            _retained,
            *detaching,
        ]
    first: list[Family] = [_unused_result, *detaching]
    first.insert(1 if path.is_shared_with_another_loss() else len(first), _second_forward)
    first.insert(1 if path.cut.was_passed_over else len(first), _detached_earlier)
    return [
        _detached_at_source,
        *first,
        kept_to_their_own,
        _write_moved,
        _recomputed,
        _cache_cleared,
        _step_moved,
        _retained,
    ]


def _may_train_later(path: StalePath, building: set[tuple[str, int]]) -> bool:
    """Whether the stale part's weights have no optimizer yet, and a line that has not run would give them one."""
    idle = [each for each in path.stale_weights if id(each) not in path.cut.trained]
    names = set(re.findall(r"[^\W\d]\w*", path.live.networks_of(idle))) - {"self", "weight", "bias"} if idle else set()
    for file in {statement.file for statement in (*path.failed, *path.computing)}:
        for call in (each for each in ast.walk(syntax_of(file)) if isinstance(each, ast.Call)):
            name = key_of(call.func).lstrip(".")
            is_building = name == "add_param_group" or (name[:1].isupper() and hasattr(torch.optim, name))
            has_run = any((file, line) in building for line in range(call.lineno, span_of(call)[1] + 1))
            if is_building and not has_run and names & set(re.findall(r"\w+", ast.unparse(call))):
                return True
    return False


def _repeats_an_update(path: StalePath) -> bool:
    """True where one line trains a network again on the same input, whose maker has not stepped, as with a critic."""
    return path.staleness.is_freed and path.cut.was_passed_over and path.failed in path.spoiling


def _detached_at_use(path: StalePath) -> Iterator[Candidate]:
    """At the cut that the graph suggests, and then where the old values meet the first new operation."""
    boundary = Cut(None, path.graph.edges_into(path.tainted & path.old))
    boundary.is_from_earlier_batch = path.cut.is_from_earlier_batch
    stepped = weight_ids(stepped_since(path.graph, path.stale, path.ledger))
    waiting = set(map(id, path.graph.weights.values())) & path.cut.trained - stepped
    for each in (path, StalePath(path.staleness, path.graph, boundary, path.live, path.ledger)):
        graph = each.graph
        edges = each.cut.edges
        learners = set(map(id, graph.weights_in(graph.below(graph.roots, without=edges))))
        if not learners or (waiting and waiting.isdisjoint(learners) and not _repeats_an_update(path)):
            continue  # the loss would be left with nothing to train
        used = [(use.statement, expression) for use in each.uses for expression in use.expressions]
        used = [pair for pair in used if isinstance(getattr(pair[1], "ctx", ast.Load()), ast.Load)]
        losers = path.live.networks_of(graph.weights_in(graph.below(made for _, made in edges)))
        yield _detaching(path, used, f"It is a constant in this loss, which no longer trains {losers} through it.")


def _detached_at_source(path: StalePath) -> Iterator[Candidate]:
    """No loss needs the graph of a value from networks that no optimizer trains, such as an agent's target."""
    is_untrained = path.cut.trained and path.cut.trained.isdisjoint(map(id, path.cut.losers))
    if not (is_untrained and path.cut.losers) or path.cut.is_from_earlier_batch:
        return
    edits = []
    sources = list(dict.fromkeys(use.source for use in path.uses))
    for source in sources:
        match source and source.node:
            case ast.Assign([target], value) if source and isinstance(path.live.value_in(target, source), Tensor):
                edits += lines.detached(source.file, value)
            case _:
                return
    names = ", ".join(_names_of(source) for source in sources if source)
    yield Candidate(f"detach {names} where it is computed", tuple(edits))


def _detaching(path: StalePath, used: list[tuple[Statement, ast.expr]], meaning: str) -> Candidate:
    edits = []
    for statement, expression in used:
        value = [] if isinstance(expression, SEVERAL_VALUES) else path.live.value_in(expression, statement)
        edits += lines.detached(statement.file, expression, value)
    names = ", ".join(list(dict.fromkeys(f"`{ast.unparse(expression)}`" for _, expression in used))[:3])
    where = location(used[0][0].frame()) if used else ""
    return Candidate(f"detach {names} at {where}", tuple(edits), meaning=meaning)


def _detached_earlier(path: StalePath) -> Iterator[Candidate]:
    """In the statements that read the value before its graph was freed, and that are no part of this loss."""
    graph = path.graph
    made = graph.places_of(path.tainted & path.old)
    if not (path.staleness.is_freed and made) or path.cut.is_from_earlier_batch:
        return
    own = {each for place in graph.places_of(graph.children) for each in path.statements.of(place)}
    computing = path.lines_of(made)
    others = (each for each in path.run_between(made[0].serial, path.spoiled_at) if each not in own)
    keys = holders_of(computing)
    used = []
    for statement in others:  # another method reaches the value only through an attribute
        is_at_home = any(statement.body is line.body for line in computing)
        in_reach = {key for key in keys if is_at_home or is_attribute(key)}
        used += [(statement, expression) for expression in uses_of(in_reach, statement.node)]
    yield _detaching(path, used, f"The earlier loss no longer trains {path.stale_networks}, and only this one does.")
    # A discriminator's one verdict serves both losses: the first gets a detached input, and the second a new verdict.
    for forward in forwards_of(path, path.outdated) if path.outdated else ():
        inputs = _inputs_of(path, forward, path.old - path.outdated)
        if inputs and (again := edits_for(path, forward, may_move=False)):
            first = _detaching(path, inputs, "")
            yield _recomputing(path, f"{first.summary}, and compute {_names(forward)} again", [*first.edits, *again])


def _without_graph(path: StalePath) -> Iterator[Candidate]:
    """For a value that is made once or stored, and that no loss of its own batch needs a graph for."""
    graph = path.graph
    computing = path.lines_of(graph.places_of(made for _, made in path.cut.edges))
    running = {
        each for place in graph.places_of(graph.children.keys() - path.old) for each in path.statements.of(place)
    }
    is_stored = any(isinstance(holder.value, (list, deque)) for holder in path.holders)
    if not path.cut.is_from_earlier_batch or not (is_stored or running.isdisjoint(computing)):
        return
    users = graph.places_of(user for user, _ in path.cut.edges)
    if any(each in computing for place in users for each in path.statements.of(place)):
        return
    edits = []
    for line in computing:
        if not lines.has_own_lines(line.file, line.node) or "torch" not in path.live.variables_at(line):
            return
        value = getattr(line.node, "value", None)
        is_one_tensor = len(line.targets()) == 1 and isinstance(path.live.value_in(line.targets()[0], line), Tensor)
        if len(computing) > 1 and is_one_tensor and isinstance(line.node, ast.Assign) and value is not None:
            edits += lines.detached(line.file, value)  # several such blocks would be clumsy
            continue
        block = lines.under(line.file, "with torch.no_grad():", [lines.text_of(line.file, line.node)])
        edits += [lines.inserted_before(line.file, line.node, [block]), lines.deleted(line.file, line.node)]
    losers = path.live.networks_of(path.cut.losers)
    meaning = f"It is a constant, and no loss trains {losers} through it."
    names = ", ".join(_names_of(line) for line in computing[:3])
    yield Candidate(f"compute {names} with no graph", tuple(edits), meaning=meaning)


def _second_forward(path: StalePath) -> Iterator[Candidate]:
    """An earlier loss needs the graph behind the cut, so this loss gets a forward pass of its own from there."""
    shared = path.graph.above(user for user, _ in path.cut.edges) & path.old
    for forward in forwards_of(path, shared) if shared and not path.cut.is_from_earlier_batch else ():
        first = _detaching(path, _inputs_of(path, forward, {made for _, made in path.cut.edges}), "")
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
    summary, edits = cache_reset(path)
    yield _recomputing(path, summary, edits)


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
    return _names_of(forward.statements[-1])


def _names_of(last: Statement) -> str:
    return ", ".join(f"`{ast.unparse(each)}`" for each in last.targets()[:3]) or f"`{ast.unparse(last.node)}`"


def _write_moved(path: StalePath) -> Iterator[Candidate]:
    return _spoilers_moved(path) if not all(place.in_optimizer for place in path.staleness.spoilers) else iter(())


def _step_moved(path: StalePath) -> Iterator[Candidate]:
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
    _detached_at_source,
    _detached_at_use,
    _detached_earlier,
    _without_graph,
    _second_forward,
    kept_to_their_own,
    carried_candidates,
)
