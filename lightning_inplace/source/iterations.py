"""Finds the iteration of a training loop that a write and its backward pass belong to, and how the write is spelt."""

import ast
import re
import sys
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import CodeType, FrameType

from lightning_inplace._torch.tensors import tensors_in
from lightning_inplace.origins import is_optimizer, is_ours
from lightning_inplace.source.operators import written_expression
from lightning_inplace.source.statements import key_of
from lightning_inplace.source.syntax import assignments_in, nodes_around, syntax_of
from lightning_inplace.tracking.places import Place
from lightning_inplace.tracking.positions import position
from lightning_inplace.tracking.records import Write

Loop = ast.For | ast.While

# These put new values into a tensor, as the update of a state does.
_STORING_METHODS = ("copy_", "lerp_", "index_copy_")
_DROPS_THE_GRAPH = re.compile(r"\.(detach|data|item)\b")


@dataclass
class Iteration:
    """One round of the loop that is running.

    Attributes:
        frame: The one that runs the loop.
        loop: The innermost around both the write and the backward pass, in which the written variable is bound.
        offset: The frame's instruction that led to backward.
        callee: The frame that this instruction has called.
        inner_loop: A loop inside `loop` that is around the backward pass.
        closure: The frame of an optimizer's closure, if the write is in one. It may run many times in a round.
        carried_variable: The one that the write names, if an inner loop carries it from round to round.
        taken: The ids of the tensors that the loop has bound before its inner loop.
    """

    frame: FrameType
    loop: Loop | None
    offset: int
    callee: FrameType | None = None
    inner_loop: Loop | None = None
    closure: FrameType | None = None
    carried_variable: str | None = None
    taken: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.taken = [] if self.inner_loop is None else self._identities()

    def is_over(self) -> bool:
        frames = _frames_of(sys._getframe(1))
        if (self.closure or self.frame) not in frames or not _has_line(self.loop, self.frame.f_lineno):
            return True
        if _has_line(self.inner_loop, self.frame.f_lineno):
            return self._identities() != self.taken  # the loop may run no torch call of its own between two rounds
        is_called_again = self.frame.f_lasti == self.offset and self.callee not in frames
        return self.frame.f_lasti < self.offset or is_called_again

    def includes(self, place: Place) -> bool:
        """Whether this place is inside the training loop."""
        lines = (position(code, offset)[0] for code, offset in place.stack() if code is self.frame.f_code)
        return self.loop is None or any(_has_line(self.loop, line) for line in lines)

    def items(self) -> list[object]:
        """What the loop has taken for this round: its own variables, and what `next` has returned."""
        targets = [loop.target for loop in self._for_loops()]
        return self._values_of(
            targets + [target for target, value in self._assignments() if "next(" in ast.unparse(value)]
        )

    def sources(self) -> list[object]:
        """What the loop takes its items from."""
        names = (node for loop in self._for_loops()[:1] for node in ast.walk(loop.iter) if isinstance(node, ast.Name))
        variables = self.frame.f_globals | dict(self.frame.f_locals)
        return [variables.get(name.id) for name in names]

    def elements(self) -> list[object]:
        """What the loop has looked up for this round, as by `x = samples[i]`."""
        return self._values_of([target for target, value in self._assignments() if isinstance(value, ast.Subscript)])

    def variables(self) -> list[object]:
        """All that the loop has bound in this round."""
        return [*self.items(), *self._values_of([target for target, _ in self._assignments()])]

    def _identities(self) -> list[int]:
        bound = [loop.target for loop in self._for_loops()] + [target for target, _ in self._assignments()]
        before = [each for each in bound if self.inner_loop and each.lineno < self.inner_loop.lineno]
        return list(map(id, tensors_in(self._values_of(before))))

    def _for_loops(self) -> list[ast.For]:
        return [each for each in _loops_around(self.frame.f_code, self.offset) if isinstance(each, ast.For)]

    def _assignments(self) -> list[tuple[ast.expr, ast.expr]]:
        return [] if self.loop is None else list(assignments_in(self.loop))

    def _values_of(self, targets: list[ast.expr]) -> list[object]:
        names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
        return [self.frame.f_locals.get(node.id) for node in names if isinstance(node.ctx, ast.Store)]


