"""Gives modules their names, and marks the storages of their parameters and buffers."""

import weakref

import torch
from torch.nn import Module

from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.places import ModuleInfo
from lightning_inplace.tracking.records import Owner


class Names:
    """With no model given, each module that is called outside any known one becomes a root, named by its class."""

    def __init__(self, ledger: Ledger, model: Module | None) -> None:
        self._ledger = ledger
        self._model = model
        # Keyed by id, because some modules, such as metrics, redefine equality.
        self._known: dict[int, tuple[weakref.ref[Module], ModuleInfo]] = {}
        self._by_name: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._roots: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        if model is not None:
            self._roots[""] = model

    def refresh(self, label: bool = True) -> None:
        for name, root in list(self._roots.items()):
            self._add_tree(root, name, label)

    def info(self, module: Module, outermost: bool) -> ModuleInfo | None:
        known = self._known.get(id(module))
        if known is not None and known[0]() is module:
            return known[1]
        if self._model is not None or not outermost:
            return None
        name, number = type(module).__name__, 1
        while name in self._roots:
            number += 1
            name = f"{type(module).__name__}#{number}"
        self._roots[name] = module
        with torch._C.DisableTorchFunction():
            self._add_tree(module, name, label=True)
        return self._known[id(module)][1]

    def module(self, name: str) -> Module | None:
        return self._by_name.get(name)

    def class_of(self, name: str) -> type | None:
        return type(self._by_name[name]) if name in self._by_name else None

    def is_root(self, name: str) -> bool:
        return name in self._roots

    def device(self) -> torch.device | None:
        return next((each.device for root in self._roots.values() for each in root.parameters()), None)

    def _add_tree(self, root: Module, prefix: str, label: bool) -> None:
        for name, module in root.named_modules(prefix=prefix):
            known = self._known.get(id(module))
            if known is None or known[0]() is not module:
                self._known[id(module)] = weakref.ref(module), ModuleInfo(name, type(module))
                self._by_name[name] = module
            if label:
                for owner, tensors in ((Owner.PARAMETER, module._parameters), (Owner.BUFFER, module._buffers)):
                    for key, tensor in tensors.items():
                        if tensor is not None:
                            self._ledger.label(tensor, owner, f"{name}.{key}" if name else key)
