"""Candidates that turn a write away from its tensor: out of place, by its flag, or onto a clone. None is proved."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from lightning_inplace.fixes import spelling
from lightning_inplace.fixes.edits import Candidate, Edit
from lightning_inplace.fixes.item_loops import stored_in_container
from lightning_inplace.fixes.overwrites import OUT_OF_PLACE, SET_FLAG, TO_A_COPY, Hazard
from lightning_inplace.fixes.refusals import MAY_LAST
from lightning_inplace.fixes.switches import inplace_argument, likely_flags
from lightning_inplace.origins import is_users
from lightning_inplace.report import Frame
from lightning_inplace.source.aliases import Sighting
from lightning_inplace.source.operators import target_of
from lightning_inplace.source.other_types import dtype_may_vary, other_types
from lightning_inplace.source.ownership import mentions
from lightning_inplace.source.program import Node, Program
from lightning_inplace.source.readers import (
    Reader,
    gradient_readers,
    idle_callers,
    later_reads,
    path_of,
    readers_of,
)
from lightning_inplace.source.source_file import Unprovable
from lightning_inplace.text import location
from lightning_inplace.tracking.records import Write

_MOST_FLAGS = 3
_MAY_BE_NO_TENSOR = "it may not be a tensor in every step"
_UNSEEN = "it is not known what else holds the tensor"


class _Form(NamedTuple):
    """One way to spell it. `rebound` is what gets the result, if the line did not use it before."""

    summary: str
    edits: list[Edit]
    rebound: ast.expr | None = None
    doubt: str = ""


class Redirects:
    """Each candidate names the line, if any, that would then miss the write. `copies` protect the user's data."""

    def __init__(self, program: Program, sightings: list[Sighting], copies: list[Edit]) -> None:
        self._program = program
        self._sightings = sightings
        self._copies = copies
        self._running = {program.node_run_by(frame) for each in sightings for frame in each.frames}

    def of(self, write: Write, hazards: list[Hazard]) -> list[Candidate]:
        program = self._program
        sightings = self.sightings_of(write)
        found = []
        with suppress(Unprovable):
            for edits, modules in islice(likely_flags(program, write), _MOST_FLAGS if write.by_module_flag else 0):
                found.append(self.of_flags(SET_FLAG, edits, modules, write))
        with suppress(Unprovable):
            node = program.node_of(write.place)
            if node is None or write.place.in_stock_module:
                return found
            if not is_users(program.file_of(node).path):
                return [*found, *self._at_the_users_call(write, sightings)]
            # A clone before the statement would be saved and overwritten in the original's stead.
            saves_too = any(program.happens_within(each.place, program.statement_of(node)) for each in hazards)
            for form in self._forms(node, write, sightings, hazards):
                is_lost = self._is_dead(node, form.rebound) or (write.to_leaf and self._is_trained(form.rebound))
                if not (is_lost or (saves_too and form.summary == TO_A_COPY)):
                    found.append(self._judged(form, write, sightings))
                elif form.summary == OUT_OF_PLACE:
                    found += self._into_container(node, form, write, sightings)
        return found

    def of_flags(self, summary: str, edits: list[Edit], modules: set[str], write: Write) -> Candidate:
        """For edits that switch the flags of all these modules."""
        sightings = [each for each in self._sightings if each.place.module in modules]
        return self._judged(_Form(summary, edits), write, sightings)

    def sightings_of(self, write: Write) -> list[Sighting]:
        """Of every execution of its line, since an edit changes them all."""
        return [each for each in self._sightings if each.place.key[:2] == write.place.key[:2]]

    def _forms(self, node: Node, write: Write, sightings: list[Sighting], hazards: list[Hazard]) -> Iterator[_Form]:
        program = self._program
        target = target_of(node, write.place.op)
        statement = program.statement_of(node)
        holder = _holder(target, sightings)
        if write.weights and isinstance(holder, ast.Attribute):  # a module's parameter cannot be bound to a result
            holder = None
        runs = program.runs_at(node)
        # Under no_grad, the result would have no graph.
        if write.is_under_grad or not write.to_activation:
            may_widen = not all(run.traits.keeps_dtype for run in runs)
            if isinstance(node, ast.AugAssign) and holder is target:
                cast = may_widen or dtype_may_vary(node.value, program)
                yield _Form(OUT_OF_PLACE, spelling.expand(program, node, cast), target)
            elif isinstance(node, ast.Call) and (form := self._call(node, write, target, holder, may_widen)):
                yield form
        if write.by_out and not hazards:  # it is refused for its operands, whatever it writes to
            return
        if isinstance(node, ast.Call) and target and not self._is_dropped(node):
            yield _Form(TO_A_COPY, spelling.clone(program, target))
        elif holder is not None and isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr)):
            name = spelling.text_of(program, holder)
            start = self._start_of_block(statement, name, hazards)
            edits = spelling.insert_before(program, start, f"{name} = {name}.clone()")
            yield _Form(TO_A_COPY, edits, holder, _MAY_BE_NO_TENSOR if object in other_types(holder, program) else "")

    def _into_container(self, node: Node, form: _Form, write: Write, sightings: list[Sighting]) -> Iterator[Candidate]:
        """The result is lost if it goes to a loop's variable, so it goes into the list or dict behind that."""
        # A leaf that gets no graph from the write is being stepped by hand, and must stay the same leaf.
        is_step = write.to_leaf and not all(each.takes_gradient for each in sightings)
        if is_step or not (write.is_under_grad and isinstance(form.rebound, ast.Name)):
            return
        if stored := stored_in_container(self._program, self._program.statement_of(node), form.rebound, form.edits):
            item = (*path_of(stored.container), "[]")
            slots = {alias.slot for each in sightings for alias in each.aliases if alias.is_spelt(item, 0)}
            left = [replace(each, aliases=[one for one in each.aliases if one.slot not in slots]) for each in sightings]
            if slots:  # otherwise the loop runs over the rows of a tensor
                yield self._judged(_Form(OUT_OF_PLACE, [*self._copies, *stored.edits]), write, left)

    def _start_of_block(self, statement: ast.stmt, name: str, hazards: list[Hazard]) -> ast.stmt:
        """The statement before which the clone goes."""
        while self._is_better_outside(block := self._program.parents[statement], name, hazards):
            assert isinstance(block, ast.stmt)
            statement = block
        return statement

    def _is_better_outside(self, block: ast.AST, name: str, hazards: list[Hazard]) -> bool:
        stores = (each for each in ast.walk(block) if isinstance(getattr(each, "ctx", None), ast.Store))
        rebindings = (f"{name}[".startswith(f"{ast.unparse(each)}[") for each in stores)
        if not isinstance(block, (ast.With, ast.For, ast.If)) or any(rebindings):
            return False
        if isinstance(block, ast.With):  # a clone under no_grad would have no graph
            return _is_no_grad(block)
        if not hazards:  # PyTorch refuses the write, and one clone ends that for every round
            return isinstance(block, ast.For)
        # The block may be skipped when the name holds no tensor. Only a write after it shows that it always does.
        saves_anew = any(self._program.happens_within(each.place, block) for each in hazards)
        return not saves_anew and self._is_written_after(block, name, hazards)

    def _is_written_after(self, block: ast.stmt, name: str, hazards: list[Hazard]) -> bool:
        """Whether a later write goes by this name, and is in no branch or loop of its own."""
        program = self._program
        nodes = (program.node_of(write.place) for hazard in hazards for write in hazard.writes)
        later = (each for each in nodes if each and each.lineno > block.lineno and mentions(name, each))
        around = set(program.ancestors(block)) - {block}
        return any(program.parents[program.statement_of(each)] in around for each in later)

    def _at_the_users_call(self, write: Write, sightings: list[Sighting]) -> Iterator[Candidate]:
        """For installed code that writes to an argument which the user's line names."""
        frames = sightings[0].frames if sightings else []
        frame = next((index for index, (code, _) in enumerate(frames) if is_users(code.co_filename)), None)
        call = None if frame is None else self._program.node_run_by(frames[frame])
        if frame is not None and isinstance(call, ast.Call) and not self._is_dropped(call):
            for argument in (*call.args, *(each.value for each in call.keywords)):
                if _holds(argument, sightings, frame):
                    form = _Form(TO_A_COPY, spelling.clone(self._program, argument))
                    yield self._judged(form, write, sightings, frame)

    def _call(
        self, call: ast.Call, write: Write, target: ast.expr | None, holder: ast.expr | None, may_widen: bool
    ) -> _Form | None:
        program = self._program
        op = write.place.op
        callee = getattr(call.func, "attr", "")
        out = next((each for each in call.keywords if each.arg == "out"), None)
        summary = OUT_OF_PLACE
        if write.by_argument and (flag := inplace_argument(call, getattr(functional, op, None))):
            summary = SET_FLAG
            edits = spelling.replace(program, flag, "False")
        elif out is not None and call.args:
            edits = spelling.drop_keyword(program, call, out)
        elif callee == op and hasattr(Tensor, op[:-1]) and op.endswith("_"):
            edits = spelling.rename(program, call, op[:-1])
            if may_widen or any(dtype_may_vary(each, program) for each in call.args):
                return None
        else:
            return None
        if not self._is_dropped(call):
            return _Form(summary, edits)
        if target is None or holder is not target:
            return None
        binding = spelling.wrap(program, program.statement_of(call), f"{spelling.text_of(program, target)} = ", "")
        return _Form(summary, edits + binding, target)

    def _is_dropped(self, call: ast.AST) -> bool:
        """True if nothing takes the result, be it at the end of a chain such as `w.mul_(2).tanh_()`."""
        user = self._program.parents[call]
        if isinstance(user, ast.Attribute) and user.attr.endswith("_"):
            return self._is_dropped(self._program.parents[user])
        return isinstance(user, ast.Expr)

    def _is_dead(self, node: Node | None, rebound: ast.expr | None) -> bool:
        """True if the write is all that the line is for, as when it fills an output or updates a caller's tensor."""
        if node is None or not isinstance(rebound, ast.Name):
            return False
        statement = self._program.statement_of(node)
        reads = later_reads(self._program, node if isinstance(statement, ast.Expr) else statement, rebound.id)
        is_bound_here = isinstance(statement, ast.Assign) and any(
            ast.unparse(each) == rebound.id for each in statement.targets
        )
        return not is_bound_here and all(self._program.statement_of(each) is statement for each in reads)

    def _is_trained(self, leaf: ast.expr | None) -> bool:
        """True if the training loop around it carries this variable on, which must then stay the same leaf."""
        if not isinstance(leaf, ast.Name):
            return False
        loop = next((each for each in self._program.ancestors(leaf) if isinstance(each, (ast.For, ast.While))), None)
        if loop is None or ".backward(" not in ast.unparse(loop):
            return False
        stores = (each for each in mentions(leaf.id, loop) if isinstance(each.ctx, ast.Store))
        return all(isinstance(self._program.parents[each], ast.AugAssign) for each in stores)

    def _judged(self, form: _Form, write: Write, sightings: list[Sighting], frame: int = 0) -> Candidate:
        """The frames inside this one get the copy, and so still see the write."""
        sightings = [
            replace(each, aliases=[one for one in each.aliases if one.frame is None or one.frame >= frame])
            for each in sightings
        ]
        # `batch["x"] = batch["x"] * 2` would still change a data set that keeps its batches.
        copies = self._copies if isinstance(form.rebound, (ast.Attribute, ast.Subscript)) else []
        candidate = Candidate(form.summary, (*copies, *form.edits), doubt=form.doubt)
        where = location(Frame(write.place.innermost[0].co_filename, write.place.line))
        try:
            readers = [each for sighting in sightings for each in self._readers(sighting, form.rebound, write)]
        except Unprovable:
            sightings = []
        if not sightings:
            return replace(candidate, doubt=_UNSEEN, meaning=f"Only the code that uses the result of {where} sees it.")
        if not readers:
            return candidate
        if write.weights or any(each.is_optimized for each in sightings):
            meaning = f"{where} only computes with the weights, and leaves them as they are."
            return replace(candidate, meaning=meaning, doubt=MAY_LAST, is_other_reading=True)
        lasting = [reader for each in sightings for reader in self._later_epochs(each, form.rebound, write)]
        file, line, name = (lasting or readers)[0]
        reading = f"{location(Frame(file, line))} reads `{name}`"
        meaning = f"{reading} as it was before the write at {where}."
        doubt = f"{reading}, which the write changes" + (" anew in each epoch" if lasting else "")
        return replace(candidate, meaning=meaning, doubt=doubt, is_other_reading=True, differs_later=bool(lasting))

    def _later_epochs(self, sighting: Sighting, rebound: ast.expr | None, write: Write) -> list[Reader]:
        """Who reads the data that the same line writes to with no fault, as when a helper converts the labels too."""
        if sighting.to_activation or not write.to_activation or self._copies:
            return []
        ever = readers_of(self._program, sighting, rebound, is_data=False)
        in_this_step = readers_of(self._program, sighting, rebound, is_data=True)  # data is read for one step only
        return [each for each in ever if each not in in_this_step]

    def _readers(self, sighting: Sighting, rebound: ast.expr | None, write: Write) -> list[Reader]:
        program = self._program
        if sighting.is_expanded:  # no write can have been meant to reach the original
            return []
        readers = readers_of(program, sighting, rebound, is_data=bool(self._copies))
        readers += idle_callers(program, sighting, self._running)
        if write.to_leaf and rebound is not None:  # the result has no `.grad`
            readers += gradient_readers(program, rebound)
        return readers


def _holder(target: ast.expr | None, sightings: list[Sighting]) -> ast.expr | None:
    """The variable, attribute or item that holds the tensor: `rows` for `rows[0]`, unless `rows` is a list."""
    while target is not None and not _holds(target, sightings, 0):
        target = target.value if isinstance(target, ast.Subscript) else None
    return None if target is None or any(isinstance(each, ast.Call) for each in ast.walk(target)) else target


def _holds(node: ast.expr, sightings: list[Sighting], frame: int) -> bool:
    return any(alias.is_spelt(path_of(node), frame) for each in sightings for alias in each.aliases)


def _is_no_grad(node: ast.AST) -> bool:
    return isinstance(node, ast.With) and any("no_grad" in ast.unparse(each) for each in node.items)
