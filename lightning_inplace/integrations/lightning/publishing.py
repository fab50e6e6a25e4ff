"""Where the files and events of a `fit` go."""

import os
import re
from functools import partial
from multiprocessing import parent_process
from typing import Any
from weakref import WeakSet

from lightning_inplace.gaps import logging_io_errors
from lightning_inplace.integrations.lightning import internals
from lightning_inplace.integrations.lightning.loggers import is_a
from lightning_inplace.integrations.lightning.packages import Trainer
from lightning_inplace.options import absolute_folder
from lightning_inplace.output.folders import claim_folder
from lightning_inplace.output.publisher import Publisher

_BOARDS_IN_USE: WeakSet[Any] = WeakSet()


def open_publisher(trainer: Trainer, dirpath: str | None) -> Publisher:
    """A rank other than the first writes only if it cannot reach the first, and then into a folder of its own."""
    if not trainer.is_global_zero:
        home = dirpath or os.path.join(trainer.default_root_dir, "inplace")
        return Publisher(claim_folder(f"{home}/rank_{trainer.global_rank}", beside=""))
    board = _logger(trainer, "TensorBoardLogger")
    folder = None
    sink = board and partial(internals.file_writer, board)
    with logging_io_errors("prepare its folder"):
        # Other loggers have no folder for the run, or name one that all runs share.
        own = board or _logger(trainer, "CSVLogger")
        folder = claim_folder(
            dirpath, _away_from_checkpoints(own.log_dir if own else trainer.default_root_dir, trainer)
        )
        # A spawned worker has a copy of the logger, so only the folder can tell it of an earlier fit.
        if board and (board in _BOARDS_IN_USE or (parent_process() and re.search(r"/run_\d+$", folder.path))):
            from lightning_inplace.output.event_file import EventFile

            # A later fit is a run of its own in TensorBoard, or it would hide the first.
            own_file = EventFile(claim_folder(None, board.log_dir).path if dirpath else folder.path)
            sink = lambda: own_file  # noqa: E731
    if board:
        _BOARDS_IN_USE.add(board)
    # A folder that the user has named is a run in TensorBoard too, unless the logger writes there already.
    to_both = bool(board and dirpath and _resolved(dirpath) != _resolved(board.log_dir))
    return Publisher(folder, sink, to_both)


def _away_from_checkpoints(folder: str, trainer: Trainer) -> str:
    """Scripts list their checkpoint folder to find the latest, so ours goes beside such a folder, not into it."""
    dirpaths = (getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks)
    taken = {_resolved(os.fspath(dirpath)) for dirpath in dirpaths if dirpath}
    return f"{_resolved(folder)}_logs" if _resolved(folder) in taken else folder


def _resolved(folder: str) -> str:
    return folder.rstrip("/") if "://" in folder else os.path.realpath(absolute_folder(folder))


def _logger(trainer: Trainer, class_name: str) -> Any:
    return next((each for each in trainer.loggers if is_a(each, class_name)), None)
