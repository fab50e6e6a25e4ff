"""The peak and its savings as lines of plain text."""

from lightning_inplace.output.message import WIDTH, wrapped
from lightning_inplace.report import Growth, Held, Memory, Report, Saving
from lightning_inplace.text import fold_names, printable, site_heading, size

_PHASES = {"forward": "the forward pass", "backward": "backward", "optimizer": "the optimizer's step"}
_MOST_SAVINGS_IN_MESSAGE = 3
_ROOM = WIDTH - 6  # advice is indented by that much at most
_NOTHING_FOUND = "No checkpoint or in-place flag was found that safely lowers it by 2% or more."
_NOT_MEASURED = "This batch was not measured on this device, so no saving was worked out."
_DROP_GRAPHS = "Unless a backward pass needs them, compute those under `torch.no_grad()`, or store their `.detach()`."
_END_GROWTH = "It rises with each step, so end that growth first."
_OTHER_WAYS = {
    "activations": "A smaller batch, with gradient accumulation, or mixed precision would lower it.",
    "optimizer state": "An optimizer with less state would lower it, as would sharding it over several devices.",
    "parameters": "A smaller model or dtype would lower it, as would sharding it over several devices.",
    "gradients": "Freezing some layers would lower it, as would sharding the model over several devices.",
    "other": "Its largest part is inputs, buffers and temporary tensors.",
}


def memory_lines(memory: Memory) -> list[str]:
    verb = "ran out of memory at" if memory.ran_out else "peak of"
    lines = [f"{verb} {size(memory.peak_bytes)} on {memory.device}, in step {memory.step + 1}, in {_place(memory)}"]
    lines.append(", ".join(f"{name} {size(nbytes)}" for name, nbytes in _parts(memory).items() if nbytes))
    makers = [f"{_modules(each.modules, each.module_class)} {size(each.nbytes)}" for each in memory.largest_activations]
    if makers and memory.activation_bytes:
        lines += ["largest activations:", *(f"  {maker}" for maker in makers)]
    if memory.holders:
        lines += ["held by:", *(f"  {_held(each)}" for each in memory.holders)]
    return lines + growth_lines(memory.growth)


def growth_lines(growth: Growth | None) -> list[str]:
    if growth is None:
        return []
    made = f", most of it made at {site_heading(growth.site, growth.site.module)}" if growth.site else ""
    advice = wrapped(printable(growth.advice), _ROOM)
    return [f"memory grows by {size(growth.bytes_per_step)} a step{made}", *(f"  {line}" for line in advice)]


def saving_lines(memory: Memory, savings: list[Saving]) -> list[str]:
    withheld = list(map(printable, memory.withheld))
    if not savings:
        found = _NOT_MEASURED if memory.ran_out and not memory.timeline else _NOTHING_FOUND
        keeper = next((each for each in memory.holders if each.name and 2 * each.graph_bytes > memory.peak_bytes), None)
        if keeper is not None:
            return [printable(f"Most of it is in the graphs that `{keeper.name}` keeps."), _DROP_GRAPHS]
        return [found, *withheld, _END_GROWTH if memory.growth else _OTHER_WAYS[next(iter(_parts(memory)))]]
    lines = []
    for saving in savings:
        lines += [_saving_heading(saving), *(f"  {line}" for line in wrapped(printable(saving.advice), _ROOM))]
    return lines + withheld


def out_of_memory_notice(report: Report, where: str, report_path: str | None) -> str:
    """`where` is the line that asked for the memory."""
    memory = report.memory
    lines = [f"out of memory{where and f' at {where}'}"]
    if memory is None or not memory.ran_out:
        lines.append("This batch's memory was not measured.")
    else:
        lines += [*memory_lines(memory), "what would lower it:"]
        lines += [f"  {line}" for line in saving_lines(memory, report.savings[:_MOST_SAVINGS_IN_MESSAGE])]
    return "\n  ".join([*lines, *([f"the report is in {printable(report_path)}"] if report_path else [])])


def _parts(memory: Memory) -> dict[str, int]:
    """Largest first."""
    parts = {
        "activations": memory.activation_bytes,
        "parameters": memory.parameter_bytes,
        "gradients": memory.gradient_bytes,
        "optimizer state": memory.optimizer_bytes,
        "other": memory.other_bytes,
    }
    return dict(sorted(parts.items(), key=lambda part: -part[1]))


def _held(held: Held) -> str:
    name = printable(f"`{held.name}`") if held.name else "the running step"
    graphs = f", of which {size(held.graph_bytes)} is in graphs kept for backward" if held.graph_bytes else ""
    return f"{name} {size(held.nbytes)}{graphs}"


def _place(memory: Memory) -> str:
    phase = _PHASES.get(memory.phase, printable(memory.phase))
    has_module = memory.phase != "optimizer" and (memory.module or memory.module_class)
    return f"{phase} of {_modules([memory.module], memory.module_class)}" if has_module else phase


def _saving_heading(saving: Saving) -> str:
    modules = _modules(saving.modules, saving.module_class)
    if saving.action == "checkpoint":
        return f"{size(saving.peak_bytes_saved)} less: checkpoint {modules}, for {saving.extra_ms:,.1f} ms more a batch"
    form = "in-place" if saving.action == "inplace" else "run out of place"
    return f"{size(saving.peak_bytes_saved)} less: make {modules} {form}"


def _modules(names: list[str], module_class: str) -> str:
    folded = fold_names(names)
    if folded and module_class and folded != module_class:
        return printable(f"{folded} ({module_class})")
    return printable(folded or module_class) or "the loop's own code"
