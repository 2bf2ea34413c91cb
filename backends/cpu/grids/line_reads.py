"""Reads the cells that a `LineIndex` leads to, as a window of one line.

At the ends of that line, the lanes that are clamped take one broadcast cell, and those that wrap
take a second window. In the interior none is either.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

from relalg.backends.cpu.access import Slot
from relalg.backends.cpu.cells import VectorCells, axis_steps, coordinates_at, wrapped
from relalg.backends.cpu.footprints import follows_line
from relalg.backends.cpu.grids.carries import WORTH_CARRYING, Carries
from relalg.backends.cpu.grids.interior import Interior
from relalg.backends.cpu.grids.line_indices import LineArithmetic, LineIndex, Neighbour
from relalg.backends.cpu.grids.windows import Windows, may_overrun
from relalg.backends.cpu.hoisting import Hoisted, Hoister, Level, Number, level_of
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import LlvmValue
from relalg.backends.grid import SHORT_LINE
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.types import Table

_LONGEST = 1 << 30  # of a line
_SAVED_IN_A_LOOP = 1 << 10  # operations, by a load that need not look for the ends on each turn


def _wraps(table: Table, index: LineIndex) -> bool:
    return table.periodic[-1] or index.modulus is not None


def extremes_of(index: LineIndex) -> list[LineIndex]:
    """Indices that are the same for a whole line, and are all in range only if this one is."""
    if level_of(index.fixed, *index.tests, *index.bounds or ()) < Level.VECTOR:
        return [index]
    if index.span is None or not index.is_plain or index.modulus is not None:
        return []
    # The span's own tests imply those that change inside the body.
    tests = index.span.tests | {test for test in index.tests if test.level < Level.VECTOR}
    return [index._replace(fixed=fixed, tests=tests) for fixed in index.span[:2]]


class GridLine:
    """The line of the kernel's own grid that a position lies in."""

    def __init__(
        self, lanes: Lanes, hoister: Hoister, program: ir.Program, position: Hoisted
    ) -> None:
        self.hoister, self.row, self.table = hoister, program.row, (table := program.table)
        self.pitch = hoister.size(Word.PITCH, table)
        self.length = hoister.size(Word.EXTENT, table, table.axes - 1)
        self.outer = coordinates_at(hoister, table, position)[:-1]
        self.first = sum(map(operator.mul, self.outer, axis_steps(hoister, table)))
        self.interior = Interior(hoister, program, [table.axes - 1])
        stores = (node for node in ir.walk(program.body) if isinstance(node, ir.StoreField))
        scattered = {x.args[0] for x in stores if follows_line(x.args[0], self.row)} - {self.row}
        self.interior.saving += BLOCK * len(scattered)  # their lanes need no test there
        self.gathered: set[ir.Node] = set()  # the cells that no `LineIndex` describes
        self.carries = Carries(lanes, program, hoister.spots[Level.LINE])
        self.interior.saving += WORTH_CARRYING * sum(map(len, self.carries.groups.values()))
        self.coordinates = [  # the nodes that read `outer`
            node
            for node in ir.walk(program.body)
            if isinstance(node, ir.Coordinate) and node.args[0] is self.row
            if node.axis < len(self.outer)
        ]

    def inside(self) -> tuple[Number, Number]:
        """The part of this line that lies in the interior."""
        hoister, (begin, stop) = self.hoister, self.interior.range(len(self.outer))
        for axis, x in enumerate(self.outer):
            if axis in self.interior.ranges:
                low, high = self.interior.ranges[axis]
                is_inside = hoister.compare("sge", x, low) & hoister.compare("slt", x, high)
                stop = hoister.select(is_inside, stop, 0)
        return begin, stop


