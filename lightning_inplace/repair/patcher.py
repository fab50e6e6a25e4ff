"""Carries out the copies and switches during one attempt, and measures what they cost."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from torch import Tensor

from lightning_inplace.repair.copying import aliased_copies
from lightning_inplace.repair.rules import EVERY_SLOT, Rule, Spot
from lightning_inplace.report import Action
from lightning_inplace.tracking.interception import COMPILED_CALL
from lightning_inplace.tracking.ledger import Ledger, fresh_saved_bytes
from lightning_inplace.tracking.observer import Observer
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.records import Memory, Owner, Save
from lightning_inplace.tracking.tensors import storage_bytes, tensors_in


class Patcher(Observer):
    """Copies are made on write, so a line that saves a thousand tensors pays only for those that are overwritten."""

    def __init__(self, rules: Iterable[Rule], ledger: Ledger) -> None:
        self._ledger = ledger
        # Rules by module and operation, which rule out most calls before a line has to be looked up.
        self._by_write: defaultdict[tuple[str, str], list[Rule]] = defaultdict(list)
        self._by_save: defaultdict[tuple[str, str], list[Rule]] = defaultdict(list)
        self._flags: dict[str, Rule] = {}
        for rule in rules:
            if rule.action == Action.SWITCH_FLAG:
                self._flags[rule.write.module] = rule
            if rule.save:
                self._by_save[rule.save.module, rule.save.op].append(rule)
            if rule.action == Action.SWITCH_ARGUMENT or (rule.save and rule.slot is None):
                self._by_write[rule.write.module, rule.write.op].append(rule)
        self.holds_compiled_saves = any(rule.save_is_compiled for rules in self._by_save.values() for rule in rules)
        self.extra_bytes: Counter[Rule] = Counter()
        self._copied: dict[Memory, tuple[Rule, int]] = {}
        self._outputs: dict[Memory, tuple[Rule, int]] = {}

    def rules_at(self, operation: Operation) -> list[Rule]:
        rules = self._by_write.get((operation.call.module.name, operation.op.name))
        return [rule for rule in rules if rule.write == Spot.of(operation.place)] if rules else []

    def saves_here(self, operation: Operation) -> bool:
        return (operation.call.module.name, operation.op.name) in self._by_save

    def copies_at_once(self, save: Save) -> bool:
        return self._rule_at_once(save) is not None

    def saved(self, operation: Operation, save: Save, tensor: Tensor, kept: object) -> None:
        if rule := self._rule_at_once(save):
            self._note_copy(rule, save.memory, tensor, sum(map(storage_bytes, tensors_in(kept))))

    def starting(self, operation: Operation) -> None:
        rules = self.rules_at(operation)
        if any(rule.action == Action.SWITCH_ARGUMENT for rule in rules):
            operation.kwargs, operation.targets = operation.kwargs | {"inplace": False}, []
        elif rules:
            for tensor in operation.targets or operation.tensors:
                self._copy_saves(self._ledger.memory_of(tensor), rules)

    def finished(self, operation: Operation, result: object) -> None:
        switches = [rule for rule in self.rules_at(operation) if rule.is_switch]
        rule = switches[0] if switches else self._flags.get(operation.call.module.name)
        if rule is not None and isinstance(result, Tensor) and self._ledger.memory_of(result).born == operation.serial:
            self.extra_bytes[rule] += fresh_saved_bytes(operation) - rule.saved_in_place
            self._outputs[self._ledger.memory_of(result)] = rule, storage_bytes(result)

    def backward_started(self) -> None:
        """Only now is it known which of the new tensors are kept, and which originals no longer are."""
        for memory, (rule, nbytes) in self._outputs.items():
            self.extra_bytes[rule] += nbytes * self._is_kept(memory)
        for memory, (rule, nbytes) in self._copied.items():
            self.extra_bytes[rule] -= nbytes * (not self._is_kept(memory))
        self._outputs.clear()
        self._copied.clear()

    def _rule_at_once(self, save: Save) -> Rule | None:
        if save.memory.owner is not Owner.PARAMETER:
            for rule in self._by_save.get((save.place.module, save.place.op), ()):
                if rule.slot in (save.slot, EVERY_SLOT) and rule.save == Spot.of(save.place):
                    return rule
        return None

    def _is_kept(self, memory: Memory) -> bool:
        held = (save.held() for save in memory.live_saves())
        return any(tensor is not None and self._ledger.find(tensor) is memory for tensor in held)

    def _copy_saves(self, memory: Memory, rules: list[Rule]) -> None:
        due: list[tuple[Save, Tensor, Rule]] = []
        for save in () if memory.owner is Owner.PARAMETER else memory.live_saves():
            if save.first_write is not None and save.first_write.counted:
                break
            rule = next((rule for rule in rules if _covers(rule, save)), None)
            tensor = save.tensor
            # A save that is stale already must go on to fail.
            if rule and tensor is not None and tensor._version == save.version and self._ledger.find(tensor) is memory:
                due.append((save, tensor, rule))
        if due:
            copies = aliased_copies([tensor for _, tensor, _ in due], share_only_if_smaller=True)
            for (save, _, _), copy in zip(due, copies, strict=True):
                save.tensor, save.version = copy, copy._version
            distinct = {self._ledger.memory_of(copy): storage_bytes(copy) for copy in copies}
            self._note_copy(due[0][2], memory, due[0][1], sum(distinct.values()))

    def _note_copy(self, rule: Rule, memory: Memory, original: Tensor, nbytes: int) -> None:
        self.extra_bytes[rule] += nbytes
        if memory.born and nbytes:
            self._copied[memory] = rule, storage_bytes(original)


def _covers(rule: Rule, save: Save) -> bool:
    """A save on another line is another fault: it must be seen to fail, or the report and the diff would miss it."""
    if save.place.op == COMPILED_CALL.name:
        return rule.save_is_compiled
    return rule.save == Spot.of(save.place)
