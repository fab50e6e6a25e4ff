"""Turns recorded places into the report's sites."""

from lightning_inplace.origins import is_plumbing
from lightning_inplace.report import Frame, Site
from lightning_inplace.source.construction import constructor_calls
from lightning_inplace.source.syntax import frame_at, frame_of
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.positions import span_of


class Sites:
    """Makes each site once, since that reads the source."""

    def __init__(self, names: Names) -> None:
        self._names = names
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
        is_member = place.in_stock_module and place.module.rpartition(".")[2].isdecimal()
        helps = place.call.flagged_input or is_member
        callers = [code.co_filename for code, _ in place.stack()]
        calls = constructor_calls(place.module, self._names, callers) if helps else []
        return frame_at(calls[0].file, span_of(calls[0].node), calls[0].function) if len(calls) == 1 else None