class LineReads(VectorCells):
    """`along` is the last coordinate of lane 0. It is negative if that lies in an earlier line."""

    def __init__(self, lanes: Lanes, line: GridLine, along: Hoisted, *, inside: bool) -> None:
        super().__init__(lanes)
        self._line, self._along, self._inside, self._hoister = line, along, inside, line.hoister
        self._arithmetic = LineArithmetic(line.hoister, line.length)
        self._windows = Windows(lanes, line.hoister)
        for axis, x in enumerate(line.outer):
            self._arithmetic.neighbours[x] = Neighbour(x, line.table, axis)
        self.last = lanes.counting(along.value)

    def _extent(self, table: Table, axis: int = -1) -> Hoisted:
        return self._hoister.size(Word.EXTENT, table, axis % table.axes)

    def _in_axis(self, table: Table, axis: int, x: Number) -> Number:
        """Clamp or wrap a coordinate that is the same in all lanes."""
        hoister, size, wraps = self._hoister, self._extent(table, axis), table.periodic[axis]
        if isinstance(x, int) and (x == 0 or (x < 0 and not wraps)):
            return 0
        near = self._arithmetic.neighbours.get(x)
        if near is None or near.table is not table or near.axis != axis:
            x = self._wrapped(x, size) if wraps else hoister.clamped(x, 0, size - 1)
        elif near.offset and wraps:
            x = near.coordinate + self._wrapped(near.offset, size)
            x = hoister.select(hoister.compare("slt", x, size), x, x - size)
        elif near.offset:
            x = hoister.least(x, size - 1) if near.offset > 0 else hoister.most(x, 0)
        self._arithmetic.neighbours[x] = Neighbour(x, table, axis)
        return x

    def _wrapped(self, x: Number, size: Number) -> Number:
        return self._hoister.emit("wrapped", functools.partial(wrapped, self._fn), x, size)

    def _bounds(self, table: Table, index: LineIndex) -> tuple[Number, Number]:
        """The first and the last cell of its line that an index may lead to."""
        if index.bounds is None:
            return 0, self._extent(table) - 1
        low, high = (self._in_axis(table, table.axes - 1, x) for x in index.bounds)
        return low, high

    def _fitted_index(self, table: Table, index: LineIndex) -> LineIndex:
        if table.periodic[-1]:
            return index._replace(period=table)
        return index._replace(bounds=self._bounds(table, index))

    def _range(self, table: Table, index: LineIndex) -> tuple[Number, Number]:
        """The range of the kernel's own line in which an index is neither clamped nor wrapped."""
        low, high = self._bounds(table, index)
        low, high = low * index.divisor - index.fixed, (high + 1) * index.divisor - 1 - index.fixed
        if index.scale < 0:
            low, high = -high, -low
        step = abs(index.scale)
        return (low + step - 1) // step, high // step + 1

    def _all(self, tests: Iterable[Hoisted]) -> Hoisted | None:
        ordered = sorted(tests, key=lambda test: (test.level, test.value.name))
        return functools.reduce(Hoisted.__and__, ordered) if ordered else None

    def _keep_inside(self, table: Table, index: LineIndex) -> None:
        hoister, line, (begin, stop) = self._hoister, self._line, self._range(table, index)
        if holds := self._all(index.tests):
            stop = hoister.select(holds, stop, 0)
        line.interior.narrow(line.table.axes - 1, begin, stop)

    def _single(self, position: Number, slot: Slot, gather: Callable[[], LlvmValue]) -> LlvmValue:
        return self._windows.single(slot, position) if slot.packing.lanes == 1 else gather()

    def _may_overrun(self, slot: Slot, index: LineIndex) -> bool:
        return may_overrun(slot, abs(index.scale) * self._lanes.width + BLOCK)

    def _plain(
        self, first: Number, index: LineIndex, slot: Slot, gather: Callable[[], LlvmValue]
    ) -> LlvmValue:
        is_exact = self._inside and index.scale == index.divisor == slot.packing.lanes == 1
        if is_exact or self._may_overrun(slot, index):
            return self._window(first, index, slot)
        return gather()

    def _streamed(
        self, first: Number, index: LineIndex, slot: Slot, gather: Callable[[], LlvmValue]
    ) -> LlvmValue:
        """`streams.py` prefetches only the cells at fixed offsets."""
        if index.scale > 0 and slot.packing.lanes == 1:
            along = self._along * index.scale // index.divisor
            self._windows.prefetch(slot, first, along, index.scale)
        return self._plain(first, index, slot, gather)

    def _window(
        self, first: Number, index: LineIndex, slot: Slot, length: Number | None = None
    ) -> LlvmValue:
        """Load the lanes that lead into a line. Given its `length`, there may be none."""
        hoister, width = self._hoister, self._lanes.width
        fixed, scale, divisor = index.fixed, index.scale, index.divisor
        behind = max(-scale, 0) * (width - 1)
        # Reads at neighbouring offsets share their loads. Where a vector fills a line of the
        # cache, a load that is not aligned costs two, so those are aligned too.
        is_plain = 32 <= slot.type.bits == 8 * slot.packing.stride
        is_padded = self._lanes.layout.pitches.start >= SHORT_LINE
        aligns = length is None and divisor == 1 and width == BLOCK and is_plain and is_padded
        unit = width if aligns else abs(scale)
        phase = (fixed - behind) % unit if isinstance(fixed, int) else 0
        if length is None and divisor == 1 and not isinstance(fixed, int):
            first, fixed = first + fixed, 0
        start = self._along * scale + (fixed - behind - phase)
        along = start // divisor
        near = along if length is None else hoister.clamped(along, -abs(scale) * width, length)
        if divisor == 1:
            picks = range(behind + phase, behind + phase + scale * width, scale)
            return self._windows.strided(slot, first, near, picks)
        if width % divisor == 0:  # then the phase is the same all along the line
            return self._windows.repeated(
                slot, first, near, (fixed - self._line.first) & (divisor - 1), divisor
            )
        return self._windows.repeated(slot, first, near, start - along * divisor, divisor)

    def _either(
        self, test: Hoisted | None, usual: Callable[[], LlvmValue], rare: Callable[[], LlvmValue]
    ) -> LlvmValue:
        if test is None:
            return usual()
        fn, place = self._fn, None
        for side, load in (fn.binary("xor", test.value, 1), rare), (test.value, usual):
            with fn.when(side, rarely=load is rare), self._lanes.memory.scope():
                value = load()
                fn.store(value, place := place or fn.variable(value.type))
        assert place is not None
        return fn.load(value.type, place)

    def _with_ends(
        self,
        table: Table,
        first: Number,
        index: LineIndex,
        slot: Slot,
        gather: Callable[[], LlvmValue],
    ) -> LlvmValue:
        is_hoisted = level_of(index.fixed) < Level.VECTOR
        may_overrun = self._may_overrun(slot, index)
        if extremes_of(index):
            saving = (2 if may_overrun else BLOCK) if is_hoisted else _SAVED_IN_A_LOOP
            self._line.interior.saving += saving
        if not may_overrun:
            return gather()
        fit = self._load_wrapped if _wraps(table, index) else self._load_clamped

        def anywhere() -> LlvmValue:
            tests = index.tests | self._wraps_once(table, index)
            return self._either(self._all(tests), lambda: fit(table, first, index, slot), gather)

        if is_hoisted:
            return anywhere()
        # The offset changes inside the body, so each load finds out if it is near an end.
        (begin, stop), compare = self._range(table, index), self._hoister.compare
        ends = (
            compare("sge", self._along, begin),
            compare("sle", self._along, stop - self._lanes.width),
        )
        is_inside = self._all({*ends, *index.tests})
        return self._either(is_inside, lambda: self._window(first, index, slot), anywhere)

    def _is_shift(self, table: Table, index: LineIndex) -> bool:
        return table is self._line.table and index.scale == index.divisor == 1

    def _before(self, place: Number) -> LlvmValue:
        """The lanes that are before a place in the kernel's own line."""
        hoister, lanes = self._hoister, self._lanes
        if lanes.is_widened:
            return hoister.emit("first", lanes.first, place - self._along).value
        bound = hoister.splat(hoister.clamped(place, 0, _LONGEST))
        return lanes.memory.once(
            ("before", self.last, bound), lambda: self._fn.compare("slt", self.last, bound)
        )

    def within(self, stop: Number) -> LlvmValue:
        """The lanes that lie in the kernel's own line, before `stop`."""
        if self._lanes.is_widened:
            return self._fn.binary("xor", self._before(stop), self._before(0))
        return self._fn.compare("ult", self.last, self._hoister.splat(stop))

    def _load_clamped(self, table: Table, first: Number, index: LineIndex, slot: Slot) -> LlvmValue:
        fn, single, fixed = self._fn, self._windows.single, index.fixed
        step = fixed if self._is_shift(table, index) and isinstance(fixed, int) else _LONGEST
        value = self._window(
            first, index, slot, None if abs(step) <= BLOCK else self._extent(table)
        )
        begin, stop = self._range(table, index)
        early, late = self._bounds(table, index)[:: 1 if index.scale > 0 else -1]
        if not isinstance(begin, int) or begin > 0:
            value = fn.select(self._before(begin), single(slot, first + early), value)
        if step > 0 or index.bounds:
            value = fn.select(self._before(stop), value, single(slot, first + late))
        return value

    def _periods(self, table: Table, index: LineIndex) -> tuple[LineIndex, LineIndex]:
        """The index, moved by whole periods so that it is in range before it wraps, and after."""
        period = self._extent(table) * index.divisor
        fixed = self._wrapped(index.fixed, period)
        later = fixed - period if index.scale > 0 else fixed + period
        return index._replace(fixed=fixed), index._replace(fixed=later)

    def _wraps_once(self, table: Table, index: LineIndex) -> set[Hoisted]:
        if not _wraps(table, index) or self._is_shift(table, index):
            return set()
        stop = self._range(table, self._periods(table, index)[1])[1]
        return {self._hoister.compare("sge", stop, self._line.length)}

    def _load_wrapped(self, table: Table, first: Number, index: LineIndex, slot: Slot) -> LlvmValue:
        periods = self._periods(table, index)
        early, late = (self._window(first, x, slot, self._extent(table)) for x in periods)
        return self._fn.select(self._before(self._range(table, periods[0])[1]), early, late)
