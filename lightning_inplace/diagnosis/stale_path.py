"""Finds the statements, and the names in them, through which a stale value reaches the failing loss."""

import ast
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from lightning_inplace._torch.tensors import node_of, tensors_in
from lightning_inplace.diagnosis.cuts import Cut, Edge, LossGraph, stepped_since, weight_ids
from lightning_inplace.diagnosis.live_names import Holder, LiveNames
from lightning_inplace.source.statements import (
    Statement,
    Statements,
    holders_of,
    is_attribute,
    key_of,
    loads_in,
    uses_of,
)
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.records import Write

_MOST_EDGES = 2000
_MOST_USES = 8
_WORDS_FOR_CONSTANTS = "old|prev|previous|last|before|target|ref|anchor|adv|advantage|baseline|reward|return"
_NAME_OF_AN_OLD_VALUE = re.compile(f"(?<![a-z])({_WORDS_FOR_CONSTANTS})s?(?![a-z])")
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


class StalePath:
    """One cut of the graph, in the user's own lines and names. It holds live values, so it must not be kept.

    Attributes:
        failed: The running statements of the backward pass, outermost first.
        spoiling: The same, for each place that spoiled the graph.
        stale: The nodes that cannot run.
        tainted: Those, and all that were computed from them.
        spoiled_at: The serial number by which they had become stale.
        has_stepped: An optimizer has stepped since they were made. With no optimizer, a write to a weight counts.
        uses: Where the loss takes the stale values in.
        computing: The statements that made the stale nodes.
    """

    def __init__(self, staleness: Staleness, graph: LossGraph, cut: Cut, live: LiveNames, ledger: Ledger) -> None:
        self.staleness = staleness
        self.graph = graph
        self.cut = cut
        self.live = live
        self.ledger = ledger
        self.statements = Statements()
        self.failed = self.statements.of(staleness.failed)
        self.spoiling = [self.statements.of(place) for place in staleness.spoilers]
        self.stale = staleness.nodes & graph.children.keys()
        self.tainted = graph.above(self.stale)
        self.has_stepped = bool(stepped_since(graph, self.stale, ledger) or (not cut.trained and self._written_weights))
        is_earlier = cut.is_from_earlier_batch or not staleness.spoilers
        self.spoiled_at = ledger.batch_start if is_earlier else max(place.serial for place in staleness.spoilers)
        self._spans: dict[tuple[int, int], list[Statement]] = {}
        self._first_use = min((each.serial for each in graph.places_of(user for user, _ in cut.edges)), default=0)
        self.uses = list(dict.fromkeys(filter(None, map(self._use_of, self._edges_between_statements()[:_MOST_EDGES]))))
        sources = [use.source for use in self.uses if use.source] if cut.is_from_earlier_batch else []
        self._home = sources[0].scope if sources else None
        self.computing = self.lines_of(graph.places_of(self.stale))

    @cached_property
    def old(self) -> set[Any]:
        """The nodes that were made before the stale ones were spoiled."""
        return self.graph.made_by(self.spoiled_at)

    @cached_property
    def stale_weights(self) -> list[Tensor]:
        """The weights behind the nodes that cannot run."""
        return self.graph.weights_in(self.graph.below(self.stale))

    @cached_property
    def stale_networks(self) -> str:
        """The user's names for the networks that have those weights."""
        return self.live.networks_of(self.stale_weights)

    @cached_property
    def stepped_ids(self) -> set[int]:
        """The ids of the weights whose optimizers have stepped since the stale nodes were made."""
        return weight_ids(stepped_since(self.graph, self.stale, self.ledger))

    @cached_property
    def changed_weights(self) -> list[Tensor]:
        """Those behind the old part of the graph that have been stepped or written to since."""
        stepped = self.stepped_ids | self._written_weights.keys()
        return [
            each for each in self.graph.weights_in(self.graph.below(self.tainted & self.old)) if id(each) in stepped
        ]

    @cached_property
    def _written_weights(self) -> dict[int, Write]:
        """The latest write by hand to each weight behind the stale nodes, if it came after them. By the weight's id."""
        made_at = min((place.serial for place in self.graph.places_of(self.stale)), default=0)
        storages = {id(each): self.ledger.find(each) for each in self.stale_weights}
        writes = {key: storage.last_write for key, storage in storages.items() if storage and storage.last_write}
        return {key: write for key, write in writes.items() if write.serial > made_at and not write.place.in_optimizer}

    @cached_property
    def outdated(self) -> set[Any]:
        """The old nodes that come from weights which have changed since, whether or not they have saved those."""
        graph = self.graph
        ids = set(map(id, self.changed_weights))
        changed = [node for node, weight in graph.weights.items() if id(weight) in ids]
        behind = graph.below(self.tainted & self.old)
        return graph.above(changed if self.staleness.is_freed else [*changed, *self.stale]) & behind & self.old

    @cached_property
    def holders(self) -> list[Holder]:
        """The variables and attributes that carry a value from one batch to the next, the plainest first."""
        users = {place.call_site: place for place in self.graph.places_of(user for user, _ in self.cut.edges)[::-1]}
        read = {key for place in list(users.values())[-_MOST_USES:] for key in self._inherited_at(place)}
        made = {node for _, node in self.cut.edges}
        ways = set(map(self._way_to, made))

        def is_read(holder: Holder) -> bool:
            return (holder.key, None if is_attribute(holder.key) else holder.statement.body) in read

        def is_carried(holder: Holder, node: Any) -> bool:
            """By now the holder may have this batch's value."""
            return node in made or self._way_to(node) in ways or (is_read(holder) and node in self.tainted)

        found = self.live.holders_of(is_carried, self.driven_statement()) if self.cut.is_from_earlier_batch else []
        stores = [each for each in found if isinstance(each.value, (list, deque)) and not made.isdisjoint(each.nodes())]
        found = stores or found
        return [each for each in found if is_read(each)] or stores or [each for each in found if each.owner is not None]

    def _inherited_at(self, place: Place) -> set[tuple[str, ast.FunctionDef | ast.Module | None]]:
        """What the statements there read, and this batch has not assigned. A variable goes with its function."""
        running = self.statements.of(place)
        earlier = [each for each in self.run_between(self.ledger.batch_start, place.serial) if each not in running]
        assigned: set[tuple[str, ast.FunctionDef | ast.Module | None]] = {
            (key_of(target), each.body)
            for each in earlier
            if isinstance(each.node, ast.Assign)
            for target in each.targets()
            if isinstance(target, ast.Name)
        }
        keys = ((key_of(each), statement) for statement in running for each in loads_in(statement.node))
        return {(key, None if is_attribute(key) else statement.body) for key, statement in keys} - assigned

    @cached_property
    def is_carried_on(self) -> bool:
        """True if this batch has its own value from the line that made the old one, in this loss or for the next."""
        if self.is_state or self._is_made_again_in(self.graph.children.keys() - self.old):
            return True
        updated = [node for holder in self.holders for node in holder.nodes() if node not in self.graph.children]
        return not self.stale.isdisjoint(LossGraph(updated, self.graph.index).children)

    @cached_property
    def is_state(self) -> bool:
        """True for a value that each batch computes from the last one's, or for a list that each adds to."""
        new = self.graph.children.keys() - self.old
        for holder in self.holders:
            places = filter(None, map(self.graph.index.place_of, holder.nodes()))
            if any(place.serial > self.spoiled_at for place in places) and not self.tainted.isdisjoint(holder.nodes()):
                return True
        return self._is_made_again_in(new & self.tainted)

    def _is_made_again_in(self, nodes: set[Any]) -> bool:
        ways = {self._way_to(made) for _, made in self.cut.edges} if self.cut.is_from_earlier_batch else set()
        return bool(ways) and any(self._way_to(node) in ways for node in nodes - self.graph.weights.keys())

    def _way_to(self, node: Any) -> object:
        """Equal for the nodes that one operation has made, reached through the same lines."""
        place = self.graph.index.place_of(node)
        return node if place is None else (place.key, *self.statements.of(place))

    @cached_property
    def has_idle_term(self) -> bool:
        """True if a stale term of the loss reaches only networks whose update is over, so that it trains nothing."""
        graph = self.graph
        top = self.graph.sum_of_terms()
        terms = {child for node in top for child in graph.children[node]} - top
        made_at = min((place.serial for place in graph.places_of(self.stale)), default=0)
        stepped = self.ledger.optimizers_stepped_after(max(made_at, self.ledger.batch_start))
        sound = set(map(id, graph.weights_in(graph.below(terms - self.tainted))))
        finished = weight_ids(each for each in stepped if not weight_ids([each]) & sound)
        reached = (
            set(map(id, graph.weights_in(graph.below([term])))) for term in list(terms & self.tainted)[:_MOST_USES]
        )
        return bool(sound) and any(weights and weights <= finished for weights in reached)

    def driven_statement(self) -> Statement | None:
        """If a framework calls backward, the outermost statement of the step that it has called."""
        places = self.graph.places_of(user for user, _ in self.cut.edges)
        using = self.statements.of(places[0]) if places else []
        calls = (each.around[0] for each in self.failed)
        if any(isinstance(each, ast.Call) and key_of(each.func) == ".backward" for each in calls):
            return None  # as in `model(x).sum().backward()`, where one statement of the user's runs both passes
        return using[len(self.failed)] if using[: len(self.failed)] == self.failed != using else None

    def why_old_may_be_meant(self) -> str:
        """Why the author may want the values from before the change, if there is any sign of that."""
        graph = self.graph
        staleness = self.staleness
        writers = [write.place for write in self._written_weights.values()] if self.cut.trained else []
        writers += [] if staleness.is_freed else staleness.spoilers
        if not all(place.in_optimizer or place.op.startswith(("clamp", "clip")) for place in writers):
            return "something other than an optimizer's step changes the weights, and the old ones may be meant"
        changed = set(map(id, self.changed_weights or self.stale_weights))
        weights = [
            node for node in graph.below(self.stale) & graph.weights.keys() if id(graph.weights[node]) in changed
        ]
        later_uses = [user for weight in weights for user in graph.parents[weight] if user not in self.old]
        if (graph.above(later_uses) & self.tainted) - graph.sum_of_terms():
            return "the loss compares old weights with new ones, so the old ones may be meant"
        lines = self.lines_of(graph.places_of(self.tainted & self.old))
        names = [ast.unparse(target) for line in lines for target in line.targets()]
        if name := next(filter(_NAME_OF_AN_OLD_VALUE.search, names), None):
            return f"the name `{name}` suggests that it is meant as a constant"
        later = self.run_between(self.spoiled_at, staleness.failed.serial)
        later_text = "\n".join(ast.unparse(each.around[0]) for each in later if each not in lines)
        later_text += "\n".join(ast.unparse(each.node) for each in later if each not in lines and each.targets())
        values = [line.node.value for line in lines if isinstance(line.node, ast.Assign)]
        if not self.cut.is_from_earlier_batch and any(ast.unparse(value) in later_text for value in values):
            return "the script computes the same thing again after the step, so the old value may be meant"
        return ""

    def live_targets(self, targets: list[str]) -> list[str]:
        """Of `a, b = losses()`, those that the failing loss was computed from."""
        values = {name: self.live.value_of(ast.parse(name, mode="eval").body, "") for name in targets}
        in_graph = [name for name, value in values.items() if getattr(value, "grad_fn", None) in self.tainted]
        return in_graph or targets

    def _edges_between_statements(self) -> list[Edge]:
        """Moves each edge of the cut down to where a name hands the value over, but not into the stale part."""
        found = []
        pending = list(reversed(self.cut.edges))
        seen = set()
        while pending:
            edge = pending.pop()
            user, made = edge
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
        using = self.statements.of(place)
        computing = _within_constructor(self.statements.of(origin)) if origin else []
        if origin is None:
            return self._use_by_value(edge[1], place, using)
        if not self.cut.is_from_earlier_batch:
            # The callers that both have in common are still running, and have assigned nothing yet.
            shared = common_length(using, computing)
            if origin.serial <= self.spoiled_at < place.serial:  # it may be one line, in two rounds of a loop
                shared = min(shared, max((common_length(using, each) for each in self.spoiling), default=shared))
            if shared == len(using) and shared:  # one statement does both
                inner = computing[shared - 1].around[0]
                return Use(using[-1], (inner,), using[-1], place) if isinstance(inner, ast.expr) else None
            using = using[shared:]
            computing = computing[shared:]
        holders = holders_of(computing)
        # An earlier batch's value is cut off in the training function, once. Any other is cut off where it is used.
        for statement in using if self.cut.is_from_earlier_batch else reversed(using):
            same_scope = [
                each for each in computing if each.scope is statement.scope or not hasattr(each.scope, "name")
            ]
            keys = holders_of(same_scope) | {key for key in holders if is_attribute(key)}
            keys = (
                keys if any(uses_of(keys, each.node) for each in using) or self.cut.is_from_earlier_batch else holders
            )
            if self.cut.is_from_earlier_batch:
                keys -= self._assigned_anew(statement, place)
            is_storing = isinstance(getattr(statement.around[0], "ctx", None), ast.Store)
            running = statement.node if is_storing else statement.around[0]
            if expressions := self._narrowed(uses_of(keys, running), statement) or _updated_target(statement, keys):
                key = key_of(expressions[0])
                sources = [each for each in computing if key in holders_of([each])]
                named = [each for each in sources if key in map(key_of, each.targets())]
                sources = named or sources
                source = next(
                    (each for each in sources if each.scope is statement.scope), sources[-1] if sources else None
                )
                return Use(statement, tuple(expressions), source, place)
        return None

    def _narrowed(self, expressions: list[ast.expr], statement: Statement) -> list[ast.expr]:
        """A call that returns several values makes a holder of each name, but only some may hold the stale part."""
        return [each for each in expressions if self.nodes_in(each, statement) & self.tainted] or expressions

    def nodes_in(self, expression: ast.expr, statement: Statement) -> set[Any]:
        """Those of the tensors that the expression stands for now. None are known unless its function is running."""
        return {node_of(each) for each in tensors_in(self.live.value_in(expression, statement))} - {None}

    def run_between(self, first: int, last: int) -> list[Statement]:
        """The statements of the operations between two serial numbers."""
        if (first, last) not in self._spans:
            places = {each.key: each for each in self.graph.index.places if first < each.serial < last}.values()
            self._spans[first, last] = list(dict.fromkeys(each for one in places for each in self.statements.of(one)))
        return self._spans[first, last]

    def run_for_other_losses(self, since: Place) -> list[Statement]:
        """The statements that ran from there until the graph was spoiled, and that have no part in this loss."""
        own = self.statements.of_all(self.graph.places_of(self.graph.children))
        return [each for each in self.run_between(since.serial, self.spoiled_at) if each not in own]

    def _run_in_batch_before(self, place: Place) -> list[Statement]:
        """The statements that this batch has finished by then."""
        running = self.statements.of(place)
        return [each for each in self.run_between(self.ledger.batch_start, self._first_use) if each not in running]

    def _assigned_anew(self, statement: Statement, place: Place) -> set[str]:
        """The variables that once held the stale value, but now hold this batch's, as `out` does after `last = out`."""
        finished = (each for each in self._run_in_batch_before(place) if isinstance(each.node, ast.Assign))
        in_reach = (each for each in finished if each.scope is statement.scope)
        return {target.id for each in in_reach for target in each.targets() if isinstance(target, ast.Name)}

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
        statements = _within_constructor(self.statements.of(place))
        at_home = (each for each in statements if each.scope is self._home or each.function == "__init__")
        return next(at_home, None) or self.outside_failure(place)

    def statements_behind_old_values(self) -> set[Statement]:
        """All that ran, in an earlier batch, to make the stale part of the graph."""
        places = self.graph.places_of(self.tainted & self.old) if self.cut.is_from_earlier_batch else []
        return self.statements.of_all(places)

    def lines_of(self, places: list[Place]) -> list[Statement]:
        return list(dict.fromkeys(filter(None, map(self.line_of, places))))

    def is_shared_with_another_loss(self) -> bool:
        """Whether another loss is computed from a line that a detach would change, and so would be cut off as well."""
        downstream = self.graph.above(user for user, _ in self.cut.edges)
        own = self.statements.of_all(self.graph.places_of(downstream)) | {*self.failed}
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
        shared = max((common_length(each, self.failed) for each in self.spoiling), default=len(self.failed))
        return self.failed[min(shared, len(self.failed) - 1)] if self.failed else None

    def outside_failure(self, place: Place) -> Statement | None:
        """The statement at which a place's callers part from those of the failed backward pass."""
        statements = self.statements.of(place)
        return statements[min(common_length(statements, self.failed), len(statements) - 1)] if statements else None


def common_length(first: list[Statement], second: list[Statement]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _within_constructor(stack: list[Statement]) -> list[Statement]:
    """The variable that gets a new model is no holder of what the model's constructor has computed."""
    return stack[max((index for index, each in enumerate(stack) if each.function == "__init__"), default=0) :]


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
