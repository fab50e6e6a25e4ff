"""Works out the peak that a batch would have had with checkpoints, or with some writes made in or out of place.

The whole timeline is worked out again, because the peak moves to wherever the memory is then highest.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from lightning_inplace.profiling.timeline import NEVER, Block, InPlaceRun, ModuleRun, Timeline
from lightning_inplace.tracking.inplace_uses import KEEP_INPUT_OUT_OF_PLACE
from lightning_inplace.tracking.places import Place

# Backward copies the gradient of a view that was written to, twice.
_COPIES_FOR_A_VIEW = 2


class WhatIf:
    """Each method returns the bytes by which the peak would fall."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._points = timeline.points
        self._blocks = sorted(timeline.blocks.values(), key=lambda block: block.born)
        self._nodes = sorted((point.node, index) for index, point in enumerate(self._points) if point.node >= 0)
        # For each storage, the end of the last call of a module that took or returned it.
        self._last_handed_on = {
            storage: run.end_point for run in timeline.runs for storage in (*run.inputs, *run.outputs)
        }

    def checkpointed(self, runs: Iterable[ModuleRun]) -> int:
        changes = self._no_changes()
        recomputations = []
        for run in runs:
            backward = self._backward_of(run)
            if backward is None and not self._timeline.ran_out:
                continue
            begins, ends = backward or (NEVER, NEVER)
            made = self._made_in(run)
            for block in made:
                is_handed_on = block.storage in run.outputs and (
                    self._last_handed_on[block.storage] > run.end_point or block.died > ends
                )
                if 0 <= block.newest_saver < run.end_node and not is_handed_on:
                    # It would last only until the next operation has used it.
                    self._change(changes, min(block.born + 2, run.end_point), min(begins, block.died), -block.nbytes)
            for kept in filter(None, map(self._timeline.blocks.get, set(run.inputs))):
                self._change(changes, kept.died, ends, kept.nbytes)
            if forward := self._points[run.first_point : run.end_point]:
                growth = max(point.highest for point in forward) - forward[0].start
                if backward is None:  # it would come back to where it was in the forward pass
                    recomputations.append((run.first_point, forward[0].start + growth))
                else:
                    counted = sum(block.nbytes for block in made if block.died > begins)
                    recomputations.append((begins, self._points[begins].start + growth - counted))
        return self._fall(changes, recomputations)

    def in_place(self, runs: Iterable[ModuleRun]) -> int:
        changes = self._no_changes()
        for run in runs:
            given, made = (self._timeline.blocks[storages[0]] for storages in (run.inputs, run.outputs))
            self._change(changes, made.born, min(given.died, made.died), -made.nbytes)
            if run.input_is_view and (backward := self._backward_of(run)) is not None:
                self._change(changes, *backward, _COPIES_FOR_A_VIEW * made.nbytes)
        return self._fall(changes, [])

    def out_of_place(self, runs: Iterable[InPlaceRun]) -> int:
        changes = self._no_changes()
        for run in runs:
            op = run.place.op.rstrip("_")
            backward = self._backward_of(run.place)
            begins, ends = backward or (NEVER, NEVER)
            if run.nbytes < run.whole_bytes or op == "__setitem":  # the whole is cloned, and the write stays
                self._change(changes, run.point, run.point + 1, run.whole_bytes)
                continue
            block = self._timeline.blocks.get(run.storage)
            is_saved_later = block is not None and block.newest_saver >= run.place.end_node
            if not run.copies_input:
                # The input is freed at once, unless the operation now keeps it beside the result that others keep.
                keeps_both = op in KEEP_INPUT_OUT_OF_PLACE and is_saved_later
                self._change(changes, run.point, begins if keeps_both else run.point + 1, run.nbytes)
            if op == "dropout" and run.device.type == "cuda":  # its mask then has one byte for each element
                self._change(changes, run.point, ends, run.nbytes // run.element_bytes - run.nbytes)
            if run.is_view:
                self._change(changes, begins, ends, -_COPIES_FOR_A_VIEW * run.nbytes)
            if run.is_view and run.addend_maker and (needed := self._backward_of(run.addend_maker)):
                self._change(changes, ends, needed[0], -run.nbytes)  # both terms of a plain sum share one gradient
        return self._fall(changes, [])

    def _backward_of(self, run: ModuleRun | Place) -> tuple[int, int] | None:
        """The first point at which backward runs one of its nodes, and the point after the last."""
        first = bisect_left(self._nodes, (run.first_node,))
        end = bisect_left(self._nodes, (run.end_node,))
        indices = [index for _, index in self._nodes[first:end]]
        return (min(indices), max(indices) + 1) if indices else None

    def _made_in(self, run: ModuleRun) -> list[Block]:
        first, end = (
            bisect_left(self._blocks, point, key=lambda block: block.born) for point in (run.first_point, run.end_point)
        )
        return self._blocks[first:end]

    def _no_changes(self) -> list[int]:
        return [0] * (len(self._points) + 1)

    def _change(self, changes: list[int], first: int, end: int, nbytes: int) -> None:
        """Notes only where the change begins and ends, so a long one costs no more than a short one."""
        end = min(end, len(self._points))
        if first < end:
            changes[max(first, 0)] += nbytes
            changes[end] -= nbytes

    def _fall(self, changes: list[int], added_points: list[tuple[int, int]]) -> int:
        shifts = list(accumulate(changes))
        peak = self._timeline.peak_index()
        levels = [point.highest + shift for point, shift in zip(self._points, shifts, strict=False)]
        if self._timeline.ran_out:  # what came before has fitted
            levels = [levels[peak]]
        return self._points[peak].highest - max([*levels, *(level + shifts[index] for index, level in added_points)])
