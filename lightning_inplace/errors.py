"""The exception and the warning that users see, and how PyTorch's own in-place errors are recognised."""

from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any

from lightning_inplace.origins import is_ours, is_plumbing
from lightning_inplace.report import Conflict, Kind

STANDARD_SENTENCE = "one of the variables needed for gradient computation has been modified by an inplace operation"
FREED_SENTENCE = "Trying to backward through the graph a second time"


# Writes that PyTorch refuses at once. The first match counts.
_REFUSALS = (
    ("of BackwardHookFunction", Kind.BACKWARD_HOOK),
    ("leaf Variable that requires grad is being used in an in-place operation", Kind.LEAF),
    ("is being modified inplace", Kind.PROTECTED_VIEW),
    ("another view of its base has been modified inplace", Kind.PROTECTED_VIEW),
    ("to a single memory location", Kind.OVERLAP),
    ("functions with out=... arguments don't support automatic differentiation", Kind.OUT_ARGUMENT),
)


def refusal_kind(message: str) -> Kind | None:
    return next((kind for phrase, kind in _REFUSALS if phrase in message), None)


def is_inplace_error(error: BaseException) -> bool:
    """True also where a compiler has wrapped PyTorch's error in its own."""
    if not isinstance(error, RuntimeError):
        return False
    message = text_of(error)
    return (
        isinstance(error, InplaceError)
        or STANDARD_SENTENCE in message
        or FREED_SENTENCE in message
        or refusal_kind(message) is not None
    )


def text_of(error: BaseException) -> str:
    """The user's exception may fail to describe itself, and that must not replace it."""
    try:
        return str(error)
    except Exception:
        return ""


def inplace_error_behind(error: BaseException | None) -> BaseException | None:
    """The in-place error that led to this one, since a wrapper such as Hydra may turn it into another."""
    while error is not None and not is_inplace_error(error):
        error = error.__context__
    return error


def version_message(kind: str, shape: Iterable[int], version: int, expected: int) -> str:
    """PyTorch's text for a failed version check. Saved-tensor hooks switch its check off, so we raise this for it."""
    found = f"[{kind} {list(shape)}] is at version {version}"
    return f"{STANDARD_SENTENCE}: {found}; expected version {expected} instead."


def add_advice(error: BaseException, advice: str) -> None:
    """Extends the error's own text. Notes would not show in `str(error)`, which is what most logs keep."""
    error.args = (f"{error}\n\nlightning-inplace: {advice}",)


def shortened(traceback: TracebackType | None, error: BaseException) -> TracebackType | None:
    """The traceback without our frames. With a diagnosis, the frameworks' frames go too."""
    first = traceback
    kept = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not (is_ours(code) or (isinstance(error, InplaceError) and is_plumbing(code.co_filename))):
            kept.append(traceback)
        traceback = traceback.tb_next
    # The entries are linked anew, since Python 3.10 goes on with the old first one after a `with` block.
    for entry, following in zip([first, *kept], [*kept, None], strict=True):
        if entry is not None and entry is not following:
            entry.tb_next = following
    return kept[0] if kept else None


class InplaceError(RuntimeError):
    """PyTorch's in-place error, with the lines behind it. A strict run raises it for a silent fault too.

    Attributes:
        conflicts: Each pair of a line that wrote and a line that saved.
        torch_message: PyTorch's own text. It is empty for a silent fault.

    Example:
        >>> try:
        ...     trainer.fit(model)
        ... except InplaceError as error:
        ...     print(error.conflicts[0].write.line)
    """

    def __init__(self, message: str, conflicts: Iterable[Conflict] = (), torch_message: str = "") -> None:
        super().__init__(message)
        self.conflicts = list(conflicts)
        self.torch_message = torch_message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), vars(self)


class InplaceWarning(UserWarning):
    """An in-place fault that PyTorch lets through.

    Example:
        >>> warnings.simplefilter("error", InplaceWarning)  # such a fault now stops the run
    """

    conflicts: Sequence[Conflict] = ()  # the silent faults that it tells of
