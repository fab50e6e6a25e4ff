"""Finds the statements, and the names in them, through which a stale value reaches the failing loss."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_inplace._torch.tensors import node_of, tensors_in
from lightning_inplace.diagnosis.cuts import Cut, Edge, LossGraph
from lightning_inplace.diagnosis.live_names import LiveNames
from lightning_inplace.source.statements import Statement, Statements, containers_in, holders_of, key_of, uses_of
from lightning_inplace.source.syntax import syntax_of
from lightning_inplace.tracking.places import Place

_MOST_EDGES = 2000
_MOST_USES = 6
SEVERAL_VALUES = (ast.List, ast.Tuple, ast.ListComp, ast.GeneratorExp)


@dataclass
class Staleness:
    """A failed backward pass: its roots, its place, the nodes that cannot run, and the places that spoiled them."""

    roots: Sequence[Any]
    failed: Place
    nodes: set[Any]
    spoilers: list[Place]
    is_freed: bool


@dataclass(frozen=True)
class Use:
    """One statement that takes the stale value in, and the expressions that it takes it by."""

    statement: Statement
    expressions: tuple[ast.expr, ...]
    source: Statement | None  # the statement that computed the value
    place: Place = field(compare=False)


class Handover:
    """One cut of the graph, in the user's own lines and names."""

    def __init__(
        self, staleness: Staleness, graph: LossGraph, stale: set[Any], cut: Cut, live: LiveNames, batch_start: int
    ) -> None:
        self.staleness, self.graph, self.cut = staleness, graph, cut
        self.live, self.batch_start = live, batch_start
        self.statements = Statements()
        self.failed = self.statements.of(staleness.failed)
        self.stale, self.tainted = stale, graph.above(stale)
        self._spans: dict[tuple[int, int], list[Statement]] = {}
        self._first_use = min((each.serial for each in graph.places_of(user for user, _ in cut.edges)), default=0)
        uses = [self._use_of(edge) for edge in self._edges_between_statements()[:_MOST_EDGES]]
        self.are_uses_complete = bool(uses) and None not in uses and len(cut.edges) <= _MOST_EDGES
        self.uses = list(dict.fromkeys(filter(None, uses)))
        # The statements that must run again for the stale part to be new.
        sources = [use.source for use in self.uses if use.source] if cut.is_from_earlier_batch else []
        self._home = sources[0].scope if sources else None
        self.computing = self.lines_of(graph.places_of(stale))

    def live_targets(self, targets: list[str]) -> list[str]:
        """Of `a, b = losses()`, those that the failing loss was computed from."""
        values = {name: self.live.value_of(ast.parse(name, mode="eval").body, "") for name in targets}
        in_graph = [name for name, value in values.items() if getattr(value, "grad_fn", None) in self.tainted]
        return in_graph or targets

    def _edges_between_statements(self) -> list[Edge]:
        """Moves each edge of the cut down to where a name hands the value over, but not into the stale part."""
        found, pending, seen = [], list(reversed(self.cut.edges)), set()
        while pending:
            user, made = edge = pending.pop()
            if edge in seen:
                continue
            seen.add(edge)
            is_inside = not self.cut.is_from_earlier_batch and self._innermost(user) == self._innermost(made)
            if is_inside and made not in self.stale:
                pending += [(made, child) for child in self.graph.children[made] if child in self.tainted]
            else:
                found.append(edge)
        return found

    def _innermost(self, node: Any) -> Statement | None:
        place = self.graph.index.place_of(node)
        return next(reversed(self.statements.of(place)), None) if place else None

    def _use_of(self, edge: Edge) -> Use | None:
        place, origin = map(self.graph.index.place_of, edge)
        if place is None:
            return None
        using, computing = self.statements.of(place), self.statements.of(origin) if origin else []
        if origin is None:
            return self._use_by_value(edge[1], place, using)
        if not self.cut.is_from_earlier_batch:
            # The callers that both have in common are still running, and have assigned nothing yet.
            shared = common_length(using, computing)
            if shared == len(using) and shared:  # one statement does both
                inner = computing[shared - 1].around[0]
                return Use(using[-1], (inner,), using[-1], place) if isinstance(inner, ast.expr) else None
            using, computing = using[shared:], computing[shared:]
        holders = holders_of(computing)
        # An earlier batch's value is cut off in the training function, once. Any other is cut off where it is used.
        for statement in using if self.cut.is_from_earlier_batch else reversed(using):
            same_scope = [
                each for each in computing if each.scope is statement.scope or not hasattr(each.scope, "name")
            ]
            keys = holders_of(same_scope) | {key for key in holders if key.startswith(".")}
            keys = (
                keys if any(uses_of(keys, each.node) for each in using) or self.cut.is_from_earlier_batch else holders
            )
            if self.cut.is_from_earlier_batch:
                keys -= self._assigned_anew(statement, place)
            is_storing = isinstance(getattr(statement.around[0], "ctx", None), ast.Store)
            running = statement.node if is_storing else statement.around[0]
            if expressions := uses_of(keys, running) or _updated_target(statement, keys):
                key = key_of(expressions[0])
                sources = [each for each in computing if key in holders_of([each])]
                named = [each for each in sources if key in map(key_of, each.targets())]
                sources = named or sources
                source = next(
                    (each for each in sources if each.scope is statement.scope), sources[-1] if sources else None
                )
                return Use(statement, tuple(expressions), source, place)
        return None

    def run_between(self, first: int, last: int) -> list[Statement]:
        """The statements of the operations between two serial numbers."""
        if (first, last) not in self._spans:
            places = {each.key: each for each in self.graph.index.places if first < each.serial < last}.values()
            self._spans[first, last] = list(dict.fromkeys(each for one in places for each in self.statements.of(one)))
        return self._spans[first, last]

    def _run_in_batch_before(self, place: Place) -> list[Statement]:
        """The statements that this batch has finished by then."""
        running = self.statements.of(place)
        return [each for each in self.run_between(self.batch_start, self._first_use) if each not in running]

    def _assigned_anew(self, statement: Statement, place: Place) -> set[str]:
        """The variables that once held the stale value, but now hold this batch's, as `out` does after `last = out`."""
        finished = (each for each in self._run_in_batch_before(place) if isinstance(each.node, ast.Assign))
        in_reach = (each for each in finished if each.scope is statement.scope)
        return {target.id for each in in_reach for target in each.targets() if isinstance(target, ast.Name)}

    def growing_containers(self) -> list[str]:
        """The lists that hold this batch's tensors beside the stale ones. To detach them whole would cut off both."""
        found = []
        for use in self.uses[:_MOST_USES] if self.cut.is_from_earlier_batch else []:
            grown = holders_of(self._run_in_batch_before(use.place)) & containers_in(syntax_of(use.statement.file))
            found += [name_of(each) for each in use.expressions if key_of(each) in grown]
        return list(dict.fromkeys(found))

    def would_cut_too_much(self) -> bool:
        """Whether an expression holds sound tensors of this loss as well as the stale ones."""
        sound = self.graph.children.keys() - self.tainted
        for use in self.uses:
            for expression in use.expressions:
                held = tensors_in(self.live.value_of(expression, use.place.module))
                is_mixed = len(held) > 1 and any(node_of(each) in sound for each in held)
                if is_mixed or isinstance(expression, SEVERAL_VALUES):
                    return True
        return False

    def _use_by_value(self, made: Any, place: Place, using: list[Statement]) -> Use | None:
        """For a value from before tracking began, which only a variable that still holds it can name."""
        for statement in reversed(using):
            names = (each for each in ast.walk(statement.around[0]) if isinstance(each, (ast.Name, ast.Attribute)))
            held = [each for each in names if getattr(self.live.value_of(each, place.module), "grad_fn", None) is made]
            if held:
                return Use(statement, tuple(held), None, place)
        return None

    def line_of(self, place: Place) -> Statement | None:
        """The statement of the training function that a place was reached from."""
        at_home = (each for each in self.statements.of(place) if each.scope is self._home)
        return next(at_home, None) or self.outside_failure(place)

    def lines_of(self, places: list[Place]) -> list[Statement]:
        return list(dict.fromkeys(filter(None, map(self.line_of, places))))

    def is_shared_with_another_loss(self) -> bool:
        """Whether another loss is computed from a line that a detach would change, and so would be cut off as well."""
        downstream = self.graph.above(user for user, _ in self.cut.edges)
        own = {each for place in self.graph.places_of(downstream) for each in self.statements.of(place)} | {
            *self.failed
        }
        computing = own - {*self.failed}
        for scope in {statement.scope for statement in computing}:
            holders = holders_of([each for each in computing if each.scope is scope])
            spans = {each.node for each in own}
            for node in ast.walk(scope):
                is_other = isinstance(node, (ast.Assign, ast.AugAssign, ast.Expr)) and node not in spans
                if is_other and not _only_collects(node) and uses_of(holders, node):
                    return True
        return False

    def failed_line(self) -> Statement | None:
        """The failed statement in the function that also changed the weights, which may only call the backward."""
        spoilers = (self.statements.of(place) for place in self.staleness.spoilers)
        shared = max((common_length(each, self.failed) for each in spoilers), default=len(self.failed))
        return self.failed[min(shared, len(self.failed) - 1)] if self.failed else None

    def outside_failure(self, place: Place) -> Statement | None:
        """The statement at which a place's callers part from those of the failed backward pass."""
        statements = self.statements.of(place)
        return statements[min(common_length(statements, self.failed), len(statements) - 1)] if statements else None


def common_length(first: list[Statement], second: list[Statement]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def name_of(expression: ast.expr) -> str:
    """`table` for `table[rows]`, but `cache["key"]` whole."""
    is_indexed = isinstance(expression, ast.Subscript) and not isinstance(expression.slice, ast.Constant)
    return name_of(expression.value) if is_indexed else ast.unparse(expression)  # type: ignore[attr-defined]


def _updated_target(statement: Statement, keys: set[str]) -> list[ast.expr]:
    """`total` in `total += loss`."""
    node = statement.node
    return [node.target] if isinstance(node, ast.AugAssign) and key_of(node.target) in keys else []


def _only_collects(statement: ast.AST) -> bool:
    """True for `history.append(loss)`. Whatever reads the list is judged in its turn."""
    return getattr(getattr(getattr(statement, "value", None), "func", None), "attr", "") == "append"
