"""For stale weights and graphs: names what carries them into the failing loss, and words the cure as an edit.

The layer that saved is innocent, so every line here is one of the training code's.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_inplace._torch.tensors import node_of, tensors_in
from lightning_inplace.diagnosis.cuts import Cut, Edge, LossGraph, find_cut, stepped_since
from lightning_inplace.diagnosis.kinds import STALE_KINDS, kind_of
from lightning_inplace.diagnosis.live_names import LiveNames, all_optimizers
from lightning_inplace.report import Cure, StoryLine
from lightning_inplace.source.statements import Statement, Statements, containers_in, holders_of, key_of, uses_of
from lightning_inplace.source.syntax import assignments_in, syntax_of
from lightning_inplace.text import location
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.node_log import NodeIndex
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.reach import FailedPass
from lightning_inplace.tracking.records import Fault

_MOST_EDGES = 2000
_MOST_LINES = 6
_WHERE_IT_IS_USED = "call `.detach()` on it where that loss uses it"
_SEVERAL_VALUES = (ast.List, ast.Tuple, ast.ListComp, ast.GeneratorExp)


@dataclass
class Cause:
    """What the graph and the source say of one failure."""

    carrier: str = ""
    cure: Cure | None = None
    story: list[StoryLine] = field(default_factory=list)
    advice: str = ""


@dataclass
class Staleness:
    """A failed backward pass: its roots, its place, the nodes that cannot run, and the places that spoiled them."""

    roots: Sequence[Any]
    failed: Place
    nodes: set[Any]
    spoilers: list[Place]
    is_freed: bool


@dataclass(frozen=True)
class _Use:
    """One statement that takes the stale value in, and the expressions that it takes it by."""

    statement: Statement
    expressions: tuple[ast.expr, ...]
    source: Statement | None  # the statement that computed the value
    place: Place = field(compare=False)


def cause_of(faults: list[Fault], failed: FailedPass, index: NodeIndex, ledger: Ledger, names: Names) -> Cause | None:
    """None unless some of the faults are about stale weights or graphs, and the source shows their carrier."""
    faults = [
        fault
        for fault in faults
        if fault.node is not None and kind_of(fault, next(iter(fault.writes), None)) in STALE_KINDS
    ]
    if not faults:
        return None
    spoilers = list({write.place.key: write.place for fault in faults for write in fault.writes}.values())
    staleness = Staleness(
        failed.backward.roots, failed.place, {fault.node for fault in faults}, spoilers, faults[0].is_freed
    )
    roots = [node for root in staleness.roots if (node := getattr(root, "node", None) or node_of(root)) is not None]
    graph = LossGraph(roots, index)
    stale = staleness.nodes & graph.children.keys()
    if not stale:
        return None
    changed_at = min((place.serial for place in staleness.spoilers), default=ledger.batch_start)
    cut = find_cut(graph, stale, changed_at, ledger, all_optimizers())
    has_stepped = bool(stepped_since(graph, stale, ledger))
    return _Storyteller(staleness, graph, stale, cut, LiveNames(names), ledger.batch_start).cause(has_stepped)


class _Storyteller:
    """Puts one cut into the user's own lines and names."""

    def __init__(
        self, staleness: Staleness, graph: LossGraph, stale: set[Any], cut: Cut, live: LiveNames, batch_start: int
    ) -> None:
        self._staleness, self._graph, self._cut, self._live, self._batch_start = (
            staleness,
            graph,
            cut,
            live,
            batch_start,
        )
        self._statements = Statements()
        self._failed = self._statements.of(staleness.failed)
        self._stale, self._tainted = stale, graph.above(stale)
        self._spans: dict[tuple[int, int], list[Statement]] = {}
        self._first_use = min((each.serial for each in graph.places_of(user for user, _ in cut.edges)), default=0)
        uses = [self._use_of(edge) for edge in self._edges_between_statements()[:_MOST_EDGES]]
        self._are_uses_complete = bool(uses) and None not in uses and len(cut.edges) <= _MOST_EDGES
        self._uses = list(dict.fromkeys(filter(None, uses)))
        # The statements that must run again for the stale part to be new.
        sources = [use.source for use in self._uses if use.source] if cut.is_from_earlier_batch else []
        self._home = sources[0].scope if sources else None
        self._computing = self._lines_of(graph.places_of(stale))

    def cause(self, has_stepped: bool) -> Cause | None:
        cut, cure = self._cut, self._cut.cure
        by_use = list(dict.fromkeys(_name_of(each) for use in self._uses for each in use.expressions))
        by_target = list(dict.fromkeys(ast.unparse(each) for line in self._computing for each in line.targets()))
        if cure is Cure.DETACH and not cut.is_from_earlier_batch and self._is_shared_with_another_loss():
            cure = None
        if cure is Cure.DETACH and not cut.is_from_earlier_batch and self._would_cut_too_much():
            cure = None
        if self._staleness.is_freed and not has_stepped and not cut.is_from_earlier_batch:
            cure = None
        if self._staleness.is_freed and cure is Cure.RECOMPUTE and cut.was_passed_over:
            cure = None
        by_use = self._growing_containers() or by_use
        carriers = (
            by_use
            if by_use and (cure is not Cure.RECOMPUTE or cut.is_from_earlier_batch)
            else self._live_targets(by_target)
        )
        if any(isinstance(each, _SEVERAL_VALUES) for use in self._uses for each in use.expressions):
            carriers = self._live_targets(by_target)
        carriers = carriers or by_use or [ast.unparse(line.around[0]) for line in self._computing[:1]]
        if not carriers:
            return None
        carrier = ", ".join(carriers[:3])
        return Cause(carrier, cure, self._story(carrier), "\n".join(self._advice(carrier, cure, has_stepped)))

    def _live_targets(self, targets: list[str]) -> list[str]:
        """Of `a, b = losses()`, those that the failing loss was computed from."""
        values = {name: self._live.value_of(ast.parse(name, mode="eval").body, "") for name in targets}
        in_graph = [name for name, value in values.items() if getattr(value, "grad_fn", None) in self._tainted]
        return in_graph or targets

    def _edges_between_statements(self) -> list[Edge]:
        """Moves each edge of the cut down to where a name hands the value over, but not into the stale part."""
        found, pending, seen = [], list(reversed(self._cut.edges)), set()
        while pending:
            user, made = edge = pending.pop()
            if edge in seen:
                continue
            seen.add(edge)
            is_inside = not self._cut.is_from_earlier_batch and self._innermost(user) == self._innermost(made)
            if is_inside and made not in self._stale:
                pending += [(made, child) for child in self._graph.children[made] if child in self._tainted]
            else:
                found.append(edge)
        return found

    def _innermost(self, node: Any) -> Statement | None:
        place = self._graph.index.place_of(node)
        return next(reversed(self._statements.of(place)), None) if place else None

    def _use_of(self, edge: Edge) -> _Use | None:
        place, origin = map(self._graph.index.place_of, edge)
        if place is None:
            return None
        using, computing = self._statements.of(place), self._statements.of(origin) if origin else []
        if origin is None:
            return self._use_by_value(edge[1], place, using)
        if not self._cut.is_from_earlier_batch:
            # The callers that both have in common are still running, and have assigned nothing yet.
            shared = _common_length(using, computing)
            if shared == len(using) and shared:  # one statement does both
                inner = computing[shared - 1].around[0]
                return _Use(using[-1], (inner,), using[-1], place) if isinstance(inner, ast.expr) else None
            using, computing = using[shared:], computing[shared:]
        holders = holders_of(computing)
        # An earlier batch's value is cut off in the training function, once. Any other is cut off where it is used.
        for statement in using if self._cut.is_from_earlier_batch else reversed(using):
            same_scope = [
                each for each in computing if each.scope is statement.scope or not hasattr(each.scope, "name")
            ]
            keys = holders_of(same_scope) | {key for key in holders if key.startswith(".")}
            keys = (
                keys if any(uses_of(keys, each.node) for each in using) or self._cut.is_from_earlier_batch else holders
            )
            if self._cut.is_from_earlier_batch:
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
                return _Use(statement, tuple(expressions), source, place)
        return None

    def _run_between(self, first: int, last: int) -> list[Statement]:
        """The statements of the operations between two serial numbers."""
        if (first, last) not in self._spans:
            places = {each.key: each for each in self._graph.index.places if first < each.serial < last}.values()
            self._spans[first, last] = list(dict.fromkeys(each for one in places for each in self._statements.of(one)))
        return self._spans[first, last]

    def _run_in_batch_before(self, place: Place) -> list[Statement]:
        """The statements that this batch has finished by then."""
        running = self._statements.of(place)
        return [each for each in self._run_between(self._batch_start, self._first_use) if each not in running]

    def _assigned_anew(self, statement: Statement, place: Place) -> set[str]:
        """The variables that once held the stale value, but now hold this batch's, as `out` does after `last = out`."""
        finished = (each for each in self._run_in_batch_before(place) if isinstance(each.node, ast.Assign))
        in_reach = (each for each in finished if each.scope is statement.scope)
        return {target.id for each in in_reach for target in each.targets() if isinstance(target, ast.Name)}

    def _growing_containers(self) -> list[str]:
        """The lists that hold this batch's tensors beside the stale ones. To detach them whole would cut off both."""
        found = []
        for use in self._uses[:_MOST_LINES] if self._cut.is_from_earlier_batch else []:
            grown = holders_of(self._run_in_batch_before(use.place)) & containers_in(syntax_of(use.statement.file))
            found += [_name_of(each) for each in use.expressions if key_of(each) in grown]
        return list(dict.fromkeys(found))

    def _would_cut_too_much(self) -> bool:
        """Whether an expression holds sound tensors of this loss as well as the stale ones."""
        sound = self._graph.children.keys() - self._tainted
        for use in self._uses:
            for expression in use.expressions:
                held = tensors_in(self._live.value_of(expression, use.place.module))
                is_mixed = len(held) > 1 and any(node_of(each) in sound for each in held)
                if is_mixed or isinstance(expression, _SEVERAL_VALUES):
                    return True
        return False

    def _use_by_value(self, made: Any, place: Place, using: list[Statement]) -> _Use | None:
        """For a value from before tracking began, which only a variable that still holds it can name."""
        for statement in reversed(using):
            names = (each for each in ast.walk(statement.around[0]) if isinstance(each, (ast.Name, ast.Attribute)))
            held = [each for each in names if getattr(self._live.value_of(each, place.module), "grad_fn", None) is made]
            if held:
                return _Use(statement, tuple(held), None, place)
        return None

    def _line_of(self, place: Place) -> Statement | None:
        """The statement of the training function that a place was reached from."""
        at_home = (each for each in self._statements.of(place) if each.scope is self._home)
        return next(at_home, None) or self._outside_failure(place)

    def _lines_of(self, places: list[Place]) -> list[Statement]:
        return list(dict.fromkeys(filter(None, map(self._line_of, places))))

    def _is_shared_with_another_loss(self) -> bool:
        """Whether another loss is computed from a line that a detach would change, and so would be cut off as well."""
        downstream = self._graph.above(user for user, _ in self._cut.edges)
        own = {each for place in self._graph.places_of(downstream) for each in self._statements.of(place)} | {
            *self._failed
        }
        computing = own - {*self._failed}
        for scope in {statement.scope for statement in computing}:
            holders = holders_of([each for each in computing if each.scope is scope])
            spans = {each.node for each in own}
            for node in ast.walk(scope):
                is_other = isinstance(node, (ast.Assign, ast.AugAssign, ast.Expr)) and node not in spans
                if is_other and not _only_collects(node) and uses_of(holders, node):
                    return True
        return False

    def _story(self, carrier: str) -> list[StoryLine]:
        staleness, networks = (
            self._staleness,
            self._live.networks_of(self._graph.weights_in(self._graph.below(self._stale))),
        )
        sources = [use.source for use in self._uses if use.source]
        computed = list(
            dict.fromkeys(
                [*self._computing[:2], *sources[:2]]
                if not self._cut.is_from_earlier_batch
                else sources[:2] or self._computing[:2]
            )
        )
        batch = " in an earlier batch" if self._cut.is_from_earlier_batch else ""
        story = []
        for number, line in enumerate(computed, 1):
            target = next((each for each in line.targets() if ast.unparse(each) in carrier), None)
            remark = f"keeps the graph of {networks}{batch}" if number == len(computed) else ""
            story.append(StoryLine("computed", line.frame(target or line.around[0]), remark))
        used = [StoryLine("used", use.statement.frame(use.expressions[0])) for use in self._uses[:2]]
        label, remark = (
            ("freed", "frees what that graph had saved") if staleness.is_freed else ("changed", "changes its weights")
        )
        spoiled: list[StoryLine] = []
        for place in staleness.spoilers:
            for line in dict.fromkeys(filter(None, [self._outside_failure(place), *self._statements.of(place)[-1:]])):
                spoiled.append(StoryLine(label, line.frame(line.around[0]), "" if spoiled else remark))
        spoiled = list({(each.frame.file, each.frame.line): each for each in reversed(spoiled)}.values())[::-1]
        story += [*spoiled, *used] if self._cut.is_from_earlier_batch else [*used, *spoiled]
        # Under a Trainer, no line of the user's calls backward.
        if self._failed and any(word in ast.unparse(self._failed[-1].around[0]) for word in ("backward", "grad")):
            failed = dict.fromkeys(filter(None, [self._failed_line(), self._failed[-1]]))
            story += [StoryLine("failed", line.frame(line.around[0])) for line in failed]
        return story

    def _failed_line(self) -> Statement | None:
        """The failed statement in the function that also changed the weights, which may only call the backward."""
        spoilers = (self._statements.of(place) for place in self._staleness.spoilers)
        shared = max((_common_length(each, self._failed) for each in spoilers), default=len(self._failed))
        return self._failed[min(shared, len(self._failed) - 1)] if self._failed else None

    def _outside_failure(self, place: Place) -> Statement | None:
        """The statement at which a place's callers part from those of the failed backward pass."""
        statements = self._statements.of(place)
        return statements[min(_common_length(statements, self._failed), len(statements) - 1)] if statements else None

    def _advice(self, carrier: str, cure: Cure | None, has_stepped: bool) -> list[str]:
        cut, networks = self._cut, self._live.networks_of
        losers, learners = networks(cut.losers), networks(cut.learners)
        is_freed, is_earlier = self._staleness.is_freed, cut.is_from_earlier_batch
        if cure is Cure.DETACH and self._growing_containers():
            lines = [
                f"`{carrier}` still holds tensors of earlier batches. If they are used up, empty it after each step.",
                f"If they are to stay as data, detach them once their own batch has stepped. {losers} then learns "
                "only from the new ones. Do not detach the whole of it: that cuts off the new ones too.",
            ]
        elif cure is Cure.DETACH:
            lost = f"This loss no longer reaches {losers} that way, where no optimizer is waiting for its gradient"
            if is_earlier:
                lost = "The gradient no longer flows back into earlier batches"
            lines = [
                f"detach `{carrier}`: {self._detach_edit(carrier)}.",
                f"No value changes. {lost}. It still trains {learners}.",
            ]
            if any(isinstance(use.statement.node, ast.AugAssign) for use in self._uses) and is_earlier:
                lines.append("If it is a sum that should start anew in each batch, set it to 0 there instead.")
            elif is_earlier and not any(use.source == use.statement for use in self._uses):
                lines.append("That suits a state or a target. If it is a prediction to learn from, compute it anew.")
        elif cure is Cure.RECOMPUTE:
            lines = [
                f"compute `{carrier}` again: {self._recompute_edit(carrier)}.",
                "It then has the values of the current weights.",
            ]
            if cut.losers:
                lines[1] += f" A detach would end the error too, but would take this loss's gradient from {losers}."
            if cut.is_of_weights_alone:
                lines[1] += " That is right only for a snapshot, which is meant to stay fixed."
        elif is_freed and not has_stepped and not is_earlier:
            return self._advice_for_two_passes(carrier)
        elif is_freed and cut.was_passed_over:
            edit = self._detach_edit(carrier) if is_earlier else self._detach_in_earlier_loss()
            return [
                f"the earlier backward pass reached {losers} through `{carrier}`, but the step after it was another "
                "network's.",
                f"If that loss is not meant to train {losers}, as a discriminator's is not, detach `{carrier}` in it: "
                f"{edit}. No value changes.",
                f"If both losses are, pass retain_graph=True to the earlier one, and do not zero the gradients of "
                f"{losers} between them. Otherwise that flag is no cure: it adds one loss's gradient to the other's.",
            ]
        else:
            edit = f"detach it: {self._detach_edit(carrier)}" if is_earlier else "detach it in this loss alone"
            shared = "" if is_earlier else " Any other loss that is computed from the same line must keep it."
            lines = [
                f"the graph cannot tell whether this loss is meant to train {losers} through `{carrier}`.",
                f"If not, {edit}. No value changes, and {losers} gets no gradient that way.{shared}",
                f"If so, {self._recompute_edit(carrier)}. It then has the values of the current weights.",
            ]
        if is_freed and not has_stepped:
            return [
                *lines,
                "No optimizer has stepped in between. So if the gradient is meant to flow back that far, add up the "
                "losses and call backward once instead.",
            ]
        wrong_cure = (
            "it would keep a graph whose weights are out of date"
            if self._staleness.is_freed
            else "it only keeps the stale graph alive"
        )
        return [*lines, f"retain_graph=True is no cure: {wrong_cure}."]

    def _advice_for_two_passes(self, carrier: str) -> list[str]:
        opening = f"two backward passes go through the graph of `{carrier}`, and no weight has changed between them."
        freeing = [each.around[0] for place in self._staleness.spoilers for each in self._statements.of(place)[-1:]]
        if any(isinstance(each, ast.Call) and key_of(each.func).lstrip(".") == "grad" for each in freeing):
            return [
                opening,
                "If the loss is computed from what `grad` returns, as a gradient penalty is, pass create_graph=True "
                "to `grad`. retain_graph=True would end the error too, but that term would train nothing.",
                "If the result is only read, pass retain_graph=True.",
            ]
        return [
            opening,
            "If both losses are meant to train it, add them and call backward once, or pass retain_graph=True to "
            "the first. Either gives the sum of their gradients.",
            "If only one is, detach it in the other. No value changes, but it loses that loss's gradient.",
        ]

    def _detach_in_earlier_loss(self) -> str:
        """The edit is in the statements that read the stale value before it was freed, and are no part of this loss."""
        tainted = self._graph.places_of(self._tainted)
        freed_at = min((place.serial for place in self._staleness.spoilers), default=0)
        own = {each for place in self._graph.places_of(self._graph.children) for each in self._statements.of(place)}
        made = [place for place in tainted if place.serial < freed_at]
        keys = holders_of(self._lines_of(made))
        scopes = {line.scope for line in self._lines_of(made)}
        edits = []
        for statement in self._run_between(made[0].serial, freed_at) if made else []:
            if statement not in own and statement.scope in scopes and (used := uses_of(keys, statement.node)):
                are_tensors = all(isinstance(self._live.value_of(each, ""), Tensor) for each in used)
                if not are_tensors or not isinstance(statement.node, (ast.Assign, ast.AugAssign, ast.Expr)):
                    return _WHERE_IT_IS_USED
                edited = statement.with_replaced({each: f"{ast.unparse(each)}.detach()" for each in used})
                edits.append(f"{location(statement.frame())} becomes `{edited}`")
        return ", and ".join(edits) or _WHERE_IT_IS_USED

    def _detach_edit(self, carrier: str) -> str:
        by_statement: dict[Statement, list[_Use]] = {}
        for use in self._uses:
            by_statement.setdefault(use.statement, []).append(use)
        edits = [self._detach_in(statement, uses) for statement, uses in by_statement.items()]
        if not self._are_uses_complete or None in edits:
            if not self._cut.is_from_earlier_batch:
                return _WHERE_IT_IS_USED
            return "once, at the start of each batch, replace each tensor that it holds by that tensor's `.detach()`"
        return ", and ".join(dict.fromkeys(filter(None, edits)))

    def _detach_in(self, statement: Statement, uses: list[_Use]) -> str | None:
        """None if no one line can take the edit."""
        values = (self._live.value_of(each, use.place.module) for use in uses for each in use.expressions)
        if not all(map(_is_plain, values)):
            return None
        expressions = {each: self._detached(each, use) for use in uses for each in use.expressions}
        is_simple = isinstance(statement.node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return))
        anchor = statement.node
        if self._cut.is_from_earlier_batch and any(map(self._is_carried_on, uses)):
            # Within one batch the value must go on carrying its graph, so the cut may run only once in each.
            callers = self._statements.of(uses[0].place)
            outer = callers[: callers.index(statement)]
            if any(map(self._inner_loops, outer)) or self._is_reached_twice(statement, uses[0].place):
                return None
            anchor = (self._inner_loops(statement) or [anchor])[-1]
        if anchor is not statement.node or any(
            isinstance(each.ctx, ast.Store) for each in expressions if hasattr(each, "ctx")
        ):
            if not all(isinstance(each, (ast.Name, ast.Attribute)) for each in expressions):
                return None
            added = ", ".join(dict.fromkeys(f"`{ast.unparse(each)} = {text}`" for each, text in expressions.items()))
            return f"before {location(statement.frame(anchor))}, add {added}"
        return f"{location(statement.frame())} becomes `{statement.with_replaced(expressions)}`" if is_simple else None

    def _is_carried_on(self, use: _Use) -> bool:
        """Whether this batch has computed the value anew, as it does a recurrent state."""
        recent = (place for place in self._graph.index.places if place.serial > self._batch_start)
        return use.source is None or any(use.source in self._statements.of(place) for place in recent)

    def _inner_loops(self, statement: Statement) -> list[ast.stmt]:
        """The loops around a statement, apart from the training loop, which is around the backward pass too."""
        training_loops = [loop for failed in self._failed for loop in failed.loops]
        comprehensions = any(isinstance(each, (ast.ListComp, ast.GeneratorExp)) for each in statement.around)
        return [statement.node] * comprehensions + [loop for loop in statement.loops if loop not in training_loops]

    def _is_reached_twice(self, statement: Statement, place: Place) -> bool:
        recent = (
            each for each in self._graph.index.places if each.serial > self._batch_start and each.key == place.key
        )
        chains = (self._statements.of(each) for each in recent)
        return len({tuple(chain[: chain.index(statement)]) for chain in chains if statement in chain}) > 1

    def _detached(self, expression: ast.expr, use: _Use) -> str:
        text, value = ast.unparse(expression), self._live.value_of(expression, use.place.module)
        if isinstance(value, list):
            detached = f"[each.detach() for each in {text}]"
        elif isinstance(value, tuple) or (
            value is None and use.place.op.startswith("lstm") and len(use.expressions) == 1
        ):
            detached = f"tuple(each.detach() for each in {text})"
        else:
            detached = ast.unparse(ast.Call(ast.Attribute(expression, "detach"), [], []))
        # A carried state often starts as None or 0.
        assigned = [
            value
            for target, value in assignments_in(syntax_of(use.statement.file))
            if key_of(target) == key_of(expression)
        ]
        starts = [value.value for value in assigned if isinstance(value, ast.Constant)] if key_of(expression) else []
        if not starts:
            return detached
        return (
            f"None if {text} is None else {detached}"
            if starts == [None] * len(starts)
            else f"{detached} if hasattr({text}, 'detach') else {text}"
        )

    def _recompute_edit(self, carrier: str) -> str:
        spoilers = self._staleness.spoilers
        is_earlier = self._cut.is_from_earlier_batch
        last_spoiler = max(spoilers, key=lambda place: place.serial, default=None)
        until = self._batch_start if is_earlier or last_spoiler is None else last_spoiler.serial
        lines = self._lines_of([place for place in self._graph.places_of(self._tainted) if place.serial <= until])
        side, anchor = "before", None
        if is_earlier:
            anchor = self._uses[0].statement if self._uses else None
        elif self._staleness.is_freed:
            # A step may follow the backward pass that freed it, so the lines go as late as they can.
            later = [place for place in self._graph.places_of(self._tainted) if place.serial > until]
            anchor = self._line_of(later[0]) if later else self._failed_line()
        elif last_spoiler is not None:
            side, anchor = "after", self._outside_failure(last_spoiler)
        is_plain = (
            all(isinstance(line.node, (ast.Assign, ast.AnnAssign)) for line in lines) and 0 < len(lines) <= _MOST_LINES
        )
        if anchor and is_plain and all(_can_repeat(line, anchor) for line in lines):
            repeated = ", ".join(f"`{ast.unparse(line.node)}`" for line in lines)
            return f"{side} {location(anchor.frame())}, add {repeated}"
        start = f"run the forward pass from {location(lines[0].frame())}" if lines else "run its forward pass"
        return (
            f"{start} in each batch" if is_earlier or not anchor else f"{start} again {side} {location(anchor.frame())}"
        )


