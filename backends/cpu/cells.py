"""Converts between the coordinates and the positions of grid cells, for a vector of rows.

A vector's rows lie in one line of the grid. So its coordinates are the same in every lane, except
the last, which counts up; and a neighbour at a fixed offset is a plain vector load, unless the
offset leaves the line. The body of a stencil is therefore written twice: once for the inside of a
line, and once for its ends.
"""

from __future__ import annotations

from typing import NamedTuple

from relalg.backends.cpu import arithmetic
from relalg.backends.cpu.access import Positions
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, Spot, constant
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.types import Scalar, Table


class LineIndex(NamedTuple):
    """An integer that is affine along a grid line: `fixed` for the whole line, plus the row's own
    last coordinate if it `counts`.
    """

    fixed: LlvmValue
    counts: bool = False


class GridLine:
    """The line of the kernel's own grid that the current run lies in."""

    def __init__(self, lanes: Lanes, table: Table, start: LlvmValue) -> None:
        fn, size = lanes.fn, lanes.arguments.size
        self.table, pitch = table, size(Word.PITCH, table)
        number = fn.binary("udiv", start, pitch)
        self.first = fn.binary("mul", number, pitch)
        self.outer = [number]
        if table.axes == 3:
            middle = size(Word.EXTENT, table, 1)
            self.outer = [fn.binary("udiv", number, middle), fn.binary("urem", number, middle)]
        self.head: Spot = fn.spot()
        self.inside = constant(I64, 0), pitch  # where every offset stays in its line


