"""Inspector-executor for `locate`: finds out, just before a launch, which cells it will need.

The inspector is the kernel with its effects taken out. It records the bounds of the cells that it
locates. A row stops at the first cell outside the window of fetched cells, since the values there
are not yet known. The points that a kernel searches round are found alike: see `search_bounds`.

A compiler may fuse other multiply-adds in the inspector than in the kernel. So a window has a spare
cell on each side, and a kernel whose cells depend on rounding checks that it has kept within those.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from relalg.distributed.held_rows import integers
from relalg.distributed.ids import Ids, flattened
from relalg.distributed.localising import Lines, number
from relalg.distributed.needs import HaloNeeds
from relalg.distributed.ownership import Ownership
from relalg.distributed.search_bounds import is_bounding
from relalg.staging import ir
from relalg.staging.ir.types import NO_ROW, Column, Register, Scalar, Table, stored_as
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.rebuild import rebuild

_FAR = 2**31 - 1
_OUTSIDE_WINDOW = (
    "a difference in rounding took it to a cell of {} that its rank had not fetched. Write the "
    "cell's coordinates to a field in one kernel, and locate it in the next"
)


class CellWindow:
    """The box of a grid's cells that this rank's rows of some table may locate.

    A periodic axis counts from `base`, across from the rank's own cells, so that they are in one
    piece with those around them.
    """

    def __init__(self, ownership: Ownership) -> None:
        self._shape, self._wraps, self.version = ownership.whole.shape, ownership.table.periodic, 0
        axes = zip(ownership.projections, ownership.table.periodic, strict=True)
        middles = [(np.flatnonzero(s).mean(), len(s)) if p and s.any() else (0, 1) for s, p in axes]
        self.base = [(int(middle) - size // 2) % size for middle, size in middles]
        self.close()

    def close(self) -> None:
        """Make it empty."""
        self.low, self.high = [_FAR] * len(self._shape), [-1] * len(self._shape)
        self.version += 1

    def has(self, low: Sequence[int], high: Sequence[int]) -> bool:
        return all(map(int.__le__, [*self.low, *high], [*low, *self.high]))

    def widen(self, low: Sequence[int], high: Sequence[int], margin: int) -> None:
        """Grow to cover some bounds, with a margin. Every rank must call it, even one that has
        missed nothing."""
        self.version += 1
        for axis, size in enumerate(self._shape) if not self.has(low, high) else ():
            self.low[axis] = max(min(self.low[axis], low[axis] - margin), 0)
            self.high[axis] = min(max(self.high[axis], high[axis] + margin), size - 1)

    def _fetched(self) -> Iterator[tuple[int, int, int]]:
        """Each axis's `base`, `low` and `high`, with the spare cells."""
        axes = zip(self.base, self.low, self.high, self._shape, self._wraps, strict=True)
        for base, low, high, size, wraps in axes:
            if high < 0:
                yield 0, 0, -1
            elif wraps:
                yield (base + low - 1) % size, 0, min(high - low + 2, size - 1)
            else:
                yield 0, max(low - 1, 0), min(high + 1, size - 1)

    def ids(self) -> Ids:
        spans = zip(self._fetched(), self._shape, strict=True)
        axes = [np.sort((np.arange(a, b + 1) + base) % size) for (base, a, b), size in spans]
        return flattened(axes, self._shape)

    def numbers(self) -> list[int]:
        """The window as arguments for an inspector."""
        return [x for axis in zip(self.base, self.low, self.high, strict=True) for x in axis]

    def limits(self) -> list[int]:
        """The window with its spare cells, as arguments for a guarded kernel."""
        return [x for axis in self._fetched() for x in axis]


