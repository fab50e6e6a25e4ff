"""Edits that cut a loss off from a stale value, by a detach or by `no_grad`."""

import ast
from collections import deque
from collections.abc import Iterator

from torch import Tensor

from lightning_inplace.diagnosis.cuts import Cut
from lightning_inplace.diagnosis.stale_path import SEVERAL_VALUES, StalePath
from lightning_inplace.fixes import lines
from lightning_inplace.fixes.edits import Candidate
from lightning_inplace.fixes.recompute import end_of_update
from lightning_inplace.source.statements import Statement, holders_of, is_attribute, key_of, uses_of
from lightning_inplace.text import location


def repeats_an_update(path: StalePath) -> bool:
    """True where one line trains a network again on the same input, whose maker has not stepped, as with a critic."""
    return path.staleness.is_freed and path.cut.was_passed_over and path.failed in path.spoiling


def detached_at_use(path: StalePath) -> Iterator[Candidate]:
    """At the cut that the graph suggests, and then where the old values meet the first new operation."""
    boundary = Cut(None, path.graph.edges_into(path.tainted & path.old))
    boundary.is_from_earlier_batch = path.cut.is_from_earlier_batch
    waiting = set(map(id, path.graph.weights.values())) & path.cut.trained - path.stepped_ids
    for each in (path, StalePath(path.staleness, path.graph, boundary, path.live, path.ledger)):
        graph = each.graph
        edges = each.cut.edges
        learners = set(map(id, graph.weights_in(graph.below(graph.roots, without=edges))))
        if not learners or (waiting and waiting.isdisjoint(learners) and not repeats_an_update(path)):
            continue  # the loss would be left with nothing to train
        used = [(use.statement, expression) for use in each.uses for expression in use.expressions]
        used = [pair for pair in used if isinstance(getattr(pair[1], "ctx", ast.Load()), ast.Load)]
        losers = path.live.networks_of(graph.weights_in(graph.below(made for _, made in edges)))
        yield detach_candidate(
            path, used, f"It is a constant in this loss, which no longer trains {losers} through it."
        )


def detached_at_source(path: StalePath) -> Iterator[Candidate]:
    """No loss needs the graph of a value from networks that no optimizer trains, such as an agent's target."""
    cut = path.cut
    sources = list(dict.fromkeys(use.source for use in path.uses if use.source))
    if cut.is_from_earlier_batch or not (cut.trained and cut.losers and cut.trained.isdisjoint(map(id, cut.losers))):
        return
    has_run = {each.node for each in path.run_between(path.ledger.batch_start, path.staleness.failed.serial)}
    edits = []
    for source in sources:
        node = source.node
        if not (isinstance(node, ast.Assign) and isinstance(path.live.value_in(node.targets[0], source), Tensor)):
            return
        simple = (each for each in ast.walk(source.body) if isinstance(each, ast.stmt) and not hasattr(each, "body"))
        holders = holders_of([source])
        if any(uses_of(holders, each) for each in simple if each not in has_run):
            return  # that line may need the graph
        edits += lines.detached(source.file, node.value)
    yield Candidate(f"detach {', '.join(map(names_of, sources))} where it is computed", tuple(edits))


def detached_between_rounds(path: StalePath) -> Iterator[Candidate]:
    """For `hidden = block(hidden)` with an update in each round. The first round keeps the graph of its input."""
    for use in path.uses[:1]:
        update = next((each for each in path.failed if each.body is use.statement.body), None)
        name = use.expressions[0]
        is_own_result = use.statement == use.source and key_of(name) in map(key_of, use.statement.targets())
        if is_own_result and update and isinstance(name, ast.Name) and not path.cut.is_from_earlier_batch:
            before, after = lines.around_to_detach(path.live.value_in(name, update))
            last = end_of_update(update, name.id).node
            edit = lines.inserted_after(update.file, last, [f"{name.id} = {before}{name.id}{after}"])
            yield Candidate(f"detach `{name.id}` after each update", (edit,))


def detach_candidate(path: StalePath, used: list[tuple[Statement, ast.expr]], meaning: str) -> Candidate:
    edits = []
    for statement, expression in used:
        value = [] if isinstance(expression, SEVERAL_VALUES) else path.live.value_in(expression, statement)
        edits += lines.detached(statement.file, expression, value)
    names = ", ".join(list(dict.fromkeys(f"`{ast.unparse(expression)}`" for _, expression in used))[:3])
    where = location(used[0][0].frame()) if used else ""
    return Candidate(f"detach {names} at {where}", tuple(edits), meaning=meaning)


def detached_earlier(path: StalePath) -> Iterator[Candidate]:
    """In the statements that read the value before its graph was freed, and that are no part of this loss."""
    graph = path.graph
    made = graph.places_of(path.tainted & path.old)
    if not (path.staleness.is_freed and made) or path.cut.is_from_earlier_batch:
        return
    computing = path.lines_of(made)
    others = path.run_for_other_losses(made[0])
    keys = holders_of(computing)
    used = []
    for statement in others:  # another method reaches the value only through an attribute
        is_at_home = any(statement.body is line.body for line in computing)
        in_reach = {key for key in keys if is_at_home or is_attribute(key)}
        used += [(statement, expression) for expression in uses_of(in_reach, statement.node)]
    yield detach_candidate(
        path, used, f"The earlier loss no longer trains {path.stale_networks}, and only this one does."
    )


def without_graph(path: StalePath) -> Iterator[Candidate]:
    """For a value that is made once or stored, and that no loss of its own batch needs a graph for."""
    graph = path.graph
    computing = path.lines_of(graph.places_of(made for _, made in path.cut.edges))
    running = path.statements.of_all(graph.places_of(graph.children.keys() - path.old))
    is_stored = any(isinstance(holder.value, (list, deque)) for holder in path.holders)
    if not path.cut.is_from_earlier_batch or not (is_stored or running.isdisjoint(computing)):
        return
    users = graph.places_of(user for user, _ in path.cut.edges)
    if not path.statements.of_all(users).isdisjoint(computing):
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
    names = ", ".join(names_of(line) for line in computing[:3])
    yield Candidate(f"compute {names} with no graph", tuple(edits), meaning=meaning)


def names_of(last: Statement) -> str:
    return ", ".join(f"`{ast.unparse(each)}`" for each in last.targets()[:3]) or f"`{ast.unparse(last.node)}`"
