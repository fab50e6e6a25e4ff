"""What to do about each kind of fault, and which of the usual cures would not work.

Any edit that the advice spells out comes from the caller, who has had it proved. It is the same that `fix.diff` makes.
"""

import ast

from lightning_inplace.diagnosis.kinds import is_flagged, is_in_initialiser, is_write_to_a_piece
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.origins import installed_package
from lightning_inplace.report import Kind
from lightning_inplace.source.syntax import nodes_around
from lightning_inplace.tracking.operations import NORMALISATIONS
from lightning_inplace.tracking.records import Fault, Save, Write

# Some operations fetch a saved tensor and use only its shape or its signs, so a change need not reach the gradient.
_MAY_BE_WRONG = "backward gets the new values, and the gradient may be wrong"
_SEES_IT = "Only code that goes on to use the result then sees the write."
_SHARED_COUNTER = "The saved values are intact, but all views of one tensor share one version counter."
_OTHER_MASKS = "On CUDA, dropout draws other masks out of place, so a seeded run changes there."

# For when the graph or the source cannot name a carrier.
_GENERAL = {
    Kind.KEPT_GRAPH: (
        "backward ran into the graph of an earlier step. If that is a state which you carry from step to step, detach "
        "it. If it is computed once from weights that are meant to learn, compute it in each step instead, since a "
        "detach would stop them learning from it.\nretain_graph=True only keeps the old graph alive."
    ),
    Kind.OPTIMIZER_STEP: (
        "the optimizer stepped between this forward pass and its backward. If this loss is not meant to train those "
        "weights, or any behind them, detach their output in it. Otherwise run the forward pass again after the step.\n"
        "retain_graph=True does not help, and .data would mix old activations with new weights."
    ),
    Kind.FREED_GRAPH: (
        "an earlier backward pass has freed part of this graph. Detach a state that you carry from step to step, and "
        "compute anything else again.\nretain_graph=True is right only if no weight changes between the two passes."
    ),
}
_MAKES_A_COPY = "Indexing with a list, a mask or a tensor makes a copy"
_ASSIGNMENTS = {"zero_": "=", "fill_": "=", "copy_": "=", "add_": "+=", "sub_": "-=", "mul_": "*=", "div_": "/="}
_WHY_REFUSED = {
    Kind.PROTECTED_VIEW: "Autograd cannot follow a write to a view from chunk, split, unbind or a loop over a tensor, "
    "or to one made under no_grad or by a custom Function.",
    Kind.BACKWARD_HOOK: "Unlike Tensor.register_hook, a full backward hook wraps its module's inputs and outputs in "
    "views that may not be written.",
    Kind.OVERLAP: "Several elements share one address here, as after expand(), or the source overlaps the target.",
    Kind.LEAF: ".data or .detach() would cut it off from its gradient.",
}


def advice_for(kind: Kind, fault: Fault, write: Write | None, edit: str, sites: Sites) -> str:
    """`edit` is the sentence for the proved edit, or for what to do when there is none."""
    save = fault.save
    if kind is Kind.PARAMETER and write is not None and save is not None:
        return _for_parameter(fault, write, save)
    if kind is Kind.LOST_WRITE:
        return _for_lost(fault)
    if kind in _GENERAL:
        return _GENERAL[kind]
    if write is None:
        return _for_unseen(fault)
    if save is None:
        hooks = sites.hooks_near(fault.origin, write.place) if kind is Kind.BACKWARD_HOOK else ""
        return "\n".join([_for_refused(kind, fault, write, edit), *([f"Here that is {hooks}."] if hooks else [])])
    name = f"`{save.label}`" if save.label else "it"
    match kind:
        case Kind.UNCOUNTED_WRITE if write.place.op in NORMALISATIONS:
            return (
                f"a call in training mode updates {name}, which an earlier call in eval mode needs for its gradient. "
                "Make the training-mode call first, or run backward between the two. The eval-mode call would then "
                "see other statistics, so to keep its values, call a `copy.deepcopy` of the layer instead."
            )
        case Kind.UNCOUNTED_WRITE:
            writer = f"`{write.place.op}`" if write.is_declared else "a write through .data"
            return (
                f"{writer} moves no version counter, so {_MAY_BE_WRONG}. Write after backward. A write "
                "to a clone would do too, but code that reads the original would no longer see it."
            )
        case _ if save.is_read_again:
            return (
                "backward runs the saving line again, with the new values, so the gradient may be wrong. If the "
                "write is outside the checkpointed code, give that code a `.clone()` made before the call.\n"
                "A clone inside it would be made again, too late."
            )
        case Kind.BUFFER if write.place.op == "DDP buffer broadcast":
            return (
                f"DDP overwrites every buffer, here {name}, at the start of each forward call. Pass "
                "broadcast_buffers=False to DistributedDataParallel, convert to SyncBatchNorm, or join the inputs "
                "into one call.\ninplace=False on ReLUs would not help."
            )
    if fault.obstacle and not edit:
        return "the note below says what to change."
    return "\n".join([edit, *_remarks(kind, fault, write, save, edit)])


