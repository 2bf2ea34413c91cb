"""Emits the loops over a grid whose lines are short, with vectors that span several.

The lanes' coordinates are stepped from one vector to the next, with carries. The tight loop steps
only those that it uses, so they are found afresh after it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from relalg.backends.cpu.cells import axis_steps, coordinates_at, stored_extent
from relalg.backends.cpu.footprints import Offsets
from relalg.backends.cpu.grids.interior import Interior
from relalg.backends.cpu.grids.thin_cells import ThinCells, ThinGrid
from relalg.backends.cpu.hoisting import Hoister, Level, Number, llvm
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, constant, constants
from relalg.backends.cpu.runs import Run, RunCursor, WriteBody
from relalg.backends.memory import BLOCK
from relalg.staging import ir


class ThinLoops:
    def __init__(
        self, lanes: Lanes, program: ir.Program, shifts: Mapping[ir.Value, Offsets], body: WriteBody
    ) -> None:
        self._lanes, self._fn, self._body, self._table = lanes, lanes.fn, body, program.table
        self._hoister = hoister = Hoister(lanes)
        self._interior = Interior(hoister, program, range(self._table.axes - 1))
        self._grid = ThinGrid(hoister, program.row, shifts, self._interior)
        self._steps, self._vector = axis_steps(hoister, self._table), I32.times(lanes.width)
        self._places = [lanes.fn.variable(self._vector) for _ in self._steps]
        self._of_lanes = self._first_coordinates(constants(I32, range(lanes.width)))
        self._of_width = self._first_coordinates(constant(self._vector, lanes.width))

    def write(self, budget: LlvmValue) -> None:
        fn, runs = self._fn, RunCursor(self._lanes, budget)
        seek, head = fn.label(), fn.label()
        fn.fall_into(seek)
        self._seek(runs.current().begin)
        fn.fall_into(head)
        run = runs.current()
        with fn.when(fn.compare("sge", run.begin, run.end)):
            fn.branch(fn.compare("eq", runs.advance().begin, run.begin), head, seek)
            fn.begin(fn.label())
        choice = fn.spot()
        runs.move_to(self._one_vector(run, run.begin, inside=False))
        fn.jump(head)
        if self._interior.is_worth_a_loop:
            enter, tight, after, ends = (fn.label() for _ in range(4))
            fn.begin(enter)
            inner, entry = runs.current(), fn.spot()
            fn.fall_into(tight)
            runs.move_to(following := self._one_vector(inner, runs.current().begin, inside=True))
            with fn.inserting(choice):
                low, high = self._stretch(run.begin)
                fn.jump_unless(fn.compare("sge", run.begin, low), ends)
                fn.branch(fn.compare("sle", run.begin, self._last(high, run)), enter, ends)
                fn.begin(ends)
            with fn.inserting(entry):
                last = self._last(high, inner)
            fn.branch(fn.compare("sle", following, last), tight, after)
            fn.begin(after)
            # A subset's mask may change at every block, and its runs then follow with no gap.
            fn.jump_unless(fn.compare("eq", following, inner.end), seek)
            later = runs.advance()
            fn.jump_unless(fn.compare("eq", later.begin, following), seek)
            fn.branch(fn.compare("sle", following, self._last(high, later)), enter, seek)
        fn.begin(runs.done)

    def _last(self, high: LlvmValue, run: Run) -> LlvmValue:
        return self._fn.binary("sub", self._fn.intrinsic("smin", high, run.end), self._lanes.width)

    def _one_vector(self, run: Run, start: LlvmValue, *, inside: bool) -> LlvmValue:
        """Write the body, and return the position of the next vector."""
        fn, lanes = self._fn, self._lanes
        own = [fn.load(self._vector, place) for place in self._places]
        cells = ThinCells(lanes, self._grid, start, own, inside=inside)
        mask, is_full = lanes.mask(run.bits, start), fn.compare("eq", run.bits, -1)
        if lanes.width > BLOCK and not inside:  # the run may end inside the vector
            left = fn.binary("sub", run.end, start)
            mask = fn.binary("and", mask, lanes.first(left))
            is_full = fn.binary("and", is_full, fn.compare("sge", left, lanes.width))
        self._body(cells, start, mask, is_full)
        self._move(own, self._of_width)
        return fn.binary("add", start, lanes.width)

    def _stretch(self, at: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        """The interior's positions; if it is bounded on the middle axis, those in one plane."""
        hoister, steps = self._hoister, self._steps
        begin, stop = self._interior.range(0)
        low: Number = begin * steps[0]
        high: Number = stop * steps[0]
        with self._lanes.memory.scope():
            if 1 in self._interior.ranges:
                begin, stop = self._interior.range(1)
                first = hoister.quotient(hoister.given(at, Level.VECTOR), steps[0]) * steps[0]
                low = hoister.most(low, first + begin * steps[1])
                high = hoister.least(high, first + stop * steps[1])
        return llvm(low), llvm(high)

    def _seek(self, start: LlvmValue) -> None:
        hoister = self._hoister
        with self._lanes.memory.scope():
            origin = coordinates_at(hoister, self._table, hoister.given(start, Level.VECTOR))
            self._move([*map(hoister.splat, origin)], self._of_lanes)

    def _first_coordinates(self, positions: LlvmValue) -> list[LlvmValue]:
        """The coordinates of constant positions up to 64, for which 16 bits are exact."""
        fn, hoister, found = self._fn, self._hoister, []
        one = hoister.given(constant(I64, 1 << 16), Level.LAUNCH)
        for step in self._steps[:-1]:
            size, reciprocal = map(hoister.splat, (step, hoister.quotient(one, step) + 1))
            with fn.inserting(self._lanes.invariants):
                found.append(fn.binary("lshr", fn.binary("mul", positions, reciprocal), 16))
                positions = fn.binary("sub", positions, fn.binary("mul", found[-1], size))
        return [*found, positions]

    def _move(self, origin: Sequence[LlvmValue], by: Sequence[LlvmValue]) -> None:
        """Go to the sum of two positions, given their coordinates."""
        fn, hoister = self._fn, self._hoister
        total = [fn.binary("add", x, y) for x, y in zip(origin, by, strict=True)]
        for axis in reversed(range(1, len(total))):
            size = hoister.splat(hoister.size(*stored_extent(self._table, axis)))
            carry = fn.cast("sext", fn.compare("sge", total[axis], size), size.type)
            total[axis - 1] = fn.binary("sub", total[axis - 1], carry)
            total[axis] = fn.intrinsic("umin", total[axis], fn.binary("sub", total[axis], size))
        for x, place in zip(total, self._places, strict=True):
            fn.store(x, place)
