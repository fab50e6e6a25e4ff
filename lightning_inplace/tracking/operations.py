"""What can be told about a torch function before it runs, and the state of one call of it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

from lightning_inplace._torch.state import next_node_number
from lightning_inplace._torch.tensors import (
    PLAIN_TYPES,
    SCALAR_TYPES,
    Argument,
    tensors_in,
    version_of,
    written_arguments,
)
from lightning_inplace.tracking.places import CallSite, Place
from lightning_inplace.tracking.records import Save, Storage
from lightning_inplace.tracking.transparency import NATIVE_TYPES

_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__"}
_METADATA_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_sparse", "is_nested")
# Autograd needs no tensor to differentiate these.
_NEVER_SAVE = {
    "add", "sub", "neg", "__rsub__", "clone", "detach", "contiguous", "to", "float", "cat", "stack", "chunk", "split",
    "unbind", "view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "t", "transpose", "permute",
}  # fmt: skip
_WRITING_KEYWORDS = ("inplace", "out", "max_norm")
_BACKWARD = {"backward", "grad"}  # seen where they enter the engine
_NO_VALUES_WRITTEN = {"detach_", "share_memory_", "rename_", "_coalesced_"}
_AUGMENTED = re.compile(r"__(i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)|setitem)__")
_SHAPE_ONLY = {"unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
NORMALISATIONS = {"batch_norm", "instance_norm"}
# What these return cannot be written to, so the line that called them belongs in the diagnosis of a refused write.
ORIGINS = {"requires_grad_", "chunk", "split", "split_with_sizes", "unbind"}
# These hand out a bare address, as CuPy, Numba and Triton ask for.
ADDRESSES = {"data_ptr", "__cuda_array_interface__"}
_EXPORTS = {"numpy", "__array__", "__dlpack__", *ADDRESSES}


@dataclass
class Op:
    """What is known of a torch function before it runs. A write that is not predicted shows in the versions."""

    name: str
    writes: bool = False  # to its first argument
    shape_only: bool = False
    exports: bool = False  # hands the memory to code whose writes are not seen
    may_write: bool = False  # to any argument
    opaque: bool = False  # runs code that is not seen, and that may save even under no_grad
    is_native: bool = False  # it is written in C++, so whether it writes does not depend on the data
    is_method: bool = False
    written: tuple[Argument, ...] = ()  # the arguments that it declares it writes to

    def __post_init__(self) -> None:
        self.may_save = self.name not in _NEVER_SAVE
        self.normalises = self.name in NORMALISATIONS
        # What it returns matters to a later write.
        self.marks_storage = self.exports or self.name in ORIGINS or self.name == "data"
        # Unless a keyword says otherwise, it leaves no trace but in the graph.
        self.only_computes = not (
            self.writes or self.written or self.may_write or self.opaque or self.exports
        ) and self.name not in ("data", "requires_grad_")


def has_writing_keyword(kwargs: dict[str, Any]) -> bool:
    for name in _WRITING_KEYWORDS:  # noqa: SIM110 (a generator would cost more than the rest of a light record)
        if (value := kwargs.get(name)) is not None and value is not False:
            return True
    return False


METADATA = Op("metadata")  # it neither computes nor warns
VIEW_ATTRIBUTE = Op("view attribute")  # such as `.T`
READ_GRAD = Op("grad")
BACKWARD = Op("backward", opaque=True)
CHECKPOINT = Op("checkpoint", opaque=True)
COMPILED_CALL = Op("compiled call", opaque=True)
SCRIPT_CALL = Op("TorchScript call", may_write=True, opaque=True)
BUFFER_BROADCAST = Op("DDP buffer broadcast", may_write=True, opaque=True)
_ATTRIBUTES = {
    ("__get__", "grad"): READ_GRAD,
    ("__get__", "data"): Op("data"),
    ("__get__", "__cuda_array_interface__"): Op("__cuda_array_interface__", exports=True),
    ("__set__", "requires_grad"): Op("requires_grad_"),
    ("__set__", "data"): Op("data=", writes=True),
    **{("__get__", name): METADATA for name in _METADATA_ATTRIBUTES},
    **{("__get__", name): VIEW_ATTRIBUTE for name in ("T", "mT", "H", "mH")},
}


@lru_cache(maxsize=4096)
def describe(function: Callable[..., Any]) -> Op | None:
    """None for the functions that can neither save nor write."""
    name = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    if name in ("__get__", "__set__"):
        descriptor = function.__self__  # type: ignore[attr-defined]
        return _ATTRIBUTES.get((name, getattr(getattr(descriptor, "fget", descriptor), "__name__", "")))
    if name in _METADATA or name.startswith("_record_function_"):
        return METADATA
    if name in _BACKWARD or name in _NO_VALUES_WRITTEN:
        return None
    if name in ORIGINS:
        return Op(name, is_native=type(function) in NATIVE_TYPES)
    writes = bool(_AUGMENTED.fullmatch(name)) or (name.endswith("_") and not name.endswith("__"))
    return Op(
        name,
        writes,
        shape_only=name in _SHAPE_ONLY,
        exports=name in _EXPORTS,
        is_native=type(function) in NATIVE_TYPES,
        is_method=hasattr(function, "__objclass__") or name.startswith("__"),
        written=written_arguments(function),
    )


@lru_cache(maxsize=1024)
def describe_custom(class_name: str, may_write: bool) -> Op:
    return Op(f"{class_name}.apply", may_write=may_write)


class Operation:
    """One call of a torch function. It holds tensors, so nothing may keep it past the call."""

    targets: Sequence[Tensor] = ()  # what it is expected to write to
    statistics: Sequence[Tensor] = ()
    versions: list[int] | None = None  # those of `tensors` before the call, unless it is known not to write
    backed_up: tuple[Save, ...] = ()  # the saves that were copied in case this call writes to them
    logged: tuple[tuple[Any, Tensor], ...] = ()  # its entries in the undo log, each with its target
    obstacle = ""  # why it was not run again after PyTorch refused it

    def __init__(
        self, op: Op, site: CallSite, args: tuple[Any, ...], kwargs: dict[str, Any], serial: int, in_backward: bool
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.call = site.call
        self.serial = serial
        self.in_backward = in_backward
        self.place = Place(site, serial, next_node_number())
        self.saves: list[Save] = []
        tensors: list[Tensor] = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) in PLAIN_TYPES:
                tensors.append(value)
            elif type(value) in SCALAR_TYPES:  # `isinstance` is slow for what is no tensor
                continue
            elif isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
                tensors += [item for item in value if isinstance(item, Tensor)]
        self.tensors = tensors
        self.storages: list[Storage] = []  # those of `tensors`, which the ledger fills in
        self.outputs: list[Storage] = []  # the same for the result
        if op.writes or op.written or (kwargs and has_writing_keyword(kwargs)):
            self.targets = self._predicted_targets()
        if op.normalises:
            self.statistics = self._updated_statistics()
        if self.targets or self.statistics or site.may_write_unannounced:
            self.versions = self.read_versions()

    def read_versions(self) -> list[int]:
        try:
            return list(map(version_of, self.tensors))
        except RuntimeError:  # inference tensors have none
            return [0 if tensor.is_inference() else version_of(tensor) for tensor in self.tensors]

    def has_written(self) -> bool:
        return self.versions is not None and self.read_versions() != self.versions

    def version_before(self, tensor: Tensor) -> int | None:
        """None unless the tensor is an argument."""
        for index, argument in enumerate(self.tensors):
            if argument is tensor:
                return version_of(tensor) if self.versions is None else self.versions[index]
        return None

    def replace_argument(self, old: Tensor, new: Tensor) -> None:
        def replaced(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(replaced, value))
            return new if value is old else value

        self.args = replaced(self.args)
        self.kwargs = {name: replaced(value) for name, value in self.kwargs.items()}
        self.tensors = replaced(self.tensors)
        self.versions = self.read_versions()

    def _predicted_targets(self) -> list[Tensor]:
        if self.op.written:
            by_position = dict[int | None, Any](enumerate(self.args))
            return tensors_in([self.kwargs.get(name, by_position.get(position)) for position, name in self.op.written])
        if self.op.writes or self.kwargs.get("inplace"):
            return tensors_in(self.args[0]) if self.args else self.tensors[:1]
        if self.kwargs.get("max_norm") is not None:  # an embedding lookup rescales its table
            return self.tensors[1:2]
        return tensors_in(self.kwargs["out"]) if "out" in self.kwargs else []

    def _updated_statistics(self) -> tuple[Tensor, ...]:
        """The running statistics that a normalisation in training mode changes, with no new version."""
        if len(self.args) > 5:  # `torch.batch_norm` takes them after the weight and the bias
            statistics = self.args[3:5]
            is_training = self.args[5]
        else:
            statistics = (*self.args[1:3], self.kwargs.get("running_mean"), self.kwargs.get("running_var"))
            is_training = self.kwargs.get("training", self.kwargs.get("use_input_stats"))
        return tuple(tensors_in(statistics)) if is_training else ()
