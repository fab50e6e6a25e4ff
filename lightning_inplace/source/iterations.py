"""Finds the iteration of a training loop that a write and its backward pass belong to, and how the write is spelt."""

import ast
from dataclasses import dataclass
from types import CodeType, FrameType

from lightning_inplace.origins import is_ours
from lightning_inplace.source.operators import written_expression
from lightning_inplace.source.syntax import assignments_in, nodes_around
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.positions import position

Loop = ast.For | ast.While

# These put new values into a tensor, as the update of a state does.
_STORING_METHODS = ("copy_", "lerp_", "index_copy_")


@dataclass
class Iteration:
    """One round of the loop that is running.

    Attributes:
        frame: The innermost that has run both the write and the backward pass.
        offset: Its instruction that called backward.
        loop: Its loop around both. With none, the iteration is over when the frame returns.
        inner_loop: A loop of its around the backward pass alone.
        training_loop: `loop`, or else the nearest in a caller, with the frame that runs it.
        carried_variable: The one that the write names, if the loop carries it from round to round.
    """

    frame: FrameType
    offset: int
    loop: Loop | None
    inner_loop: Loop | None
    training_loop: tuple[FrameType, Loop] | None
    carried_variable: str | None

    def is_over(self, running: FrameType | None) -> bool:
        while running is not None and running is not self.frame:
            running = running.f_back
        if running is None or self.loop is None:
            return running is None
        has_come_round = running.f_lasti < self.offset and not _has_line(self.inner_loop, running.f_lineno)
        return has_come_round or not _has_line(self.loop, running.f_lineno)

    def includes(self, place: Place) -> bool:
        """Whether this place is inside the training loop."""
        if self.training_loop is None:
            return True
        frame, loop = self.training_loop
        return any(
            code is frame.f_code and _has_line(loop, position(code, offset)[0]) for code, offset in place.stack()
        )

    def carries_state(self, is_part: bool) -> bool:
        """A carried variable is state, unless the caller has passed a part of something larger for it."""
        code = self.frame.f_code
        is_parameter = self.carried_variable in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return self.carried_variable is not None and not (is_parameter and is_part)

    def items(self) -> list[object]:
        """What the training loop has taken for this round: its own variables, and what `next` has returned."""
        if self.training_loop is None:
            return []
        frame, loop = self.training_loop
        loops = [each for each in _loops_around(frame.f_code, frame.f_lasti) if isinstance(each, ast.For)]
        targets = [each.target for each in loops]
        targets += [target for target, value in assignments_in(loop) if "next(" in ast.unparse(value)]
        return _values_of(targets, frame)

    def elements(self) -> list[object]:
        """What the training loop has looked up for this round, as by `x = samples[i]`."""
        if self.training_loop is None:
            return []
        frame, loop = self.training_loop
        return _values_of([target for target, value in assignments_in(loop) if isinstance(value, ast.Subscript)], frame)


def iteration_of(write: Place, backward: FrameType | None) -> Iteration | None:
    """`backward` is a frame inside the call of the backward pass. None if the write was made in another thread."""
    frames: list[FrameType] = []
    while backward is not None:
        frames += [] if is_ours(backward.f_code) else [backward]
        backward = backward.f_back
    frames.reverse()
    stack = [each for each in write.stack() if not is_ours(each[0])][::-1]
    for depth, (frame, (code, offset)) in enumerate(zip(frames, stack, strict=False)):
        if frame.f_code is not code:
            break
        if frame.f_lasti != offset:
            return _iteration_in(frames[: depth + 1], write, offset)
    return None


def _iteration_in(frames: list[FrameType], write: Place, write_offset: int) -> Iteration:
    *callers, frame = frames
    around_write = _loops_around(frame.f_code, write_offset)
    around_backward = _loops_around(frame.f_code, frame.f_lasti)
    common = [loop for loop in around_backward if loop in around_write]
    name = _root_name(write) if common and write.innermost == (frame.f_code, write_offset) else None
    # The write lasts for as long as its variable does, as when one batch is trained on several times.
    loop = next((each for each in common if name is None or _binds(each, name)), None)
    inner = around_backward[: around_backward.index(loop)] if loop else []
    outer = ((each, outer) for each in reversed(callers) for outer in _loops_around(each.f_code, each.f_lasti))
    training_loop = (frame, loop) if loop else next(outer, None)
    return Iteration(frame, frame.f_lasti, loop, inner[-1] if inner else None, training_loop, None if loop else name)


def is_spelt_as_state(write: Place) -> bool:
    """True if the write names its target by a variable that outlives the step, such as `self.queue` or a global.

    The same line would then carry its result to the next step even if it were written out of place.
    """
    name = _root_name(write)
    if name is None:
        return False
    code = write.innermost[0]
    is_in_function = any(isinstance(each, (ast.FunctionDef, ast.Lambda)) for each in nodes_around(write.innermost))
    return name == "self" or (is_in_function and name not in code.co_varnames + code.co_cellvars)


def stores_values(write: Place) -> bool:
    """True for a write that reads like the update of a running average or a memory."""
    statement = next((each for each in nodes_around(write.innermost) if isinstance(each, ast.stmt)), None)
    return write.op in _STORING_METHODS or (statement is not None and "detach" in ast.unparse(statement))


def is_read_afterwards(write: Place) -> bool:
    """Whether the writing function goes on to use what it has written."""
    around = nodes_around(write.innermost)
    statement = next((each for each in around if isinstance(each, ast.stmt)), None)
    if statement is None:
        return False
    if not isinstance(statement, ast.AugAssign) and write.op != "__setitem__" and not isinstance(around[1], ast.Expr):
        return True
    scope = next((each for each in around if isinstance(each, ast.FunctionDef)), around[-1])
    name = _root_name(write)
    mentions = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.id == name)
    return any(node.lineno > (statement.end_lineno or 0) and isinstance(node.ctx, ast.Load) for node in mentions)


def _root_name(write: Place) -> str | None:
    """`batch` for `batch.labels[:, 0] += 1`."""
    target = written_expression(write)
    while isinstance(target, (ast.Attribute, ast.Subscript)):
        target = target.value
    return target.id if isinstance(target, ast.Name) else None


def _loops_around(code: CodeType, offset: int) -> list[Loop]:
    """Innermost first, within the instruction's own function."""
    loops = []
    for node in nodes_around((code, offset)):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            break
        if isinstance(node, (ast.For, ast.While)):
            loops.append(node)
    return loops


def _binds(loop: Loop, name: str) -> bool:
    """Whether each round gives this variable another tensor. `x += 1` and `x = x.relu_()` do not."""
    targets = [node.target for node in ast.walk(loop) if isinstance(node, ast.For)]
    targets += [target for target, value in assignments_in(loop) if not _mentions(value, name, ast.Load)]
    return any(_mentions(target, name, ast.Store) for target in targets)


def _mentions(tree: ast.AST, name: str, use: type[ast.expr_context]) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, use) for node in ast.walk(tree))


def _has_line(loop: Loop | None, line: int) -> bool:
    return loop is not None and loop.lineno <= line <= (loop.end_lineno or 0)


def _values_of(targets: list[ast.expr], frame: FrameType) -> list[object]:
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return [frame.f_locals.get(node.id) for node in names if isinstance(node.ctx, ast.Store)]