def _remarks(kind: Kind, fault: Fault, write: Write, save: Save, edit: str) -> list[str]:
    remarks = []
    if "dropout" in write.place.op and "inplace=False" in edit:
        remarks.append(_OTHER_MASKS)
    if "dropout" in write.place.op and save.place.op.rstrip("_") == "relu":
        remarks.append(
            "Free fix: put the in-place dropout before the ReLU. The gradients are the same, and the saving stays."
        )
    if (saver := save.place.call.module.cls) and save.is_result and save.place.in_stock_module:
        remarks.append(f"inplace=False on the {saver.__name__} would not help: it needs its output either way.")
    if kind is Kind.BATCH:
        remarks.append("The step writes into its own batch, and so changes an in-memory data set in every epoch.")
    elif kind is Kind.BUFFER and save.label:
        remarks.append(f"The step changes the buffer `{save.label}` after using it.")
    elif kind is Kind.SHAPE_ONLY:
        remarks.append(f"{write.place.op} changes no value, but counts as a write.")
    if fault.beside and kind is not Kind.SHAPE_ONLY:
        remarks.append(_SHARED_COUNTER)
    if fault.silent:
        remarks.append(f"Checkpointing and saved-tensor hooks switch off PyTorch's check, so {_MAY_BE_WRONG}.")
    return remarks


def _for_parameter(fault: Fault, write: Write, save: Save) -> str:
    name = f"`{save.label}`" if save.label else "it"
    if fault.values_are_intact:
        return (
            f"this write changed no value of {name} in this step, but it counts as a write. If it never does, remove "
            "it.\n`state_dict()` returns the weights themselves, not copies, so loading that back restores nothing."
        )
    if write.place.op == "embedding":
        return (
            f"a lookup with max_norm rescales {name} in place. Give the earlier use a `.clone()` of the weight, which "
            "keeps every value. Or do the lookup first, so that both see the rescaled weights."
        )
    return (
        f"{name} changed between the forward pass and its backward. Only you can say whether this loss is meant for "
        "the old values or for the new ones. `lightning-inplace solve` runs the likely edits.\n"
        ".data would hide the error and give a wrong gradient."
    )


def _for_lost(fault: Fault) -> str:
    indexing = nodes_around(fault.origin.innermost)[:1] if fault.origin else []
    match nodes_around(fault.nearest.innermost):
        case [ast.Call(ast.Attribute(ast.Subscript(original) as part, method)) as call, ast.Expr(), *_] if (
            part in indexing and (edit := _assignment(part, method, call))
        ):
            why = f"{_MAKES_A_COPY}, but an assignment reaches the original."
            if method not in ("zero_", "fill_"):
                why += " An index that repeats gets only one of its values."
            if not fault.needs_clone:
                under = ", under `with torch.no_grad():`" if fault.to_parameter else ""
                return f"write `{edit}` instead{under}.\n{why}"
            if isinstance(original, ast.Name) and not fault.to_parameter:
                return (
                    f"write `{edit}` instead, after `{original.id} = {original.id}.clone()`, since autograd needs the "
                    f"original unchanged. Only code that goes on to use the clone sees the write.\n{why}"
                )
    return (
        "give the copy a name, write to it, and then use it or assign it back to the original.\n"
        f"{_MAKES_A_COPY}, and so does a cast or a computed attribute such as a parametrized weight."
    )


