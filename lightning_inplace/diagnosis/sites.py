"""Turns recorded places into the report's sites."""

from lightning_inplace._torch.modules import full_backward_hooks
from lightning_inplace.origins import is_plumbing
from lightning_inplace.report import Frame, Site
from lightning_inplace.source.construction import constructor_calls
from lightning_inplace.source.syntax import frame_at, frame_of
from lightning_inplace.text import fold_names, location
from lightning_inplace.tracking.naming import Names
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.positions import span_of

_MOST_NAMED = 8


class Sites:
    """Makes each site once, since that reads the source."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._made: dict[object, Site] = {}

    def of(self, place: Place) -> Site:
        if place.key not in self._made:
            stack = [frame_of(each) for each in place.stack() if not is_plumbing(each[0].co_filename)][::-1]
            own = frame_of(place.innermost)
            module = place.call.module
            module_class = module.cls.__name__ if module.cls else ""
            site = Site(own.file, own.line, module.name, place.op, stack, module_class, self._built(place))
            self._made[place.key] = site
        return self._made[place.key]

    def hooks_near(self, *places: Place | None) -> str:
        """The full backward hooks of the modules that were running there, or else of any, in words."""
        hooked = {
            name: hooks for name, module in self._names.modules().items() if (hooks := full_backward_hooks(module))
        }
        near = [name for place in filter(None, places) for name in reversed(place.call.path) if name in hooked]
        modules: dict[str, list[str]] = {}
        for name in dict.fromkeys(near or hooked):
            for hook in hooked[name]:
                modules.setdefault(_in_words(hook), []).append(name or "the model")
        return ", and ".join(f"{hook} on {fold_names(names[:_MOST_NAMED])}" for hook, names in modules.items())

    def _built(self, place: Place) -> Frame | None:
        """Only where it helps: a flag is set there, or the calling line does not tell a container's members apart."""
        is_member = place.in_stock_module and place.module.rpartition(".")[2].isdecimal()
        helps = place.call.flagged_input or is_member
        callers = [code.co_filename for code, _ in place.stack()]
        calls = constructor_calls(place.module, self._names, callers) if helps else []
        return frame_at(calls[0].file, span_of(calls[0].node), calls[0].function) if len(calls) == 1 else None


def _in_words(hook: object) -> str:
    function = getattr(hook, "func", hook)  # of a `partial`
    code = getattr(function, "__code__", None)
    if code is None:
        return f"the hook `{type(function).__name__}`"
    return f"the hook `{code.co_name}` ({location(Frame(code.co_filename, code.co_firstlineno))})"
