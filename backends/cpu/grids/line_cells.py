"""Addresses cells for a vector of rows that lie in one line of the grid.

Their coordinates are the same in every lane, except the last, which counts up. So the cells at an
offset, at a small stride, or in a coarser grid lie in one line too. This finds those cells, and
`line_reads.py` loads them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container

from relalg.backends.cpu import sampling
from relalg.backends.cpu.access import Positions
from relalg.backends.cpu.cells import axis_steps
from relalg.backends.cpu.grids.line_indices import TRACKED, LineIndex, Span
from relalg.backends.cpu.grids.line_reads import GridLine, LineReads, extremes_of
from relalg.backends.cpu.hoisting import Hoisted, Level, llvm
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue
from relalg.backends.memory import BLOCK
from relalg.staging import ir


class LineCells(LineReads):
    def __init__(self, lanes: Lanes, line: GridLine, along: Hoisted, *, inside: bool) -> None:
        super().__init__(lanes, line, along, inside=inside)
        self.uniform = {*line.coordinates, *(line.interior.tests if inside else ())}
        self._indices: dict[ir.Value, LineIndex] = {}
        self._axes: dict[ir.Value, list[LineIndex]] = {
            line.row: [*map(LineIndex, line.outer), LineIndex(0, scale=1)]
        }
        self._known[line.row] = [*map(line.hoister.splat, line.outer), self.last]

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
            self._line.gathered.add(node)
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
        elif self._inside and (extremes := extremes_of(last)):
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
