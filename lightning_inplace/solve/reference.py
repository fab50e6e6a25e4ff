"""In a trial: makes the script run as it is written, and can hold its weights still.

The reference gives each backward pass the weights that its forward pass used. With every step undone, old and new
weights coincide, so an edit that only uses newer weights must give the reference's gradients.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_inplace._torch.state import is_mutating, without_function_modes
from lightning_inplace._torch.tensors import has_history, is_dense, tensors_in
from lightning_inplace.repair.repairer import Repairer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Fault, Owner, Save, Storage

_MASKS = ("bernoulli_", "dropout", "rrelu", "attention", "rnn", "lstm", "gru")


class TolerantRepairer(Repairer):
    """Also hands backward the copies that a run must never get: those of old weights, and of earlier steps."""

    def back_up_weights(self, weights: Iterable[Tensor]) -> list[Save]:
        """Returns the saves that got a copy."""
        storages = dict.fromkeys(filter(None, map(self._ledger.find, weights)))
        return [save for storage in storages for save in self._back_up_all(storage)]

    def before_write(self, operation: Operation, tensor: Tensor, storage: Storage) -> None:
        if storage.owner is Owner.PARAMETER:
            operation.backed_up += self._back_up_all(storage)
        else:
            super().before_write(operation, tensor, storage)

    def substitute(self, save: Save, describe: Callable[[], Fault]) -> Tensor | None:
        mended = None if save.storage.owner is Owner.PARAMETER else super().substitute(save, describe)
        return save.backup.read() if mended is None and save.backup and not save.obstacle else mended

    def _back_up_all(self, storage: Storage) -> tuple[Save, ...]:
        due = [save for save in storage.live_saves() if save.backup is None and not save.is_stale()]
        return self._back_up(due, storage) if due else ()


class SameMasks(TorchFunctionMode):
    """On CUDA, dropout draws other masks out of place. Here it does not, so an edit to its flag can be compared."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and args[0].is_cuda and kwargs["training"] and not kwargs["inplace"]:
            return func(args[0].clone(), **kwargs | {"inplace": True})
        return func(*args, **kwargs)


class Freezer(TorchDispatchMode):
    """Undoes each change to the weights, and takes away what else would change if a line ran later or twice.

    A random draw depends only on its operation, its shape, and how often its line has drawn since the last backward
    pass. A module's vectors of state, such as spectral norm's, are the same at each call. Both begin with the first
    optimizer, so that the weights are drawn as usual.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws = 0
        self._is_on = False
        self._since_pass: Counter[object] = Counter()
        self._before_steps: list[list[tuple[Tensor, Tensor]]] = []
        self._weights: set[int] = set()  # the addresses of their storages
        self._vectors = WeakIdKeyDictionary()

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]
        register_module_forward_pre_hook(self._restore_vectors)

    def begin_training(self) -> None:
        self._is_on = True

    def before_step(self, weights: Iterable[Tensor]) -> None:
        self._before_steps.append([(weight, weight.detach().clone()) for weight in weights])

    def after_step(self) -> None:
        """An optimizer may have a kernel of its own, whose writes are not seen."""
        known = self._weights
        self._weights = set()
        for weight, values in self._before_steps.pop():
            weight.data.copy_(values)
        self._weights = known

    def before_pass(self, weights: Iterable[Tensor]) -> None:
        """Weights may be loaded or drawn anew until their first backward pass."""
        self._is_on = True
        self._since_pass.clear()
        self._weights.update(filter(None, map(_address_of, weights)))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self._is_on and torch.Tag.nondeterministic_seeded in func.tags:
            stack = tuple((id(frame.f_code), line) for frame, line in walk_stack(sys._getframe()))
            self._since_pass[stack] += 1
            self.draws += not any(word in str(func) for word in _MASKS)
            with without_function_modes():
                shapes = [tuple(each.shape) if isinstance(each, Tensor) else each for each in args[:1]]
            seed = zlib.crc32(repr((str(func), shapes, self._since_pass[stack])).encode())
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(seed)
        with without_function_modes():
            targets = tensors_in(args[:1]) if is_mutating(func) else []
            weights = [(each, each.clone()) for each in targets if _address_of(each) in self._weights]
            result = func(*args, **(kwargs or {}))
            for weight, values in weights:
                weight.copy_(values)
        return result

    def _restore_vectors(self, module: Module, args: object) -> None:
        with without_function_modes():
            state = (*module.buffers(recurse=False), *module.parameters(recurse=False)) if self._is_on else ()
            for index, vector in enumerate(each for each in state if type(each) in (Tensor, torch.nn.Parameter)):
                if (
                    vector.dim() == 1
                    and vector.is_floating_point()
                    and not (vector.requires_grad or has_history(vector))
                ):
                    first = self._vectors.setdefault(module, {}).setdefault(
                        (index, len(vector)), vector.detach().clone()
                    )
                    vector.data = first.to(vector, copy=True)


def _address_of(tensor: Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) and is_dense(tensor) else 0
    )
