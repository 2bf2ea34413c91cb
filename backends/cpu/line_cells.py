"""Addresses cells for a vector of rows that lie in one line of the grid.

Their coordinates are the same in every lane, except the last, which counts up. So the cells at an
offset, at a small stride, or in a coarser grid lie in one line too, and are read as a window of it.
At the ends of that line, the lanes that are clamped take one broadcast cell, and those that wrap
take a second window. The body is written again, without that, for the inside of a line.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Iterable

from relalg.backends.cpu import sampling
from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.carries import WORTH_CARRYING, Carries
from relalg.backends.cpu.cells import VectorCells, axis_steps, coordinates_at, wrapped
from relalg.backends.cpu.footprints import follows_line
from relalg.backends.cpu.hoisting import Hoisted, Hoister, Level, Number, level_of, llvm
from relalg.backends.cpu.interior import Interior
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.line_indices import TRACKED, LineArithmetic, LineIndex, Neighbour, Span
from relalg.backends.cpu.llvm import I32, I64, LlvmValue
from relalg.backends.cpu.windows import Windows, may_overrun
from relalg.backends.grid import SHORT_LINE
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.types import Table

_LONGEST = 1 << 30  # of a line
_SAVED_IN_A_LOOP = 1 << 10  # operations, by a load that need not look for the ends on each turn


def _wraps(table: Table, index: LineIndex) -> bool:
    return table.periodic[-1] or index.modulus is not None


def _extremes(index: LineIndex) -> list[LineIndex]:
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
        self.carries = Carries(lanes, program)
        self.interior.saving += WORTH_CARRYING * sum(map(len, self.carries.groups.values()))
        self.coordinates = [  # the nodes that read `outer`
            node
            for node in ir.walk(program.body)
            if isinstance(node, ir.Coordinate) and node.args[0] is self.row
            if node.axis < len(self.outer)
        ]


class LineCells(VectorCells):
    """`along` is the last coordinate of lane 0. It is negative if that lies in an earlier line."""

    def __init__(self, lanes: Lanes, line: GridLine, along: Hoisted, *, inside: bool) -> None:
        super().__init__(lanes)
        self._line, self._along, self._inside, row = line, along, inside, line.row
        self.uniform = {*line.coordinates, *(line.interior.tests if inside else ())}
        self._hoister = hoister = line.hoister
        self._arithmetic = LineArithmetic(hoister, line.length)
        self._windows = Windows(lanes, hoister)
        self._indices: dict[ir.Value, LineIndex] = {}
        self._axes: dict[ir.Value, list[LineIndex]] = {
            row: [*map(LineIndex, line.outer), LineIndex(0, scale=1)]
        }
        for axis, x in enumerate(line.outer):
            self._arithmetic.neighbours[x] = Neighbour(x, line.table, axis)
        self.last = lanes.counting(along.value)
        self._known[row] = [*map(hoister.splat, line.outer), self.last]

    def scalar(self, node: ir.Value, scalar_of: Callable[[ir.Value], LlvmValue]) -> LlvmValue:
        if isinstance(node, ir.Coordinate):
            return self._fn.cast("trunc", llvm(self._line.outer[node.axis]), I32)
        assert isinstance(node, ir.Op)
        return self._line.interior.settle(node, scalar_of)

    def shared(
        self,
        block: ir.Block,
        start: LlvmValue,
        define: Callable[[ir.Value], None],
        values: dict[ir.Value, LlvmValue],
    ) -> Container[ir.Node]:
        return self._line.carries.emit(block, start, define, values) if self._inside else ()

    def _index(self, value: ir.Value) -> LineIndex | None:
        if isinstance(value, ir.Const) and value.type in TRACKED:
            return LineIndex(int(value.value))
        return self._indices.get(value)

    def track_uniform(self, node: ir.Value, value: LlvmValue, level: Level = Level.VECTOR) -> None:
        def widened(x: LlvmValue) -> LlvmValue:
            return self._fn.cast("sext", self._fn.extract(x, 0) if x.type.lanes else x, I64)

        if node.type in TRACKED:
            given = self._hoister.given(value, level)
            self._indices[node] = LineIndex(self._hoister.emit("widened", widened, given))

    def track_counter(self, loop: ir.For, number: LlvmValue) -> None:
        self.track_uniform(loop.number, number)
        first, stop = (index and index.extremes for index in map(self._index, loop.args))
        if first and stop and loop.number in self._indices:
            ends = (first.low, stop.high - 1) if loop.step > 0 else (stop.low + 1, first.high)
            span = Span(*ends, first.tests | stop.tests)
            self._indices[loop.number] = self._indices[loop.number]._replace(span=span)

    def track(self, node: ir.Value) -> bool:
        self._indices.pop(node, None)  # a loop's body may be lowered more than once
        if isinstance(node, ir.Coordinate) and node.axis < len(self._axes.get(node.args[0], ())):
            self._indices[node] = self._axes[node.args[0]][node.axis]
        elif isinstance(node, ir.Op) and node.type in TRACKED:
            args = [index for arg in node.args if (index := self._index(arg))]
            if len(args) == len(node.args) and (found := self._arithmetic.result(node, args)):
                self._indices[node] = found
        return node in self._indices

    def cell(self, node: ir.Cell, coordinates: list[LlvmValue]) -> Positions:
        table, indices = ir.table_of(node), [x for x in map(self._index, node.args) if x]
        self._axes.pop(node, None)
        self.regular.discard(node)
        if len(indices) < len(node.args):
            return self._computed(node, coordinates)
        *outer, last = indices
        if any(x.scale for x in outer):
            self._lanes.slow(
                node, f"cells of {table} are gathered, since they lie across its lines"
            )
            return super().cell(node, coordinates)
        is_periodic = table.periodic[-1]
        if last.period not in (None, table) or (last.bounds and is_periodic):
            self._line.interior.saving += BLOCK  # in the interior, it was not clamped or wrapped
            return super().cell(node, coordinates)
        if last.modulus is not None:  # it is a wrap if that is by the length of the line
            is_length = self._hoister.compare("eq", last.modulus, self._extent(table))
            last = last._replace(tests=last.tests | {is_length})
        self.regular.add(node)
        lines = [self._in_axis(table, axis, x.fixed) for axis, x in enumerate(outer)]
        first = sum(map(operator.mul, lines, axis_steps(self._hoister, table)))
        is_exact = False  # it is neither clamped nor wrapped in a lane that is on
        if not last.scale:
            last = LineIndex(self._in_axis(table, len(outer), last.fixed))
            load = functools.partial(self._single, first + last.fixed)
        elif table is self._line.table and last == LineIndex(0, scale=1):
            load, is_exact = functools.partial(self._plain, first, last), True
        elif self._inside and (extremes := _extremes(last)):
            for index in extremes:
                self._keep_inside(table, index)
            is_stream = self._lanes.layout.is_large and not self._is_shift(table, last)
            read = self._streamed if is_stream else self._plain
            load, is_exact = functools.partial(read, first, last), True
        else:
            load = functools.partial(self._with_ends, table, first, last)
            last = self._fitted_index(table, last)
        if last.modulus is None:
            self._axes[node] = [*map(LineIndex, lines), last]
        along = self._fitted(table, len(outer), coordinates[-1])
        self._known[node] = [*map(self._hoister.splat, lines), along]
        is_exact = is_exact and last.scale == last.divisor == 1
        leader = llvm(first + last.fixed + self._along) if is_exact else None
        vector = self._fn.binary("add", self._hoister.splat(first), along)
        vector = self._lanes.counting(leader) if leader and self._inside else vector
        return Positions(vector, leader=leader, load=load)

    def _computed(self, node: ir.Cell, coordinates: list[LlvmValue]) -> Positions:
        """Any cell. If all lanes have one line, that is found in scalars."""
        table, indices = ir.table_of(node), map(self._index, node.args[:-1])
        outer = [x.fixed for x in indices if x and not x.scale]
        if len(outer) < table.axes - 1:
            return super().cell(node, coordinates)
        lines = [self._in_axis(table, axis, x) for axis, x in enumerate(outer)]
        first = sum(map(operator.mul, lines, axis_steps(self._hoister, table)))
        along = self._near(table, len(outer), node.args[-1], coordinates[-1])
        self._axes[node] = list(map(LineIndex, lines))
        self._known[node] = [*map(self._hoister.splat, lines), along]
        return sampling.in_line(self._lanes, node, self._hoister.splat(first), along)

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
        is_hoisted, may_overrun = (
            level_of(index.fixed) < Level.VECTOR,
            self._may_overrun(slot, index),
        )
        if _extremes(index):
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

    def _beyond(self, predicate: str, place: Number) -> LlvmValue:
        """The lanes that are before a place in the kernel's own line, or from there on."""
        bound = self._hoister.splat(self._hoister.clamped(place, 0, _LONGEST))
        return self._lanes.memory.once(
            (predicate, self.last, bound), lambda: self._fn.compare(predicate, self.last, bound)
        )

    def _load_clamped(self, table: Table, first: Number, index: LineIndex, slot: Slot) -> LlvmValue:
        fn, single, fixed = self._fn, self._windows.single, index.fixed
        step = fixed if self._is_shift(table, index) and isinstance(fixed, int) else _LONGEST
        value = self._window(
            first, index, slot, None if abs(step) <= BLOCK else self._extent(table)
        )
        begin, stop = self._range(table, index)
        early, late = self._bounds(table, index)[:: 1 if index.scale > 0 else -1]
        if not isinstance(begin, int) or begin > 0:
            value = fn.select(self._beyond("slt", begin), single(slot, first + early), value)
        if step > 0 or index.bounds:
            value = fn.select(self._beyond("sge", stop), single(slot, first + late), value)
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
        return self._fn.select(self._beyond("sge", self._range(table, periods[0])[1]), late, early)
