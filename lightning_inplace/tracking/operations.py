"""What can be told about a torch function before it runs, and the state of one call of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Any

from torch import Tensor

from lightning_inplace.tracking.places import Call, Place
from lightning_inplace.tracking.records import Save
from lightning_inplace.tracking.tensors import tensors_in

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__"}
_BACKWARD = {"backward", "grad"}  # seen where they enter the engine
_NO_VALUES_WRITTEN = {"requires_grad_", "detach_", "share_memory_", "rename_", "_coalesced_"}
_AUGMENTED = re.compile(r"__(i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)|setitem)__")
_SHAPE_ONLY = {"unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
_EXPORTS = {"numpy", "__array__", "__dlpack__"}


@dataclass(frozen=True)
class Op:
    """`writes` foretells a write to the first argument. Writes that no name foretells show in the versions."""

    name: str
    writes: bool = False
    shape_only: bool = False
    exports: bool = False
    opaque: bool = False  # runs code that is not seen, and may write to any argument


READ_GRAD = Op("grad")
_ATTRIBUTES = {
    ("__get__", "grad"): READ_GRAD,
    ("__get__", "data"): Op("data"),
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
    writes = bool(_AUGMENTED.fullmatch(name)) or (name.endswith("_") and not name.endswith("__"))
    return Op(name, writes, name in _SHAPE_ONLY, name in _EXPORTS)


class Operation:
    """One call of a torch function. It holds tensors and a frame, so nothing may keep it past the call."""

    __slots__ = (
        "_place", "args", "call", "first_node", "frame", "kwargs", "op", "saves", "serial", "targets", "tensors",
        "users_hooks", "versions",
    )  # fmt: skip

    def __init__(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: Call,
        frame: FrameType,
        serial: int,
        first_node: int,
    ) -> None:
        self.op, self.args, self.kwargs, self.call, self.frame = op, args, kwargs, call, frame
        self.serial, self.first_node = serial, first_node
        self._place: Place | None = None
        self.users_hooks: Hooks | None = None
        self.saves: list[Save] = []
        tensors: list[Tensor] = []
        self.tensors = tensors
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
                tensors += [item for item in value if isinstance(item, Tensor)]
        self.versions = self.read_versions()
        self.targets = self._foretold_targets() if op.writes or kwargs else []

    @property
    def place(self) -> Place:
        if self._place is None:
            self._place = Place(self.call, self.frame, self.op.name, self.serial, self.first_node)
        return self._place

    def read_versions(self) -> list[int]:
        try:
            return [tensor._version for tensor in self.tensors]
        except RuntimeError:  # inference tensors have none
            return [0 if tensor.is_inference() else tensor._version for tensor in self.tensors]

    def version_before(self, tensor: Tensor) -> int | None:
        """None unless the tensor is an argument."""
        for index, argument in enumerate(self.tensors):
            if argument is tensor:
                return self.versions[index]
        return None

    def _foretold_targets(self) -> list[Tensor]:
        if self.op.writes or self.kwargs.get("inplace"):
            return tensors_in(self.args[0]) if self.args else self.tensors[:1]
        if self.kwargs.get("max_norm") is not None:  # an embedding lookup rescales its table
            return self.tensors[1:2]
        return tensors_in(self.kwargs["out"]) if "out" in self.kwargs else []
