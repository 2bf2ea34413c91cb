"""Rewrites a program for one rank's tables, so that it still sees whole ones.

Row ids come from a field. A grid's coordinates are moved by its box's origin, and its size is that
of the whole grid. Both are further parameters, so that a box may change without a compilation.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import Box
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.searches import FoundRows
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of
from relalg.staging.analysis.stencils import affine_steps, as_affine
from relalg.staging.ir.types import Scalar, Table, Type
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.stage import Staged
from relalg.staging.tracing.guards import Guards


class Lines(list[ir.Node]):
    """Straight-line code that is being written."""

    def value(self, node: ir.Value) -> ir.Value:
        self.append(node)
        return node

    def op(self, name: str, *args: ir.Value) -> ir.Value:
        kind = Scalar.BOOL if name in ("lt", "le", "eq") else args[-1].type
        return self.value(ir.Op(kind, name, args=args))

    def cast(self, value: ir.Value, kind: Type) -> ir.Value:
        return value if value.type is kind else self.value(ir.Op(kind, "cast", args=(value,)))

    def wrapped(self, x: ir.Value, origin: ir.Value, size: ir.Value) -> ir.Value:
        """`(x - origin) % size` in 32 bits, with no overflow."""
        inside = self.cast(self.op("mod", x, self.cast(size, x.type)), Scalar.I32)
        moved = self.op("sub", inside, origin)
        return self.op(
            "select", self.op("lt", moved, number(0)), self.op("add", moved, size), moved
        )


def number(value: int, kind: Type = Scalar.I32) -> ir.Const:
    return ir.Const(kind, np.int64(value) if kind is Scalar.I64 else np.int32(value))


class Localiser:
    """Makes and caches one program's variants for the local tables."""

    def __init__(self, program: ir.Program, found: Sequence[FoundRows] = ()) -> None:
        self._program, self._found, nodes = program, found, list(ir.walk(program.body))
        self._numbered = {ir.table_of(n.args[0]): None for n in nodes if isinstance(n, ir.RowId)}
        self._grids = {grid: None for grid in map(_grid_of, nodes) if grid is not None}
        self._shifts = {
            cell: (step[0], step[1].offset)
            for cell in nodes
            if isinstance(cell, ir.Cell) and (step := as_affine(cell))
            if step[0].type is cell.type and _is_identity(step[1].matrix)
            if max(map(abs, step[1].offset)) < 2**30
        }
        self._variants: dict[Hashable, Staged] = {}

    def fit(self, tables: LocalTables) -> tuple[Staged, list[int]]:
        """The program for the local tables as they are now, and its further arguments."""
        for table in self._numbered:
            tables.number(tables.of(table))
        held = ((table, tables.of(table).held) for table in self._grids)
        boxes = {t: box for t, box in held if isinstance(box, Box) and box.shape != box.whole}
        near = frozenset(cell for cell in self._shifts if self._is_near(cell, boxes))
        key = tuple((table, _cut_axes(box)) for table, box in boxes.items()), near
        if key not in self._variants:
            numbered = {table: tables.of(table) for table in self._numbered}
            shifts = {cell: self._shifts[cell] for cell in near}
            program = self._program
            if boxes or numbered:
                program = _Rewrite(boxes, numbered, shifts).of(program)
            effects = effects_of(program)
            twins = tuple(rows.twin() for rows in self._found if effects.scratch)
            for twin in twins:
                program = twin.adapt(program)
            effects = dataclasses.replace(effects, scratch=effects_of(program).scratch)
            self._variants[key] = Staged(program, effects, Guards(), {}, (), twins)
        numbers = [
            number
            for box in boxes.values()
            for axis in _cut_axes(box)
            for number in (box.origin[axis], box.whole[axis])
        ]
        return self._variants[key], numbers

    def _is_near(self, cell: ir.Cell, boxes: dict[Table, Box]) -> bool:
        """Whether the offset means the same in the box. The cell that it leads to is there, but on
        a periodic axis a long one could have come to it round the outside."""
        box, (_, offset) = boxes.get(ir.table_of(cell)), self._shifts[cell]
        return box is not None and all(
            abs(offset[axis]) <= box.whole[axis] - box.shape[axis]
            for axis in _cut_axes(box)
            if ir.table_of(cell).periodic[axis]
        )