def _assignment(part: ast.Subscript, method: str, call: ast.Call) -> str:
    """`x[i] = 0` for `x[i].zero_()`. Empty if it might mean something else."""
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(call)):  # an assignment reads its right side first
        return ""
    values = [ast.unparse(each) for each in call.args] or ["0"]
    if method in _ASSIGNMENTS and len(values) == 1 and not (call.keywords or values[0].startswith("*")):
        return f"{ast.unparse(part)} {_ASSIGNMENTS[method]} {values[0]}"
    # This form works the index out twice, and a call might not give the same again.
    has_call = any(isinstance(node, ast.Call) for node in ast.walk(part))
    return "" if has_call else f"{ast.unparse(part)} = {ast.unparse(call)}"


def _for_refused(kind: Kind, fault: Fault, write: Write, edit: str) -> str:
    if (package := installed_package(write.place.innermost[0].co_filename)) and not edit:
        way = (
            "Set `inplace = False` on the module that writes, once the model is built. " if write.by_module_flag else ""
        )
        hook = "Or hook a tensor instead of the module." if way else "Hook a tensor instead of the module."
        way += hook if kind is Kind.BACKWARD_HOOK else "" if way else "Hand it a tensor that may be written to."
        return f"the write is in the installed package {package}. {way}\n{_WHY_REFUSED.get(kind, '')}".strip()
    if kind is Kind.OUT_ARGUMENT:
        return "out= does not work on tensors that require grad. Drop it, and use the tensor that the call returns."
    if fault.to_parameter and not is_flagged(write):
        no_grad = "to change the parameter itself, write under `with torch.no_grad():`"
        if is_in_initialiser(write.place):
            return f"{no_grad}."
        return f"{no_grad}, before the forward pass.\nTo compute with it and leave it as it is, write to a clone of it."
    if edit:
        lines = [edit]
    elif is_flagged(write) and (write.to_leaf or not is_write_to_a_piece(fault)):
        lines = [f"inplace=False ends the error. {_SEES_IT}"]
    elif kind is Kind.PROTECTED_VIEW:
        lines = [
            "take this piece by indexing or `narrow`, with gradients on. Such a view may be written, and the write "
            "still reaches the whole tensor.",
            "Writing out of place or to a `.clone()` ends the error too, but whatever reads the whole would miss it.",
        ]
    else:
        lines = [f"writing out of place or to a `.clone()` ends the error. {_SEES_IT}"]
    if "dropout" in write.place.op and "inplace=False" in lines[0]:
        lines.append(_OTHER_MASKS)
    if kind is Kind.LEAF and fault.origin is not None and not fault.to_parameter:
        lines.append(
            "The tensor is no parameter: `requires_grad_()` made it a leaf. Hugging Face's "
            "enable_input_require_grads(), which LoRA with gradient checkpointing uses, does so in a hook."
        )
    return "\n".join([*lines, _WHY_REFUSED[kind]])


def _for_unseen(fault: Fault) -> str:
    if fault.save is None:
        return (
            "the tensor was saved before tracking began, as in a graph kept from an earlier step, or by code that "
            "cannot be tracked, such as torch.func or a C++ extension. PyTorch's words give its shape."
        )
    if fault.silent:
        return (
            "the values changed after this line handed the memory to code outside PyTorch, such as NumPy, whose writes "
            f"move no version counter. So {_MAY_BE_WRONG}. Write after backward, or hand over a copy."
        )
    return (
        "the write came from code that cannot be tracked, such as another thread or a C++ extension. "
        "`copy_saved_tensors` on the saving module keeps it from backward."
    )
