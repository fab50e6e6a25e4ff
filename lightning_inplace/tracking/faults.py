"""Turns a failed check, or an error of PyTorch's, into the full list of clashes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_inplace.errors import STANDARD_SENTENCE, InplaceError, refusal_kind
from lightning_inplace.tracking.ledger import current_fingerprint, describe_write
from lightning_inplace.tracking.operations import Operation
from lightning_inplace.tracking.reach import Reader, readers
from lightning_inplace.tracking.records import Clash, Save
from lightning_inplace.tracking.tensors import is_dense, storage_bytes, viewed_bytes

if TYPE_CHECKING:
    from lightning_inplace.tracking.recorder import Recorder

Explain = Callable[[list[Clash], str], Exception]


class Faults:
    """`explain` makes the exception for a failure. `notice` is told of what PyTorch lets through."""

    def __init__(self, recorder: "Recorder", explain: Explain, notice: Callable[[Clash], None]) -> None:
        self._recorder = recorder
        self._explain = explain
        self._notice = notice
        self.check_silent = False
        # Ranks that wait for this one's gradients would hang if its backward stopped halfway.
        self.finish_backward = False
        self._postponed: Exception | None = None

    def stale(self, save: Save, tensor: Tensor) -> Tensor:
        """Backward has come to an overwritten tensor."""
        error = self._postponed or self._error(lambda: self._reached(save), _standard_message(save, tensor))
        if not (self.finish_backward and self._recorder.passes and is_dense(tensor)):
            raise error
        self._postponed = error
        return tensor.new_zeros(save.shape)  # zeros are safe as indexes, and the gradients are thrown away

    def raise_postponed(self) -> None:
        error, self._postponed = self._postponed, None
        if error is not None:
            raise error

    def check_ahead(self) -> None:
        """Raises now if the backward pass that is starting is sure to fail."""
        clashes = self._reached(None)
        for clash in clashes:
            # CopySlices skips what it wraps if no gradient arrives.
            sure = not (clash.possible or clash.needed_by.endswith("CopySlices"))
            if sure and clash.save and (tensor := clash.save.held()) is not None:
                raise self._error(lambda: clashes, _standard_message(clash.save, tensor))

    def compare_values(self, save: Save, tensor: Tensor) -> None:
        try:
            if self.check_silent and current_fingerprint(save) not in (None, save.fingerprint):
                clash = self._clash(save, tensor, Reader("", certain=True))
                clash.silent, clash.writes = True, save.later_writes()
                self._notice(clash)
        except Exception:
            self._recorder.stumbled()

    def explain_error(self, error: RuntimeError, operation: Operation) -> Exception:
        """The error to raise in place of one that an operation or a backward pass raised."""
        message = str(error)
        if isinstance(error, InplaceError) or self._recorder.partial:
            return error
        if STANDARD_SENTENCE in message:
            return self._error(lambda: self._unhooked(operation), message)
        if refusal_kind(message):
            return self._error(lambda: [self._refused(operation, message)], message)
        return error

    def _error(self, clashes: Callable[[], list[Clash]], message: str) -> Exception:
        try:
            if not self._recorder.partial:
                return self._explain(clashes(), message)
        except Exception:
            self._recorder.stumbled()
        return RuntimeError(message)

    def _reached(self, failed: Save | None) -> list[Clash]:
        live = {
            save: tensor for save in self._recorder.ledger.saves.newest_first() if (tensor := save.held()) is not None
        }
        stale = [save for save, tensor in reversed(live.items()) if tensor._version != save.version]
        found = readers(self._recorder.passes, stale)
        if failed is not None and failed.tensor is not None:
            found[failed] = Reader(found[failed].name if failed in found else "", certain=True)
        return [self._clash(save, live[save], found[save]) for save in stale if save in found]

    def _unhooked(self, operation: Operation) -> list[Clash]:
        """PyTorch's own check has failed, on a tensor that we only watched or never saw."""
        clashes = self._reached(None)
        watched = [clash for clash in clashes if clash.save and clash.save.watched]
        if not watched:
            return [*clashes, Clash(None, [], operation.place)]
        watched[-1].possible = False  # backward runs from the newest node
        return clashes

    def _clash(self, save: Save, tensor: Tensor, reader: Reader) -> Clash:
        intact = save.fingerprint is not None and save.fingerprint == current_fingerprint(save)
        return Clash(
            save,
            [write for write in save.later_writes() if write.counted],
            nearest=save.memory.exposure or save.place,
            possible=not reader.certain,
            beside=intact and viewed_bytes(tensor) < storage_bytes(tensor),
            current_version=tensor._version if save.held() is not None else save.version,
            nbytes=viewed_bytes(tensor),
            needed_by=reader.name,
        )

    def _refused(self, operation: Operation, message: str) -> Clash:
        if "has been modified inplace" in message:  # a view's base was written earlier, and now the view is used
            memories = [self._recorder.ledger.find(tensor) for tensor in operation.tensors if tensor._is_view()]
            writes = [memory.last_write for memory in memories if memory and memory.last_write][:1]
        else:
            writes = [describe_write(operation, tensor) for tensor in (operation.targets or operation.tensors)[:1]]
        return Clash(None, writes, operation.place, refusal=message)


def _standard_message(save: Save, tensor: Tensor) -> str:
    return (
        f"{STANDARD_SENTENCE}: [{tensor.type()} {list(save.shape)}] is at version {tensor._version}; "
        f"expected version {save.version} instead."
    )