class _Rewrite:
    def __init__(
        self,
        boxes: dict[Table, Box],
        numbered: dict[Table, LocalTable],
        shifts: dict[ir.Cell, tuple[ir.Value, tuple[int, ...]]],
    ) -> None:
        self._numbered, self._shifts = numbered, shifts
        self._axes = {
            (table, axis): (ir.Input(Scalar.I32), ir.Input(Scalar.I32))
            for table, box in boxes.items()
            for axis in _cut_axes(box)
        }
        self._copies: dict[ir.Node, Any] = {}

    @ir_pass
    def of(self, program: ir.Program) -> ir.Program:
        parameters = (*program.parameters, *(x for pair in self._axes.values() for x in pair))
        body = rebuild(program, self._replace).body
        return eliminate_dead_code(
            eliminate_common_values(dataclasses.replace(program, parameters=parameters, body=body))
        )

    def _replace(self, original: ir.Node, node: ir.Node) -> list[ir.Node]:
        lines = Lines()
        match node:
            case ir.RowId(args=(row,)):
                column = self._numbered[ir.table_of(row)].row_ids
                lines.append(
                    ir.LoadField(Scalar.I32, column, 0, args=(row,), position=node.position)
                )
            case ir.Extent() if (node.table, node.axis) in self._axes:
                lines.op("add", self._axes[node.table, node.axis][1], number(0))
            case ir.Coordinate(args=(cell,)) if (cell.type, node.axis) in self._axes:
                origin, size = self._axes[ir.table_of(cell), node.axis]
                x = lines.op("add", lines.value(node), origin)
                if ir.table_of(cell).periodic[node.axis]:
                    lines.op("select", lines.op("lt", x, size), x, lines.op("sub", x, size))
            case ir.Cell():
                assert isinstance(original, ir.Cell)
                args = tuple(self._coordinates(lines, original, node))
                lines.append(dataclasses.replace(node, args=args))
            case _:
                lines.append(node)
        self._copies[original] = lines[-1]
        return lines

    def _coordinates(self, lines: Lines, original: ir.Cell, cell: ir.Cell) -> list[ir.Value]:
        """A box ends wherever the grid does, if a stencil gets that far, so it clamps alike."""
        table, found = ir.table_of(cell), []
        is_affine = affine_steps(original) is not None
        for axis, x in enumerate(cell.args):
            if original in self._shifts:  # back ends know these for whole runs of cells
                source, offset = self._shifts[original]
                row = self._copies.get(source, source)
                start = lines.value(ir.Coordinate(Scalar.I32, axis, args=(row,)))
                found.append(
                    lines.op("add", start, number(offset[axis])) if offset[axis] else start
                )
            elif (table, axis) not in self._axes:
                found.append(x)
            elif table.periodic[axis]:
                found.append(lines.wrapped(x, *self._axes[table, axis]))
            else:  # either keeps the difference from overflowing
                safe = (
                    lines.cast(x, Scalar.I64)
                    if is_affine
                    else lines.op("maximum", x, number(0, x.type))
                )
                found.append(
                    lines.op("sub", safe, lines.cast(self._axes[table, axis][0], safe.type))
                )
        return found


def _grid_of(node: ir.Node) -> Table | None:
    if isinstance(node, ir.Extent):
        return node.table
    if isinstance(node, ir.Coordinate):
        return ir.table_of(node.args[0])
    return ir.table_of(node) if isinstance(node, ir.Cell) else None


def _is_identity(matrix: tuple[tuple[int, ...], ...]) -> bool:
    return np.array_equal(matrix, np.eye(len(matrix)))


def _cut_axes(box: Box) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(box.shape) if size < box.whole[axis])
