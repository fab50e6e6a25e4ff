"""Finds where a loss's graph runs into its stale part, and decides what cutting it there would do to training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_inplace._torch.graph import node_number, stagger_release
from lightning_inplace.report import Cure
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.node_log import NodeIndex
from lightning_inplace.tracking.places import Place

# The node that uses a value, and the node that made it.
Edge = tuple[Any, Any]
_SUMS = ("AddBackward", "SubBackward", "NegBackward", "MeanBackward", "SumBackward", "StackBackward")


@dataclass
class Cut:
    """The edges through which a loss reaches its stale part, and who would lose or keep gradient without them.

    With no `edges`, no cut leaves anything to train. `cure` is None if the graph cannot decide.
    """

    cure: Cure | None
    edges: list[Edge] = field(default_factory=list)
    losers: list[Tensor] = field(default_factory=list)
    learners: list[Tensor] = field(default_factory=list)
    trained: set[int] = field(default_factory=set)  # the ids of the weights that have an optimizer
    is_from_earlier_batch: bool = False
    # An earlier backward pass reached the losers, but the step after it was not theirs.
    was_passed_over: bool = False


class LossGraph:
    """The graph behind a failed backward pass. No walk here recurses, so its depth is no danger."""

    def __init__(self, roots: Iterable[Any], index: NodeIndex) -> None:
        self.roots = list(roots)
        self.index = index
        self.children: dict[Any, list[Any]] = {}
        self.parents: dict[Any, list[Any]] = {root: [] for root in self.roots}
        pending = list(self.parents)
        while pending:
            node = pending.pop()
            self.children[node] = [child for child, _ in node.next_functions if child is not None]
            for child in self.children[node]:
                if child not in self.parents:
                    self.parents[child] = []
                    pending.append(child)
                self.parents[child].append(node)
        stagger_release(self.children)
        self.weights: dict[Any, Tensor] = {
            node: node.variable
            for node, children in self.children.items()
            if not children and hasattr(node, "variable")
        }

    def above(self, nodes: Iterable[Any]) -> set[Any]:
        """These nodes, and all that were computed from them."""
        return _closure(nodes, self.parents.__getitem__)

    def below(self, nodes: Iterable[Any], without: Iterable[Edge] = ()) -> set[Any]:
        cut = set(without)
        return _closure(nodes, lambda node: [child for child in self.children[node] if (node, child) not in cut])

    def weights_in(self, nodes: set[Any]) -> list[Tensor]:
        return [weight for node, weight in self.weights.items() if node in nodes]

    def made_by(self, serial: int) -> set[Any]:
        """The nodes that existed by then. One whose operation was not seen is older than any that was."""
        places = ((node, self.index.place_of(node)) for node in self.children if node not in self.weights)
        return {node for node, place in places if place is None or place.serial <= serial}

    def sum_of_terms(self) -> set[Any]:
        """The nodes at the top that only scale the loss's terms and add them up."""

        def is_linear(node: Any) -> bool:
            is_scaling = node.name().startswith(("Mul", "Div")) and len(self.children[node]) == 1
            return bool(is_scaling or node.name().startswith(_SUMS))

        return _closure(filter(is_linear, self.roots), lambda node: list(filter(is_linear, self.children[node])))

    def edges_into(self, part: set[Any]) -> list[Edge]:
        edges = {(parent, node) for node in part for parent in self.parents[node] if parent not in part}
        return sorted(edges, key=lambda edge: (node_number(edge[0]), node_number(edge[1])))

    def places_of(self, nodes: Iterable[Any]) -> list[Place]:
        """Oldest first."""
        places = {place for node in nodes if node not in self.weights and (place := self.index.place_of(node))}
        return sorted(places, key=lambda place: place.serial)


def stepped_since(graph: LossGraph, stale: set[Any], ledger: Ledger) -> list[Optimizer]:
    """The optimizers that have stepped since the stale part was computed."""
    return ledger.optimizers_stepped_after(min((place.serial for place in graph.places_of(stale)), default=0))


def find_cut(graph: LossGraph, stale: set[Any], changed_at: int, ledger: Ledger, optimizers: list[Optimizer]) -> Cut:
    """`changed_at` is the serial number at which the part became stale. `optimizers` are all that exist."""
    cut = _find_cut(graph, stale, changed_at, ledger, optimizers)
    stepped = weight_ids(stepped_since(graph, stale, ledger))
    cut.was_passed_over = bool(stepped) and not any(
        id(each) in stepped for each in graph.weights_in(graph.below(stale))
    )
    # Weights that belong to no optimizer get a gradient, but do not learn.
    cut.trained = weight_ids(optimizers)
    cut.learners = [weight for weight in cut.learners if id(weight) in cut.trained] or cut.learners
    return cut


