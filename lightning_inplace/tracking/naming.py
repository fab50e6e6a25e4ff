"""Gives modules their names, and marks the storages of their parameters and buffers."""

import weakref

import torch
from torch.nn import Module

from lightning_inplace._torch.modules import (
    is_replica,
    own_buffers,
    own_children,
    own_parameters,
    parents_of,
    unwrapped,
)
from lightning_inplace._torch.state import without_function_modes
from lightning_inplace._torch.tensors import has_history
from lightning_inplace.tracking.ledger import Ledger
from lightning_inplace.tracking.places import ModuleInfo
from lightning_inplace.tracking.records import Owner

# A search for a module's parents reads the whole heap, and a loop may build a new module in every step.
_MOST_SEARCHES = 40
_MOST_MODELS_NAMED = 3


class Names:
    """The paths of the modules in a run.

    The model that the user gave is the root named "". Any other top-level model is named by its class, so its layers
    are `Critic.head`, or `Critic#2.head` in a second one. Modules are held weakly.
    """

    def __init__(self, ledger: Ledger, model: Module | None) -> None:
        self._ledger = ledger
        # Keyed by id, because some modules, such as metrics, redefine equality.
        self._known: dict[int, tuple[weakref.ref[Module], ModuleInfo]] = {}
        self._by_name: dict[str, weakref.ref[Module]] = {}
        self._infos: dict[str, ModuleInfo] = {}
        self._roots: list[str] = []  # a name stays when its model is gone, since a graph can outlive the model
        self._devices: dict[torch.device, None] = {}
        self._searches_left = _MOST_SEARCHES
        self._model = None if model is None else unwrapped(model)
        if self._model is not None:
            self._add_root(self._model, "")

    def refresh(self, label: bool = True) -> None:
        """Takes in modules that were added since, and with `label`, the storages that parameters have moved to."""
        self._forget_the_dead()
        self._devices = {} if label else self._devices
        for name, root in self.roots().items():
            self._add_tree(root, name, label)

    def knows(self, module: Module) -> bool:
        """True for DataParallel's replicas too."""
        return self._lookup(module) is not None or is_replica(module)

    def info(self, module: Module, outermost: bool) -> ModuleInfo | None:
        """None for a module that gets no name, such as a wrapper, or one that a `forward` builds and drops."""
        known = self._known.get(id(module))
        if known is not None and known[0]() is module:
            return known[1]
        if not outermost or unwrapped(module) is not module:
            return None
        root = self._top_ancestor(module)
        # Beside a model that the user has named, a lone loss function is not worth a name.
        if self._model is not None and not (own_children(root) or own_parameters(root)):
            return None
        name = type(root).__name__
        number = 1
        while self.module(name) is not None:
            number += 1
            name = f"{type(root).__name__}#{number}"
        self._add_root(root, name)
        return self._lookup(module)

    def class_of(self, name: str) -> type | None:
        """It is known even when the module is gone."""
        return self._infos[name].cls if name in self._infos else None

    def module(self, name: str) -> Module | None:
        reference = self._by_name.get(name)
        return reference() if reference else None

    def modules(self) -> dict[str, Module]:
        return {name: module for name, reference in self._by_name.items() if (module := reference()) is not None}

    def roots(self) -> dict[str, Module]:
        return {name: root for name in self._roots if (root := self.module(name)) is not None}

    def model_classes(self) -> str:
        """Those of the first top-level models that have weights."""
        trained = (type(root).__name__ for root in self.roots().values() if next(root.parameters(), None) is not None)
        return ", ".join(list(dict.fromkeys(trained))[:_MOST_MODELS_NAMED])

    def is_root(self, name: str) -> bool:
        return name in self._roots

    def parent_name(self, name: str) -> str | None:
        return None if not name or self.is_root(name) else name.rpartition(".")[0]

    def devices(self) -> list[torch.device]:
        """Those of the parameters, when they were last labelled."""
        return list(self._devices)

    def _lookup(self, module: Module) -> ModuleInfo | None:
        known = self._known.get(id(module))
        return known[1] if known is not None and known[0]() is module else None

    def _top_ancestor(self, module: Module) -> Module:
        """A layer may be called before its model is, or instead of it, as by `model.forward(x)`."""
        seen = {id(module)}
        while self._searches_left:
            self._searches_left -= 1
            parents = [each for each in parents_of(module) if id(each) not in seen and unwrapped(each) is each]
            # A container around a model that has its names already would only add a prefix to some of them.
            parents = [each for each in parents if not any(map(self._lookup, each.children()))]
            if not parents:
                break
            module = max(parents, key=lambda parent: (len(list(parent.modules())), type(parent).__name__))
            seen.add(id(module))
        return module

    def _add_root(self, root: Module, name: str) -> None:
        if name not in self._roots:
            self._roots.append(name)
        if len(self._known) > 2 * len(self._infos):
            self._forget_the_dead()
        self._add_tree(root, name, label=True)

    def _forget_the_dead(self) -> None:
        self._known = {key: known for key, known in self._known.items() if known[0]() is not None}

    def _add_tree(self, root: Module, prefix: str, label: bool) -> None:
        with without_function_modes():
            for name, module in root.named_modules(prefix=prefix):
                if self._lookup(module) is None:
                    reference = weakref.ref(module)
                    self._by_name[name] = reference
                    # A loop may build a new module in every step, and all of them are to share their call sites.
                    info = self._infos.get(name)
                    if info is None or info.cls is not type(module):
                        info = ModuleInfo(name, type(module))
                        self._infos[name] = info
                    self._known[id(module)] = reference, info
                if label:
                    self._label_tensors(module, name)

    def _label_tensors(self, module: Module, name: str) -> None:
        for owner, tensors in ((Owner.PARAMETER, own_parameters(module)), (Owner.BUFFER, own_buffers(module))):
            for key, tensor in tensors.items():
                # `functional_call` puts computed tensors in the parameters' place for a while.
                if tensor is not None and not (owner is Owner.PARAMETER and has_history(tensor)):
                    self._ledger.label(tensor, owner, f"{name}.{key}" if name else key)
                    if owner is Owner.PARAMETER:
                        self._devices[tensor.device] = None
