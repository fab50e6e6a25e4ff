"""What to do about each kind of fault, and which of the usual cures would not work."""

from lightning_inplace.diagnosis.cures import as_view, cure_for, switch
from lightning_inplace.diagnosis.kinds import spelling_of
from lightning_inplace.report import Kind
from lightning_inplace.tracking.operations import NORMALISATIONS
from lightning_inplace.tracking.records import Fault, Save, Write

_NOT_A_RELU = "inplace=False on ReLUs would not help"
# Some operations fetch a saved tensor and use only its shape or its signs, so a change need not reach the gradient.
_MAY_BE_WRONG = "backward gets the new values, and the gradient may be wrong"
_SHARED_COUNTER = "The saved values are intact, but all views of one tensor share one version counter."

_FIXED = {
    Kind.KEPT_GRAPH: (
        "backward ran into the graph of an earlier step. Detach what you carry from step to step, such as a hidden "
        "state or a running loss: `state = state.detach()`.\n"
        f"retain_graph=True only keeps the old graph alive, and {_NOT_A_RELU}."
    ),
    Kind.OPTIMIZER_STEP: (
        "the optimizer stepped between this forward pass and its backward. Run the forward pass again after the step, "
        "or run every backward before the first step. These train differently, so the choice is yours.\n"
        f"retain_graph=True and {_NOT_A_RELU}, and .data would mix old activations with new weights."
    ),
    Kind.LOST_WRITE: (
        "indexing with a list, a mask or a tensor makes a copy, and so does a cast or a computed attribute such as a "
        "parametrized weight. Write to the original in one step: `x[index] += y`, or `x[rows, columns] = 0`."
    ),
    Kind.LEAF: (
        "write to a copy (`x = x.clone()`), or out of place (`x = x + y`). If the parameter itself is meant to change, "
        "write under torch.no_grad() before the forward pass.\n.data or .detach() would cut it off from its gradient."
    ),
    Kind.PROTECTED_VIEW: (
        "autograd cannot follow a write to this view: it is one of several from one call (chunk, split, unbind, a "
        "loop over a tensor), or was made under no_grad or by a custom Function. Write out of place "
        "(`q = q * scale`), or clone the view first."
    ),
    Kind.BACKWARD_HOOK: (
        "a full backward hook wraps its module's inputs and outputs in views that may not be written. Write out of "
        "place, or use Tensor.register_hook in place of the module hook."
    ),
    Kind.OVERLAP: (
        "several elements share one address here, as after expand(), or the source overlaps the target. "
        "Write out of place (`x = x + y`), or clone() first."
    ),
}


def advice_for(kind: Kind, fault: Fault, write: Write | None) -> str:
    save = fault.save
    if kind in _FIXED:
        flagged = write is not None and save is None and fault.refusal and spelling_of(write) is Kind.INPLACE_FLAG
        return f"{switch(write)}.\nOtherwise {_FIXED[kind]}" if write and flagged else _FIXED[kind]
    if write is None:
        return _unseen(fault)
    if save is None:
        return "out= does not work on tensors that require grad. Use the returned value: `y = torch.op(x)`."
    name = f"`{save.storage.label}`" if save.storage.label else "it"
    match kind:
        case Kind.PARAMETER if write.place.op == "embedding":
            return (
                f"a lookup with max_norm rescales {name} in place. Do the lookup first, or give the earlier use "
                "`weight.clone()`. The two see different weights, so the choice is yours."
            )
        case Kind.PARAMETER:
            return (
                f"a parameter changed between the forward pass and its backward. Change {name} before the forward "
                "pass, or after the optimizer step.\n"
                ".data would hide the error and give a wrong gradient."
            )
        case Kind.UNCOUNTED_WRITE if write.place.op in NORMALISATIONS:
            return (
                f"a call in training mode updates {name}, which an earlier call in eval mode needs for its gradient. "
                "Make the training-mode call first, or run backward between the two. The eval-mode call would then "
                "see other statistics, so to keep its values, call a `copy.deepcopy` of the layer instead."
            )
        case Kind.UNCOUNTED_WRITE:
            return (
                f"a write through .data moves no version counter, so {_MAY_BE_WRONG}. Write to a copy "
                "(`x.detach().clone()`), or write after backward."
            )
        case _ if save.is_read_again:
            return (
                "checkpointing runs the saving line again in backward, with the new values, so the "
                "gradient may be wrong. Write to a copy. If the write is outside the checkpointed code, you may "
                "instead give that code a `.clone()` made before the call.\n"
                "A clone inside it would be made again, too late."
            )
        case Kind.BUFFER if write.place.op == "DDP buffer broadcast":
            return (
                f"DDP overwrites every buffer, here {name}, at the start of each forward call. Pass "
                "broadcast_buffers=False to DistributedDataParallel, convert to SyncBatchNorm, or join the inputs "
                f"into one call.\n{_NOT_A_RELU}."
            )
        case Kind.BUFFER:
            return f"the step changes {name} after using it. Use a `.clone()` of it, or update it after backward."
        case Kind.BATCH:
            beside = f"\n{_SHARED_COUNTER}" if fault.beside else ""
            return (
                f"the step writes into its own batch, and so changes an in-memory data set in every epoch. "
                f"{_capital(cure_for(fault, write, save))}.{beside}"
            )
        case Kind.SHAPE_ONLY:
            op = write.place.op
            return f"use `{as_view(write)}`, which costs nothing. {op} changes no value, but counts as a write."
        case Kind.SIBLING_VIEW:
            return (
                "pass a `.clone()` of the view on the saving line, or collect the pieces in a list and torch.stack "
                f"them.\n{_SHARED_COUNTER}"
            )
    return f"{cure_for(fault, write, save)}.{_remarks(fault, write, save)}"


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _remarks(fault: Fault, write: Write, save: Save) -> str:
    remarks = []
    if "dropout" in write.place.op and save.place.op.rstrip("_") == "relu":
        remarks.append(
            "Free fix: put the in-place dropout before the ReLU. The gradients are the same, and the saving stays."
        )
    if save.place.call.module.cls and save.is_result:
        remarks.append(f"inplace=False on {save.place.module} would not help: it needs its output either way.")
    if fault.silent:
        remarks.append(f"Checkpointing and saved-tensor hooks switch off PyTorch's check, so {_MAY_BE_WRONG}.")
    elif spelling_of(write) is not Kind.INPLACE_FLAG:
        remarks.append(".detach() and no_grad would not help, and .data would give a wrong gradient.")
    return "".join(f"\n{remark}" for remark in remarks)


def _unseen(fault: Fault) -> str:
    if fault.save is None:
        return (
            "the tensor was saved before tracking began, as in a graph kept from an earlier step, or by code that "
            "cannot be tracked, such as torch.func or a C++ extension. PyTorch's words give its shape."
        )
    if fault.silent:
        return (
            "the values changed after this line handed the memory to NumPy or DLPack, whose writes move no version "
            f"counter. So {_MAY_BE_WRONG}. Work on a copy: `x.numpy().copy()`."
        )
    return (
        "the write came from code that cannot be tracked, such as another thread or a C++ extension. Save a `.clone()`."
    )
