"""For stale weights and graphs: names what carries them into the failing loss, and picks the lines to show.

The layer that saved is innocent, so every line here is one of the training code's.
"""

import ast
from dataclasses import dataclass, field

from lightning_inplace._torch.tensors import node_of
from lightning_inplace.diagnosis.cures import advice_on
from lightning_inplace.diagnosis.cuts import LossGraph, find_cut, stepped_since
from lightning_inplace.diagnosis.handover import SEVERAL_VALUES, Handover, Staleness, name_of
from lightning_inplace.diagnosis.kinds import STALE_KINDS, kind_of
from lightning_inplace.diagnosis.live_names import LiveNames, all_optimizers
from lightning_inplace.report import Cure, StoryLine
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.node_log import NodeIndex
from lightning_inplace.tracking.reach import FailedPass
from lightning_inplace.tracking.records import Fault


@dataclass
class Cause:
    """What the graph and the source say of one failure."""

    carrier: str = ""
    cure: Cure | None = None
    story: list[StoryLine] = field(default_factory=list)
    advice: str = ""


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
    return _cause(Handover(staleness, graph, stale, cut, LiveNames(names), ledger.batch_start), has_stepped)


def _cause(handover: Handover, has_stepped: bool) -> Cause | None:
    cut, cure = handover.cut, handover.cut.cure
    by_use = list(dict.fromkeys(name_of(each) for use in handover.uses for each in use.expressions))
    by_target = list(dict.fromkeys(ast.unparse(each) for line in handover.computing for each in line.targets()))
    if cure is Cure.DETACH and not cut.is_from_earlier_batch and handover.is_shared_with_another_loss():
        cure = None
    if cure is Cure.DETACH and not cut.is_from_earlier_batch and handover.would_cut_too_much():
        cure = None
    if handover.staleness.is_freed and not has_stepped and not cut.is_from_earlier_batch:
        cure = None
    if handover.staleness.is_freed and cure is Cure.RECOMPUTE and cut.was_passed_over:
        cure = None
    by_use = handover.growing_containers() or by_use
    carriers = (
        by_use
        if by_use and (cure is not Cure.RECOMPUTE or cut.is_from_earlier_batch)
        else handover.live_targets(by_target)
    )
    if any(isinstance(each, SEVERAL_VALUES) for use in handover.uses for each in use.expressions):
        carriers = handover.live_targets(by_target)
    carriers = carriers or by_use or [ast.unparse(line.around[0]) for line in handover.computing[:1]]
    if not carriers:
        return None
    carrier = ", ".join(carriers[:3])
    return Cause(carrier, cure, _story(handover, carrier), "\n".join(advice_on(handover, carrier, cure, has_stepped)))


def _story(handover: Handover, carrier: str) -> list[StoryLine]:
    staleness, graph = handover.staleness, handover.graph
    networks = handover.live.networks_of(graph.weights_in(graph.below(handover.stale)))
    sources = [use.source for use in handover.uses if use.source]
    is_earlier = handover.cut.is_from_earlier_batch
    computed = list(
        dict.fromkeys(sources[:2] or handover.computing[:2] if is_earlier else [*handover.computing[:2], *sources[:2]])
    )
    batch = " in an earlier batch" if is_earlier else ""
    story = []
    for number, line in enumerate(computed, 1):
        target = next((each for each in line.targets() if ast.unparse(each) in carrier), None)
        remark = f"keeps the graph of {networks}{batch}" if number == len(computed) else ""
        story.append(StoryLine("computed", line.frame(target or line.around[0]), remark))
    used = [StoryLine("used", use.statement.frame(use.expressions[0])) for use in handover.uses[:2]]
    label, remark = (
        ("freed", "frees what that graph had saved") if staleness.is_freed else ("changed", "changes its weights")
    )
    spoiled: list[StoryLine] = []
    for place in staleness.spoilers:
        for line in dict.fromkeys(filter(None, [handover.outside_failure(place), *handover.statements.of(place)[-1:]])):
            spoiled.append(StoryLine(label, line.frame(line.around[0]), "" if spoiled else remark))
    spoiled = list({(each.frame.file, each.frame.line): each for each in reversed(spoiled)}.values())[::-1]
    is_used_later = any(
        use.place.serial > place.serial for use in handover.uses[:1] for place in staleness.spoilers[:1]
    )
    story += [*spoiled, *used] if is_earlier or is_used_later else [*used, *spoiled]
    # Under a Trainer, no line of the user's calls backward.
    if handover.failed and any(word in ast.unparse(handover.failed[-1].around[0]) for word in ("backward", "grad")):
        failed = dict.fromkeys(filter(None, [handover.failed_line(), handover.failed[-1]]))
        story += [StoryLine("failed", line.frame(line.around[0])) for line in failed]
    return story
