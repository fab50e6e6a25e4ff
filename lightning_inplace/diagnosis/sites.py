"""Turns recorded places into the report's sites."""

from lightning_inplace.diagnosis.construction import ClassOf, constructor_of
from lightning_inplace.diagnosis.source import frame_at, frame_of, span_of
from lightning_inplace.origins import is_plumbing
from lightning_inplace.report import Frame, Site
from lightning_inplace.tracking.places import Place


class Sites:
    def __init__(self, class_of: ClassOf) -> None:
        self._class_of = class_of
        self._made: dict[object, Site] = {}

    def of(self, place: Place) -> Site:
        if place.key not in self._made:
            stack = [frame_of(each) for each in place.stack() if not is_plumbing(each[0].co_filename)][::-1]
            own, module = frame_of(place.innermost), place.call.module
            module_class = module.cls.__name__ if module.cls else ""
            site = Site(own.file, own.line, module.name, place.op, stack, module_class, self._built(module.name))
            self._made[place.key] = site
        return self._made[place.key]

    def _built(self, name: str) -> Frame | None:
        """Only for the numbered members of a container, whose calling line does not tell them apart."""
        found = constructor_of(name, self._class_of) if name.rpartition(".")[2].isdecimal() else None
        return found and frame_at(found[0], span_of(found[1]), "__init__")
