"""One run of the user's script, in a process of its own. It stops a few updates after the first fault.

Example:
    outcome = run_contained(partial(run_trial, script, Request(Mode.TRACKED)), sources={}, timeout=600)
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_inplace import environment
from lightning_inplace._torch.replacements import BACKWARD
from lightning_inplace._torch.state import in_func_transform, running_eagerly, without_function_modes
from lightning_inplace._torch.tensors import tensors_in
from lightning_inplace.diagnosis.cuts import LossGraph
from lightning_inplace.errors import InplaceError, inplace_error_behind, is_inplace_error
from lightning_inplace.fixes.edits import Problem
from lightning_inplace.fixes.retention import RetainedGraphs, Retention
from lightning_inplace.fixes.stale import stale_problem
from lightning_inplace.gaps import InternalError, has_ended_well
from lightning_inplace.integrations.loop import Loop
from lightning_inplace.options import Options
from lightning_inplace.origins import is_users
from lightning_inplace.repair.repairer import Repairer
from lightning_inplace.report import Report
from lightning_inplace.run.failure import describe_error
from lightning_inplace.run.front_end import FrontEnd
from lightning_inplace.solve.gradients import Gradients, UserStack, paths_in
from lightning_inplace.solve.lightning_batches import follow_batches
from lightning_inplace.solve.record import TrainingRecord
from lightning_inplace.solve.reference import Freezer, SameMasks, TolerantRepairer
from lightning_inplace.solve.sandbox.process import Script, finish, output_tail
from lightning_inplace.tracking.ledger import weights_of
from lightning_inplace.tracking.node_log import NodeIndex
from lightning_inplace.tracking.reach import BackwardPass, FailedPass, root_nodes
from lightning_inplace.tracking.records import Fault

UPDATES = 3
LOOK_AHEAD_SECONDS = 15.0
# The wait for an optimizer that seldom steps, and for a line that seldom runs, ends after so many backward passes.
_MOST_VISITS = 50
_MOST_PASSES = 400


class Mode(Enum):
    """How the script is run."""

    PLAIN = auto()  # by PyTorch alone
    TRACKED = auto()  # as under `--fix`, with compiled code run eagerly
    REFERENCE = auto()  # with old weights and old graphs kept too, so that it runs as it is written
    FROZEN = auto()  # the same, with every step undone


@dataclass(frozen=True)
class Request:
    """Backward passes are counted from 0. With no fault and no `least_passes`, the script runs to its end."""

    mode: Mode
    least_passes: int = 0
    failing_pass: int | None = None  # where the fault is, if the mode lets it pass


@dataclass
class Outcome:
    """How a trial went.

    Attributes:
        passes: How many backward passes were completed.
        has_ended: The script came to its end.
        has_failed: An in-place error stopped it.
        met_compiled: It called compiled code, which a tracked trial runs eagerly.
        error: That error, or any other that stopped it.
        details: The traceback and the last lines printed, for any other error.
        problems: Those of the error first, and then those that were repaired.
        retentions: Each `retain_graph=True` that ran.
    """

    passes: int = 0
    has_ended: bool = False
    has_failed: bool = False
    met_compiled: bool = False
    error: str = ""
    details: str = ""
    problems: list[Problem] = field(default_factory=list)
    retentions: list[Retention] = field(default_factory=list)
    record: TrainingRecord = field(default_factory=TrainingRecord)
    report: Report = field(default_factory=Report)


def run_trial(script: Script, request: Request) -> NoReturn:
    os.environ[environment.TRIAL] = "1"
    trial = _PlainTrial(request) if request.mode is Mode.PLAIN else _TrackedTrial(request)
    engine = getattr(BACKWARD.owner, BACKWARD.name)
    setattr(BACKWARD.owner, BACKWARD.name, partial(trial.run_backward, engine))
    process = os.getpid()
    with ExitStack() as contexts:
        trial.start(contexts)
        try:
            script.run()
        except BaseException as error:
            if os.getpid() != process or isinstance(error, InternalError):
                raise
            trial.end(None if has_ended_well(error) else error)
        trial.end(None)


class _PlainTrial:
    """It goes on for a while past the updates that were compared, to meet a fault that comes later."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._outcome = Outcome()
        self._depth = 0

    def start(self, contexts: ExitStack) -> None:
        pass

    def run_backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if in_func_transform():
            return engine(*args, **kwargs)
        self._depth += 1
        try:
            result = self._run_pass(engine, list(args), kwargs)
        finally:
            self._depth -= 1
        self._outcome.passes += not self._depth
        return result

    def end(self, error: BaseException | None) -> NoReturn:
        outcome = self._outcome
        outcome.has_ended = error is None
        if error is not None:
            outcome.has_failed = inplace_error_behind(error) is not None
            outcome.error = describe_error(inplace_error_behind(error) or error)
            frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
            outcome.details = "\n".join(filter(None, [output_tail(), "".join(traceback.format_list(frames)).rstrip()]))
        self._finish()

    def _run_pass(self, engine: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._depth == 1 and self._outcome.passes == self._request.least_passes:
            threading.Timer(LOOK_AHEAD_SECONDS, self._finish).start()
        try:
            return engine(*args, **kwargs)
        except RuntimeError as error:
            if is_inplace_error(error):  # the script might swallow it
                self.end(error)
            raise

    def _finish(self) -> NoReturn:
        finish(self._outcome)


@dataclass
class _Window:
    """The updates from the first fault on."""

    site: UserStack
    first_pass: int
    first_step: int
    visits: int = 0


class _TrackedTrial(_PlainTrial):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._is_tolerant = request.mode is not Mode.TRACKED
        front_end = FrontEnd("--fix", "", repairer=TolerantRepairer if self._is_tolerant else Repairer)
        self._loop = Loop(Options(steps=None, fix=True, profile=False), None, front_end)
        self._findings = self._loop.run.findings
        self._findings.patching.prepare_for_trials()
        self._recorders = self._loop.run.recorders
        self._gradients = Gradients()
        self._retained = RetainedGraphs()
        self._freezer = Freezer() if request.mode is Mode.FROZEN else None
        self._window: _Window | None = None
        self._latest = _Window((), 0, 0)  # the window that would begin with the latest backward pass
        self._stepping: list[Optimizer] = []
        self._building: set[tuple[str, int]] = set()  # the lines that have given weights to an optimizer
        self._draws: dict[int, int] = {}
        self._uses_half_precision = False

    def start(self, contexts: ExitStack) -> None:
        add_group = Optimizer.add_param_group

        def add_param_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
            add_group(optimizer, group)
            self._building.update(_users_lines())
            with without_function_modes():
                self._gradients.add_weights(optimizer.param_groups[-1]["params"])
                if self._freezer is not None:
                    self._freezer.begin_training()

        Optimizer.add_param_group = add_param_group  # type: ignore[assignment, method-assign]
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        contexts.enter_context(running_eagerly())
        if self._freezer is not None:
            self._freezer.start()
        if torch.cuda.is_available():
            contexts.enter_context(SameMasks())
        follow_batches(self._recorders)
        self._recorders.recorder.explain = self._explain
        self._loop.open()

    def end(self, error: BaseException | None) -> NoReturn:
        failure = self._findings.failure
        if (
            isinstance(inplace_error := inplace_error_behind(error), InplaceError)
            and failure
            and not self._outcome.problems
        ):
            with without_function_modes():
                self._outcome.problems = self._findings.patching.problems(failure.faults)
        super().end(inplace_error or error)

    def _run_pass(self, engine: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """It runs beneath the tracking, which therefore sees the script's own arguments."""
        backward = BackwardPass(args[0], args[4], kwargs.get("accumulate_grad", False))
        with without_function_modes():
            if self._depth == 1:
                self._begin_pass()
            graph = LossGraph(root_nodes(backward), NodeIndex([]))
            self._uses_half_precision |= _is_half_precision(graph)
            self._retained.note(graph, sys._getframe())
            paths = paths_in(graph, backward.inputs) if backward.accumulates else {}
            self._gradients.before_pass(paths)
            if self._freezer is not None:
                has_optimizer = self._gradients.has_optimizer
                self._freezer.before_pass(each for each in paths if not has_optimizer or self._gradients.knows(each))
            del graph
        args[2] = args[2] or self._is_tolerant
        result = engine(*args, **kwargs)
        with without_function_modes():
            self._gradients.after_pass(paths, self._latest.site)
            if not self._gradients.has_optimizer and self._depth == 1:
                gradients = tensors_in([result, [weight.grad for weight in paths]])
                self._gradients.note_pass(self._outcome.passes, tensors_in(backward.roots), gradients)
            self._back_up(self._stepping)  # this pass may be in a closure, which the step's writes follow
        return result

    def _begin_pass(self) -> None:
        passes = self._outcome.passes
        request = self._request
        self._note_repair()
        site = _users_lines()
        self._latest = _Window(site, passes, self._gradients.steps)
        if passes == request.failing_pass:
            self._window = self._latest
        if self._freezer is not None:
            self._draws[passes] = self._freezer.draws
        if self._window is not None or passes == request.least_passes:
            self._gradients.note_buffers(passes, self._recorders.records.names.roots())
        is_covered = self._is_over(self._window, site) if self._window else bool(request.least_passes)
        if is_covered and passes >= max(request.least_passes, (request.failing_pass or -1) + 1):
            self._finish()
        if self._window is not None and site == self._window.site:
            self._window.visits += 1

    def _note_repair(self) -> None:
        if self._window is None and self._request.failing_pass is None and self._findings.patching.patches.rules:
            self._window = self._latest
            self._window.visits = 1

    def _is_over(self, window: _Window, site: UserStack) -> bool:
        """It ends just before the failing line would run once more, and once each optimizer concerned has stepped."""
        gradients = self._gradients
        has_stepped = gradients.steps - window.first_step >= UPDATES and not gradients.awaiting_step(window.first_step)
        is_enough = window.visits >= (UPDATES if has_stepped or not gradients.has_optimizer else _MOST_VISITS)
        return (site == window.site and is_enough) or self._outcome.passes > window.first_pass + _MOST_PASSES

    def _before_step(self, optimizer: Optimizer, *arguments: object) -> None:
        self._stepping.append(optimizer)
        with without_function_modes():
            self._back_up([optimizer])
            if self._freezer is not None:
                self._freezer.before_step(weights_of(optimizer))

    def _after_step(self, optimizer: Optimizer, *arguments: object) -> None:
        self._stepping.pop()
        with without_function_modes():
            self._gradients.note_step(optimizer)
            if self._freezer is not None:
                self._freezer.after_step()

    def _back_up(self, optimizers: Sequence[Optimizer]) -> None:
        if isinstance(repairer := self._recorders.repairer, TolerantRepairer):
            for save in repairer.back_up_weights(weight for each in optimizers for weight in weights_of(each)):
                self._recorders.recorder.hooks.take_over(save)

    def _explain(self, faults: list[Fault], torch_message: str, failed: FailedPass | None) -> Exception:
        """Edits are proposed here, while the graph and the script's variables are alive."""
        evidence = self._findings.diagnose(faults, torch_message, failed)
        problems = self._findings.patching.problems(evidence.faults)
        if (path := evidence.path) is not None:
            leaked_into = self._gradients.leaked_into(path.graph.weights.values(), self._latest.site)
            stale = stale_problem(path, leaked_into, self._building, self._recorders.records.gaps)
            # Results that are written into the data set take their graph along, so that write is the cause.
            carrying = {(each.file, each.span[0]) for each in path.statements_behind_old_values()}
            causes = [each for each in problems if each.is_in_data and each.candidates and each.lines & carrying]
            problems = [*causes, stale, *(each for each in problems if each not in causes)]
        self._outcome.problems += problems
        self.end(self._findings.error_for(evidence, torch_message))

    def _finish(self) -> NoReturn:
        outcome = self._outcome
        with without_function_modes():
            if not outcome.has_failed:
                self._findings.settle()
                outcome.problems = self._findings.patching.problems()
            self._note_repair()
            window = self._window or self._latest
            outcome.record = self._gradients.record(window.first_step if self._window else self._gradients.steps)
            outcome.record.draws = self._draws
            outcome.record.leaks = window.site in self._gradients.leaking_sites
            outcome.record.updates = window.visits
            outcome.record.uses_half_precision = self._uses_half_precision
            outcome.retentions = self._retained.retentions()
            outcome.met_compiled = self._recorders.met_compiled
            outcome.report = self._loop.run.report
        finish(outcome)


def _users_lines() -> UserStack:
    frames = traceback.walk_stack(sys._getframe())
    return tuple((frame.f_code.co_filename, line) for frame, line in frames if is_users(frame.f_code.co_filename))


def _is_half_precision(graph: LossGraph) -> bool:
    """Autocast shows only as casts of the weights."""
    is_cast = (parent.name().startswith("ToCopy") for node in graph.weights for parent in graph.parents[node])
    return any(is_cast) or any(each.dtype in (torch.float16, torch.bfloat16) for each in graph.weights.values())
