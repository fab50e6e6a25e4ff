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
            site = Site(own.file, own.line, module.name, place.op, stack, module_class, self._built(place))
            self._made[place.key] = site
        return self._made[place.key]

    def _built(self, place: Place) -> Frame | None:
        """Only where it helps: a flag is set there, or the calling line does not tell a container's members apart."""
        helps = place.call.flagged_input or place.module.rpartition(".")[2].isdecimal()
        found = constructor_of(place.module, self._class_of) if helps else None
        return frame_at(found[0], span_of(found[1]), "__init__") if found else None
