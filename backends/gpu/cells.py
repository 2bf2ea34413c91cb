"""Converts between the positions and the coordinates of grid cells, in a shader."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.backends.gpu.frame import ShaderBuilder
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.shaders import Quotient
from relalg.staging.ir.types import Scalar, Table


def divisor(step: int) -> tuple[int, int]:
    """The magic number and the shift of a `Quotient` by `step`."""
    shift = (step - 1).bit_length()
    return -(-(1 << (31 + shift)) // step), shift


class ShaderCells:
    def __init__(self, frame: ShaderBuilder) -> None:
        self._f = frame
        self._known: dict[tuple[Table, ir.Value], list[ir.Value]] = {}
        self._inside: set[tuple[ir.Value, Table, int]] = set()  # these need no clamping

    def remember(self, table: Table, cell: ir.Value) -> None:
        """Work out a cell's coordinates here, for all the code that follows."""
        self._known[table, cell] = self.coordinates(table, cell)

    def coordinates(self, table: Table, cell: ir.Value) -> list[ir.Value]:
        if (table, cell) in self._known:
            return self._known[table, cell]
        f, found = self._f, []
        for axis in reversed(range(1, table.axes)):
            step = f.number(Word.STEP, table, axis)
            aids = (f.number(word, table, axis, kind=Scalar.U32) for word in _AIDS)
            above = f.emit(Quotient(Scalar.I32, args=(cell, step, *aids)))
            found.append(f.op("sub", cell, f.op("mul", above, step)))
            cell = above
        found = [cell, *reversed(found)]
        self._inside |= {(x, table, axis) for axis, x in enumerate(found)}
        return found

    def row_id(self, table: Table, cell: ir.Value) -> ir.Value:
        return self._flattened(table, self.coordinates(table, cell), Word.EXTENT)

    def cell(self, table: Table, coordinates: Sequence[ir.Value]) -> ir.Value:
        fitted = [self._fitted(table, axis, x) for axis, x in enumerate(coordinates)]
        cell = self._flattened(table, fitted, Word.STEP)
        self._known[table, cell] = fitted
        return cell

    def _flattened(self, table: Table, coordinates: list[ir.Value], size: Word) -> ir.Value:
        f, total = self._f, coordinates[0]
        for axis, x in list(enumerate(coordinates))[1:]:
            total = f.op("add", f.op("mul", total, f.number(size, table, axis)), x)
        return total

    def _fitted(self, table: Table, axis: int, x: ir.Value) -> ir.Value:
        if (x, table, axis) in self._inside:
            return x
        f, kind = self._f, x.type
        assert isinstance(kind, Scalar)
        size = f.cast(f.number(Word.EXTENT, table, axis), kind)
        if not table.periodic[axis]:
            return f.cast(f.op("min", f.op("max", x, 0), f.op("sub", size, 1)), Scalar.I32)
        # Nearly always one period is enough, and a division is not needed.
        near = f.op("select", f.op("lt", x, 0), f.op("add", x, size), x)
        near = f.op("select", f.op("le", size, x), f.op("sub", x, size), near)
        result = f.variable(near)
        with f.when(f.op("or", f.op("lt", near, 0), f.op("le", size, near))):
            f.assign(result, f.op("mod", x, size))
        return f.cast(f.read(result), Scalar.I32)


_AIDS = Word.MAGIC, Word.SHIFT
