"""Where a run's report goes. A failure here costs a log line, never the run."""

import sys
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from tqdm import tqdm

from lightning_inplace.callback import internals
from lightning_inplace.output.files import Publisher, claim_folder, never_raises


def publisher_for(trainer: Trainer, dirpath: str | None) -> Publisher:
    """Every rank must call this. Only the first chooses the folder, so that there is one."""
    board = _logger(trainer, "TensorBoardLogger") if trainer.is_global_zero else None
    folder = None
    if trainer.is_global_zero:
        with never_raises("prepare its folder"):
            # Other loggers have no folder for the run, or name one that all runs share.
            own = board or _logger(trainer, "CSVLogger")
            folder = claim_folder(dirpath, beside=own.log_dir if own else trainer.default_root_dir)
    folder = trainer.strategy.broadcast(folder)
    return Publisher(folder, sink=board and partial(internals.file_writer, board))


def _logger(trainer: Trainer, class_name: str) -> Any:
    """By name, since there are two Lightning packages."""
    return next((each for each in trainer.loggers if class_name in (cls.__name__ for cls in type(each).__mro__)), None)


def say(text: str) -> None:
    with never_raises("print"):
        tqdm.write(text, file=sys.stderr)  # keeps clear of the progress bar
