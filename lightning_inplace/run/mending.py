"""Turns the repairs that were made inside a step into patches, and the patches into a diff."""

from dataclasses import replace

from lightning_inplace._torch.tensors import tensors_in
from lightning_inplace.diagnosis.kinds import is_patchable
from lightning_inplace.diagnosis.sites import Sites
from lightning_inplace.repair.batch import BatchCopy
from lightning_inplace.repair.diff.batch import BatchLayout
from lightning_inplace.repair.diff.source_fix import SourceFix
from lightning_inplace.repair.patch_set import PatchSet
from lightning_inplace.repair.repairer import Repair
from lightning_inplace.repair.rules import EVERY_SLOT, Rule, Spot, rule_for
from lightning_inplace.report import Action
from lightning_inplace.source.trace import Trace
from lightning_inplace.text import location
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.records import Cost, Fault, Owner, Save, Storage


class Mending:
    """The patches of a run as they grow batch by batch. Those of a batch that goes on to fail are taken back."""

    def __init__(self, ledger: Ledger, names: Names, sites: Sites, patches: PatchSet) -> None:
        self._ledger, self._names, self._sites, self._patches = ledger, names, sites, patches
        self.source_fix = SourceFix(names, patches)
        self.rules_before_batch: dict[Rule, int] = {}
        self._reported: set[Rule] = set()  # the rules whose faults need no new conflict on this rank
        self._warned: set[Spot] = set()

    def begin_batch(self) -> None:
        self.rules_before_batch = dict(self._patches.rules)

    @property
    def has_changed(self) -> bool:
        """Whether this batch has added a patch."""
        return len(self._patches.rules) != len(self.rules_before_batch)

    def resume(self, rules: dict[Rule, int]) -> None:
        self.adopt(rules)
        self._reported.update(rules)
        self.begin_batch()

    def adopt(self, rules: dict[Rule, int]) -> None:
        for rule, extra_bytes in rules.items():
            if rule not in self._patches.rules:
                self._patches.add(rule, extra_bytes)

    def advice(self, faults: list[Fault], trace: Trace, layout: BatchLayout | None) -> dict[Fault, str]:
        """The edit for each fault that a patch can mend. A refused write has one only once the step has run on."""
        mendable = [fault for fault in faults if is_patchable(fault) and fault.writes]
        pairs = [(rule_for(fault, self._sites), fault) for fault in mendable]
        pairs = [(rule, fault) for rule, fault in pairs if fault.save is not None or rule in self._patches.rules]
        on_batch = [(rule, fault) for rule, fault in pairs if fault.save and fault.save.storage.owner is Owner.BATCH]
        batch_rules = [Rule(Action.COPY_BATCH.value, rule.write, site=rule.site) for rule, _ in on_batch if layout]
        return self.source_fix.advice(pairs, batch_rules, trace, layout) if pairs else {}

    def source_fix_for(self, faults: list[Fault], trace: Trace) -> SourceFix | None:
        """For faults that were not repaired. None unless a copy would have mended each.

        A tensor that is not known to be the model's may belong to a data set, which the write would go on changing.
        """
        if not all(
            fault.save and _is_the_models(fault.save) and fault.writes and is_patchable(fault) for fault in faults
        ):
            return None
        return self.source_fix.with_faults([(rule_for(fault, self._sites), fault) for fault in faults], [], trace, None)

    def is_new(self, fault: Fault) -> bool:
        return rule_for(fault, self._sites) not in self._reported

    def commit(
        self, repairs: list[Repair], trace: Trace, batch: BatchCopy | None, layout: BatchLayout | None
    ) -> list[Fault]:
        """Makes patches of the repairs of a backward pass that has completed. Returns the faults that are new."""
        pairs = [(rule_for(repair.fault, self._sites), repair) for repair in repairs]
        new = [(rule, repair) for rule, repair in pairs if rule not in self._reported]
        if not new:
            return []
        payers: dict[int, tuple[Rule, Cost]] = {}  # backups that share memory are paid for by the first rule
        for rule, repair in new:
            payers.setdefault(id(repair.cost), (rule, repair.cost))
        extra_bytes = dict.fromkeys((rule for rule, _ in new), 0)
        for rule, cost in payers.values():
            extra_bytes[rule] += cost.nbytes
        for rule, nbytes in extra_bytes.items():
            self._patches.add(next((known for known in self._patches.rules if known == rule), rule), max(nbytes, 0))
        for rule, repair in new:
            save = repair.fault.save
            if batch is not None and save is not None and save.storage.owner is Owner.BATCH:
                nbytes = 0 if self._patches.has(Action.COPY_BATCH) else batch.nbytes
                self.adopt({Rule(Action.COPY_BATCH.value, rule.write, site=rule.site): nbytes})
        self._reported.update(extra_bytes)
        self.source_fix.add_evidence([(rule, repair.fault) for rule, repair in pairs], trace, layout)
        return [repair.fault for _, repair in new]

    def copy_at_once(self, faults: list[Fault]) -> bool:
        """For a replay: has these saves backed up as soon as they are made. False if that cannot mend the step."""
        if any(fault.save is None or not is_patchable(fault) for fault in faults if not fault.possible):
            return False
        certain = [fault for fault in faults if not fault.possible and fault.save and not fault.had_backup]
        rules = [rule_for(fault, self._sites, copy_at_once=True) for fault in certain]
        tried = {(rule, rule.slot) for rule in self._patches.rules}
        untried = [rule for rule in rules if (rule, rule.slot) not in tried]
        for rule in untried:
            # Two saves of one operation make equal rules, and one rule must then cover both.
            is_second = any(known == rule and known.slot not in (None, rule.slot) for known in self._patches.rules)
            self._patches.add(replace(rule, slot=EVERY_SLOT) if is_second else rule)
        return bool(untried) and tried != {(rule, rule.slot) for rule in self._patches.rules}

    def switch_flags(self) -> None:
        """Call it once the whole batch has been seen, since any call of a module may rely on its flag."""
        for switch in self.source_fix.safe_switches():
            replaced = self._patches.stands_in_for(switch)
            self._patches.add(switch, sum(self._patches.rules[rule] for rule in replaced))

    def take_back(self) -> None:
        self._reported -= self._patches.rules.keys() - self.rules_before_batch.keys()
        self._patches.revert_to(self.rules_before_batch)

    def lasting_writes(self, repairs: list[Repair]) -> list[tuple[Rule, str]]:
        """A warning for each repaired line that changes data from outside the step. The error used to stop that."""
        found = []
        for fault in (repair.fault for repair in repairs):
            save, start = fault.save, self._ledger.batch_start
            if save is None or save.storage.owner is not Owner.STEP or not save.storage.born <= start < save.serial:
                continue
            rule = rule_for(fault, self._sites)
            if rule.write not in self._warned:
                self._warned.add(rule.write)
                if not self._is_held_by_a_module(save.storage):
                    found.append((rule, _LASTING_WRITE.format(location(rule.site))))
        return found

    def _is_held_by_a_module(self, storage: Storage) -> bool:
        attributes = (list(vars(module).values()) for module in self._names.modules().values())
        return any(self._ledger.find(tensor) is storage for each in attributes for tensor in tensors_in(each, depth=3))


def _is_the_models(save: Save) -> bool:
    return save.had_history or save.is_result or save.storage.is_output or save.storage.owner is Owner.BUFFER


_LASTING_WRITE = (
    "{} writes to a tensor that is older than this step. The gradient is repaired, but the write stays. If the "
    "tensor is part of a data set, the data set changes in every epoch: write to a `.clone()` of the batch."
)
