"""What can be told about a torch function before it runs, and the state of one call of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Any

from torch import Tensor

from lightning_inplace._torch.state import next_node_number
from lightning_inplace._torch.tensors import may_write_arguments, tensors_in, version_of
from lightning_inplace.tracking.places import Call, Place
from lightning_inplace.tracking.records import Save

_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__"}
_BACKWARD = {"backward", "grad"}  # seen where they enter the engine
_NO_VALUES_WRITTEN = {"detach_", "share_memory_", "rename_", "_coalesced_"}
_AUGMENTED = re.compile(r"__(i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)|setitem)__")
_SHAPE_ONLY = {"unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
NORMALISATIONS = {"batch_norm", "instance_norm"}
# What these return cannot be written to, so the line that called them belongs in the diagnosis of a refused write.
ORIGINS = {"requires_grad_", "chunk", "split", "split_with_sizes", "unbind"}
_EXPORTS = {"numpy", "__array__", "__dlpack__"}


@dataclass(frozen=True)
class Op:
    """What is known of a torch function before it runs. A write that is not predicted shows in the versions."""

    name: str
    writes: bool = False  # to its first argument
    shape_only: bool = False
    exports: bool = False  # hands the memory to code whose writes are not seen
    may_write: bool = False  # to any argument
    opaque: bool = False  # runs code that is not seen, and that may save even under no_grad


READ_GRAD = Op("grad")
BACKWARD = Op("backward", opaque=True)
CHECKPOINT = Op("checkpoint", opaque=True)
COMPILED_CALL = Op("compiled call", opaque=True)
SCRIPT_CALL = Op("TorchScript call", may_write=True, opaque=True)
BUFFER_BROADCAST = Op("DDP buffer broadcast", may_write=True, opaque=True)
_ATTRIBUTES = {
    ("__get__", "grad"): READ_GRAD,
    ("__get__", "data"): Op("data"),
    ("__set__", "requires_grad"): Op("requires_grad_"),
    ("__set__", "data"): Op("data=", writes=True),
}


@lru_cache(maxsize=4096)
def describe(function: Callable[..., Any]) -> Op | None:
    """None for the functions that can neither save nor write."""
    name = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    if name in ("__get__", "__set__"):
        return _ATTRIBUTES.get((name, getattr(function.__self__, "__name__", "")))  # type: ignore[attr-defined]
    if name in _METADATA or name in _BACKWARD or name in _NO_VALUES_WRITTEN:
        return None
    if name in ORIGINS:
        return Op(name)
    writes = bool(_AUGMENTED.fullmatch(name)) or (name.endswith("_") and not name.endswith("__"))
    return Op(name, writes, name in _SHAPE_ONLY, name in _EXPORTS, may_write_arguments(function))


class Operation:
    """One call of a torch function. It holds tensors and a frame, so nothing may keep it past the call."""

    __slots__ = (
        "_place", "args", "backed_up", "call", "first_node", "frame", "in_backward", "kwargs", "obstacle", "op",
        "saves", "serial", "statistics", "targets", "tensors", "versions",
    )  # fmt: skip

    def __init__(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: Call,
        frame: FrameType | None,
        serial: int,
        in_backward: bool,
    ) -> None:
        self.op, self.args, self.kwargs, self.call, self.frame = op, args, kwargs, call, frame
        self.serial, self.first_node, self.in_backward = serial, next_node_number(), in_backward
        self._place: Place | None = None
        self.saves: list[Save] = []
        self.backed_up: tuple[Save, ...] = ()  # the saves that were copied in case this call writes to them
        self.obstacle = ""  # why it was not run again after PyTorch refused it
        tensors: list[Tensor] = []
        self.tensors = tensors
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
                tensors += [item for item in value if isinstance(item, Tensor)]
        self.versions = self.read_versions()
        self.targets = self._predicted_targets() if op.writes or kwargs else []
        self.statistics = self._updated_statistics() if op.name in NORMALISATIONS else ()

    @property
    def place(self) -> Place:
        if self._place is None:
            self._place = Place(self.call, self.frame, self.op.name, self.serial, self.first_node)
        return self._place

    def read_versions(self) -> list[int]:
        try:
            return list(map(version_of, self.tensors))
        except RuntimeError:  # inference tensors have none
            return [0 if tensor.is_inference() else version_of(tensor) for tensor in self.tensors]

    def version_before(self, tensor: Tensor) -> int | None:
        """None unless the tensor is an argument."""
        for index, argument in enumerate(self.tensors):
            if argument is tensor:
                return self.versions[index]
        return None

    def replace_argument(self, old: Tensor, new: Tensor) -> None:
        def replaced(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(replaced, value))
            return new if value is old else value

        self.args, self.kwargs = replaced(self.args), {name: replaced(value) for name, value in self.kwargs.items()}
        self.tensors = replaced(self.tensors)
        self.versions = self.read_versions()

    def _predicted_targets(self) -> list[Tensor]:
        if self.op.writes or self.kwargs.get("inplace"):
            return tensors_in(self.args[0]) if self.args else self.tensors[:1]
        if self.kwargs.get("max_norm") is not None:  # an embedding lookup rescales its table
            return self.tensors[1:2]
        return tensors_in(self.kwargs["out"]) if "out" in self.kwargs else []

    def _updated_statistics(self) -> tuple[Tensor, ...]:
        """The running statistics that a normalisation in training mode changes, with no new version."""
        if len(self.args) > 5:  # `torch.batch_norm` takes them after the weight and the bias
            statistics, is_training = self.args[3:5], self.args[5]
        else:
            statistics = (*self.args[1:3], self.kwargs.get("running_mean"), self.kwargs.get("running_var"))
            is_training = self.kwargs.get("training", self.kwargs.get("use_input_stats"))
        return tuple(tensors_in(statistics)) if is_training else ()
