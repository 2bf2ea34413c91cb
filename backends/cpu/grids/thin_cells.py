"""Addresses cells for a vector of rows that spans several short lines of the grid.

A neighbour at a fixed offset is a load that is shifted by the same distance in every lane. Lanes
that are clamped or wrapped on some axis take theirs from another such load, by a mask. The body is
written again for the inside of the grid, where only the last axis needs that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.cells import VectorCells, axis_steps, wrapped
from relalg.backends.cpu.footprints import Offsets
from relalg.backends.cpu.grids.interior import Interior
from relalg.backends.cpu.grids.windows import Windows, may_overrun
from relalg.backends.cpu.hoisting import Hoister, Level, Number
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import LlvmValue
from relalg.backends.grid import SHORT_LINE
from relalg.backends.needs import Word
from relalg.staging import ir


class ThinGrid(NamedTuple):
    """What the bodies of one kernel share."""

    hoister: Hoister
    row: ir.Input
    shifts: Mapping[ir.Value, Offsets]
    interior: Interior


class ThinCells(VectorCells):
    """`start` is the position of lane 0, and `coordinates` are those of all the lanes."""

    def __init__(
        self,
        lanes: Lanes,
        grid: ThinGrid,
        start: LlvmValue,
        coordinates: list[LlvmValue],
        *,
        inside: bool,
    ) -> None:
        super().__init__(lanes)
        self._hoister, row, self._offsets, self._interior = grid
        self._start, self._inside = grid.hoister.given(start, Level.VECTOR), inside
        self._table, self._windows = ir.table_of(row), Windows(lanes, grid.hoister)
        self._steps = axis_steps(grid.hoister, self._table)
        self._known[row] = self._own = coordinates
        self.uniform = {*(grid.interior.tests if inside else ())}

    def scalar(self, node: ir.Value, scalar_of: Callable[[ir.Value], LlvmValue]) -> LlvmValue:
        assert isinstance(node, ir.Op)
        return self._interior.settle(node, scalar_of)

    def cell(self, node: ir.Cell, coordinates: list[LlvmValue]) -> Positions:
        rows = super().cell(node, coordinates)
        if node not in self._offsets:
            return rows
        self.regular.add(node)
        return Positions(rows.vector, load=functools.partial(self._load, self._offsets[node]))

    def _load(self, offsets: Offsets, slot: Slot, gather: Callable[[], LlvmValue]) -> LlvmValue:
        if may_overrun(slot, SHORT_LINE + self._lanes.width):
            return self._shifted(slot, (), offsets)
        return gather()

    def _shifted(self, slot: Slot, moves: tuple[Number, ...], offsets: Offsets) -> LlvmValue:
        """The cells at `offsets` on the later axes, after these exact moves on the earlier."""
        return self._lanes.memory.once(
            (slot, self._start, moves, offsets),
            lambda: self._selected(slot, moves, offsets) if offsets else self._window(slot, moves),
        )

    def _selected(self, slot: Slot, moves: tuple[Number, ...], offsets: Offsets) -> LlvmValue:
        fn, hoister, axis, (offset, *later) = self._fn, self._hoister, len(moves), offsets
        size = hoister.size(Word.EXTENT, self._table, axis)

        def moved(by: Number) -> LlvmValue:
            return self._shifted(slot, (*moves, by), tuple(later))

        if not offset:
            return moved(0)
        if later and self._inside:
            self._interior.narrow(axis, -offset, size - offset)
            return moved(offset)
        self._interior.saving += 4 * bool(later)
        if self._table.periodic[axis]:
            forward = hoister.emit("wrapped", functools.partial(wrapped, fn), offset, size)
            stays = self._test("slt", axis, size - forward)
            return fn.select(stays, moved(forward), moved(forward - size))
        # A lane that is clamped has the same cell as it has at one step less.
        nearer = self._shifted(slot, moves, (offset - (1 if offset > 0 else -1), *later))
        test = ("slt", axis, size - offset) if offset > 0 else ("sge", axis, -offset)
        return fn.select(self._test(*test), moved(offset), nearer)

    def _test(self, predicate: str, axis: int, bound: Number) -> LlvmValue:
        x, y = self._own[axis], self._hoister.splat(bound)
        return self._lanes.memory.once((predicate, x, y), lambda: self._fn.compare(predicate, x, y))

    def _window(self, slot: Slot, moves: tuple[Number, ...]) -> LlvmValue:
        hoister, (*outer, last) = self._hoister, moves
        distance = sum(move * step for move, step in zip(outer, self._steps, strict=False))
        if distance != 0 and not self._inside:
            # Where no lane wants this load, it may lie far outside the buffer.
            capacity = hoister.size(Word.EXTENT, self._table, 0) * self._steps[0]
            line = hoister.clamped(self._start + distance, -self._lanes.width, capacity)
            return self._windows.consecutive(slot, 0, line + last)
        if isinstance(last, int):
            return self._windows.consecutive(slot, distance, self._start + last)
        return self._windows.consecutive(slot, last + distance, self._start)
