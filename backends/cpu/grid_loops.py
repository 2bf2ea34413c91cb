"""Emits the loops over a grid's runs, for a kernel that uses the coordinates of its cell.

There are two forms, and either is right for any shape. One goes line by line, and visits a block
once for each line in it. The other, for short lines, has vectors that span several. Each has a
tight loop for the stretches in which few lanes or none are clamped or wrapped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from relalg.backends.cpu.cells import VectorCells, axis_steps, coordinates_at, stored_extent
from relalg.backends.cpu.common import poll
from relalg.backends.cpu.hoisting import Hoister, Level, Number, llvm
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.line_cells import GridLine, LineCells
from relalg.backends.cpu.llvm import I1, I16, I32, I64, LlvmValue, constant, constants
from relalg.backends.cpu.runs import blocks_in, each_run, read_run, share
from relalg.backends.cpu.thin_cells import ThinCells, shifts
from relalg.backends.grid import SHORT_LINE, TINY_LINE
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word
from relalg.staging import ir

WriteBody: TypeAlias = Callable[[VectorCells, LlvmValue, LlvmValue, LlvmValue], None]
"""Writes the kernel's body, given its cells, lane 0's position, the mask, and if that is full."""


def uses_coordinates(program: ir.Program) -> bool:
    return program.table.is_grid and any(
        isinstance(node, ir.Coordinate | ir.RowId) and node.args[0] is program.row
        for node in ir.walk(program.body)
    )


def _regular_cells(program: ir.Program) -> list[ir.Cell]:
    """The cells that follow the kernel's own, whatever the fields hold."""
    regular: set[ir.Node] = {program.row, *program.parameters}
    kinds = ir.Op | ir.Coordinate | ir.Cell | ir.Extent | ir.LoadGlobal
    nodes = list(ir.walk(program.body))
    for node in nodes:
        if isinstance(node, ir.For):
            regular.add(node.number)
        elif (isinstance(node, ir.Read) and node.variable.values is not None) or (
            isinstance(node, kinds)
            and all(isinstance(arg, ir.Const) or arg in regular for arg in node.args)
        ):
            regular.add(node)
    return [node for node in nodes if isinstance(node, ir.Cell) and node in regular]


