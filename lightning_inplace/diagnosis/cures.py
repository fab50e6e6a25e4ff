"""Words the cure for stale weights and graphs, with what it does to training."""

import ast

from lightning_inplace.diagnosis.cure_edits import detach_edit, detach_in_earlier_loss, recompute_edit
from lightning_inplace.diagnosis.handover import Handover
from lightning_inplace.report import Cure
from lightning_inplace.source.statements import key_of


def advice_on(handover: Handover, carrier: str, cure: Cure | None, has_stepped: bool) -> list[str]:
    cut, networks = handover.cut, handover.live.networks_of
    losers, learners = networks(cut.losers), networks(cut.learners)
    is_freed, is_earlier = handover.staleness.is_freed, cut.is_from_earlier_batch
    if cure is Cure.DETACH and handover.growing_containers():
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
            f"detach `{carrier}`: {detach_edit(handover)}.",
            f"No value changes. {lost}. It still trains {learners}.",
        ]
        if any(isinstance(use.statement.node, ast.AugAssign) for use in handover.uses) and is_earlier:
            lines.append("If it is a sum that should start anew in each batch, set it to 0 there instead.")
        elif is_earlier and not any(use.source == use.statement for use in handover.uses):
            lines.append("That suits a state or a target. If it is a prediction to learn from, compute it anew.")
    elif cure is Cure.RECOMPUTE:
        lines = [
            f"compute `{carrier}` again: {recompute_edit(handover)}.",
            "It then has the values of the current weights.",
        ]
        if cut.losers:
            lines[1] += f" A detach would end the error too, but would take this loss's gradient from {losers}."
        if cut.is_of_weights_alone:
            lines[1] += " That is right only for a snapshot, which is meant to stay fixed."
    elif is_freed and not has_stepped and not is_earlier:
        return _advice_for_two_passes(handover, carrier)
    elif is_freed and cut.was_passed_over:
        edit = detach_edit(handover) if is_earlier else detach_in_earlier_loss(handover)
        return [
            f"the earlier backward pass reached {losers} through `{carrier}`, but the step after it was another "
            "network's.",
            f"If that loss is not meant to train {losers}, as a discriminator's is not, detach `{carrier}` in it: "
            f"{edit}. No value changes.",
            f"If both losses are, pass retain_graph=True to the earlier one, and do not zero the gradients of "
            f"{losers} between them. Otherwise that flag is no cure: it adds one loss's gradient to the other's.",
        ]
    else:
        edit = f"detach it: {detach_edit(handover)}" if is_earlier else "detach it in this loss alone"
        shared = "" if is_earlier else " Any other loss that is computed from the same line must keep it."
        lines = [
            f"the graph cannot tell whether this loss is meant to train {losers} through `{carrier}`.",
            f"If not, {edit}. No value changes, and {losers} gets no gradient that way.{shared}",
            f"If so, {recompute_edit(handover)}. It then has the values of the current weights.",
        ]
    if is_freed and not has_stepped:
        return [
            *lines,
            "No optimizer has stepped in between. So if the gradient is meant to flow back that far, add up the "
            "losses and call backward once instead.",
        ]
    wrong_cure = (
        "it would keep a graph whose weights are out of date"
        if handover.staleness.is_freed
        else "it only keeps the stale graph alive"
    )
    return [*lines, f"retain_graph=True is no cure: {wrong_cure}."]


def _advice_for_two_passes(handover: Handover, carrier: str) -> list[str]:
    opening = f"two backward passes go through the graph of `{carrier}`, and no weight has changed between them."
    freeing = [each.around[0] for place in handover.staleness.spoilers for each in handover.statements.of(place)[-1:]]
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
