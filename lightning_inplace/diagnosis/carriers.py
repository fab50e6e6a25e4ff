"""For stale weights and graphs: names what carries them into the failing loss, and picks the lines to show.

The layer that saved is innocent, so every line here is one of the training code's.
"""

import ast
from dataclasses import dataclass, field

from lightning_inplace._torch.tensors import node_of
from lightning_inplace.diagnosis.cuts import LossGraph, find_cut
from lightning_inplace.diagnosis.kinds import STALE_KINDS, kind_of
from lightning_inplace.diagnosis.live_names import LiveNames, all_optimizers
from lightning_inplace.diagnosis.stale_path import SEVERAL_VALUES, Staleness, StalePath, name_of
from lightning_inplace.report import Cure, StoryLine
from lightning_inplace.source.statements import Statements, key_of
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


def stale_path_of(
    faults: list[Fault], failed: FailedPass, index: NodeIndex, ledger: Ledger, names: Names
) -> StalePath | None:
    """None unless some of the faults are about stale weights or graphs."""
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
    return StalePath(staleness, graph, cut, LiveNames(names, Statements().of(failed.place)), ledger)


def cause_of(path: StalePath) -> Cause | None:
    """None unless the source shows the carrier."""
    cure = cure_for(path)
    carrier = carrier_of(path)
    return Cause(carrier, cure, _story(path, carrier), _advice(path, carrier, cure)) if carrier else None


def cure_for(path: StalePath) -> Cure | None:
    """What the graph points to. None where only the author's intent can decide."""
    cut = path.cut
    is_two_passes = path.staleness.is_freed and not path.has_stepped and not cut.is_from_earlier_batch
    if is_two_passes or path.is_carried_on or path.has_idle_term:
        return None
    if cut.cure is Cure.DETACH and not cut.is_from_earlier_batch:
        return None if path.is_shared_with_another_loss() or path.would_cut_too_much() else cut.cure
    if cut.cure is Cure.DETACH:
        return None if any(id(each) in cut.trained for each in cut.losers) else cut.cure
    was_passed_over = path.staleness.is_freed and cut.was_passed_over
    return None if was_passed_over or path.why_old_may_be_meant() else cut.cure


def carrier_of(path: StalePath) -> str:
    """The user's names for what holds the stale part. Empty if the source shows none."""
    by_use = [name_of(each) for use in path.uses for each in use.expressions]
    by_target = path.live_targets([ast.unparse(each) for line in path.computing for each in line.targets()])
    used_keys = {key_of(each) for use in path.uses for each in use.expressions}
    if path.holders and used_keys.isdisjoint(holder.key for holder in path.holders):
        carriers = [each.spelling for each in path.holders if each.statement == path.holders[0].statement]
    elif any(isinstance(each, SEVERAL_VALUES) for use in path.uses for each in use.expressions):
        carriers = by_target
    else:
        carriers = by_target if path.cut.cure is Cure.RECOMPUTE and not path.cut.is_from_earlier_batch else by_use
    carriers = carriers or by_use or by_target or [ast.unparse(line.around[0]) for line in path.computing[:1]]
    return ", ".join(list(dict.fromkeys(carriers))[:3])


def _advice(path: StalePath, carrier: str, cure: Cure | None) -> str:
    """Nothing has been run, so it says what the graph shows, and spells out no edit."""
    behind = path.stale_networks
    if cure is Cure.DETACH:
        finding = f"`{carrier}` carries the graph of {behind} into this loss. No optimizer waits for that gradient, "
        finding += "so it is most likely meant as a constant here."
    elif cure is Cure.RECOMPUTE:
        learners = path.live.networks_of(path.cut.losers) if path.cut.losers else behind
        finding = f"`{carrier}` is out of date, and this loss trains {learners} through it. "
        finding += "So it most likely has to be computed later, or again. A detach would end that learning."
    elif path.staleness.is_freed and not path.has_stepped:
        finding = f"two backward passes go through the graph of `{carrier}`, with no step between them. "
        finding += f"Only you can say which of them are meant to train {behind}."
    else:
        finding = f"`{carrier}` holds an old graph of {behind}. "
        finding += "Only you can say whether it is meant as a constant, to be computed again, or to start anew."
    retaining = "retain_graph=True is seldom the cure." if path.staleness.is_freed else "retain_graph=True is no cure."
    return f"{finding}\n{retaining} `lightning-inplace solve` runs the likely edits, and says what each would train."


def _story(path: StalePath, carrier: str) -> list[StoryLine]:
    staleness = path.staleness
    networks = path.live.networks_of(path.changed_weights or path.stale_weights)
    sources = [use.source for use in path.uses if use.source]
    is_earlier = path.cut.is_from_earlier_batch
    computed = list(
        dict.fromkeys(sources[:2] or path.computing[:2] if is_earlier else [*path.computing[:2], *sources[:2]])
    )
    batch = " in an earlier batch" if is_earlier else ""
    story = []
    for number, line in enumerate(computed, 1):
        target = next((each for each in line.targets() if ast.unparse(each) in carrier), None)
        remark = f"keeps the graph of {networks}{batch}" if number == len(computed) else ""
        story.append(StoryLine("computed", line.frame(target or line.around[0]), remark))
    used = [StoryLine("used", use.statement.frame(use.expressions[0])) for use in path.uses[:2]]
    label, remark = (
        ("freed", "frees what that graph had saved") if staleness.is_freed else ("changed", "changes its weights")
    )
    spoiled: list[StoryLine] = []
    for place in staleness.spoilers:
        for line in dict.fromkeys(filter(None, [path.outside_failure(place), *path.statements.of(place)[-1:]])):
            spoiled.append(StoryLine(label, line.frame(line.around[0]), "" if spoiled else remark))
    spoiled = list({(each.frame.file, each.frame.line): each for each in reversed(spoiled)}.values())[::-1]
    is_used_later = any(use.place.serial > place.serial for use in path.uses[:1] for place in staleness.spoilers[:1])
    story += [*spoiled, *used] if is_earlier or is_used_later else [*used, *spoiled]
    # Under a Trainer, no line of the user's calls backward.
    if path.failed and any(word in ast.unparse(path.failed[-1].around[0]) for word in ("backward", "grad")):
        failed = dict.fromkeys(filter(None, [path.failed_line(), path.failed[-1]]))
        story += [StoryLine("failed", line.frame(line.around[0])) for line in failed]
    return story