class VectorCells:
    """Emits the addressing of cells, and tracks which coordinates are affine along the line."""

    def __init__(
        self, lanes: Lanes, line: GridLine | None, row: ir.Input, start: LlvmValue
    ) -> None:
        self._lanes, self._fn, self._line = lanes, lanes.fn, line
        self._indices: dict[ir.Value, LineIndex] = {}
        self._known: dict[ir.Value, tuple[list[LlvmValue], list[LineIndex | None]]] = {}
        self.inside = False  # whether the code being written is for the inside of a line
        self.has_inside = False
        if line is not None:
            self.along = lanes.fn.binary("sub", start, line.first)
            outer = [lanes.splat(lanes.fn.cast("trunc", x, I32)) for x in line.outer]
            indices: list[LineIndex | None] = [
                *map(LineIndex, line.outer),
                LineIndex(_ZERO, counts=True),
            ]
            self._known[row] = [*outer, lanes.counting(self.along)], indices

    def _size(self, kind: LlvmValue, *need: object) -> LlvmValue:
        """A table's size, in the type of `kind`."""
        size = self._lanes.arguments.size(*need)
        with self._fn.inserting(self._lanes.invariants):
            scalar = self._fn.cast("trunc", size, kind.type.times(0))
            return self._lanes.splat(scalar) if kind.type.lanes else scalar

    def _index(self, value: ir.Value) -> LineIndex | None:
        if isinstance(value, ir.Const) and value.type in (Scalar.I32, Scalar.I64):
            return LineIndex(constant(I64, value.value))
        return self._indices.get(value)

    def track_invariant(self, value: ir.Value, vector: LlvmValue) -> None:
        if self._line is not None and value.type in (Scalar.I32, Scalar.I64):
            fn = self._fn
            self._indices[value] = LineIndex(fn.cast("sext", fn.extract(vector, 0), I64))

    def track(self, op: ir.Op) -> None:
        """Follow a coordinate through integer arithmetic."""
        indices = [index for arg in op.args if (index := self._index(arg))]
        if (
            self._line is None
            or len(indices) < len(op.args)
            or op.type not in (Scalar.I32, Scalar.I64)
        ):
            return
        fn, a, b = self._fn, indices[0], indices[-1]
        if op.name == "cast" and op.type is Scalar.I64:
            self._indices[op] = a
        elif {
            "add": a.counts + b.counts < 2,
            "sub": not b.counts,
            "mul": not (a.counts or b.counts),
        }.get(op.name):
            with fn.inserting(self._line.head):
                fixed = fn.binary(op.name, a.fixed, b.fixed)
                if op.type is Scalar.I32:
                    fixed = fn.cast("sext", fn.cast("trunc", fixed, I32), I64)
            self._indices[op] = LineIndex(fixed, a.counts or b.counts)

    def coordinates(self, cell: ir.Value, key: LlvmValue) -> list[LlvmValue]:
        if cell in self._known:
            return self._known[cell][0]
        fn, table, found = self._fn, ir.table_of(cell), []
        for axis in reversed(range(1, table.axes)):
            last = axis == table.axes - 1
            size = self._size(key, *((Word.PITCH, table) if last else (Word.EXTENT, table, axis)))
            above = arithmetic.floor_divide(fn, Scalar.I32, key, size)
            found.append(fn.binary("sub", key, fn.binary("mul", above, size)))
            key = above
        return [key, *reversed(found)]

    def coordinate(self, node: ir.Coordinate, key: LlvmValue) -> LlvmValue:
        index = self._known[node.args[0]][1][node.axis] if node.args[0] in self._known else None
        if index is not None:
            self._indices[node] = index
        return self.coordinates(node.args[0], key)[node.axis]

    def row_id(self, cell: ir.Value, key: LlvmValue) -> LlvmValue:
        return self._flattened(ir.table_of(cell), self.coordinates(cell, key), padded=False)

    def _flattened(
        self, table: Table, coordinates: list[LlvmValue], *, padded: bool = True
    ) -> LlvmValue:
        total = coordinates[0]
        for axis, x in list(enumerate(coordinates))[1:]:
            last = padded and axis == len(coordinates) - 1
            size = self._size(x, *((Word.PITCH, table) if last else (Word.EXTENT, table, axis)))
            total = self._fn.binary("add", self._fn.binary("mul", total, size), x)
        return total

    def _fitted(self, table: Table, axis: int, x: LlvmValue) -> LlvmValue:
        """Clamp a coordinate to its axis, or wrap it if the axis is periodic."""
        fn, size = self._fn, self._size(x, Word.EXTENT, table, axis)
        if not table.periodic[axis]:
            low = fn.intrinsic("smax", x, constant(x.type, 0))
            return fn.intrinsic("smin", low, fn.binary("sub", size, 1))
        # Nearly always one period is enough, and a division is not needed.
        near = fn.select(fn.compare("slt", x, 0), fn.binary("add", x, size), x)
        near = fn.select(fn.compare("sge", x, size), fn.binary("sub", x, size), near)
        result, far = fn.variable(x.type), fn.compare("uge", near, size)
        fn.store(near, result)
        with fn.when(fn.any(far) if x.type.lanes else far, rarely=True):
            kind = Scalar.I32 if x.type.bits == 32 else Scalar.I64
            fn.store(arithmetic.operate(fn, "mod", kind, x, size), result)
        return fn.load(x.type, result)

    def cell(self, node: ir.Cell, coordinates: list[LlvmValue]) -> Positions:
        fn, table, line = self._fn, ir.table_of(node), self._line
        *outer, last = indices = list(map(self._index, node.args))
        fixed = [index.fixed for index in outer if index and not index.counts]
        if line is not None and len(fixed) == len(outer) and last and last.counts:
            level = last.fixed == _ZERO and table is line.table
            self.has_inside |= not level
            if level or self.inside:
                return self._in_line(node, line, fixed, last, level=level)
        vector = I32.times(self._lanes.width)
        fitted = [
            fn.cast("trunc", self._fitted(table, axis, x), vector)
            for axis, x in enumerate(coordinates)
        ]
        self._known[node] = fitted, [None] * len(indices)
        return Positions(self._flattened(table, fitted))

    def _in_line(
        self, node: ir.Cell, line: GridLine, outer: list[LlvmValue], last: LineIndex, *, level: bool
    ) -> Positions:
        fn, lanes, table = self._fn, self._lanes, ir.table_of(node)
        with fn.inserting(line.head):
            outer = [self._fitted(table, axis, x) for axis, x in enumerate(outer)]
            first = self._flattened(table, [*outer, last.fixed])
            if not level:
                # Far offsets are cut short, so that the bounds below cannot overflow.
                offset = fn.intrinsic("smax", last.fixed, constant(I64, -(2**40)))
                offset = fn.intrinsic("smin", offset, constant(I64, 2**40))
                room = fn.binary("sub", self._size(offset, Word.EXTENT, table, len(outer)), offset)
                line.inside = (
                    fn.intrinsic("smax", line.inside[0], fn.binary("sub", _ZERO, offset)),
                    fn.intrinsic("smin", line.inside[1], room),
                )
        vectors = [lanes.splat(fn.cast("trunc", x, I32)) for x in outer]
        along = lanes.counting(fn.binary("add", self.along, last.fixed))
        self._known[node] = [*vectors, along], [*map(LineIndex, outer), last]
        return lanes.consecutive(fn.binary("add", first, self.along), aligned=level)


_ZERO = constant(I64, 0)