def _common_length(first: list[Statement], second: list[Statement]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _is_plain(value: object) -> bool:
    """Whether we can spell how to detach it. What is not known is taken for a tensor."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return value is None or all(isinstance(each, Tensor) for each in items)


def _name_of(expression: ast.expr) -> str:
    """`table` for `table[rows]`, but `cache["key"]` whole."""
    is_indexed = isinstance(expression, ast.Subscript) and not isinstance(expression.slice, ast.Constant)
    return _name_of(expression.value) if is_indexed else ast.unparse(expression)  # type: ignore[attr-defined]


def _updated_target(statement: Statement, keys: set[str]) -> list[ast.expr]:
    """`total` in `total += loss`."""
    node = statement.node
    return [node.target] if isinstance(node, ast.AugAssign) and key_of(node.target) in keys else []


def _only_collects(statement: ast.AST) -> bool:
    """True for `history.append(loss)`. Whatever reads the list is judged in its turn."""
    return getattr(getattr(getattr(statement, "value", None), "func", None), "attr", "") == "append"


def _can_repeat(line: Statement, anchor: Statement) -> bool:
    """Only in its own function, outside any loop of its own, and if it reads no name that it sets."""
    in_functions = isinstance(line.scope, ast.FunctionDef) or isinstance(anchor.scope, ast.FunctionDef)
    is_in_reach = line.scope is anchor.scope or (not in_functions and line.file == anchor.file)
    reads_itself = uses_of({key_of(target) for target in line.targets()}, line.node)
    return is_in_reach and not reads_itself and all(loop in anchor.loops for loop in line.loops)