class Inspector:
    """Derives the inspector, and the guarded kernel, from a program. Its programs take each
    window's `numbers` after the kernel's own."""

    def __init__(self, program: ir.Program, needs: HaloNeeds, points: Column | None) -> None:
        self._program, self._located, self._points = program, dict.fromkeys(needs.located), points
        axes = [(grid, axis) for grid in needs.windows for axis in range(grid.axes)]
        self._axes = {x: tuple(ir.Input(Scalar.I32) for _ in range(3)) for x in axes}
        slots = (Scalar.I32,) * len(axes)
        self.lows = Register("the first cells", slots, (np.int32(_FAR),) * len(axes))
        self.highs = Register("the last cells", slots, (np.int32(-1),) * len(axes))
        self.cell_ids = integers("the cell of each row", program.table)  # its id, plus one
        self.first_varying = next(filter(_varies, needs.located), None)
        self.stops = False
        nodes = list(ir.walk(self.program(records=False).body))
        self.stops = any(isinstance(node, ir.Cell) for node in nodes)
        self.rounds = any(isinstance(n, ir.Op) and stored_as(n.type).is_float for n in nodes)

    @ir_pass
    def guarded(self) -> ir.Program:
        """The kernel, which fails rather than leave a window. It takes each one's `limits`."""

        def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
            lines = Lines()
            if isinstance(node, ir.Cell) and original in self._located:
                fail = ir.Fail((_OUTSIDE_WINDOW.format(node.type),), position=node.position)
                outside = self._is_outside(lines, node, self._in_window(lines, node))
                lines.append(ir.If(args=(outside,), blocks=((fail,), ())))
            return [*lines, node]

        program = rebuild(self._program, replace)
        return eliminate_dead_code(
            eliminate_common_values(dataclasses.replace(program, parameters=self._parameters()))
        )

    def _parameters(self) -> tuple[ir.Input, ...]:
        return *self._program.parameters, *(x for inputs in self._axes.values() for x in inputs)

    @ir_pass
    def program(self, *, records: bool) -> ir.Program:
        """The inspector. With `records`, it also stores in `cell_ids` the cell that each row
        gets for `first_varying`, and keeps the stores into `points`."""
        end, body = ir.Label(), self._program.body
        sites = (i for i, top in enumerate(body) if any(map(self._is_site, ir.walk((top,)))))
        last = max(sites)

        def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
            lines, leave = Lines(), ((ir.Fail(()),), ())
            match node:
                case ir.Cell() if original in self._located:
                    outside = self._record_bounds(
                        lines, node, records=records and original is self.first_varying
                    )
                    lines += [ir.If(args=(outside,), blocks=leave)] if self.stops else []
                case ir.Require(args=(key,)):
                    is_none = lines.op("eq", key, ir.Const(key.type, NO_ROW))
                    lines.append(ir.If(args=(is_none,), blocks=leave))
                    lines.op("select", is_none, key, key)
                    return lines
                case ir.Fail():
                    return [ir.Fail(())]
                case ir.Print() | ir.StoreGlobal() if not is_bounding(node):
                    return []
                case ir.StoreField() if node.reduction:
                    return [node] if records and node.column is self._points else []
            return [*lines, node]

        def finish(_: ir.Node, node: ir.Node) -> list[ir.Node]:
            """Until the scope is there to leave, a bare `Fail` marks where a row stops."""
            if isinstance(node, ir.Fail):
                return [ir.Leave(end)]
            return [] if self._is_a_write(node) else [node]

        start = dataclasses.replace(
            self._program, parameters=self._parameters(), body=body[: last + 1]
        )
        program = promote_own_fields(rebuild(start, replace))
        scope = ir.Scope(end, blocks=(rebuild(program, finish).body,))
        name = f"{program.name} (inspector)"
        program = ir.Program(name, program.row, self._parameters(), (scope,), program.kind)
        return eliminate_dead_code(eliminate_common_values(eliminate_dead_code(program)))

    def _is_site(self, node: ir.Node) -> bool:
        return node in self._located or is_bounding(node)

    def _is_a_write(self, node: ir.Node) -> bool:
        return isinstance(node, ir.StoreField) and node.column not in (self.cell_ids, self._points)

    def _record_bounds(self, lines: Lines, cell: ir.Cell, *, records: bool) -> ir.Value:
        """Emit the reductions into `lows` and `highs`, and give whether the cell is outside its
        window."""
        grid, coordinates = ir.table_of(cell), self._in_window(lines, cell)
        flat: ir.Value = number(0)
        for axis, (x, moved) in enumerate(zip(cell.args, coordinates, strict=True)):
            slot = list(self._axes).index((grid, axis))
            lines.append(ir.StoreGlobal(self.lows, slot, "minimum", args=(moved,)))
            lines.append(ir.StoreGlobal(self.highs, slot, "maximum", args=(moved,)))
            size = lines.value(ir.Extent(Scalar.I32, grid, axis))
            inside = lines.wrapped(x, number(0), size) if grid.periodic[axis] else moved
            flat = lines.op("add", lines.op("mul", flat, size), inside)
        if records:
            cell_ids = self._program.row, lines.op("add", flat, number(1))
            lines.append(ir.StoreField(self.cell_ids, 0, "maximum", args=cell_ids))
        return self._is_outside(lines, cell, coordinates)

    def _in_window(self, lines: Lines, cell: ir.Cell) -> list[ir.Value]:
        """Its coordinates, as its window counts them."""
        grid, found = ir.table_of(cell), []
        for axis, x in enumerate(cell.args):
            size = lines.value(ir.Extent(Scalar.I32, grid, axis))
            if grid.periodic[axis]:
                found.append(lines.wrapped(x, self._axes[grid, axis][0], size))
            else:
                last = lines.cast(lines.op("sub", size, number(1)), x.type)
                clamped = lines.op("minimum", lines.op("maximum", x, number(0, x.type)), last)
                found.append(lines.cast(clamped, Scalar.I32))
        return found

    def _is_outside(self, lines: Lines, cell: ir.Cell, coordinates: list[ir.Value]) -> ir.Value:
        tests = list[ir.Value]()
        for axis, x in enumerate(coordinates):
            _, low, high = self._axes[ir.table_of(cell), axis]
            tests += lines.op("lt", x, low), lines.op("lt", high, x)
        while len(tests) > 1:
            tests.append(lines.op("or", tests.pop(), tests.pop()))
        return tests[0]

    def spans(self, values: Iterable[Any]) -> dict[Table, list[int]]:
        """The values of `lows` or `highs`, by grid."""
        found: dict[Table, list[int]] = {}
        for (grid, _), value in zip(self._axes, values, strict=True):
            found.setdefault(grid, []).append(int(value))
        return found


def _varies(cell: ir.Cell) -> bool:
    """Whether the cell may differ from row to row."""
    seen, pending = set[ir.Value](), list(cell.args)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.args
    return any(isinstance(value, ir.LoadField | ir.Read | ir.RowId) for value in seen)
