"""Every private name of Lightning's that the guard uses. No public hook can run a step again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any

from lightning_inplace.integrations.lightning.packages import LightningModule, Trainer
from lightning_inplace.repair.retry.kept_tensor import Part
from lightning_inplace.repair.retry.snapshot import Snapshot

# Runs one step, given the function that does so once and the arguments of `training_step`.
RunStep = Callable[[Callable[[], Any], dict[str, Any]], Any]

_NEEDED = (
    "fit_loop.epoch_loop.automatic_optimization._make_closure",
    "fit_loop.epoch_loop.automatic_optimization.optim_progress",
    "fit_loop.epoch_loop.manual_optimization.run",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "fit_loop.epoch_loop._results",
)


def missing_name(trainer: Trainer) -> str | None:
    for path in _NEEDED:
        try:
            reduce(getattr, path.split("."), trainer)
        except AttributeError:
            return f"trainer.{path}"
    return None


class _Wrapper:
    """Stands in for a loop's method. A data module holds the Trainer, so spawned workers are sent a pickle of it.

    In such a copy this is the loop's own method again.
    """

    def __init__(self, loop: object, name: str, function: Callable[..., Any]) -> None:
        self._loop = loop
        self._name = name
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(type(self._loop), self._name), self._loop)


def wrap_steps(trainer: Trainer, run_step: RunStep) -> Callable[[], None]:
    """Sends each step through `run_step`, and returns the function that undoes this."""
    loops = trainer.fit_loop.epoch_loop
    automatic = loops.automatic_optimization
    manual = loops.manual_optimization
    make_closure = automatic._make_closure
    run_manual = manual.run

    def guarded_closure(kwargs: Any, *args: Any) -> Any:
        inner = make_closure(kwargs, *args)
        outer = object.__new__(type(inner))  # wrapping `inner` itself would make a cycle that keeps the batch alive
        vars(outer).update(vars(inner))
        outer.closure = partial(run_step, inner.closure, kwargs)  # type: ignore[method-assign]
        return outer

    def guarded_run(kwargs: Any) -> Any:
        return run_step(partial(run_manual, kwargs), kwargs)

    def unwrap() -> None:
        del automatic._make_closure, manual.run

    automatic._make_closure = _Wrapper(automatic, "_make_closure", guarded_closure)  # type: ignore[method-assign]
    manual.run = _Wrapper(manual, "run", guarded_run)  # type: ignore[method-assign]
    return unwrap


def keep_loop_state(trainer: Trainer, snapshot: Snapshot) -> None:
    """What `self.log` has gathered, and the counters behind `global_step`."""
    loops = trainer.fit_loop.epoch_loop
    snapshot.keep(loops._results, Part.LOOP)
    snapshot.keep_bindings(loops._results)
    if trainer.lightning_module.automatic_optimization:
        snapshot.keep(loops.automatic_optimization.optim_progress)
    else:
        snapshot.keep(loops.manual_optimization.optim_step_progress)


@contextmanager
def noting_logs(trainer: Trainer) -> Iterator[list[Callable[[], None]]]:
    """Gives a function for each `self.log` in the block, which logs the same again."""
    results = trainer.fit_loop.epoch_loop._results
    logs: list[Callable[[], None]] = []

    def log(*args: Any, **kwargs: Any) -> None:
        logs.append(partial(type(results).log, results, *args, **kwargs))
        logs[-1]()

    try:
        vars(results)["log"] = log
        yield logs
    finally:
        vars(results).pop("log", None)


def close_optimizer_step(trainer: Trainer) -> None:
    """A manual step that raised inside `optimizer.step(closure)` has left the profiler's action open."""
    if not trainer.lightning_module.automatic_optimization:
        with suppress(ValueError):  # the profilers' word for an action that is not open
            trainer.profiler.stop("optimizer_step")  # type: ignore[attr-defined]


def drops_gradients_first(trainer: Trainer, model: LightningModule, batch_index: int) -> bool:
    """Whether this step will set the optimizer's gradients to None before its backward."""
    stock = type(model).optimizer_zero_grad.__module__.startswith(("lightning.", "pytorch_lightning."))
    return model.automatic_optimization and stock and batch_index % trainer.accumulate_grad_batches == 0


def file_writer(logger: Any) -> Any:
    return logger.experiment._get_file_writer()


def logging_step(trainer: Trainer) -> int:
    """The step that Lightning files metrics under. With several optimizers, `global_step` runs ahead of it."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