class GridLoops:
    def __init__(
        self, lanes: Lanes, budget: LlvmValue, program: ir.Program, body: WriteBody
    ) -> None:
        self._lanes, self._fn, self._budget, self._body = lanes, lanes.fn, budget, body
        self._program, self._table, self._shifts = program, program.table, shifts(program)

    def write(self) -> None:
        """Write the form that suits the layout, or both if it leaves the length of lines open."""
        fn, lanes, pitches = self._fn, self._lanes, self._lanes.layout.pitches
        others = [cell for cell in _regular_cells(self._program) if cell not in self._shifts]
        limit = TINY_LINE if others else SHORT_LINE
        if pitches.start >= limit:
            self._by_lines()
        elif pitches.stop <= limit:
            self._across_lines()
            for cell in others:
                lanes.slow(
                    cell,
                    f"cells of {cell.type} are gathered, since the last axis of {self._table} has "
                    f"under {TINY_LINE} cells. Make a longer axis the last",
                )
        else:
            is_thin = fn.compare("slt", lanes.arguments.size(Word.PITCH, self._table), limit)
            with fn.when(is_thin):
                self._across_lines()
            with fn.when(fn.binary("xor", is_thin, 1)):
                self._by_lines()

    def _branch(self, test: LlvmValue, then: str, otherwise: str) -> None:
        self._fn.do(f"br {test}, label %{then}, label %{otherwise}")

    def _steady_mask(self, bits: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        """The mask of a block's first vector, and whether its other vectors have the same."""
        fn, lanes = self._fn, self._lanes
        turned = fn.intrinsic("fshl", bits, bits, constant(I16, lanes.width))
        is_steady = fn.compare("eq", bits, turned) if lanes.width < BLOCK else constant(I1, 1)
        return lanes.mask(bits, constant(I64, 0)), is_steady

    def _by_lines(self) -> None:
        fn, lanes, table = self._fn, self._lanes, self._table
        hoister, (first_run, last_run) = Hoister(lanes), share(lanes)
        capacity = hoister.size(Word.EXTENT, table, 0) * axis_steps(hoister, table)[0]
        number, cursor, end, bits = (fn.variable(kind) for kind in (I64, I64, I64, I16))
        new_line, same_line, done = fn.label(), fn.label(), fn.label()

        def take(run_number: LlvmValue) -> LlvmValue:
            fn.jump_unless(fn.compare("slt", run_number, last_run), done)
            run = read_run(lanes, run_number)
            poll(lanes, self._budget, blocks_in(lanes, run))
            fn.store(run_number, number)
            fn.store(run.begin, cursor)
            fn.store(fn.intrinsic("smin", run.end, llvm(capacity)), end)
            fn.store(run.bits, bits)
            return run.begin

        take(first_run)
        fn.fall_into(new_line)
        position = hoister.given(fn.load(I64, cursor), Level.LINE)
        hoister.spots[Level.LINE] = fn.spot()
        line = GridLine(hoister, table, position)
        first, beyond = llvm(line.first), llvm(line.first + line.pitch)
        fn.fall_into(same_line)
        begin, stop = fn.binary("and", fn.load(I64, cursor), -lanes.width), fn.load(I64, end)
        span = (fn.binary("sub", x, first) for x in (begin, fn.intrinsic("smin", stop, beyond)))
        self._along_line(line, *span, bits=fn.load(I16, bits))
        fn.store(beyond, cursor)
        fn.jump_unless(fn.compare("sle", stop, beyond), new_line)
        begin = take(fn.binary("add", fn.load(I64, number), 1))
        stays = fn.compare("ult", fn.binary("sub", begin, first), llvm(line.pitch))
        self._branch(stays, same_line, new_line)
        fn.begin(done)

    def _along_line(
        self, line: GridLine, begin: LlvmValue, stop: LlvmValue, *, bits: LlvmValue
    ) -> None:
        fn, lanes, hoister = self._fn, self._lanes, line.hoister
        is_full, (steady, is_steady) = fn.compare("eq", bits, -1), self._steady_mask(bits)

        def write(along: LlvmValue, inside: bool) -> bool:
            place, mask, full = hoister.given(along, Level.VECTOR), steady, is_full
            cells = LineCells(lanes, line, self._program.row, place, inside=inside)
            start = fn.binary("add", llvm(line.first), along)
            if not inside:
                in_line = fn.compare("ult", cells.last, hoister.splat(line.length))
                mask = fn.binary("and", lanes.mask(bits, start), in_line)
                starts = hoister.most(line.length - (lanes.width - 1), 0)
                full = fn.binary("and", is_full, fn.compare("ult", along, llvm(starts)))
            self._body(cells, start, mask, full)
            return line.has_ends

        self._vectors(begin, stop, is_steady, write, lambda _: line.inside)

    def _vectors(
        self,
        begin: LlvmValue,
        stop: LlvmValue,
        is_steady: LlvmValue,
        write: Callable[[LlvmValue, bool], bool],
        stretch: Callable[[LlvmValue], tuple[Number, Number]],
        resume: Callable[[LlvmValue], None] = lambda _: None,
    ) -> None:
        """Loop over vectors. `write` emits one, and says if the tight loop is worth having.

        `stretch` gives the range, round a vector, that the tight loop can run. `resume` follows it.
        """
        fn, width, cursor = self._fn, self._lanes.width, self._fn.variable(I64)
        head, ends, tight, after = (fn.label() for _ in range(4))
        fn.store(begin, cursor)
        fn.fall_into(head)
        at = fn.load(I64, cursor)
        fn.jump_unless(fn.compare("slt", at, stop), after)
        choice = fn.spot()
        has_inside = write(at, False)
        fn.store(fn.binary("add", at, width), cursor)
        fn.jump(head)
        if has_inside:
            fn.begin(tight)
            write(inner := fn.load(I64, cursor), True)
            with fn.inserting(choice), self._lanes.memory.scope():
                low, high = map(llvm, stretch(at))
                last = fn.binary("sub", fn.intrinsic("smin", high, stop), width)
                fn.jump_unless(fn.compare("sge", at, low), ends)
                fn.jump_unless(is_steady, ends)
                self._branch(fn.compare("sle", at, last), tight, ends)
                fn.begin(ends)
            fn.store(inner := fn.binary("add", inner, width), cursor)
            self._branch(fn.compare("sle", inner, last), tight, onward := fn.label())
            fn.begin(onward)
            resume(inner)
            fn.jump(head)
        fn.begin(after)

    def _across_lines(self) -> None:
        fn, lanes, table = self._fn, self._lanes, self._table
        hoister, vector = Hoister(lanes), I32.times(lanes.width)
        steps, places = axis_steps(hoister, table), [fn.variable(vector) for _ in table.periodic]
        outer = list(zip(*self._shifts.values(), strict=True))[:-1]
        margins = [(-min(offsets), max(offsets)) for offsets in outer]
        of_lanes = self._first_coordinates(hoister, constants(I32, range(lanes.width)))
        of_width = self._first_coordinates(hoister, constant(vector, lanes.width))

        def move(origin: Sequence[LlvmValue], by: Sequence[LlvmValue]) -> None:
            for x, place in zip(self._with_carries(hoister, origin, by), places, strict=True):
                fn.store(x, place)

        def write(start: LlvmValue, inside: bool) -> bool:
            own, first = [fn.load(vector, x) for x in places], hoister.given(start, Level.VECTOR)
            row = self._program.row
            cells = ThinCells(lanes, hoister, row, self._shifts, first, own, inside=inside)
            self._body(cells, start, steady if inside else lanes.mask(run.bits, start), is_full)
            move(own, of_width)
            return any(map(any, margins))

        def stretch(at: LlvmValue) -> tuple[Number, Number]:
            low: Number = 0
            high: Number = 1 << 31
            for axis, (before, after) in enumerate(margins):
                size, first = hoister.size(Word.EXTENT, table, axis), 0
                if axis and (before or after):
                    first = hoister.quotient(hoister.given(at, Level.VECTOR), steps[0]) * steps[0]
                if not axis or before or after:
                    low = hoister.most(low, first + before * steps[axis])
                    high = hoister.least(high, first + (size - after) * steps[axis])
            return low, high

        def seek(start: LlvmValue) -> None:
            """Since this follows the tight loop, that steps only the coordinates that it uses."""
            with lanes.memory.scope():
                origin = coordinates_at(hoister, table, hoister.given(start, Level.VECTOR))
                move([*map(hoister.splat, origin)], of_lanes)

        with each_run(lanes, self._budget) as run:
            seek(run.begin)
            is_full, (steady, is_steady) = (
                fn.compare("eq", run.bits, -1),
                self._steady_mask(run.bits),
            )
            self._vectors(run.begin, run.end, is_steady, write, stretch, seek)

    def _first_coordinates(self, hoister: Hoister, positions: LlvmValue) -> list[LlvmValue]:
        """The coordinates of constant positions up to `BLOCK`, for which 16 bits are exact."""
        fn, found, one = self._fn, [], hoister.given(constant(I64, 1 << 16), Level.LAUNCH)
        for step in axis_steps(hoister, self._table)[:-1]:
            size, reciprocal = map(hoister.splat, (step, hoister.quotient(one, step) + 1))
            with fn.inserting(self._lanes.invariants):
                found.append(fn.binary("lshr", fn.binary("mul", positions, reciprocal), 16))
                positions = fn.binary("sub", positions, fn.binary("mul", found[-1], size))
        return [*found, positions]

    def _with_carries(
        self, hoister: Hoister, a: Sequence[LlvmValue], b: Sequence[LlvmValue]
    ) -> list[LlvmValue]:
        """The coordinates of the sum of two positions, from theirs."""
        fn, total = self._fn, [self._fn.binary("add", x, y) for x, y in zip(a, b, strict=True)]
        for axis in reversed(range(1, len(total))):
            size = hoister.splat(hoister.size(*stored_extent(self._table, axis)))
            carry = fn.cast("sext", fn.compare("sge", total[axis], size), size.type)
            total[axis - 1] = fn.binary("sub", total[axis - 1], carry)
            total[axis] = fn.intrinsic("umin", total[axis], fn.binary("sub", total[axis], size))
        return total
