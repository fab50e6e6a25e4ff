"""Checks that switching a flag leaves the forward pass as it was: nothing may rely on the write that is gone."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_inplace.repair.rules import Rule, Spot
from lightning_inplace.report import Action
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.places import Call
from lightning_inplace.tracking.records import Memory
from lightning_inplace.tracking.tensors import overlap, tensors_in


class Trial(Observer):
    """Where a copy would do as well, the input must be out of all reach by the next operation.

    That no code reads it in this step is not enough: a rare branch might. Where PyTorch refused the write, no copy
    can help and no run has relied on it, so it is enough that nothing reads the input for the rest of the step.
    """

    def __init__(self, rules: Iterable[Rule], ledger: Ledger) -> None:
        self._ledger = ledger
        switches = [rule for rule in rules if rule.is_switch]
        self._flags = {rule.write.module: rule for rule in switches if rule.action == Action.SWITCH_FLAG}
        self._arguments = {rule.write: rule for rule in switches if rule.action == Action.SWITCH_ARGUMENT}
        self._must_vanish: list[tuple[Rule, Memory, weakref.ref[Tensor]]] = []
        self._must_rest: dict[Memory, list[tuple[Rule, Tensor]]] = {}
        self.rejected: set[Rule] = set()

    def leaving(self, call: Call, args: tuple[Any, ...], result: object) -> None:
        if call.module.name in self._flags and args and isinstance(result, Tensor):
            self._watch(self._flags[call.module.name], args[0], result)

    def starting(self, operation: Operation) -> None:
        self.settle()
        rule = self._flags.get(operation.call.module.name)
        # Anything else that runs inside the module, such as a forward hook, may read its input.
        if rule and not rule.write_was_refused and operation.tensors and "inplace" not in operation.kwargs:
            self.rejected.add(rule)

    def finished(self, operation: Operation, result: object) -> None:
        if self._must_rest and torch.is_grad_enabled():
            returned = {self._ledger.find(tensor) for tensor in tensors_in(result)}
            for tensor in operation.tensors:
                memory = self._ledger.memory_of(tensor)
                if operation.targets or memory not in returned:  # making a view reads nothing
                    self.rejected.update(rule for rule, old in self._must_rest.get(memory, ()) if overlap(old, tensor))
        rule = self._arguments.get(Spot.of(operation.place)) if "inplace" in operation.kwargs else None
        if rule and isinstance(result, Tensor):
            self._watch(rule, operation.tensors[0], result)

    def settle(self) -> None:
        while self._must_vanish:
            rule, memory, reference = self._must_vanish.pop()
            if self._is_within_reach(memory, reference):
                self.rejected.add(rule)

    def _watch(self, rule: Rule, tensor: Tensor, result: Tensor) -> None:
        memory = self._ledger.memory_of(tensor)
        if memory is self._ledger.find(result):  # as from dropout in eval mode, which writes nothing either way
            return
        if rule.write_was_refused:
            self._must_rest.setdefault(memory, []).append((rule, tensor.detach()))
        else:
            self._must_vanish.append((rule, memory, weakref.ref(tensor)))

    def _is_within_reach(self, memory: Memory, reference: "weakref.ref[Tensor]") -> bool:
        aliases = 0
        for save in memory.live_saves():
            if save.tensor is not None and self._ledger.find(save.tensor) is memory:
                save.tensor = save.tensor.detach()  # so that only the user's own references keep the object alive
                aliases += 1
        storage = memory()
        if reference() is not None:
            return True
        # The storage's Python object holds one reference itself.
        return isinstance(storage, torch.UntypedStorage) and torch._C._storage_Use_Count(storage._cdata) > aliases + 1