def iteration_of(write: Place, backward: FrameType | None) -> Iteration | None:
    """`backward` is a frame inside the call of the backward pass. None if the write was made in another thread."""
    frames = _frames_of(backward)
    stack = [each for each in write.stack() if not is_ours(each[0])][::-1]
    for depth, (frame, (code, offset)) in enumerate(zip(frames, stack, strict=False)):
        if frame.f_code is not code:
            break
        if frame.f_lasti != offset:
            return _iteration_in(frames, depth, write, offset)
    return None


def _frames_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first, without our own."""
    frames = []
    while frame is not None:
        frames += [] if is_ours(frame.f_code) else [frame]
        frame = frame.f_back
    return frames[::-1]


def _iteration_in(frames: list[FrameType], depth: int, write: Place, write_offset: int) -> Iteration:
    """The frame at this depth is the innermost that has run both the write and the backward pass."""
    frame = frames[depth]
    code = frames[depth].f_code
    loops = _loops_around(code, frame.f_lasti)
    common = [loop for loop in loops if loop in _loops_around(code, write_offset)]
    name = _root_name(write) if common and write.innermost == (code, write_offset) else None
    # The write lasts for as long as its variable does, as when one batch is trained on several times.
    loop = next((each for each in common if name is None or _binds(each, name)), None)
    callee = frames[depth + 1] if depth + 1 < len(frames) else None
    if loop is not None:
        return Iteration(frame, loop, frame.f_lasti, callee, next(reversed(loops[: loops.index(loop)]), None))
    iteration = Iteration(frame, None, frame.f_lasti, carried_variable=name)
    for caller, callee in reversed(list(pairwise(frames[: depth + 1]))):
        if is_optimizer(caller.f_code.co_filename):
            iteration.closure = frame
        elif loops := _loops_around(caller.f_code, caller.f_lasti):
            return replace(iteration, frame=caller, loop=loops[0], offset=caller.f_lasti, callee=callee)
    return iteration


def is_spelt_as_state(write: Place) -> bool:
    """True if the write names its target by a variable that outlives the step, such as `self.queue` or a global.

    The same line would then carry its result to the next step even if it were written out of place. Not so if the
    program points that variable at other memory as it goes, as with `self.inputs = data[i]`.
    """
    name = _root_name(write)
    target = written_expression(write)
    code = write.innermost[0]
    is_in_function = any(isinstance(each, (ast.FunctionDef, ast.Lambda)) for each in nodes_around(write.innermost))
    is_own = name == "self"
    if target is None or not (is_own or (is_in_function and name not in code.co_varnames + code.co_cellvars)):
        return False
    key = key_of(target)
    repeated = (
        node
        for node in ast.walk(syntax_of(code.co_filename))
        if isinstance(node, (ast.For, ast.While, ast.FunctionDef))
    )
    pairs = (pair for node in repeated if getattr(node, "name", "") != "__init__" for pair in assignments_in(node))
    return not any(
        key_of(bound) == key and not isinstance(bound, ast.Subscript) and _is_alias(value, key)
        for bound, value in pairs
    )


def _is_alias(value: ast.expr, key: str) -> bool:
    """Whether the value may be another variable's memory, as `batch["x"].to(device)` may."""
    while isinstance(value, (ast.Subscript, ast.Attribute, ast.Call)) and key_of(value) != key:
        if isinstance(value, ast.Call) and not isinstance(value.func, ast.Attribute):
            return False
        value = value.func if isinstance(value, ast.Call) else value.value
    return isinstance(value, ast.Name) and value.id not in (key, "torch")


def stores_values(write: Write) -> bool:
    """True for a write that reads like the update of a running average or a memory."""
    return write.place.op in _STORING_METHODS or stores_results(write)


def stores_results(write: Write) -> bool:
    """True if the write takes values that have been cut from the graph, so that they can outlive it."""
    around = nodes_around(write.place.innermost)
    statement = next((each for each in around if isinstance(each, ast.stmt)), None)
    if statement is None or not write.has_operand:
        return False
    scope = next((each for each in around if isinstance(each, ast.FunctionDef)), around[-1])
    cut = {key_of(target) for target, value in assignments_in(scope) if _DROPS_THE_GRAPH.search(ast.unparse(value))}
    operands = (
        node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id != _root_name(write.place)
    )
    return (
        not write.is_under_grad or bool(_DROPS_THE_GRAPH.search(ast.unparse(statement))) or not cut.isdisjoint(operands)
    )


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
    return any(
        (node.lineno, node.col_offset) > (statement.end_lineno, statement.end_col_offset)
        and isinstance(node.ctx, ast.Load)
        for node in mentions
    )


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