def _find_cut(graph: LossGraph, stale: set[Any], changed_at: int, ledger: Ledger, optimizers: list[Optimizer]) -> Cut:
    tainted = graph.above(stale)
    earlier = graph.made_by(ledger.batch_start)
    stepped = stepped_since(graph, stale, ledger)
    if stale <= earlier and not earlier.intersection(graph.roots):
        cut = Cut(None, graph.edges_into(tainted & earlier), is_from_earlier_batch=True)
        return _decide(graph, cut, ledger, optimizers, ledger.optimizers_stepped_after(ledger.batch_start))
    waiting = weight_ids(optimizer for optimizer in optimizers if optimizer not in stepped)
    # The cut goes as near to the loss as it can. It spares the weights that have yet to step, and what is fresh.
    fresh = graph.children.keys() - graph.made_by(changed_at) - tainted - graph.weights.keys()
    part = tainted - graph.above([*fresh, *(node for node, weight in graph.weights.items() if id(weight) in waiting)])
    if not optimizers or not stale <= part or part.intersection(graph.roots):
        return Cut(
            Cure.RECOMPUTE, losers=[each for each in graph.weights_in(graph.below(stale)) if id(each) in waiting]
        )
    return _decide(graph, Cut(None, graph.edges_into(part)), ledger, optimizers, stepped)


def _decide(graph: LossGraph, cut: Cut, ledger: Ledger, optimizers: list[Optimizer], stepped: list[Optimizer]) -> Cut:
    behind = graph.below(made for _, made in cut.edges)
    cut.losers = graph.weights_in(behind)
    cut.learners = graph.weights_in(graph.below(graph.roots, without=cut.edges))
    learning = {id(weight) for weight in cut.learners}
    # An optimizer that has stepped will step again, if the sound part of this loss gives its weights gradient.
    to_step = [each for each in optimizers if each not in stepped or weight_ids([each]) & learning]
    to_train = weight_ids(to_step) if optimizers else {id(weight) for weight in graph.weights.values()}
    starved = [weight for weight in cut.losers if id(weight) in to_train and id(weight) not in learning]
    places = graph.places_of(behind)
    is_known = all(graph.index.place_of(made) is not None for _, made in cut.edges)
    recent = {place.key for place in graph.index.places if place.serial > ledger.batch_start}
    is_carried_on = cut.is_from_earlier_batch and any(place.key in recent for place in places)
    # Data goes through a layer, or is mixed in anew in each batch. A penalty on the weights does neither.
    is_of_weights_alone = is_known and not is_carried_on and not any(place.in_stock_module for place in places)
    trains_losers = any(id(weight) in to_train for weight in cut.losers)
    makers = [graph.index.place_of(made) for _, made in cut.edges]
    is_state = cut.is_from_earlier_batch and all(place and place.key in recent for place in makers)
    if starved and cut.learners and is_state:
        cut.losers = starved  # a learned initial state: to compute it again would reset the state
    elif starved or not cut.learners or (trains_losers and (is_of_weights_alone or _is_only_use(graph, cut))):
        cut.cure = Cure.RECOMPUTE
        cut.losers = starved or cut.losers
    elif is_known or not trains_losers:
        cut.cure = Cure.DETACH
    return cut


def _is_only_use(graph: LossGraph, cut: Cut) -> bool:
    """Whether the rest of the loss uses none of the losers as the stale part does. Weight decay is no such use."""
    behind = graph.below(made for _, made in cut.edges)
    sound = graph.below(graph.roots, without=cut.edges)

    def uses_in(part: set[Any]) -> set[tuple[Any, str]]:
        users = ((weight, node) for weight in graph.weights for node in graph.parents[weight] if node in part)
        return {(weight, place.op) for weight, node in users if (place := graph.index.place_of(node))}

    stale_uses = uses_in(behind)
    return bool(stale_uses) and not stale_uses & uses_in(sound)


def weight_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(weight) for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}


def _closure(nodes: Iterable[Any], neighbours: Callable[[Any], list[Any]]) -> set[Any]:
    reached = set(nodes)
    pending = list(reached)
    while pending:
        fresh = [node for node in neighbours(pending.pop()) if node not in reached]
        reached.update(fresh)
        pending += fresh
    return reached
