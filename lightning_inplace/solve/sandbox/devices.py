"""Ends a trial that is about to train in several processes or on several devices."""

import os
from typing import Any, NoReturn

from lightning_inplace.solve.sandbox.outcome import SeveralDevices, stop
from lightning_inplace.solve.sandbox.wrapping import Function, wrap


def allow_only_one() -> None:
    for module in ("torch.distributed", "torch.distributed.distributed_c10d"):
        wrap(f"{module}:init_process_group", _init_process_group)
    for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        wrap(f"{module}:start_processes", _start_processes)
    wrap("torch.distributed.launcher.api:launch_agent", lambda *_, **__: refuse("is started by torchrun"))
    wrap("torch.nn:DataParallel.forward", _data_parallel)


def refuse(what: str) -> NoReturn:
    stop(
        SeveralDevices(
            f"The script {what}, and `solve` checks edits in one process on one device. Run it without torchrun and "
            "with one device, for example with CUDA_VISIBLE_DEVICES=0 or `Trainer(devices=1)`."
        )
    )


def _init_process_group(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    size = args[3] if len(args) > 3 else kwargs.get("world_size", -1)
    size = size if size > 0 else int(os.environ.get("WORLD_SIZE", 1))
    if size > 1:
        refuse(f"joins a group of {size} processes")
    return original(*args, **kwargs)


def _start_processes(
    _: Function, fn: Function, args: Any = (), nprocs: int = 1, join: bool = True, *__: Any, **___: Any
) -> None:
    if nprocs > 1 or not join:
        refuse("spawns processes to train in")
    fn(0, *args)  # a script that spawns one process for each GPU can then be solved on one


def _data_parallel(original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(module.device_ids) > 1:
        refuse(f"uses DataParallel on {len(module.device_ids)} devices")
    return original(module, *args, **kwargs)
